import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from pydantic import BaseModel

from perdure import Agent, ConfigError, Runtime
from perdure.outputs import TableOutputModel
from perdure.server import AgentServer, ServerLimits, sse
from tests.server.conftest import add, cause, eventually, refund, until
from tests.support.chat_server import Failure, Reply, call


def test_a_run_with_its_tool_results_tokens_and_cost(serve, start):
    def orders() -> TableOutputModel:
        """List the orders."""
        return TableOutputModel(headers=["order"], rows=[["A17"]])

    model = serve(Reply(calls=[call("orders")], usage=(1000, 10)), Reply("Only A17.", usage=(2000, 20)))
    client = start(Agent(model.model("gpt-4o"), name="shop", tools=[orders]))
    session = client.create(metadata={"ticket": 42})

    run = client.say(session, "Which  orders\nare there?")
    assert (run["status"], run["output"], run["input_tokens"], run["output_tokens"]) == (
        "finished",
        "Only A17.",
        3000,
        30,
    )
    table = {"type": "table", "headers": ["order"], "rows": [["A17"]]}
    assert [result["output"] for result in run["tools"]] == [table]
    assert [one["data"]["output"] for one in client.stored(session) if one["event_type"] == "tool_finished"] == [table]

    [listed] = client.ok("GET", "/v1/sessions", metadata='{"ticket": 42}', status="finished")["sessions"]
    assert (listed["agent"], listed["title"], listed["total_tokens"]) == ("shop", "Which orders are there?", 3030)
    assert listed["cost"] == pytest.approx(3000 * 2.5e-6 + 30 * 10e-6)
    assert client.ok("GET", session) == listed | {"pending": [], "queued": []}
    assert client.ok("GET", "/v1/sessions", metadata='{"ticket": 43}')["sessions"] == []


def test_structured_output_and_content_parts(serve, start):
    class Answer(BaseModel):
        total: int

    model = serve(lambda body: call("final_answer", total=3) if body.get("tools") else '{"total": 3}')
    client = start(Agent(model.model(), output=Answer))
    assert client.say(client.create(), [{"type": "text", "text": "one"}, "two"])["output"] == {"total": 3}
    assert "one" in (sent := json.dumps(model.requests[0]["messages"])) and "two" in sent


def test_a_key_makes_creating_and_sending_happen_once(serve, start):
    model = serve("Once.")
    client = start(Agent(model.model()))
    with ThreadPoolExecutor(6) as pool:
        [made] = {one["id"] for one in pool.map(lambda _: client.ok("POST", "/v1/sessions", key="k"), range(6))}
        runs = list(pool.map(lambda _: client.say(f"/v1/sessions/{made}", "Hi", key="a/b%2F"), range(6)))
    assert {(run["id"], run["output"]) for run in runs} == {("a/b%2F", "Once.")}
    assert len(model.requests) == 1
    assert client.ok("GET", f"/v1/sessions/{made}/runs/{quote('a/b%2F', safe='')}") == runs[0]
    other = client.post(f"/v1/sessions/{made}/runs", json={"input": "Bye"}, headers={"idempotency-key": "a/b%2F"})
    assert cause(other) == (409, "conflict")


def test_approving_and_denying_carry_the_run_on(serve, start):
    model = serve([call("refund", order="A1"), call("refund", order="A2")], "One of two.")
    client = start(Agent(model.model(), tools=[refund]))
    run = client.say(session := client.create(), "Refund both")
    assert run["status"] == "paused"
    first, second = (f"{session}/calls/{pending['id']}" for pending in run["pending"])

    assert len(client.ok("POST", f"{first}/approve", {"arguments": {"order": "B1"}})["pending"]) == 1
    client.ok("POST", f"{second}/deny", {"reason": "too late"})
    run = client.outcome(session, run)
    assert (run["output"], {result["outcome"] for result in run["tools"]}) == ("One of two.", {"ok", "denied"})
    assert "refunded B1" in (sent := json.dumps(model.requests[-1])) and "too late" in sent
    assert cause(client.post(f"{second}/approve")) == (409, "conflict")
    assert cause(client.post(f"{session}/calls/other/approve")) == (404, "not_found")


def test_a_failed_run_is_tried_again_only_when_asked(serve, start):
    model = serve(call("refund", order="A1"), Failure(400, "Not today"), "Done.")
    client = start(Agent(model.model(), tools=[refund]))
    run = client.say(session := client.create(), "Refund")
    client.ok("POST", approve := f"{session}/calls/{run['pending'][0]['id']}/approve")
    assert "Not today" in client.outcome(session, run)["error"]
    assert client.ok("POST", approve)["status"] == "failed"
    client.ok("POST", f"{session}/resume")
    assert eventually(lambda: client.outcome(session, run)["output"]) == "Done."


