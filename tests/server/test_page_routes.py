"""The routes that only the inspector uses."""

from urllib.parse import quote

import pytest

from perdure import Agent
from perdure.server import Caller
from perdure.server.page_routes import search
from tests.server.conftest import cause, refund
from tests.support.chat_server import Failure, Reply, call


def found(client, text, **query):
    hits, after = [], {}
    while True:
        page = client.ok("GET", "/v1/inspector/search", text=text, **query, **after)
        hits += page["sessions"]
        if page["next"] is None:
            return hits
        after = {"after": page["next"]}


def test_each_shows_only_what_the_caller_sees(serve, start):
    callers = {"ann": "ann", "bob": "bob", "blind": Caller("ann", sees="none")}
    model = serve(Failure(400), Reply(calls=[call("refund", order="secret")], usage=(10, 1)))
    agent = Agent(model.model("gpt-4o"), tools=[refund])
    server = start(agent, authenticate=lambda request: callers.get(request.headers["authorization"][7:]))
    ann, bob, blind = map(server.as_, callers)
    ann.say(session := ann.create(), "Fail")
    ann.say(session, "Refund")
    reply = next(one["seq"] for one in ann.stored(session) if one["event_type"] == "model_replied")
    hers = session.replace("/v1", "/v1/inspector")
    for client, seen in ((ann, 1), (bob, 0), (blind, 0)):
        needs = client.ok("GET", "/v1/inspector/attention", limit=5)
        assert needs["counts"] == {"paused": seen, "unknown": 0, "failed": seen}
        assert len(needs["paused"]) == len(needs["failed"]) == len(found(client, "secret")) == seen
        assert len(client.ok("GET", "/v1/inspector/runs")["runs"]) == 2 * seen
        assert client.ok("GET", "/v1/inspector/spend", group_by="owner")["total"]["requests"] == seen
        for path in (f"{hers}/costs", f"{hers}/requests/{reply}"):
            assert client.get(path).status_code == (200 if seen else 404)
            assert server.get(path).status_code == 401
    for seq in (0, 1, 99):
        assert cause(ann.get(f"{hers}/requests/{seq}")) == (404, "not_found")


@pytest.mark.parametrize("phrase", ["100%_!", 'say "hi"', "C:\\new", "ПРИВЕТ мир", "返金", "two\nlines"])
def test_search_finds_a_phrase_as_it_was_written_in_a_sub_agent(serve, start, monkeypatch, phrase):
    monkeypatch.setattr(search, "SECONDS", 0)
    monkeypatch.setattr(search, "_SESSIONS", 2)
    model = serve(call("clerk", task="Go"), Reply(f"Well, {phrase}.", [call("absent")]), "Done.", "Done.", "100 hi")
    client = start(Agent(model.model(), tools=[Agent(model.model(), name="clerk").as_tool()]))
    run = client.say(client.create(), "Start")
    client.say(client.create(), "Other")
    tagged = [client.create(metadata={"ticket": f"T-{n}"}) for n in range(3)]

    [hit] = found(client, phrase.swapcase())
    assert (hit["id"], hit["match"]["around"]) == (run["session"], ["Well, ", phrase, "."])
    events = client.stored(f"/v1/sessions/{quote(hit['match']['session'], safe='')}")
    assert events[hit["match"]["seq"] - 1]["event_type"] == "model_replied"
    assert [f"/v1/sessions/{one['id']}" for one in found(client, "t-", limit=2)] == tagged[::-1]
    assert found(client, "run_started") == found(client, "input_tokens") == []


def test_a_rebuilt_request_is_what_the_model_got_across_compactions(serve, start):
    def report(page: int) -> str:
        """A long text."""
        return "word " * 500

    script = [*(call("report", page=page) for page in range(6)), "Done."]
    model = serve(lambda body: script.pop(0) if body.get("tools") else "A summary.")
    client = start(Agent(model.model(context_window=2500), instructions="Be brief.", tools=[report]))
    client.say(session := client.create(), "Go")
    events = client.stored(session)
    assert any(event["event_type"] == "compacted" for event in events)
    replies = [event["seq"] for event in events if event["event_type"] == "model_replied"]
    for seq, sent in zip(replies, [body for body in model.requests if body.get("tools")], strict=True):
        rebuilt = client.ok("GET", f"{session.replace('/v1', '/v1/inspector')}/requests/{seq}")
        texts = [
            "".join(part.get("text") or part.get("content") or "" for part in message["parts"])
            for message in rebuilt["messages"]
        ]
        assert [rebuilt["instructions"], *texts] == [message.get("content") or "" for message in sent["messages"]]
        assert rebuilt["tools"][0]["parameters"] == sent["tools"][0]["function"]["parameters"]
