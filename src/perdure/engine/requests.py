"""What a caller asks of a session. Each request goes through the inbox, so it works from any process."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from perdure.engine import inbox
from perdure.engine.definition import Binding
from perdure.engine.driver import Driver
from perdure.engine.execution import current
from perdure.engine.tickets import RunTicket, Ticket
from perdure.journal import entries as e
from perdure.ports.store import Query
from perdure.types.errors import AgentError, NotFoundError, SessionError
from perdure.types.messages import Message
from perdure.types.text import require_name

_PATIENCE = 5  # seconds to wait for an owner to act on what is already safely in its inbox


def new_id() -> str:
    return os.urandom(8).hex()


def run_id_for(key: str | None) -> str:
    return new_id() if key is None else require_name(key, "A key")


async def post(driver: Driver, key: str, item: e.InboxItem) -> bool:
    driver.host.require_open()
    return await driver.host.store.post(driver.id, key, item)


def expect_run(driver: Driver, run_id: str, binding: Binding) -> RunTicket:
    """A ticket for a run. It is made before anything is posted, so that it misses no event."""
    driver.host.require_open()
    if run_id not in driver.runs:
        driver.runs[run_id] = RunTicket(run_id, e.run_key(run_id), binding)
    return driver.runs[run_id]


def carry_on(driver: Driver, ticket: RunTicket) -> None:
    """Set the driver to work for this ticket."""
    ticket.is_posted = True
    if (run := driver.log.state.active_run) and run.id == ticket.run_id and run.start <= driver.log.stored:
        driver.let_flow(ticket)
    if not ticket.is_done:
        driver.log.inbox_has_changed = True
        driver.wake()


async def _finish_if_over(driver: Driver, ticket: RunTicket) -> None:
    queued = await driver.log.catch_up()
    run = driver.log.state.run
    is_unfinished = run is not None and run.id == ticket.run_id and (run.is_active or ticket.is_flowing)
    if not (is_unfinished or ticket.key in queued or driver.may_be_storing(ticket.run_id)):
        driver.finish(ticket)


async def join(driver: Driver, sent: RunTicket) -> RunTicket:
    """A ticket in this event loop for a run that was sent from another."""
    ticket = expect_run(driver, sent.run_id, sent.binding)
    if not ticket.is_posted:
        ticket.key = sent.key
        await _finish_if_over(driver, ticket)
        carry_on(driver, ticket)
    return ticket


async def _submit(driver: Driver, ticket: RunTicket, item: e.RunStarted | e.RunResumed) -> bool:
    """Post what starts the ticket's run. False if that had been done before."""
    try:
        is_new = await post(driver, ticket.key, item)
        if not is_new:
            await _finish_if_over(driver, ticket)
    except BaseException as error:
        if not ticket.is_posted:
            driver.finish(ticket, error if isinstance(error, Exception) else SessionError("Sending was cancelled"))
            driver.rest()
        raise
    carry_on(driver, ticket)
    return is_new


async def send(driver: Driver, ticket: RunTicket, message: Message, *, retry: bool = False) -> bool:
    """Start the ticket's run, or join it. With `retry`, one that failed or was cancelled is carried on."""
    if retry and (run := driver.log.state.run) and run.id == ticket.run_id and run.can_retry:
        await try_again(driver, ticket)
        return False
    return await _submit(driver, ticket, e.RunStarted(ticket.run_id, ticket.binding.agent.name, message))


async def try_again(driver: Driver, ticket: RunTicket) -> None:
    if not ticket.is_posted:
        ticket.key = f"retry:{new_id()}"
        await _submit(driver, ticket, e.RunResumed(ticket.run_id))


async def run_errand(driver: Driver, key: str, item: e.InboxItem, patience: float = _PATIENCE) -> bool:
    """Post an item and wait until the session's owner, perhaps this process, has dealt with it."""
    driver.errands.append(ticket := Ticket(key))
    try:
        if is_new := await post(driver, key, item):
            ticket.is_posted = driver.log.inbox_has_changed = True
            driver.wake()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await ticket.wait()
        return is_new
    finally:
        driver.finish(ticket)
        driver.rest()


