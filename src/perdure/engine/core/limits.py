"""Limits. A sub-agent or a nested workflow spends from its own budget and from those of all its ancestors."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from perdure.engine.core.abandon import child_of
from perdure.engine.core.log import Log
from perdure.journal.transcript import RunState
from perdure.types.errors import ConfigError, LimitError
from perdure.types.messages import Usage
from perdure.types.settings import Limits


def limit_reached(name: str, value: float, detail: str = "") -> LimitError:
    return LimitError(f"The run reached its limit {name}={value}{detail}. Raise it and resume to go on.", name)


class Family:
    """A session, and those behind its calls that have no result yet."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.children: dict[str, Family] = {}  # by call id

    async def load(self) -> None:
        """Find the children that an earlier stretch has left."""
        log = self.log
        for call in list(log.state.calls.values()):
            if call.part.id not in self.children and (info := await child_of(log.store, log.session_id, call)):
                self.children[call.part.id] = child = Family(Log(log.store, info.id, log.clock))
                await child.log.load(info.entries)
                await child.load()

    def runs(self) -> Iterator[RunState]:
        if self.log.state.run is not None:
            yield self.log.state.run
        for child in self.children.values():
            yield from child.runs()


class Budget:
    def __init__(self, limits: Limits, family: Family, parent: Budget | None) -> None:
        self.limits, self.family = limits, family
        self.has_own = (limits.max_tokens, limits.max_tool_calls, limits.max_cost) != (None, None, None)
        self.in_force: list[Budget] = [self] * self.has_own + (parent.in_force if parent else [])

    def check_before_model(self) -> None:
        for budget in self.in_force:
            limits, spent = budget.limits, [run.spent for run in budget.family.runs()]
            if limits.max_tokens is not None and (tokens := sum(one.tokens for one in spent)) >= limits.max_tokens:
                raise limit_reached("max_tokens", limits.max_tokens, f", having used {tokens}")
            if limits.max_cost is not None and (cost := sum(one.cost for one in spent)) >= limits.max_cost:
                raise limit_reached("max_cost", limits.max_cost, f", having spent ${cost:.4f}")

    def check_before_call(self) -> None:
        for budget in self.in_force:
            most = budget.limits.max_tool_calls
            if most is not None and sum(run.spent.tool_calls for run in budget.family.runs()) >= most:
                raise limit_reached("max_tool_calls", most)

    def priced(self, usage: Usage) -> Usage:
        """Usage with its cost, if some limit needs it. Looking a price up is too slow to do otherwise."""
        if not self.in_force or usage.cost is not None or all(one.limits.max_cost is None for one in self.in_force):
            return usage
        from perdure.types.pricing import cost_of

        if (cost := cost_of([usage])) is None:
            raise ConfigError(
                f"max_cost cannot be kept, since the cost of a call to {usage.model} is unknown. "
                "Give the model a price, or use max_tokens."
            )
        return replace(usage, cost=cost)


class WorkTimer:
    """Stops a run at `timeout_ms`, or at what it has left of `max_seconds`. It stands still in a wait."""

    def __init__(self, expire: Callable[[LimitError], None]) -> None:
        self._expire = expire
        self._timer: asyncio.TimerHandle | None = None
        self._left: tuple[float, str, float] | None = None  # seconds, and the limit's name and value
        self._timeout_ms: int | None = None
        self._given = self._spent = 0.0  # seconds: what was left when it was last set, and what had passed before

    def set(self, timeout_ms: int | None, max_seconds: float | None, worked_ms: int) -> None:
        limits = [] if timeout_ms is None else [(timeout_ms / 1000 - self._spent, "timeout_ms", float(timeout_ms))]
        limits += [] if max_seconds is None else [(max_seconds - worked_ms / 1000, "max_seconds", max_seconds)]
        self._left = min(limits, default=None)
        self._timeout_ms, self._given = timeout_ms, self._left[0] if self._left else 0
        self.start()

    def change(self, max_seconds: float | None, worked_ms: int) -> None:
        self.stop()
        self._spent += self._given - self._left[0] if self._left else 0
        self.set(self._timeout_ms, max_seconds, worked_ms)

    def start(self) -> None:
        if self._left is not None:
            left, name, value = self._left
            error = limit_reached(name, int(value) if value == int(value) else value, " and timed out")
            if left <= 0:
                raise error
            self._timer = asyncio.get_running_loop().call_later(left, self._expire, error)

    def stop(self) -> None:
        if self._timer is not None and self._left is not None:
            self._timer.cancel()
            self._left = (self._timer.when() - asyncio.get_running_loop().time(), *self._left[1:])
            self._timer = None
