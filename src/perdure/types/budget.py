"""`Budget`: a cap on what a group of sessions may spend in a day, a week or a month."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from perdure.types.errors import ConfigError
from perdure.types.settings import require_number
from perdure.types.text import require_name

Amount = float | Callable[[Any], float | Awaitable[float | None] | None] | None


@dataclass(frozen=True)
class Budget:
    """Sessions with the same value for a metadata key share it. A session without the key is not held to it.

    Args:
        key: The metadata key, such as "tenant".
        dollars: The amount, or a function from the key's value to the amount, or to None for no cap.
        tokens: The same in tokens, input and output together.
        per: The calendar period, in UTC. A week starts on Monday.
    """

    key: str
    _: KW_ONLY
    dollars: Amount = None
    tokens: Amount = None
    per: Literal["day", "week", "month"] = "month"

    def __post_init__(self) -> None:
        require_name(self.key, "A budget's key")
        if self.dollars is None and self.tokens is None:
            raise ConfigError(f"Give the budget an amount, such as Budget({self.key!r}, dollars=50) or tokens=")
        for name, amount in (("dollars", self.dollars), ("tokens", self.tokens)):
            if not callable(amount):
                require_number(name, amount, inclusive=True)
        if self.per not in ("day", "week", "month"):
            raise ConfigError(f'per must be "day", "week" or "month", not {self.per!r}')


def checked_budgets(budgets: object) -> tuple[Budget, ...]:
    if not (isinstance(budgets, list | tuple) and all(isinstance(one, Budget) for one in budgets)):
        raise ConfigError('budgets takes a list such as [Budget("tenant", dollars=50, per="month")]')
    return tuple(budgets)


def period_start(budget: Budget, now: datetime) -> datetime:
    days = {"day": 0, "week": now.weekday(), "month": now.day - 1}[budget.per]
    return now.replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=days)
