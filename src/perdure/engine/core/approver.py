"""Asking a caller's `approve` function, so that a run need not pause."""

import copy

from perdure.engine.core.log import Log
from perdure.hooks import Allow, Approver, Ask, Deny, Rewrite
from perdure.journal.entries import ApprovalDecided, PendingCall, decision_key, has_expired
from perdure.journal.transcript import Transcript
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError
from perdure.types.text import clean, clean_json
from perdure.types.wire import require_json

_BY = "approve callback"


class ApproverExit(BaseException):
    """Carries a `SystemExit` to the caller whose function raised it, past the event loop, which would end."""


def unasked(state: Transcript, asked: set[str]) -> list[PendingCall]:
    """A repeat of a call with an unknown outcome is never put to a function, which might say yes to everything."""
    return [call for call in state.pending if not call.is_repeat and call.id not in asked]


async def ask(approve: Approver, log: Log, call: PendingCall, asked: set[str]) -> None:
    """Its decision goes into the inbox, where it competes with any other. One that comes too late is dropped."""
    try:
        decision = _decision_of(call, await call_user(approve, copy.deepcopy(call)))
    except SystemExit as error:
        raise ApproverExit from error
    if decision is not None and not has_expired(call, log.clock.now_ms()):
        await log.post(decision_key(call.id), decision)
    asked.add(call.id)


def _decision_of(call: PendingCall, verdict: object) -> ApprovalDecided | None:
    match verdict:
        case True | Allow():
            return ApprovalDecided(call.id, True, _BY)
        case False:
            return ApprovalDecided(call.id, False, _BY)
        case Deny(reason):
            return ApprovalDecided(call.id, False, _BY, clean(reason))
        case Rewrite(arguments):
            require_json(arguments, "The changed arguments")
            return ApprovalDecided(call.id, True, _BY, arguments=clean_json(arguments))
        case None | Ask():
            return None
    raise ConfigError(f"approve must return True, False, Deny, Rewrite or None, not {type(verdict).__name__}")
