import re
from urllib.parse import quote

import httpx
import pytest
from fastapi import HTTPException

from perdure import Agent, AgentContext, ConfigError
from perdure.server import Caller
from tests.server.conftest import TOKEN, cause, events_in, refund
from tests.support.chat_server import call

CALLERS = {
    "ann": Caller("ann", metadata={"team": "shop"}, sets=["topic", "team"]),
    "bob": "bob",
    "lead": Caller("lead", metadata={"team": "shop"}, sees={"team": "shop"}, approves={"team": "shop"}),
    "intern": Caller("intern", approves="none"),
}
HELLO = [{"id": "m1", "role": "user", "content": "Refund it"}]


async def authenticate(request):
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def routes(client):
    """From the server's own description, so that a route added later is checked too."""
    paths = client.ok("GET", "/openapi.json")["paths"]
    return [(method, path) for path, methods in paths.items() for method in methods]


def ask(client, method, path, **names):
    body = {"input": "Hi"} if path.endswith(("/runs", "/steer")) else None
    return client.request(method, path.format(**{key: quote(name, safe="") for key, name in names.items()}), json=body)


@pytest.fixture
def shop(serve, start):
    """A server whose agent hands a refund to a sub-agent, which asks for approval."""

    def reply(body):
        [name] = [one["function"]["name"] for one in body["tools"]]
        arguments = {"task": "Refund"} if name == "clerk" else {"order": "A1"}
        return "Done." if body["messages"][-1]["role"] == "tool" else call(name, **arguments)

    model = serve(reply).model()
    clerk = Agent(model, name="clerk", tools=[refund])
    return start(Agent(model, name="shop", tools=[clerk.as_tool()]), authenticate=authenticate)


def test_every_route_refuses_a_missing_or_wrong_token(serve, start):
    client = start(Agent(serve().model()))
    session = client.create()
    guarded = [*routes(client), ("get", "/openapi.json"), ("get", "/nothing"), ("get", "/inspector%2F..%2Fv1/models")]
    guarded.remove(("get", "/health"))
    assert len(guarded) > 20
    wrong = [None, "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", TOKEN, "Bearer é".encode()]
    with httpx.Client(base_url=client.url, params={"token": TOKEN, "access_token": TOKEN}, trust_env=False) as stranger:
        for method, path in guarded:
            for header in wrong:
                target = re.sub(r"\{\w+\}", "agent", path.replace("/v1/sessions/{session}", session))
                response = stranger.request(method, target, headers={"authorization": header} if header else {})
                assert (*cause(response), response.headers["www-authenticate"]) == (401, "unauthorized", "Bearer")
        assert stranger.get("/health").json() == {"status": "ok"}
        assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]
    assert client.ok("GET", session)["entries"] == 0


def test_anothers_session_is_answered_like_one_that_does_not_exist(shop):
    ann, bob = shop.as_("ann"), shop.as_("bob")
    run = ann.say(session := ann.create(), "Refund it")
    names = {"run": run["id"], "call": run["pending"][0]["id"]}
    [child] = ann.ok("GET", "/v1/sessions", parent=run["session"])["sessions"]
    fork = ann.ok("POST", f"{session}/fork")
    before = ann.ok("GET", session)

    checked = [(method, path) for method, path in routes(ann) if "{session}" in path]
    checked += [("get", "/v1/sessions?parent={session}"), ("get", "/v1/sessions?after={session}")]
    for hers in (run["session"], child["id"], fork["id"]):
        for method, path in checked:
            real, absent = (ask(bob, method, path, session=one, **names) for one in (hers, "absent"))
            assert (real.status_code, real.text.replace(hers, "absent")) == (404, absent.text), (method, path)
    for wanted in ("{}", '{"owner": "ann"}', '{"team": "shop"}'):
        assert bob.ok("GET", "/v1/sessions", metadata=wanted)["sessions"] == []
    assert ann.ok("GET", session) == before

    hers = f"/v1/sessions/{quote(child['id'], safe='')}"
    assert ann.stored(hers)[0]["event_type"] == "run_started"
    assert cause(ann.delete(hers)) == (409, "conflict")


