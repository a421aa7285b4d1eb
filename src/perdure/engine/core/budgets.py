"""A runtime's budgets. The store sums what has been spent, so they hold across processes and restarts."""

from collections.abc import Sequence
from typing import Any

from perdure.engine.core.scope import RunScope
from perdure.journal.transcript import Transcript
from perdure.ports.operations import UsageQuery, UsageRow
from perdure.tools.threads import call_user
from perdure.types.budget import Amount, Budget, period_start
from perdure.types.errors import ConfigError, LimitError
from perdure.types.messages import Usage
from perdure.types.pricing import cost_of
from perdure.types.settings import require_number
from perdure.types.time import time_ms, to_datetime

BUDGET = "budget"


def is_out_of_budget(state: Transcript) -> bool:
    return state.run is not None and state.run.status == "failed" and state.run.limit == BUDGET


async def check_budgets(scope: RunScope, model: str) -> None:
    """Before a request to `model`. Raises `LimitError`."""
    services = scope.services
    if not services.budgets or (info := await services.store.info(scope.root.conversation_id)) is None:
        return
    now = to_datetime(services.clock.now_ms())
    for budget in services.budgets:
        if budget.key not in info.metadata:
            continue
        group = info.metadata[budget.key]
        dollars, tokens = await _amount("dollars", budget.dollars, group), await _amount("tokens", budget.tokens, group)
        if dollars is not None or tokens is not None:
            since = time_ms("now", period_start(budget, now))
            rows = await services.store.usage(UsageQuery("model", {budget.key: group}, since))
            _check(budget, f"{budget.key}={group!r:.80}", dollars, tokens, rows, model)


async def _amount(name: str, amount: Amount, group: Any) -> float | None:
    value: float | None = await call_user(amount, group) if callable(amount) else amount
    require_number(f"A budget's {name}", value, inclusive=True)
    return value


def _check(
    budget: Budget, who: str, dollars: float | None, tokens: float | None, rows: Sequence[UsageRow], model: str
) -> None:
    remedy = f"Raise it, or wait for the next {budget.per}, and resume to go on."
    if tokens is not None and (used := sum(row.input_tokens + row.output_tokens for row in rows)) >= tokens:
        raise LimitError(
            f"{who} has reached its budget of {tokens:,.0f} tokens a {budget.per}, having used {used:,}. {remedy}",
            BUDGET,
        )
    if dollars is None:
        return
    if (spent := round(sum(row.known_cost for row in rows), 10)) >= dollars:
        raise LimitError(
            f"{who} has reached its budget of ${dollars:g} a {budget.per}, having spent ${spent:.4f}. {remedy}", BUDGET
        )
    # Only a reply shows that a model has no price, since some servers give the cost themselves.
    is_unpriced = any(row.group == model and row.cost is None and not row.known_cost for row in rows)
    if is_unpriced and cost_of([Usage(1, 1, model=model)]) is None:
        raise ConfigError(
            f"The budget of {who} cannot be kept in dollars, since the price of {model} is unknown. "
            "Give the budget in tokens."
        )
