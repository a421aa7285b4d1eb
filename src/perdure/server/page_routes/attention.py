"""All that needs a person, across the sessions that a caller sees."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import fastapi
from pydantic import BaseModel

from perdure.engine.core.log import PAGE, entries_of
from perdure.journal import background
from perdure.journal.entries import (
    BackgroundFinished,
    BackgroundStarted,
    Entry,
    OutcomeSettled,
    ToolFinished,
    ToolStarted,
    leaves_unknown,
)
from perdure.ports.operations import END_OF_TIME, RunInfo, RunQuery, UnknownCall
from perdure.ports.store import Query, Store
from perdure.server.access import Access, Checked
from perdure.server.callers import required_metadata
from perdure.server.describe import session_of, summary_of
from perdure.server.schemas import Session, SessionSummary
from perdure.types.errors import NotFoundError

router = fastapi.APIRouter()
MOST = 500  # of each kind that are counted
_Start = ToolStarted | BackgroundStarted


class Call(BaseModel):
    name: str
    arguments: dict[str, Any]


class Unknown(BaseModel):
    session: SessionSummary
    id: str
    name: str
    seq: int
    arguments: dict[str, Any] = {}
    at_ms: int = 0
    is_within: bool = False  # it is a sub-agent or a workflow, and the unknown outcome is that of one of its calls
    within: list[Call] = []  # those calls


class Failure(BaseModel):
    session: SessionSummary
    run: str
    error: str | None
    at: datetime
    can_retry: bool


class Attention(BaseModel):
    counts: dict[str, int] = {"paused": 0, "unknown": 0, "failed": 0}
    most: int = MOST
    paused: list[Session] = []
    unknown: list[Unknown] = []
    failed: list[Failure] = []
    unserved: dict[str, int] = {}  # how many sessions are due for each agent that no worker has


@router.get("/attention")
async def attention(
    access: Checked,
    failed_since: Annotated[int, fastapi.Query(ge=0, le=END_OF_TIME)] = 0,
    limit: Annotated[int, fastapi.Query(ge=0, le=MOST, description="Of each kind. With 0, they are only counted.")] = 0,
) -> Attention:
    if (seen := required_metadata(access.caller, "sees")) is None:
        return Attention()
    service, store = access.service, access.service.store
    paused = await store.sessions(Query("paused", seen, limit=MOST))
    unsettled = await store.runs(RunQuery(metadata=seen, unknown=True, limit=MOST))
    unknown = [(run, call) for run in unsettled for call in run.unknown][:MOST]
    failed = await store.runs(RunQuery("failed", metadata=seen, since_ms=failed_since, limit=MOST))
    found = Attention(counts={"paused": len(paused), "unknown": len(unknown), "failed": len(failed)})
    if limit and not seen:  # the queues are everybody's, so they are for those who see all
        found.unserved = {one.agent: one.due for one in await service.runtime.queues() if not one.workers}
    for info in sorted(paused, key=lambda one: one.updated_ms)[:limit]:  # the longest waiting first
        with suppress(NotFoundError):  # deleted a moment ago
            found.paused.append(await session_of(service, await service.runtime.open(info.id)))
    for run, call in unknown[:limit]:
        with suppress(NotFoundError):
            found.unknown.append(await _unknown(access, run, call))
    for run in failed[:limit]:
        with suppress(NotFoundError):
            session = await _session(access, run)
            is_latest = session.status == "failed" and all(one.session.id != session.id for one in found.failed)
            can_retry = is_latest and await _can_retry(access, session.id)
            found.failed.append(
                Failure(session=session, run=run.run_id, error=run.error, at=run.changed_at, can_retry=can_retry)
            )
    return found


async def _session(access: Access, run: RunInfo) -> SessionSummary:
    return await summary_of(access.service, await access.info(run.session_id))


async def _can_retry(access: Access, session_id: str) -> bool:
    run = (await access.open(session_id)).internal.owner.log.state.run
    return run is not None and run.can_retry


async def _unknown(access: Access, run: RunInfo, call: UnknownCall) -> Unknown:
    store = access.service.store
    found = Unknown(session=await _session(access, run), id=call.id, name=call.name, seq=call.seq)
    for last in range(call.seq, 0, -PAGE):
        for entry in reversed(await store.read(run.session_id, range(max(1, last - PAGE + 1), last + 1))):
            if (result := _unknown_result(entry)) and result.call_id == call.id and not found.at_ms:
                found.at_ms, found.is_within = entry.at, result.outcome != "unknown"
                found.within = await _calls_within(store, run.session_id, entry) if found.is_within else []
            if isinstance(entry, _Start) and entry.call_id == call.id:
                found.arguments = entry.arguments
                return found
    return found


def _unknown_result(entry: Entry) -> ToolFinished | None:
    result = entry.result if type(entry) is BackgroundFinished else entry
    return result if type(result) is ToolFinished and leaves_unknown(result) else None


async def _calls_within(store: Store, session_id: str, ending: Entry) -> list[Call]:
    """Those that a person has to check, at any depth below the call that has ended so."""
    assert isinstance(ending, ToolFinished | BackgroundFinished)
    is_background = type(ending) is BackgroundFinished
    child_id = background.session_of(session_id, ending.call_id) if is_background else f"{session_id}/{ending.call_id}"
    if (child := await store.info(child_id)) is None:
        return []
    arguments: dict[str, dict[str, Any]] = {}
    found: dict[str, list[Call]] = {}
    async for _, entry in entries_of(store, child.id, 1, child.entries):
        if isinstance(entry, _Start):
            arguments[entry.call_id] = entry.arguments
        elif type(entry) is OutcomeSettled:
            found.pop(entry.call_id, None)
        elif result := _unknown_result(entry):
            own = Call(name=result.name, arguments=arguments.get(result.call_id, {}))
            found[result.call_id] = await _calls_within(store, child.id, entry) or [own]
    return [call for calls in found.values() for call in calls]
