import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from perdure import Agent, Flow, Runtime, tool, workflow
from perdure.server import Caller
from tests.server.conftest import cause, eventually, refund
from tests.support.chat_server import call


class Card(BaseModel):
    last4: str = Field(pattern=r"^\d{4}$")


def even(cents: int) -> int:
    if cents % 2:
        raise ValueError("must be even")
    return cents


@tool(approval=True, approval_timeout=3600)
def pay(cents: Annotated[int, AfterValidator(even)]) -> str:
    """Pay out."""
    return f"paid {cents}"


@workflow
async def claim(
    flow: Flow, order: str, rush: bool = False, ticket: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)] = ...
) -> dict[str, str]:
    """Settle a claim."""
    card = await flow.ask("Which card?", Card, timeout=3600)
    receipt = await flow.receive("paid", int)
    return {"order": order, "card": card.last4, "receipt": str(receipt)}


@workflow
async def payout(flow: Flow) -> str:
    return await flow.call(pay, cents=2)


@workflow
async def outer(flow: Flow) -> str:
    return await flow.run(payout)


def test_a_workflow_is_started_answered_and_signalled(start):
    client = start(claim)
    [served] = client.ok("GET", "/v1/agents")["agents"]
    assert (served["kind"], served["description"]) == ("workflow", "Settle a claim.")
    assert served["parameters"]["required"] == ["order"]
    session = client.create()
    refused = client.post(f"{session}/runs", json={"input": {"ordre": "A17"}})
    assert cause(refused) == (400, "bad_request") and "order" in refused.text

    run = client.say(session, {"order": "A17"})
    [question] = client.ok("GET", f"{session}/waits")["waits"]
    assert (run["status"], run["waits"], client.ok("GET", session)["waits"]) == ("paused", [question], [question])
    assert (question["name"], question["schema"]["required"]) == ("Which card?", ["last4"])
    answer = f"{session}/waits/{question['id']}/answer"
    refused = client.post(answer, json={"value": {"last4": "42"}})
    assert cause(refused) == (400, "bad_request") and "last4" in refused.text
    client.ok("POST", answer, {"value": {"last4": "4242"}})
    assert cause(client.post(answer, json={"value": {"last4": "1111"}})) == (409, "conflict")

    assert client.outcome(session, run)["status"] == "waiting"
    assert [one["status"] for one in client.ok("GET", "/v1/sessions", status="waiting")["sessions"]] == ["waiting"]
    assert cause(client.post(f"{session}/signals", json={"name": "paid", "value": "many"})) == (400, "bad_request")
    client.ok("POST", f"{session}/signals", {"name": "paid", "value": 7})
    ended = client.outcome(session, run)
    assert (ended["status"], ended["output"]) == ("finished", {"order": "A17", "card": "4242", "receipt": "7"})
    assert [(step["kind"], step["outcome"], step["value"]) for step in ended["steps"]] == [
        ("question", "answered", {"last4": "4242"}),
        ("signal", "signalled", 7),
    ]


def test_keys_make_a_start_and_an_early_signal_count_once(start):
    @workflow
    async def twice(flow: Flow) -> list[int]:
        return [await flow.receive("a/b", int), await flow.receive("a/b", int)]

    client = start(claim, twice)
    session = client.create(agent="claim")
    assert client.say(session, {"order": "A", "rush": True}, "k") == client.say(
        session, {"rush": True, "order": "A"}, "k"
    )
    for other in ({"order": "B", "rush": True}, {"order": "A"}):
        response = client.post(f"{session}/runs", json={"input": other}, headers={"idempotency-key": "k"})
        assert cause(response) == (409, "conflict")

    session = client.create(agent="twice")
    for value, key in ((1, "first"), (1, "first"), (2, "second")):
        client.ok("POST", f"{session}/signals", {"name": "a/b", "value": value}, key)
    assert client.say(session, {})["output"] == [1, 2]


@pytest.mark.parametrize("program", [payout, outer])
def test_changed_arguments_are_checked_by_a_server_that_did_not_ask(start, store, program):
    with Runtime(store) as runtime:
        runtime.run_sync(program.run(runtime=runtime, session="s"))
    client, session = start(program), "/v1/sessions/s"
    [pending] = client.ok("GET", session)["pending"]
    assert pending["raised_at"] < pending["expires_at"]
    refused = client.post(approve := f"{session}/calls/{pending['id']}/approve", json={"arguments": {"cents": "x"}})
    assert cause(refused) == (400, "bad_request") and "cents" in refused.text
    assert client.ok("GET", session)["pending"] == [pending]

    client.ok("POST", approve, {"arguments": {"cents": 3}})  # only the tool's own validator can tell
    [again] = eventually(lambda: client.ok("GET", session)["pending"])
    assert "must be even" in again["reason"]
    client.ok("POST", f"{session}/calls/{again['id']}/approve", {"arguments": {"cents": 4}})
    eventually(lambda: client.ok("GET", session)["status"] == "finished")
    assert client.stored(session)[-1]["data"]["answer"] == '"paid 4"'


def test_answering_and_signalling_take_the_right_to_approve(start):
    callers = {
        "ann": Caller("ann", approves="none"),
        "bob": Caller("bob"),
        "judge": Caller("judge", sees="all", changes="none", approves="all"),
    }
    client = start(claim, authenticate=lambda request: callers.get(request.headers["authorization"][7:]))
    ann, bob, judge = map(client.as_, callers)
    run = ann.say(session := ann.create(), {"order": "A17"})
    answer, card = f"{session}/waits/{run['waits'][0]['id']}/answer", {"value": {"last4": "4242"}}
    assert [one.post(f"{session}/signals", json={"name": "paid"}).status_code for one in (ann, bob, judge)] == [
        403,
        404,
        403,
    ]
    assert [one.get(f"{session}/waits").status_code for one in (ann, bob, judge)] == [200, 404, 200]
    assert [one.post(answer, json=card).status_code for one in (ann, bob, judge)] == [403, 404, 200]
    assert [one["data"]["by"] for one in ann.stored(session) if one["event_type"] == "wait_ended"] == ["judge"]


def test_each_run_of_a_shared_session_goes_on_with_its_own_program(serve, start, store):
    agent = Agent(serve(call("refund", order="A"), "Refunded.").model(), name="shop", tools=[refund])
    client = start(claim, agent)
    session = client.create(agent="claim")
    with Runtime(store) as runtime:
        run = runtime.run_sync(runtime.start(agent, "Refund", session=session.rpartition("/")[2]))
    [pending] = client.outcome(session, {"id": run.id})["pending"]
    approve = f"{session}/calls/{pending['id']}/approve"
    assert cause(client.post(approve, json={"arguments": {"order": []}})) == (400, "bad_request")
    client.ok("POST", approve)
    assert client.outcome(session, {"id": run.id})["output"] == "Refunded."


def test_a_workflow_cannot_be_steered(start):
    client = start(payout)
    client.say(session := client.create(), {})
    for one in (client, start()):
        assert cause(one.post(f"{session}/steer", json={"input": "Hurry"})) == (409, "conflict")
    assert client.ok("GET", session)["queued"] == []
