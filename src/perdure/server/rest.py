"""Sessions, runs, decisions and events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response

from perdure.events import to_json
from perdure.journal import background
from perdure.journal.entries import SessionStatus
from perdure.server import schemas, sse
from perdure.server.access import Checked
from perdure.server.describe import run_of, session_of, summary_of
from perdure.server.errors import Refusal
from perdure.server.operations import parse_filter
from perdure.server.schemas import IdempotencyKey, InPath
from perdure.server.work import AnySession
from perdure.types.errors import NotFoundError, SessionError

router = APIRouter(prefix="/sessions", tags=["sessions"])
Wait = Annotated[float, Query(ge=0, le=600, description="Seconds to wait for the run to end or park.")]
_LAST_SEQ = 2**53


@router.post("", status_code=201)
async def create_session(
    access: Checked, body: schemas.NewSession | None = None, key: IdempotencyKey = None
) -> schemas.Session:
    body = body or schemas.NewSession()
    agent = access.service.agent(body.agent)
    session = await access.create(agent, access.id_for(("session", agent.name), key), body.metadata)
    return await session_of(access.service, session)


@router.get("")
async def list_sessions(
    access: Checked,
    status: SessionStatus | None = None,
    agent: str | None = None,
    metadata: Annotated[str, Query(description="A JSON object: each key must have this value.")] = "{}",
    parent: Annotated[str | None, Query(description="List this session's sub-agents and steps.")] = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> schemas.SessionPage:
    """Newest first."""
    found = await access.page(status, agent, parse_filter(metadata), parent, after, limit + 1)
    page = schemas.SessionPage(sessions=[], next=found[limit - 1].id if len(found) > limit else None)
    for info in found[:limit]:
        with suppress(NotFoundError):  # deleted a moment ago
            page.sessions.append(await summary_of(access.service, info))
    return page


@router.get("/{session}")
async def read_session(access: Checked, session: InPath) -> schemas.Session:
    return await session_of(access.service, await access.open(session))


@router.delete("/{session}", status_code=204)
async def delete_session(access: Checked, session: InPath) -> None:
    """With its sub-agents and media. A running one must be interrupted first."""
    await access.service.runtime.delete((await access.info(session, "changes")).id)


@router.post("/{session}/fork", status_code=201)
async def fork_session(access: Checked, session: InPath, body: schemas.Fork | None = None) -> schemas.Session:
    """A new session with this one's metadata and history."""
    source = await access.open(session, "changes")
    return await session_of(access.service, await source.fork(body.turn if body else None, id=access.id_for((), None)))


@router.post("/{session}/runs", status_code=202)
async def send(
    access: Checked, session: InPath, body: schemas.Prompt, key: IdempotencyKey = None, wait: Wait = 0
) -> schemas.Run:
    """Queue a prompt, or a workflow's arguments. It is stored by the time of the answer. A key is the run's id."""
    opened = await access.open(session, "changes")
    if wait:
        access.service.require_room_to_wait()
    run = await access.service.work.send(opened, body.to_input(), key)
    return await run_of(access.service, opened, run.id, wait)


@router.get("/{session}/runs/{run}")
async def read_run(access: Checked, session: InPath, run: InPath, wait: Wait = 0) -> schemas.Run:
    opened = await access.open(session)
    if wait:
        access.service.require_room_to_wait()
    return await run_of(access.service, opened, run, wait)


@router.delete("/{session}/runs/{run}", status_code=204)
async def withdraw(access: Checked, session: InPath, run: InPath) -> None:
    """Take back a prompt that is still queued."""
    opened = await access.open(session, "changes")
    if not await opened.withdraw(run):
        await run_of(access.service, opened, run)
        raise SessionError(f"The run {run!r} has started, so it cannot be taken back; interrupt it")


@router.post("/{session}/steer")
async def steer(access: Checked, session: InPath, body: schemas.Prompt, key: IdempotencyKey = None) -> schemas.Session:
    """Add a message, which the model reads at the next turn boundary."""
    opened = await access.open(session, "changes")
    await access.service.work.steer(opened, body.to_input(), key)
    return await session_of(access.service, opened)


@router.delete("/{session}/background/{call}")
async def cancel_background(access: Checked, session: InPath, call: InPath) -> schemas.Session:
    """Cancel a call that is going on in the background. One that has ended is left as it is."""
    opened = await access.open(session, "changes")
    if not await opened.cancel(call) and await access.info_if_seen(background.session_of(opened.id, call)) is None:
        raise NotFoundError(f"There is no background call {call!r} in session {opened.id!r}")
    return await session_of(access.service, opened)


@router.post("/{session}/interrupt")
async def interrupt(access: Checked, session: InPath) -> schemas.Session:
    """Abandon the active run or, if there is none, all background calls. Queued prompts are still served."""
    opened = await access.open(session, "changes")
    await opened.interrupt()
    await access.service.work.carry_on(opened)
    return await session_of(access.service, opened)


@router.post("/{session}/resume")
async def resume(access: Checked, session: InPath) -> schemas.Session:
    """Try a failed run again from its last good entry, or carry on one that nothing is working on."""
    opened = await access.open(session, "changes")
    await access.service.work.retry(opened)
    return await session_of(access.service, opened)


@router.post("/{session}/calls/{call}/approve")
async def approve(
    access: Checked, session: InPath, call: InPath, body: schemas.Approval | None = None
) -> schemas.Session:
    """Let a pending call run, and carry the run on. The caller is recorded as the decider."""
    opened = await access.open(session, "approves")
    await access.service.work.approve(opened, call, body.arguments if body else None, access.caller.name)
    await access.service.work.carry_on(opened)
    return await session_of(access.service, opened)


@router.post("/{session}/calls/{call}/deny")
async def deny(access: Checked, session: InPath, call: InPath, body: schemas.Denial | None = None) -> schemas.Session:
    """Refuse a pending call, and carry the run on. The caller is recorded as the decider."""
    opened = await access.open(session, "approves")
    await opened.deny(call, body.reason if body else "", by=access.caller.name)
    await access.service.work.carry_on(opened)
    return await session_of(access.service, opened)


@router.get("/{session}/events", response_class=Response, responses=sse.DOCUMENTED)
async def events(
    access: Checked,
    session: InPath,
    after: Annotated[int, Query(ge=0, le=_LAST_SEQ, description="The `seq` of the last event that you have.")] = 0,
    last_event_id: Annotated[
        int | None, Header(alias="Last-Event-ID", ge=0, le=_LAST_SEQ, description="Overrides `after`.")
    ] = None,
    follow: Annotated[bool, Query(description="False ends the stream after the stored events.")] = True,
) -> Response:
    """The stored events, each with its `seq` as its id, and then all events as they happen."""
    opened = await access.open(session)
    access.service.require_room_to_wait()
    frames = _frames(opened, after if last_event_id is None else last_event_id, follow)
    return sse.EventStream(access.service, frames, _error_frame)


async def _frames(session: AnySession, after: int, follow: bool) -> AsyncGenerator[bytes, None]:
    yield b"retry: 1000\n\n"
    async with aclosing(session.events(after, follow=follow)) as stream:
        async for event in stream:
            yield sse.frame(to_json(event), event.seq)


def _error_frame(refusal: Refusal) -> bytes:
    return b"event: error\n" + sse.frame(refusal.body)
