"""What a caller asks of a session. Each request goes through the inbox, so it works from any process."""

from __future__ import annotations

import asyncio
import os
from contextlib import suppress

from perdure.engine import inbox
from perdure.engine.definition import Binding
from perdure.engine.driver import Driver
from perdure.engine.tickets import RunTicket, Ticket
from perdure.journal import entries as e
from perdure.types.errors import NotFoundError, SessionError
from perdure.types.messages import Message

_PATIENCE = 5  # seconds to wait for an owner to act on what is already safely in its inbox


def new_id() -> str:
    return os.urandom(8).hex()


async def post(driver: Driver, key: str, item: e.InboxItem) -> bool:
    driver.host.require_open()
    return await driver.host.store.post(driver.id, key, item)


def expect_run(driver: Driver, run_id: str, key: str, binding: Binding) -> RunTicket:
    """A ticket for a run. It is made before anything is posted, so that it misses no event."""
    driver.host.require_open()
    if run_id not in driver.runs:
        driver.runs[run_id] = RunTicket(run_id, key, binding)
    return driver.runs[run_id]


def _await_run(driver: Driver, ticket: RunTicket) -> None:
    """Set the driver to work for this ticket."""
    ticket.is_posted = True
    if (run := driver.log.state.active_run) and run.id == ticket.run_id and run.start <= driver.log.stored:
        ticket.flow(driver.live.context._bus)
    if not ticket.is_done:
        driver.log.inbox_has_changed = True
        driver.wake()


async def submit(driver: Driver, ticket: RunTicket, item: e.RunStarted | e.RunResumed) -> bool:
    """Post what starts the ticket's run. False if that had been done before."""
    try:
        is_new = await post(driver, ticket.key, item)
        if not is_new:
            queued = await driver.log.catch_up()
            run = driver.log.state.run
            is_unfinished = run is not None and run.id == ticket.run_id and (run.is_active or ticket.is_flowing)
            if not is_unfinished and ticket.key not in queued:
                driver.finish(ticket)
    except BaseException as error:
        if not ticket.is_posted:
            driver.finish(ticket, error if isinstance(error, Exception) else SessionError("Sending was cancelled"))
            driver.rest()
        raise
    _await_run(driver, ticket)
    return is_new


async def send(driver: Driver, binding: Binding, run_id: str, message: Message) -> RunTicket:
    ticket = expect_run(driver, run_id, e.run_key(run_id), binding)
    await submit(driver, ticket, e.RunStarted(run_id, binding.agent.name, message))
    return ticket


def carry_on(driver: Driver, run_id: str, binding: Binding) -> RunTicket:
    ticket = expect_run(driver, run_id, e.run_key(run_id), binding)
    _await_run(driver, ticket)
    return ticket


async def run_errand(driver: Driver, key: str, item: e.InboxItem, patience: float | None = _PATIENCE) -> bool:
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


async def interrupt(driver: Driver, run_id: str | None = None) -> None:
    """Abandon a run: by default the active one, or else the one that is about to start."""
    if (execution := driver.execution) and run_id in (None, execution.run_id):
        run_id = execution.run_id
        execution.interrupt()  # at once, whatever state the store is in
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
    await run_errand(driver, f"interrupt:{new_id()}", e.Interrupt(run_id))


async def decide(driver: Driver, decision: e.ApprovalDecided, wait: bool = True) -> None:
    """The first decision on a call stands. The same one again is no error; a different one is."""
    key, state = e.decision_key(decision.call_id), driver.log.state
    if any(call.id == decision.call_id for call in state.pending):
        is_idle = wait and state.run is not None and state.run.status == "paused"
        if await (run_errand(driver, key, decision) if is_idle else post(driver, key, decision)):
            return
    found = await driver.host.store.find(driver.id, key)
    if found is None or not isinstance(first := found[1], e.ApprovalDecided):
        raise NotFoundError(f"No call {decision.call_id!r} is waiting for approval in session {driver.id!r}")
    if (first.approved, first.arguments) != (decision.approved, decision.arguments):
        verdict = "denied" if not first.approved else "approved" if first.arguments is None else "approved with changes"
        raise SessionError(f"The call {decision.call_id} was already {verdict}{first.by and f' by {first.by}'}")
