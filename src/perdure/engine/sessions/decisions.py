"""Decisions, answers and signals: what a parked run is given from outside."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from perdure.engine.core.inbox import EXPIRED
from perdure.engine.core.scope import Program
from perdure.engine.sessions.background import conversation_of, holder_of
from perdure.engine.sessions.background_signals import waits_for_signal
from perdure.engine.sessions.owner import SessionOwner
from perdure.engine.sessions.requests import post, post_and_wait
from perdure.journal import entries as e
from perdure.journal.background import BackgroundTask, listed, unfinished
from perdure.tools.stored import check_schema
from perdure.types.errors import ConfigError, NotFoundError, SessionError, ToolError, describe
from perdure.types.text import require_name


def background_tasks(owner: SessionOwner) -> list[BackgroundTask]:
    now = owner.services.clock.now_ms()
    return [listed(owner.id, call, now) for call in unfinished(owner.log.state, owner.log.latest_inbox).values()]


def _pending(owner: SessionOwner) -> list[e.PendingCall]:
    state = owner.log.state
    return [
        *state.pending,
        *(one for call in unfinished(state, owner.log.latest_inbox).values() for one in call.pending),
    ]


def _waits(owner: SessionOwner) -> list[e.WaitStarted]:
    state = owner.log.state
    own = state.waits.values() if state.active_run else ()
    return [*own, *(one for call in unfinished(state, owner.log.latest_inbox).values() for one in call.waits)]


def pending(owner: SessionOwner) -> list[e.PendingCall]:
    now, calls = owner.services.clock.now_ms(), _pending(owner)
    return [call for call in calls if call.id not in owner.decided and not e.has_expired(call, now)]


def waits(owner: SessionOwner) -> list[e.Wait]:
    now = owner.services.clock.now_ms()
    found = (one.wait for one in _waits(owner) if one.wait_id not in owner.decided)
    return [wait for wait in found if wait.kind != "question" or not e.has_expired(wait, now)]


async def decide(owner: SessionOwner, decision: e.ApprovalDecided, program: Program | None) -> None:
    """The first decision on a call stands. The same one again is no error; a different one is."""
    call_id = require_name(decision.call_id, "A call's id")
    _require_outermost(owner, "calls are decided")
    await owner.log.catch_up()
    if call := next((one for one in owner.log.state.pending if one.id == call_id), None):
        if decision.arguments is not None:
            tool = program.find_tool(call) if program else None
            what = f"Those arguments do not fit {call.name}, so the call is still pending"
            schema = next(one.request.schema for one in owner.log.state.undecided if one.call.id == call_id)
            _check(tool.validate if tool else _known_check(owner, call_id, schema), decision.arguments, what)
        if await _post_in_time(owner, call, e.decision_key(call_id), decision):
            return
    found = await owner.services.store.find(owner.id, e.decision_key(call_id))
    first = found[1] if found else e.ApprovalDecided(call_id, False, reason=EXPIRED) if call else None
    if first is None and (child := await holder_of(owner, call_id, e.decision_key(call_id))):
        child.live.checks = owner.live.checks | child.live.checks
        await decide(child, decision, program)
        await _show_settled(owner, child, call_id)
        return
    if not isinstance(first, e.ApprovalDecided):
        raise NotFoundError(f"No call {call_id!r} is waiting for approval in session {owner.id!r}")
    if (first.approved, first.arguments) != (decision.approved, decision.arguments):
        if first.reason == EXPIRED:
            raise SessionError(f"The approval of the call {call_id} has expired, so it counts as denied")
        verdict = "denied" if not first.approved else "approved" if first.arguments is None else "approved with changes"
        raise SessionError(f"The call {call_id} was already {verdict}{first.by and f' by {first.by}'}")


async def answer(owner: SessionOwner, given: e.WaitEnded) -> None:
    """The first answer stands, as a decision does."""
    wait_id = require_name(given.wait_id, "A question's id")
    _require_outermost(owner, "questions are answered")
    await owner.log.catch_up()
    if wait := owner.log.state.waits.get(wait_id) if owner.log.state.active_run else None:
        if wait.kind not in ("question", "tool"):
            raise ConfigError(f"{wait_id} is a {wait.kind}, and only a question is answered; use signal() for a signal")
        _check_value(owner, wait, given.value, "That answer does not fit the question, which is still open")
        if await _post_in_time(owner, wait.wait, e.wait_key(wait_id), given):
            return
    found = await owner.services.store.find(owner.id, e.wait_key(wait_id))
    first = found[1] if found else e.WaitEnded(wait_id, "expired") if wait else None
    if first is None and (child := await holder_of(owner, wait_id, e.wait_key(wait_id))):
        await answer(child, given)
        await _show_settled(owner, child, wait_id)
        return
    if not isinstance(first, e.WaitEnded) or first.outcome == "cancelled":
        raise NotFoundError(f"No question {wait_id!r} is waiting for an answer in session {owner.id!r}")
    if first.outcome != "answered":
        raise SessionError(f"The question {wait_id} has timed out")
    if first.value != given.value:
        raise SessionError(f"The question {wait_id} was already answered{first.by and f' by {first.by}'}")


async def _show_settled(owner: SessionOwner, child: SessionOwner, item_id: str) -> None:
    """So that no process lists it any longer, even if nobody is there to carry the background call on."""
    owner.decided.add(item_id)
    if child.log.lease is None and not child.log.is_ahead_of_store:
        await child.ties.tend()


async def signal(owner: SessionOwner, sent: e.Signalled) -> None:
    """A value is checked now if a wait for it is known of, and otherwise when it is received."""
    _require_outermost(owner, "signals are sent")
    log, key = owner.log, e.signal_key(sent.key)
    try:
        _check_signal(owner, sent)
    except ConfigError:
        await log.catch_up()  # that wait may have ended since
        if await log.store.find(owner.id, key) is None:  # else it is a repeat, and was for an earlier wait
            _check_signal(owner, sent)
    await post(owner, key, replace(sent, at=owner.services.clock.now_ms()))
    if log.state.background or not (owner.is_background or (log.state.run and log.state.run.is_workflow)):
        inbox = await log.catch_up()  # after the post, so that a wait that starts now is found by one side or the other
        for call_id, call in unfinished(log.state, inbox).items():
            if waits_for_signal(call.waits, inbox):
                await conversation_of(owner).have_tended(call_id)
                return


def _check_signal(owner: SessionOwner, sent: e.Signalled) -> None:
    wait = next((one for one in _waits(owner) if (one.kind, one.name) == ("signal", sent.name)), None)
    if wait and sent.name not in owner.log.inbox.signals:
        _check_value(owner, wait, sent.value, f"That value does not fit the signal {sent.name!r}, and is not stored")


def _require_outermost(owner: SessionOwner, what: str) -> None:
    if not owner.is_outermost:  # or the two could hold different outcomes
        raise SessionError(f"A sub-agent's or a nested workflow's {what} in its parent, session {owner.info.parent!r}")


async def _post_in_time(
    owner: SessionOwner, open_one: e.PendingCall | e.Wait, key: str, item: e.ApprovalDecided | e.WaitEnded
) -> bool:
    state, now = owner.log.state, owner.services.clock.now_ms()
    if e.has_expired(open_one, now):
        return False
    # An answer that an earlier deadline must go before stays in the inbox until the run goes on.
    is_taken_at_once = state.run is not None and state.run.is_parked and all(time > now for time in state.deadlines)
    is_first = await (post_and_wait if is_taken_at_once else post)(owner, key, replace(item, at=now))
    still_open = {call.id for call in _pending(owner)} | {wait.wait_id for wait in _waits(owner)}
    owner.decided = still_open & {*owner.decided, open_one.id}
    return is_first


def _check_value(owner: SessionOwner, wait: e.WaitStarted, value: Any, what: str) -> None:
    _check(_known_check(owner, wait.wait_id, wait.schema), value, what)


def _known_check(owner: SessionOwner, id: str, schema: dict[str, Any] | None) -> Callable[[Any], object] | None:
    """The type's own, if it was asked for in this process, and otherwise one made from its stored schema."""
    return owner.live.checks.get(id, None if schema is None else lambda value: check_schema(schema, value))


def _check(check: Callable[[Any], object] | None, value: Any, what: str) -> None:
    try:
        if check is not None:
            check(value)
    except (ToolError, ValueError, TypeError) as error:
        raise ConfigError(f"{what}: {describe(error)}") from None
