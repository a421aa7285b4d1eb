"""Stores that format 1 wrote, as SQL dumps, and its export. If this fails, the change needs a migration."""

import pytest
from pydantic import BaseModel

from perdure import Agent, AgentContext, Runtime, tool
from tests.stores.helpers import SAMPLES, load_sample, types_read_whole

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(16))
TYPES = {
    *("run_started", "run_resumed", "run_paused", "run_ended", "instructions_changed", "steered", "model_replied"),
    *("answer_rejected", "tool_started", "tool_finished", "approval_requested", "approval_decided", "values_changed"),
    *("edited", "compacted", "context_overflowed"),
}


class Resolution(BaseModel):
    refunded: bool


@tool(repeatable=True)
def lookup(ctx: AgentContext, order: str) -> dict:
    ctx.set("order", order)
    return {"order": order, "notes": "late " * 100}


@tool(approval=True)
def refund(order: str) -> str:
    return f"refunded {order}"


def sample_agent(model):
    return Agent(model, name="support", instructions="Help with orders.", tools=[lookup, refund], output=Resolution)


@pytest.fixture
def sample(store_url):
    return load_sample(store_url, 1)


async def test_every_entry_is_read_with_nothing_dropped(sample):
    assert types_read_whole(sample) == {*TYPES, "interrupt"}


async def test_the_session_is_found_as_it_was_left_and_carries_on(sample, serve):
    await carry_on(sample, serve)


async def test_its_export_is_imported_and_carries_on(store_url, serve):
    async with Runtime(store_url) as runtime:
        await runtime.import_session((SAMPLES / "format-1.export.jsonl").read_bytes())
    await carry_on(store_url, serve)


async def carry_on(url, serve):
    server = serve('{"refunded": true}', '{"refunded": false}')
    async with Runtime(url) as runtime:
        (info,) = await runtime.sessions(metadata={"team": "süd"}, status="paused")
        session = await runtime.session(sample_agent(server.model()), info.id)
        events = [event.data async for event in session.events()]
        assert events[0].message.parts[0].data == PNG
        assert (session.context.get("order"), session.runtime_state.max_messages) == ("A17", 50)
        assert (await (await session.send("Again", key="second")).output()).value == Resolution(refunded=True)
        assert (await session.call(lookup, {"order": "other"}, key="step"))["order"] == "C3"
        assert [(call.name, call.arguments) for call in session.pending] == [("refund", {"order": "B2"})]

        await session.approve(session.pending[0].id)
        assert (await (await session.resume()).output()).value == Resolution(refunded=True)
        assert (await (await session.send("Thanks", key="fourth")).output()).value == Resolution(refunded=False)
    assert [request["messages"][-1]["content"] for request in server.requests] == ["refunded B2", "Thanks"]
