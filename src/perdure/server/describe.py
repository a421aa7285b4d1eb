"""Sessions and runs as the REST routes show them."""

import asyncio
from contextlib import aclosing, suppress

from msgspec.structs import asdict

from perdure.events import to_json
from perdure.journal.background import listed, unfinished
from perdure.journal.entries import (
    Ending,
    Entry,
    RunEnded,
    RunStarted,
    SessionStatus,
    Steered,
    StepStarted,
    ToolFinished,
    WaitEnded,
    run_key,
)
from perdure.journal.records import Record, read_records
from perdure.journal.report import Report
from perdure.ports.store import SessionInfo, no_such_session
from perdure.server import schemas
from perdure.server.service import Service
from perdure.server.work import AnySession
from perdure.types.errors import NotFoundError
from perdure.types.text import require_name
from perdure.types.time import to_datetime


async def summary_of(service: Service, info: SessionInfo) -> schemas.SessionSummary:
    digest = await service.digests.of(info)
    return schemas.SessionSummary(**asdict(info), title=digest.title, cost=digest.cost)


async def session_of(service: Service, session: AnySession) -> schemas.Session:
    summary = await summary_of(service, await _info(service, session))
    queued = [_queued(item) for item in await service.work.queued(session.id)]
    await session.refresh()
    summary.status = _status(session)
    shown = schemas.Session(**dict(summary), pending=_pending(session), queued=queued, waits=waits_of(session))
    shown.background = background_of(session)
    return shown


async def run_of(service: Service, session: AnySession, run_id: str, wait: float = 0) -> schemas.Run:
    """The run as it stands once it has ended or parked, or else after `wait` seconds."""
    head = (await _info(service, session)).entries if wait else 0
    run = await _read_run(service, session, run_id)
    if not wait or run.status not in ("queued", "running"):
        return run
    with suppress(TimeoutError):
        async with asyncio.timeout(wait), aclosing(session.events(head, follow=True)) as events:
            async for event in events:
                if isinstance(event.data, RunStarted) and event.data.run_id == run_id:
                    run.status = "running"  # all that can be said if the server stops first
                if isinstance(event.data, Ending) and event.data.run_id == run_id:
                    break
    return run if service.is_stopping else await _read_run(service, session, run_id)


async def _read_run(service: Service, session: AnySession, run_id: str) -> schemas.Run:
    found = await service.store.find(session.id, run_key(require_name(run_id, "A run's id")))
    if found is None:
        raise NotFoundError(f"There is no run {run_id!r} in session {session.id!r}")
    run = schemas.Run(id=run_id, session=session.id, status="queued")
    if (first := found[0]) is None:
        return run
    report, is_last, numbered = Report(), True, list[tuple[int, Entry]]()
    async with aclosing(session.events(first - 1)) as events:
        async for event in events:
            if isinstance(event.data, RunStarted) and event.seq != first:
                is_last = False
                break
            report.add(event.data)
            if report.is_workflow:
                numbered.append((event.seq or 0, event.data))
            if isinstance(event.data, ToolFinished):
                run.tools.append(schemas.ToolResult(**to_json(event)["data"]))
            if event.event_type in ("run_started", "run_resumed", "run_paused", "run_ended"):
                run.status = event.data.status if isinstance(event.data, RunEnded) else "running"
    output = report.output(None)
    run.steps = [_step(record) for record in read_records(numbered)]
    if run.status == "running":
        if is_last and (status := _status(session)) in ("running", "paused", "waiting"):
            run.status, run.pending, run.waits = status, _pending(session), waits_of(session)
    elif run.status == "failed":
        run.error = output.content.value
    else:
        run.output = output.content.to_json()
    if tokens := output.token_usage:
        run.input_tokens, run.output_tokens = tokens.prompt_tokens, tokens.completion_tokens
    return run


async def _info(service: Service, session: AnySession) -> SessionInfo:
    if (info := await service.store.info(session.id)) is None:
        raise no_such_session(session.id)
    return info


def _status(session: AnySession) -> SessionStatus:
    """A parked run whose signal, answer or time has come is about to go on, so a client has reason to wait for it."""
    log, status = session.internal.owner.log, session.status
    if status == "paused":
        is_asking = any(wait.kind in ("question", "tool") for wait in session.waits)
        return status if session.pending or is_asking else "running"
    return "running" if status == "waiting" and log.due and log.due.has_come(log.clock.now_ms()) else status


def _queued(item: RunStarted | Steered) -> schemas.Queued:
    if isinstance(item, Steered):
        return schemas.Queued(run=None, text=item.message.text)
    start = None if item.not_before is None else to_datetime(item.not_before)
    return schemas.Queued(run=item.run_id, text=item.message.text, not_before=start)


def background_of(session: AnySession) -> list[schemas.BackgroundTask]:
    """Each with those of the session's pending calls and waits that are its own."""
    log, found = session.internal.owner.log, []
    every_call, every_wait = _pending(session), waits_of(session)
    for call in unfinished(log.state, log.latest_inbox).values():
        own = {one.id for one in call.pending} | {one.wait_id for one in call.waits}
        pending, waits = [one for one in every_call if one.id in own], [one for one in every_wait if one.id in own]
        task = listed(session.id, call, log.clock.now_ms())
        found.append(schemas.BackgroundTask(**asdict(task), pending=pending, waits=waits))
    return found


def _step(record: Record) -> schemas.Step:
    opening, ending = record.opening, record.ending
    step = schemas.Step(id=record.id, kind=opening.kind, name=opening.name, started_at=to_datetime(opening.at))
    if isinstance(opening, StepStarted):
        step.arguments = opening.arguments
    if isinstance(ending, ToolFinished | WaitEnded):
        step.outcome, step.value, step.ended_at = ending.outcome, ending.value, to_datetime(ending.at)
    elif ending is not None:  # it read the time
        step.outcome, step.value, step.ended_at = "ok", step.started_at, step.started_at
    return step


def waits_of(session: AnySession) -> list[schemas.Wait]:
    return [schemas.Wait(**asdict(wait)) for wait in session.waits]


def _pending(session: AnySession) -> list[schemas.PendingCall]:
    return [schemas.PendingCall(**asdict(call)) for call in session.pending]
