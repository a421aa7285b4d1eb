"""The scenario that is crashed and killed, and the audit of what it leaves behind.

One job is one session. Its first reply makes four calls at once: a repeatable one, one with an effect, one that needs
approval, and a sub-agent, which makes one with an effect and one that needs approval. The model is stubborn: told that
an outcome is unknown, it asks for the same call again. Whatever happens in the world, and whatever the caller is told
has been stored, goes in a ledger outside the store.
"""

import asyncio
import hashlib
import json
import os
from collections import Counter
from contextlib import suppress

from perdure import Agent, AgentContext, tool
from perdure.events import ApprovalDecided, RunStarted, SubagentEvent, ToolFinished, ToolStarted, to_json
from tests.support.chat_server import Call, call

EFFECTS = ("notify", "refund", "restock", "write_off")
ATTEMPTS = 3  # Limits.max_call_attempts


class Ledger:
    """One write for each line, so a kill leaves all of it or none."""

    def __init__(self, path):
        self.path = path

    def add(self, *fields):
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, json.dumps(fields).encode() + b"\n")
        os.close(file)

    def lines(self, kind):
        with suppress(FileNotFoundError), open(self.path) as file:
            return [tuple(fields[1:]) for fields in map(json.loads, file) if fields[0] == kind]
        return []


def stubborn_model(body):
    messages = body["messages"]
    order = next(message["content"] for message in messages if message["role"] == "user")
    replies = [message for message in messages if message["role"] == "assistant"]
    if not replies and messages[0]["content"] == "Run the warehouse.":
        return [call("restock", order=order), call("write_off", order=order)]
    if not replies:
        calls = [call(name, order=order) for name in ("look_up", "notify", "refund")]
        return ["On it.", *calls, call("warehouse", task=order)]
    results = {message["tool_call_id"]: message["content"] for message in messages if message["role"] == "tool"}
    again = [one["function"] for one in replies[-1]["tool_calls"] if results[one["id"]].startswith("Outcome unknown")]
    return [Call(**function) for function in again] or f"{order} is settled."


def shop_agent(model, seconds=0.0):
    """Its `deps` are a ledger. A call takes `seconds` before its effect, and as long again after it."""

    def action(name, **options):
        async def act(ctx: AgentContext, order: str) -> str:
            await asyncio.sleep(seconds)
            ctx.deps.add("ran", name, ctx.idempotency_key)
            await asyncio.sleep(seconds)
            return f"{name} {order}: done"

        return tool(act, name=name, **options)

    stock = [action("restock"), action("write_off", approval=True)]
    warehouse = Agent(model, name="warehouse", instructions="Run the warehouse.", tools=stock)
    desk = [action("look_up", repeatable=True), action("notify"), action("refund", approval=True)]
    return Agent(model, name="desk", instructions="Run the desk.", tools=[*desk, warehouse.as_tool()])


def digest(event):
    return hashlib.sha256(json.dumps([event.timestamp_ms, to_json(event)["data"]]).encode()).hexdigest()[:16]


async def do_job(runtime, agent, order, ledger):
    """Take a job from wherever it stands to its end. What was acknowledged is never asked for again."""
    session = await runtime.session(agent, order, deps=ledger)
    if ledger.lines("sent"):
        run = await session.resume()
    else:
        run = await session.send(order, key="job")
        ledger.add("sent")
    while True:
        async for event in run:
            source = order
            while isinstance(event.data, SubagentEvent):
                source, event = event.data.session_id, event.data.event
            if event.seq is not None:
                ledger.add("saw", source, event.seq, digest(event))
        if (output := await run.output()).status != "paused":
            return output
        for pending in session.pending:
            assert (pending.id,) not in ledger.lines("decided"), f"The decision on {pending.id} was lost"
            await (session.deny if pending.is_repeat else session.approve)(pending.id)
            ledger.add("decided", pending.id)
        run = await session.resume()


async def audit(runtime, order, ledger):
    """Assert the guarantees of a job that has ended, and count what happened in it."""
    children = await runtime.sessions(parent=order)
    assert len(children) == 1, f"{order} has {len(children)} sub-agents"
    events = {}
    for session_id in (order, children[0].id):
        session = await runtime.open(session_id)
        events |= {(session_id, event.seq): event async for event in session.events()}
        assert session.status == "finished", f"{session_id} is {session.status}"
        assert session.conversation.messages[-1].text == f"{order} is settled."

    def entries(kind):
        return [event.data for event in events.values() if isinstance(event.data, kind)]

    for session_id, seq, seen in ledger.lines("saw"):
        event = events.get((session_id, seq))
        assert event and digest(event) == seen, f"Entry {seq} of {session_id} was delivered, and then lost"
    assert len(entries(RunStarted)) == 2, f"A prompt of {order} was served twice"
    decisions = {entry.call_id: entry.approved for entry in entries(ApprovalDecided)}
    assert all(call_id in decisions for (call_id,) in ledger.lines("decided")), f"A decision in {order} was lost"

    ran = ledger.lines("ran")
    runs, starts = Counter(call_id for _, call_id in ran), Counter(entry.call_id for entry in entries(ToolStarted))
    for name, times in Counter(name for name, _ in ran).items():
        assert times <= (1 if name in EFFECTS else ATTEMPTS), f"{name} ran {times} times for {order}"
    assert runs <= starts, f"A call of {order} ran with no record of its start"
    assert all(decisions.get(call_id) for name, call_id in ran if name in ("refund", "write_off"))

    results = [entry for entry in entries(ToolFinished) if entry.name in EFFECTS]
    assert len({entry.call_id for entry in results}) == len(results)
    for entry in results:
        possible = {"ok": (1,), "unknown": (0, 1), "denied": (0,)}[entry.outcome]
        assert runs[entry.call_id] in possible, f"{entry.name} is {entry.outcome} but ran {runs[entry.call_id]} times"
    for name in EFFECTS:
        outcomes = [entry.outcome for entry in results if entry.name == name]
        assert outcomes in (["ok"], ["unknown", "denied"]), f"{name} of {order}: {outcomes}"

    unknown = [entry for entry in results if entry.outcome == "unknown"]
    return Counter(
        acknowledged=len(set(ledger.lines("saw"))) + len(ledger.lines("decided")) + len(ledger.lines("sent")),
        effects=sum(name in EFFECTS for name, _ in ran),
        unknown=len(unknown),
        unknown_but_done=sum(runs[entry.call_id] for entry in unknown),
        reruns=sum(starts.values()) - len(starts),
    )