async def interrupt(driver: Driver, run_id: str | None = None, cause: e.Cause | None = None) -> None:
    """Abandon a run: by default the active one, or else the one that is about to start."""
    if driver.compacting and run_id is None:
        driver.compacting.interrupt()
    if (execution := driver.execution) and run_id in (None, execution.run_id):
        run_id = execution.run_id
        execution.interrupt(cause)  # at once, whatever state the store is in
        if driver.host.is_closing:
            return
    elif run_id is None:
        prompt = inbox.next_prompt(await driver.log.catch_up())
        if run := driver.log.state.active_run:
            run_id = run.id
        elif prompt:
            run_id = prompt.run_id
        else:
            return
    await run_errand(driver, f"interrupt:{new_id()}", e.Interrupt(run_id, cause))


def step_id(driver: Driver, key: str) -> str:
    return f"{driver.id}/step:{key}"


async def interrupt_other_steps(driver: Driver) -> None:
    """Those of the session's steps that are under way, but not in this process."""
    ours, host = {step.id for step in driver.steps}, driver.host
    if host.is_closing:
        return
    unfinished = await host.store.sessions(Query(parent=driver.id, unfinished=True, limit=2**31 - 1))
    ids = [info.id for info in unfinished if info.id.startswith(step_id(driver, "")) and info.id not in ours]
    await asyncio.gather(*map(interrupt, [await host.open(one) for one in ids]))


async def withdraw(driver: Driver, run_id: str) -> bool:
    """Take back a prompt whose run has not started."""
    if is_withdrawn := await driver.host.store.withdraw(driver.id, e.run_key(run_id)):
        if ticket := driver.runs.get(run_id):
            driver.finish(ticket)
        driver.rest()
    return is_withdrawn


async def stop(driver: Driver, run_id: str, cause: e.Cause | None = None) -> None:
    """End one run, whether it has started or not."""
    is_running_here = driver.execution is not None and driver.execution.run_id == run_id
    if is_running_here or not await withdraw(driver, run_id):
        await interrupt(driver, run_id, cause)


@asynccontextmanager
async def attended(driver: Driver, ticket: RunTicket) -> AsyncIterator[None]:
    """For a run that lasts only as long as some caller waits for it."""
    ticket.attendants += 1
    try:
        yield
    finally:
        ticket.attendants -= 1
        if not (ticket.is_done or ticket.attendants or driver.host.is_closing):
            with suppress(AgentError):
                await stop(driver, ticket.run_id, "cancellation")
                driver.finish(ticket, SessionError("The run's caller has gone"))


async def decide(driver: Driver, decision: e.ApprovalDecided) -> None:
    """The first decision on a call stands. The same one again is no error; a different one is."""
    if (parent := driver.info.parent) is not None:  # or the two could hold different decisions
        raise SessionError(f"A sub-agent's calls are decided in its parent, session {parent!r}")
    await driver.log.catch_up()
    key, state = e.decision_key(require_name(decision.call_id, "A call's id")), driver.log.state
    if any(call.id == decision.call_id for call in state.pending):
        is_idle = state.run is not None and state.run.status == "paused"
        is_first = await (run_errand(driver, key, decision) if is_idle else post(driver, key, decision))
        driver.decided = {call.id for call in state.pending if call.id in (*driver.decided, decision.call_id)}
        if is_first:
            return
    found = await driver.host.store.find(driver.id, key)
    if found is None or not isinstance(first := found[1], e.ApprovalDecided):
        raise NotFoundError(f"No call {decision.call_id!r} is waiting for approval in session {driver.id!r}")
    if (first.approved, first.arguments) != (decision.approved, decision.arguments):
        verdict = "denied" if not first.approved else "approved" if first.arguments is None else "approved with changes"
        raise SessionError(f"The call {decision.call_id} was already {verdict}{first.by and f' by {first.by}'}")


async def edit(driver: Driver, entry: e.Edited) -> None:
    """During a run this does not wait for the turn boundary, which may be hours off or may wait on the caller."""
    patience = 0 if driver.execution else 1 if driver.log.state.status == "running" else _PATIENCE
    await run_errand(driver, f"edit:{new_id()}", entry, patience)


async def compact(driver: Driver) -> None:
    driver.host.require_open()
    driver.compaction = ticket = driver.compaction or Ticket("")
    driver.wake()
    if (execution := current.get()) is None or execution is not driver.execution:  # else the boundary waits on us
        await ticket.wait()
