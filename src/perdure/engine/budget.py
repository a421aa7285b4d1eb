"""Limits. A sub-agent spends from its own budget and from those of all its ancestors."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure.engine.closing import sub_agent_of
from perdure.journal.transcript import Spent
from perdure.types.errors import ConfigError, LimitError
from perdure.types.messages import Usage

if TYPE_CHECKING:
    from perdure.engine.driver import Driver
    from perdure.engine.execution import Execution


def limit_reached(name: str, value: float, detail: str = "") -> LimitError:
    return LimitError(f"The run reached its limit {name}={value}{detail}. Raise it and resume to go on.", name)


def lineage(execution: Execution | None) -> Iterator[Execution]:
    while execution is not None:
        yield execution
        execution = execution.parent


def budgets_of(execution: Execution) -> list[Execution]:
    """Those of its lineage that limit what they and their sub-agents spend."""
    limits, inherited = execution.agent.limits, execution.parent.budgets if execution.parent else []
    has_own = (limits.max_tokens, limits.max_tool_calls, limits.max_cost) != (None, None, None)
    return [execution, *inherited] if has_own else inherited


async def find_sub_agents(driver: Driver) -> None:
    """Open those that an earlier execution left unfinished, since what they spent counts even while they wait."""
    driver.children.clear()
    for call in list(driver.log.state.calls.values()):
        if info := await sub_agent_of(driver.host.store, driver.id, call):
            driver.children[call.part.id] = child = await driver.host.open(info.id)
            await find_sub_agents(child)


def _spent(driver: Driver) -> Spent:
    run = driver.log.state.run
    parts = [run.spent if run else Spent(), *map(_spent, driver.children.values())]
    return Spent(sum(one.tokens for one in parts), sum(one.tool_calls for one in parts), sum(one.cost for one in parts))


def check_before_model(execution: Execution) -> None:
    limits, run = execution.agent.limits, execution.run_state
    if limits.max_turns is not None and run.turns >= limits.max_turns:
        raise limit_reached("max_turns", limits.max_turns)
    if run.rejected_answers >= limits.max_output_attempts:
        last = execution.state.window.slots[-1].message
        why = last.text or "".join(result.content for result in last.tool_results)
        raise limit_reached("max_output_attempts", limits.max_output_attempts, f" ({why})")
    for owner in execution.budgets:
        limits = owner.agent.limits
        if limits.max_tokens is not None and (tokens := _spent(owner.driver).tokens) >= limits.max_tokens:
            raise limit_reached("max_tokens", limits.max_tokens, f", having used {tokens}")
        if limits.max_cost is not None and (cost := _spent(owner.driver).cost) >= limits.max_cost:
            raise limit_reached("max_cost", limits.max_cost, f", having spent ${cost:.4f}")


def check_before_call(execution: Execution) -> None:
    for owner in execution.budgets:
        if (most := owner.agent.limits.max_tool_calls) is not None and _spent(owner.driver).tool_calls >= most:
            raise limit_reached("max_tool_calls", most)


def priced(execution: Execution, usage: Usage) -> Usage:
    """Usage with its cost, if some limit needs it. Looking a price up is too slow to do otherwise."""
    owners = execution.budgets
    if not owners or usage.cost is not None or all(owner.agent.limits.max_cost is None for owner in owners):
        return usage
    from perdure.types.pricing import cost_of

    if (cost := cost_of([usage])) is None:
        raise ConfigError(
            f"max_cost cannot be kept, since the cost of a call to {usage.model} is unknown. Use max_tokens."
        )
    return replace(usage, cost=cost)


class Clock:
    """Stops an execution at `timeout_ms`, or at what its run has left of `max_seconds`. It stands still in a wait."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._timer: asyncio.TimerHandle | None = None
        self._left: tuple[float, str, float] | None = None  # seconds, and the limit's name and value

    def start(self) -> None:
        execution = self._execution
        if self._left is None and execution.run_id:
            limits = []
            if (timeout := execution.ctx.config.timeout_ms) is not None:
                limits.append((timeout / 1000, "timeout_ms", float(timeout)))
            if (seconds := execution.agent.limits.max_seconds) is not None:
                limits.append((seconds - execution.run_state.worked_ms / 1000, "max_seconds", seconds))
            self._left = min(limits, default=None)
        if self._left is not None:
            left, name, value = self._left
            error = limit_reached(name, int(value) if value == int(value) else value, " and timed out")
            if left <= 0:
                raise error
            self._timer = asyncio.get_running_loop().call_later(left, execution.stop_at_limit, error)

    def stop(self) -> None:
        if self._timer is not None and self._left is not None:
            self._timer.cancel()
            self._left = (self._timer.when() - asyncio.get_running_loop().time(), *self._left[1:])
            self._timer = None