def test_steer_withdraw_and_interrupt(serve, start):
    model = serve(Reply("Thinking about", hold=threading.Event()), "Second.")
    client = start(Agent(model.model()))
    with client.follow(session := client.create()) as events:
        first = client.say(session, "First", wait=0)
        until(events, "text_delta")
    second, third = client.say(session, "Second", wait=0), client.say(session, "Third", wait=0)
    assert second["status"] == "queued"
    client.ok("DELETE", f"{session}/runs/{third['id']}")
    queued = client.ok("POST", f"{session}/steer", {"input": "Be brief"})["queued"]
    assert queued == [{"run": second["id"], "text": "Second"}, {"run": None, "text": "Be brief"}]
    assert cause(client.delete(f"{session}/runs/{first['id']}")) == cause(client.delete(session)) == (409, "conflict")

    client.ok("POST", f"{session}/interrupt")
    assert client.outcome(session, first)["status"] == "interrupted"
    assert client.outcome(session, second)["output"] == "Second."
    assert "Be brief" in (sent := json.dumps(model.requests[-1])) and "Third" not in sent


def test_fork_page_and_delete(serve, start):
    client = start(Agent(serve(lambda body: f"{len(body['messages'])} so far").model()))
    session = client.create()
    assert [client.say(session, "Go")["output"] for _ in range(2)] == ["1 so far", "3 so far"]
    fork = client.ok("POST", f"{session}/fork", {"turn": 1})
    assert client.say(f"/v1/sessions/{fork['id']}", "Go")["output"] == "3 so far"
    assert cause(client.post(f"{session}/fork", json={"turn": 9})) == (400, "bad_request")

    page = client.ok("GET", "/v1/sessions", limit=1)
    last = client.ok("GET", "/v1/sessions", limit=1, after=page["next"])
    assert (page["sessions"][0]["id"], last["next"]) == (fork["id"], None)
    assert session.endswith(last["sessions"][0]["id"])
    with client.follow(session) as events:
        until(events, "run_ended")
        client.ok("DELETE", session)
        list(events)  # the stream ends
    assert cause(client.get(session)) == (404, "not_found")


def test_a_client_may_leave_after_any_event_and_misses_none(serve, start):
    hold = threading.Event()
    model = serve(Reply("One\n\nid: 9\u2028 two", [call("add", a=1, b=2)], hold=hold), call("add", a=3, b=4), "Done.")
    client = start(Agent(model.model(), tools=[add]))
    client.say(session := client.create(), "Go", wait=0)
    seen = []
    while not seen or seen[-1]["event_type"] != "run_ended":
        with client.follow(session, seen[-1]["seq"] if seen else None) as events:
            seen.append(next(event for event in events if event["seq"]))
        hold.set()
    assert seen == client.stored(session)
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert seen[-1]["data"]["status"] == "finished"


def test_an_idle_stream_has_a_heartbeat(serve, start, monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.01)
    client = start(Agent(serve().model()))
    with client.stream("GET", f"{client.create()}/events") as response:
        assert any(line == ":" for line in response.iter_lines())


@pytest.mark.parametrize("name", ["job/7", "a%2Fb", "x/events", "é ?#"])
def test_without_an_agent_any_stored_session_can_be_read_and_decided_on(serve, start, store, name):
    agent = Agent(serve(call("refund", order="A1"), "Done.").model(), tools=[refund])
    with Runtime(store) as runtime:
        agent.run_sync("Refund", runtime=runtime, session=name, key="once")
        client, session = start(), f"/v1/sessions/{quote(name, safe='')}"
        [pending] = client.ok("GET", session)["pending"]
        assert cause(client.post(f"{session}/runs", json={"input": "Hi"})) == (409, "agent_not_served")
        client.ok("POST", f"{session}/calls/{pending['id']}/approve")
        with client.follow(session) as events:
            assert agent.run_sync("Refund", runtime=runtime, session=name, key="once").value == "Done."
            until(events, "run_ended")


def test_a_decision_made_elsewhere_is_taken_up(serve, start, store):
    client = start(Agent(serve(call("refund", order="A1"), "Done.").model(), tools=[refund]))
    run = client.say(session := client.create(), "Refund")
    with Runtime(store) as other:
        other.run_sync(other.run_sync(other.open(run["session"])).approve(run["pending"][0]["id"]))
    assert client.outcome(session, run)["output"] == "Done."


