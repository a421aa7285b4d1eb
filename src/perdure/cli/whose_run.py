"""Which agent or workflow a session's next run needs, so that no command takes a run over by accident."""

from typing import Any

from perdure import Run, Runtime, Session, SessionError
from perdure.engine.sessions import requests
from perdure.journal.entries import OutcomeSettled, ToolFinished, leaves_unknown
from perdure.session import resume_next


async def needed_by(session: Session[Any, Any]) -> str | None:
    """The name that the unfinished, queued or failed run records. None if there is no such run."""
    try:
        found = await requests.run_to_resume(await session.internal.here())
    except SessionError:  # it has had no run
        return None
    return None if found.is_workflow is None else found.program


async def other_than_ours(session: Session[Any, Any]) -> str | None:
    """That name, unless the session was opened with an agent that answers to it."""
    name = await needed_by(session)
    return None if name in session.internal.bound.program.names else name


async def outermost(runtime: Runtime, session: Session[Any, Any]) -> Session[Any, Any]:
    """The session itself, or the one that it is a part of, which is where its run is decided and carried on."""
    while (parent := session.info.parent) is not None:
        session = await runtime.open(parent)
    return session


def answered_run(session: Session[Any, Any]) -> str | None:
    """The id of its last run, if that has finished, or has failed for good because a guard denied its prompt."""
    run = session.internal.owner.log.state.run
    return run.id if run and session.status in ("finished", "failed") and not run.can_retry else None


async def step_to_settle(session: Session[Any, Any]) -> str | None:
    """The id of a step of its last run whose outcome is unknown. Resuming a workflow does not get past that."""
    run = session.internal.owner.log.state.run
    if run is None or not run.is_workflow:
        return None
    entries = [event.data async for event in session.events(run.start)]
    settled = {one.call_id for one in entries if type(one) is OutcomeSettled}
    unknown = [one.call_id for one in entries if type(one) is ToolFinished and leaves_unknown(one)]
    return next((one for one in reversed(unknown) if one not in settled), None)


def is_due(session: Session[Any, Any]) -> bool:
    """Whether its next run could go on now."""
    owner = session.internal.owner
    return (due := owner.log.due) is not None and due.has_come(owner.services.clock.now_ms())


def may_be_woken_after(session: Session[Any, Any], seq: int) -> bool:
    """Whether a background call may have woken a run since that entry. It does not ask the store."""
    log = session.internal.owner.log
    return log.state.has_background or log.stored > seq


def watch(session: Session[Any, Any], run_id: str) -> Run[Any]:
    """A run that someone else runs, or that has ended."""
    return Run(session.internal.hosts, session.id, run_id, session.internal.bound)


async def carry_on(session: Session[Any, Any]) -> Run[Any]:
    """As `session.resume()`, except that another agent's run is only followed, and never taken over."""
    return await resume_next(session.internal, takes_over=False)
