"""Asking the caller's `approve` function, so that a run need not pause."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from perdure.hooks import Allow, Ask, Deny, Rewrite
from perdure.journal.entries import ApprovalDecided, PendingCall, decision_key
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError
from perdure.types.lifecycle import AgentState
from perdure.types.text import clean, clean_json
from perdure.types.wire import require_json

if TYPE_CHECKING:
    from perdure.engine.execution import Execution

_BY = "approve callback"


async def ask_approver(execution: Execution, pending: list[PendingCall]) -> bool:
    """Get one decision into the inbox, where it competes with any other, and say whether there was one.

    A repeat of a call with an unknown outcome is never put to a function, which might say yes to everything.
    """
    if execution.approve is None:
        return False
    for call in pending:
        if call.is_repeat or call.id in execution.undecided:
            continue
        execution.clock.stop()
        execution.live.move_to(AgentState.PAUSED)
        try:
            decision = decision_of(call, await call_user(execution.approve, copy.deepcopy(call)))
        finally:
            execution.live.move_to(AgentState.EXECUTING)
        if decision is not None:
            await execution.log.store.post(execution.driver.id, decision_key(call.id), decision)
            execution.log.inbox_has_changed = True
        else:
            execution.undecided.add(call.id)
        execution.clock.start()
        return True
    return False


def decision_of(call: PendingCall, verdict: object) -> ApprovalDecided | None:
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
