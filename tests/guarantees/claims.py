"""The workflow that is crashed and killed, and the audit of what it leaves behind.

One job is one session. It has parallel steps, a nested workflow with a question and an approval, a race between two
calls, a timeout against a signal, and a timer. Each process that takes it up has one of two versions of its code.
"""

import asyncio
import random
from collections import Counter

from perdure import AgentContext, ToolError, tool, workflow
from perdure.events import ApprovalDecided, Signalled, SubagentEvent, ToolFinished, ToolStarted, WaitEnded
from tests.guarantees.shop import ATTEMPTS, digest

EFFECTS = ("notify", "restock", "write_off", "award", "refund", "note")


def claim_workflow(seconds=0.0, version=None):
    """Its `deps` are a ledger. The second version adds a step, swaps two, and rewords the arguments of another."""
    is_new = random.random() < 0.5 if version is None else version == 2

    async def step(flow, name, what="", **options):
        async def act(ctx: AgentContext, what: str) -> str:
            await asyncio.sleep(seconds * random.random())
            ctx.deps.add("ran", name, ctx.idempotency_key)
            await asyncio.sleep(seconds * random.random())
            return name

        try:
            return await flow.call(tool(act, name=name, **options), what)
        except ToolError:
            return name

    @workflow
    async def warehouse(flow) -> str:
        _, answer = await asyncio.gather(step(flow, "restock"), flow.ask("Which shelf?"))
        await step(flow, "write_off", approval=True)
        return answer

    @workflow
    async def claim(flow, order: str) -> list[str]:
        if is_new:
            await step(flow, "note")
        opening = [step(flow, "look_up", repeatable=True), step(flow, "notify", "Dear" if is_new else "Hi")]
        *_, shelf = await asyncio.gather(*opening[:: -1 if is_new else 1], flow.run(warehouse))

        quotes = [asyncio.create_task(step(flow, name, repeatable=True)) for name in ("quote_a", "quote_b")]
        (first,), (second,) = await asyncio.wait(quotes, return_when=asyncio.FIRST_COMPLETED)
        second.cancel()
        await step(flow, "award", winner := first.result())
        flow.deps.add("chose", "winner", winner)

        try:
            receipt, timing = await flow.receive("paid", str, timeout=0.01), "in time"
        except TimeoutError:
            receipt, timing = await flow.receive("paid", str), "late"
        await step(flow, "refund", timing, approval=True)
        flow.deps.add("chose", "timing", timing)
        await flow.sleep(0.005)
        return [order, shelf, winner, timing, receipt]

    return claim


async def do_job(runtime, claim, order, ledger):
    """Take a job from wherever it stands to its end. What was acknowledged is never asked for again."""
    session = await runtime.session(claim, order, deps=ledger)
    if ledger.lines("sent"):
        run = await session.resume()
    else:
        run = await session.send({"order": order}, key="job")
        ledger.add("sent")
    while True:
        async for event in run:
            source = order
            while isinstance(event.data, SubagentEvent):
                source, event = event.data.session_id, event.data.event
            if event.seq is not None:
                ledger.add("saw", source, event.seq, digest(event))
        if (output := await run.output()).status not in ("paused", "waiting"):
            return output
        questions = [wait for wait in session.waits if wait.kind == "question"]
        for asked in (*session.pending, *questions):
            assert (asked.id,) not in ledger.lines("decided"), f"The decision on {asked.id} was lost"
            await (session.answer(asked.id, "B4") if asked in questions else session.approve(asked.id))
            ledger.add("decided", asked.id)
        if any(wait.kind == "signal" for wait in session.waits) and not ledger.lines("signalled"):
            await asyncio.sleep(random.choice([0, 0.012]))
            await session.signal("paid", "receipt", key="hook")
            ledger.add("signalled")
        await asyncio.sleep(0.002 * (output.status == "waiting"))
        run = await session.resume()


async def audit(runtime, order, ledger):
    """Assert the guarantees of a job that has ended, and count what happened in it."""
    (child,) = await runtime.sessions(parent=order)
    events = {}
    for session_id in (order, child.id):
        session = await runtime.open(session_id)
        events |= {(session_id, event.seq): event async for event in session.events()}
        assert (session.status, session.waits, session.pending) == ("finished", [], [])

    def entries(kind):
        return [event.data for event in events.values() if isinstance(event.data, kind)]

    for session_id, seq, seen in ledger.lines("saw"):
        event = events.get((session_id, seq))
        assert event and digest(event) == seen, f"Entry {seq} of {session_id} was delivered, and then lost"
    decided = {entry.call_id for entry in entries(ApprovalDecided)} | {entry.wait_id for entry in entries(WaitEnded)}
    assert all(one in decided for (one,) in ledger.lines("decided")), f"A decision in {order} was lost"
    assert len(entries(Signalled)) == 1, f"The signal of {order} was lost or repeated"

    chosen = set(ledger.lines("chose"))
    assert len(chosen) == 2, f"A replay of {order} took another course: {chosen}"
    result = await (await (await runtime.session(claim_workflow(), order)).resume()).result()
    assert result == [order, "B4", dict(chosen)["winner"], dict(chosen)["timing"], "receipt"]

    ran = ledger.lines("ran")
    runs, starts = Counter(call_id for _, call_id in ran), Counter(entry.call_id for entry in entries(ToolStarted))
    for name, times in Counter(name for name, _ in ran).items():
        assert times <= (1 if name in EFFECTS else ATTEMPTS), f"{name} ran {times} times for {order}"
    assert runs <= starts, f"A call of {order} ran with no record of its start"
    assert all(call_id in decided for name, call_id in ran if name in ("refund", "write_off"))
    results = [entry for entry in entries(ToolFinished) if entry.name in EFFECTS]
    for name in EFFECTS[:-1]:
        (result,) = (entry for entry in results if entry.name == name)
        assert runs[result.call_id] in {"ok": (1,), "unknown": (0, 1)}[result.outcome]

    unknown = [entry for entry in results if entry.outcome == "unknown"]
    return Counter(
        acknowledged=sum(len(set(ledger.lines(kind))) for kind in ("saw", "decided", "sent", "signalled")),
        effects=sum(name in EFFECTS for name, _ in ran),
        unknown=len(unknown),
        unknown_but_done=sum(runs[entry.call_id] for entry in unknown),
        reruns=sum(starts.values()) - len(starts),
        **{dict(chosen)["timing"]: 1},
    )