def test_limits(serve, start):
    hold = threading.Event()
    model = serve(
        lambda body: call("refund", order="A") if "Refund" in str(body["messages"]) else Reply("Hi", hold=hold)
    )
    limits = ServerLimits(max_body_bytes=1000, max_queued=2, max_runs=2, max_streams=1)
    client = start(Agent(model.model(), tools=[refund]), limits=limits)
    paused, *sessions = [client.create() for _ in range(9)]

    def send(session, **options):
        return client.post(f"{session}/runs", **{"json": {"input": "Hi"}, **options})

    assert cause(send(paused, json={"input": "x" * 1000})) == (413, "max_body_bytes")
    assert cause(send(paused, json=None, content=iter([b" " * 600] * 2))) == (413, "max_body_bytes")

    client.say(paused, "Refund")
    client.say(paused, "Queued", key="k", wait=0)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(one.status_code for one in pool.map(send, [paused] * 4)) == [202, 429, 429, 429]
        assert sorted(one.status_code for one in pool.map(send, sessions)) == [202] * 2 + [429] * 6
    assert cause(client.post(f"{paused}/steer", json={"input": "Hi"})) == (429, "max_queued")
    assert client.say(paused, "Queued", key="k", wait=0)["status"] == "queued"
    refused = client.post(
        "/v1/chat/completions", json={"model": "agent", "messages": [{"role": "user", "content": "Hi"}]}
    )
    assert (*cause(refused), refused.headers["retry-after"]) == (429, "max_runs", "1")
    assert len(client.ok("GET", "/v1/sessions")["sessions"]) == 9

    with client.follow(paused):
        assert cause(client.get(f"{paused}/events")) == (429, "max_streams")
    eventually(lambda: client.get(f"{paused}/events?follow=false").is_success)
    hold.set()
    eventually(lambda: send(client.create()).is_success)


def test_bad_requests_name_their_cause(serve, start):
    client = start(Agent(serve(lambda _: "Hi").model(), name="a"), Agent(serve().model(), name="b"))
    runs, as_json = client.create(agent="a") + "/runs", {"content-type": "application/json"}
    for response, status, words in [
        (client.post("/v1/sessions"), 400, "Choose from: a, b"),
        (client.post("/v1/sessions", json={"agent": "c"}), 404, "no agent 'c'"),
        (client.post(runs, json={"input": "Hi", "wiat": 1}), 400, "wiat"),
        (client.post(runs, json={"input": 3}), 400, "input: must be text"),
        (client.post(runs, json={"input": [{"type": "video"}]}), 400, "video"),
        (client.post(runs, content='{"input": ', headers=as_json), 400, "not JSON"),
        (client.post(runs, content='{"input": {"a": NaN}}', headers=as_json), 400, "nan"),
        (client.post(runs, content="[" * 100_000, headers=as_json), 400, "body"),
        (client.post(runs, data={"input": "Hi"}), 415, "Content-Type"),
        (client.post(runs.replace("runs", "interrupt"), headers={"sec-fetch-site": "cross-site"}), 415, "Content-Type"),
        (client.get("/v1/sessions?metadata=7"), 400, "JSON object"),
        (client.get(runs.replace("runs", "events"), headers={"last-event-id": "x"}), 400, "Last-Event-ID"),
        (client.get("/v1/sessions/%00"), 400, "control characters"),
        (client.put(runs), 405, "Not Allowed"),
        (client.get("/v2"), 404, "Not Found"),
    ]:
        assert response.status_code == status and words in response.json()["error"]["message"], response.text
    for encoding in ("utf-8-sig", "utf-16"):
        assert client.post(runs, content='{"input": "é"}\r\n'.encode(encoding), headers=as_json).status_code == 202


def test_wrong_settings_are_refused_at_once(serve):
    model = serve().model()
    for make, words in [
        (lambda: AgentServer(), "PERDURE_TOKEN"),
        (lambda: AgentServer(token=""), "needs token="),
        (lambda: AgentServer(token="two words"), "no spaces"),
        (lambda: AgentServer(token="t", authenticate=print), "takes the place of"),
        (lambda: AgentServer(token="t", runtime="sqlite:///a.db"), "Expected Runtime"),
        (lambda: AgentServer([Agent(model)], token="t"), "not list"),
        (lambda: AgentServer(Agent(model), Agent(model), token="t"), "Two agents"),
        (lambda: ServerLimits(max_runs=0), "max_runs"),
    ]:
        with pytest.raises(ConfigError, match=words):
            make()