def test_keys_and_threads_are_each_callers_own(shop):
    made = set()
    for client in (shop.as_("ann"), shop.as_("bob")):
        chat = client.post(
            "/v1/chat/completions", json={"model": "shop", "messages": HELLO}, headers={"idempotency-key": "k"}
        )
        thread = client.post("/v1/ag-ui/shop", json={"threadId": "k", "runId": "r", "messages": HELLO})
        own = {
            client.ok("POST", "/v1/sessions", key="k")["id"],
            *(one.headers["perdure-session"] for one in (chat, thread)),
        }
        assert {one["id"] for one in client.ok("GET", "/v1/sessions")["sessions"]} == own
        made |= own
    assert len(made) == 6

    [interrupt] = list(events_in(thread))[-1]["outcome"]["interrupts"]
    answer = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
    for name in ("ann", "lead"):
        body = {"threadId": "k", "runId": "r2", "messages": HELLO, "resume": [answer]}
        assert cause(shop.as_(name).post("/v1/ag-ui/shop", json=body)) == (404, "not_found")


def test_metadata_cannot_be_forged_and_reaches_deps(serve, start):
    def whoami(ctx: AgentContext[dict]) -> dict:
        """Say whose session this is."""
        return ctx.deps

    agent = Agent(serve(call("whoami"), "Done.").model(), tools=[whoami])
    server = start(agent, authenticate=authenticate, deps=lambda _, metadata: metadata)
    ann, bob = server.as_("ann"), server.as_("bob")
    for client, metadata in [
        (bob, {"owner": "ann"}),
        (bob, {"team": "shop"}),
        (ann, {"team": "x"}),
        (ann, {"admin": 1}),
    ]:
        assert cause(client.post("/v1/sessions", json={"metadata": metadata})) == (403, "forbidden")
    [result] = ann.say(ann.create(metadata={"topic": "tax"}), "Who am I?")["tools"]
    assert result["output"]["content"] == '{"topic":"tax","team":"shop","owner":"ann"}'


def test_seeing_changing_and_approving_are_separate_rights(shop):
    ann, lead, intern = map(shop.as_, ("ann", "lead", "intern"))
    run = ann.say(session := ann.create(), "Refund it")
    names = {"session": run["session"], "run": run["id"], "call": run["pending"][0]["id"]}
    assert [one["id"] for one in lead.ok("GET", "/v1/sessions")["sessions"]] == [run["session"]]
    for method, path in routes(ann):
        if method != "get" and "{session}" in path and "{call}" not in path:
            assert cause(ask(lead, method, path, **names)) == (403, "forbidden"), path

    approve = f"{session}/calls/{names['call']}/approve"
    assert cause(lead.post(approve, json={"by": "ann"})) == (400, "bad_request")
    lead.ok("POST", approve)
    assert ann.outcome(session, run)["output"] == "Done."
    assert [one["data"]["by"] for one in ann.stored(session) if one["event_type"] == "approval_decided"] == ["lead"]

    thread = {"threadId": "t", "runId": "r", "messages": HELLO}
    paused = intern.post("/v1/ag-ui/shop", json=thread)
    pending = list(events_in(paused))[-1]["outcome"]["interrupts"][0]["id"]
    answer = {"interruptId": pending, "status": "resolved", "payload": {"approved": True}}
    assert cause(intern.post("/v1/ag-ui/shop", json=thread | {"resume": [answer]})) == (403, "forbidden")
    for verdict in ("approve", "deny"):
        own = f"/v1/sessions/{paused.headers['perdure-session']}/calls/{pending}/{verdict}"
        assert cause(intern.post(own)) == (403, "forbidden")


def test_an_authenticator_that_goes_wrong_lets_nobody_in(start):
    def authenticate(request):
        match request.headers["authorization"].split()[1]:
            case "slow-down":
                raise HTTPException(429, "Slow down")
            case "crash":
                raise KeyError("a secret")
            case "no-claims":
                return Caller("x", sees={})
            case "nameless":
                return ""
        return True

    server = start(authenticate=authenticate)
    for token, status in {"slow-down": 429, "crash": 500, "no-claims": 500, "nameless": 401, "true": 500}.items():
        response = server.as_(token).get("/v1/sessions")
        assert cause(response)[0] == status and "secret" not in response.text
    with pytest.raises(ConfigError, match="collection of keys"):
        Caller("x", sets="topic")
