"""Calls that go on in the background, as the conversation that started them knows them."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from perdure.journal import entries as e
from perdure.journal.due import Inbox
from perdure.journal.transcript import BackgroundCall, Transcript
from perdure.types.time import to_datetime

_INFIX = "/background:"


class BackgroundTask(Struct, frozen=True):
    """A call that goes on in the background."""

    id: str
    name: str
    arguments: dict[str, Any]
    status: Literal["running", "paused", "waiting"]  # paused for a person, or waiting for a timer or a signal
    started_at: datetime
    session_id: str  # of its own journal


def session_of(parent: str, call_id: str) -> str:
    return f"{parent}{_INFIX}{call_id}"


def is_background(session_id: str, parent: str | None) -> bool:
    return parent is not None and session_id.startswith(session_of(parent, ""))


def origin_of(session_id: str) -> tuple[str, str]:
    """The session and the call that a background session works for."""
    parent, _, call_id = session_id.rpartition(_INFIX)
    return parent, call_id


def unfinished(state: Transcript, inbox: Inbox) -> dict[str, BackgroundCall]:
    """By call id. What they have reported counts even while it is in the inbox."""
    calls = dict(state.background)
    for item in inbox.items.values() if calls else ():
        if type(item) is e.BackgroundFinished:
            calls.pop(item.call_id, None)
        elif type(item) is e.BackgroundWaiting and (call := calls.get(item.call_id)) and item.as_of > call.as_of:
            calls[item.call_id] = replace(call, as_of=item.as_of, pending=item.pending, waits=item.waits)
    return calls


def listed(session_id: str, call: BackgroundCall, now: int) -> BackgroundTask:
    start, needs_person = call.start, call.pending or any(wait.kind == "question" for wait in call.waits)
    has_news = any(wait.wait_id in call.signalled or e.has_expired(wait.wait, now) for wait in call.waits)
    if has_news or any(e.has_expired(one, now) for one in call.pending):
        needs_person, call = False, replace(call, waits=())
    return BackgroundTask(
        start.call_id,
        start.name,
        start.arguments,
        "paused" if needs_person else "waiting" if call.waits else "running",
        to_datetime(start.at),
        session_of(session_id, start.call_id),
    )


def cut_off(start: e.BackgroundStarted, why: str) -> e.BackgroundFinished:
    """For a session that will never hear the outcome."""
    result = e.ToolFinished(start.call_id, start.name, f"Its outcome will not arrive here: {why}.", "error")
    return e.BackgroundFinished(result, start.agent, wakes=False)
