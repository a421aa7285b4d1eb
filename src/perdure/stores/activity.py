"""What a commit's entries add to the list of runs and to the record of usage."""

import math
import zlib
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from perdure.journal import entries as e
from perdure.ports.operations import RunInfoStatus, UnknownCall
from perdure.ports.store import SessionInfo
from perdure.types.messages import Usage
from perdure.types.pricing import cost_of
from perdure.types.text import new_id

_MAX_TEXT = 2_000  # of an error; the journal has all of it
_CALL_ID_LENGTH = len(new_id("call"))
_MAX_TOKENS = 10**12  # of one request, so that no provider's count can overflow a sum


class Request(Struct):
    """One model request. It is recorded by the session that made it, and not again by that session's parent."""

    at_ms: int
    digest: int  # with its time and its run's id, tells an imported request from those that the store has already
    model: str
    input_tokens: int
    output_tokens: int
    cost: float | None


class RunChange(Struct):
    """A change to the session's latest run, or to a new one if `run_id` is given and is not the latest's."""

    run_id: str | None = None
    agent: str | None = None
    started_ms: int = 0  # for a new run
    status: RunInfoStatus | None = None
    changed_ms: int = 0
    error: str | None = None
    limit: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    unpriced: int = 0
    requests: list[Request] = field(default_factory=list)
    unknown: list[UnknownCall] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)  # ids of calls, which may be an earlier run's


def changes_in(session_id: str, entries: Iterable[e.Entry], head: int) -> list[RunChange]:
    """For the entries that follow number `head`."""
    changes = [RunChange()]
    call_id = session_id[-_CALL_ID_LENGTH:] if session_id.startswith("call_", -_CALL_ID_LENGTH) else ""
    for seq, entry in enumerate(entries, head + 1):
        change = changes[-1]
        match entry:
            case e.RunStarted() | e.RunResumed():
                changes.append(RunChange(entry.run_id, entry.agent or None, entry.at, "running", entry.at))
            case e.HandedOff():  # a change of its own, so that each request counts for the agent that made it
                changes.append(RunChange(agent=entry.target))
            case e.RunPaused() | e.RunWaiting():
                change.status, change.changed_ms = "paused" if type(entry) is e.RunPaused else "waiting", entry.at
            case e.RunEnded():
                change.status, change.changed_ms = entry.status, entry.at
                change.error, change.limit = entry.error and _storable(entry.error), entry.limit
            case e.ToolFinished() if e.leaves_unknown(entry):
                change.unknown.append(UnknownCall(entry.call_id, _storable(entry.name), seq))
            case e.OutcomeSettled():
                change.settled.append(entry.call_id)
            case e.BackgroundFinished(result) if e.leaves_unknown(result):
                change.unknown.append(UnknownCall(result.call_id, _storable(result.name), seq))
        for index, usage in enumerate(e.usage_of(entry)):
            is_own = not isinstance(entry, e.ToolFinished | e.BackgroundFinished)
            _spend(change, _request(usage, entry.at, (call_id, seq, index)), is_own)
    return changes[1:] if changes[0] == _NO_CHANGE else changes


_NO_CHANGE = RunChange()


def changes_since_creation(info: SessionInfo, entries: Sequence[e.Entry]) -> list[RunChange]:
    """For a whole journal. What is older than its session is a fork's inherited past, and belongs to the origin."""
    start = next((at for at, entry in enumerate(entries) if entry.at > info.created_ms), len(entries))
    for at in reversed(range(start)):  # a prompt may be written before its session is
        if type(entries[at]) is e.RunEnded:
            break
        if type(entries[at]) is e.RunStarted:
            start = at
            break
    return changes_in(info.id, entries[start:], start)


def _request(usage: Usage, at_ms: int, place: tuple[str, int, int]) -> Request:
    """`place` starts with the call that a nested session is for, since such sessions all have the same run id."""
    cost, model = cost_of([usage]), _storable(usage.model)
    counts = [min(max(count, 0), _MAX_TOKENS) for count in (usage.input_tokens, usage.output_tokens)]
    digest = zlib.crc32(f"{place} {counts} {model}".encode())
    return Request(at_ms, digest, model, counts[0], counts[1], cost if math.isfinite(cost or 0) else None)


def _spend(change: RunChange, request: Request, is_own: bool) -> None:
    change.input_tokens += request.input_tokens
    change.output_tokens += request.output_tokens
    change.cost += request.cost or 0
    change.unpriced += request.cost is None
    if is_own:
        change.requests.append(request)


def _storable(text: str) -> str:
    return text[:_MAX_TEXT].replace("\0", "\ufffd").encode(errors="replace").decode()
