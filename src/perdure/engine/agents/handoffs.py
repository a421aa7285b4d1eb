"""Handing a run, and the conversation after it, from one agent to another.

A handoff is a call like any other, whose result names the target. The run changes hands once no call is open.
"""

from __future__ import annotations

import dataclasses
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import UnionType
from typing import Any, Protocol

from perdure.context import AgentContext
from perdure.engine.agents.definition import Definition, Settings
from perdure.engine.core.scope import Program, RunScope, current
from perdure.hooks import MaybeAwaitable
from perdure.journal.entries import HandedOff, Ref
from perdure.journal.transcript import Transcript
from perdure.tools.base import Arguments, Condition, Tool, checked_condition
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, ToolError, describe
from perdure.types.messages import Message
from perdure.types.settings import Limits

HistoryFilter = Callable[[AgentContext[Any], Sequence[Message]], MaybeAwaitable[Sequence[Message] | None]]
_SPANNING = ("max_turns", "max_tokens", "max_tool_calls", "max_seconds", "max_cost")


class AnyAgent(Program, Protocol):
    definition: Definition
    original: object  # shared with the copies that `Agent.replace` makes of it


class Handoff(Tool):
    repeatable = True

    def __init__(
        self,
        target: object,
        name: str | None,
        description: str | None,
        when: Condition | None,
        history: HistoryFilter | None,
    ) -> None:
        if not (isinstance(target, Settings) or callable(target)) or isinstance(target, Tool):
            raise ConfigError(f"handoff takes an agent, or a function that returns one, not {target!r}")
        if not (history is None or callable(history)):
            raise ConfigError("history takes a function of the context and the messages, which returns messages")
        self.is_lazy = not isinstance(target, Settings)
        self.offered_when, self.history = checked_condition(when), history
        self._given: Any = target
        self._name, self._description = name, description

    @cached_property
    def target(self) -> AnyAgent:
        try:
            agent: Any = self._given() if self.is_lazy else self._given
        except Exception as error:
            raise ConfigError(f"The function given to handoff raised {describe(error)}") from error
        if not isinstance(agent, Settings):
            raise ConfigError(f"The function given to handoff must return an agent, not {agent!r}")
        return typing.cast(AnyAgent, vars(agent)["internal"])

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return self._name or "transfer_to_" + re.sub(r"[^\w-]+", "_", self.target.name)

    @cached_property
    def description(self) -> str:  # type: ignore[override]
        return self._description or f"Transfer the conversation to the agent {self.target.name}, which takes it over."

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        """Models like to give a reason, which does no harm."""
        return Arguments({}, {})

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> str:
        scope = current.get()
        if scope is None or scope.program.kind != "agent" or self.target.name not in scope.caller.program.names:
            raise ToolError("A handoff works only when it stands in Agent(tools=…) itself, where workers can find it")
        return f"Transferred. You are now the agent {self.target.name}: go on with the conversation."


def handoffs_of(agent: AnyAgent) -> list[Handoff]:
    return [tool for tool in agent.definition.settings.tools if isinstance(tool, Handoff)]


def reached_from(first: AnyAgent) -> dict[str, AnyAgent]:
    """It and all to whom its runs may be handed, under each of their names. What could not work is refused now."""
    found, agents = dict.fromkeys((first.name, *first.aliases), first), [first]
    for agent in agents:
        names = [tool.name for tool in agent.definition.settings.tools if isinstance(tool, Tool)]
        for one in handoffs_of(agent):
            if names.count(one.name) > 1:
                raise ConfigError(f"The tool name {one.name!r} is used twice. Give another with handoff(name=…).")
            require_fit(agent, target := one.target)
            # A cycle leads back to the agent that the first is a copy of, and the copy stands for it.
            if target in agents or (target.original is first.original and target.name == first.name):
                continue
            agents.append(target)
            for name in (target.name, *target.aliases):
                if found.setdefault(name, target) is not target:
                    raise ConfigError(
                        f"Two agents that {first.name} reaches by handoffs have the same name, {name!r}. "
                        "Give each its own, with name=."
                    )
    return found


def require_fit(source: AnyAgent, target: AnyAgent) -> None:
    wanted, given = (output.kind if (output := one.definition.output) else str for one in (source, target))
    is_text = (wanted is str, given is str)
    if any(is_text) != all(is_text) or not _fits(given, wanted):
        raise ConfigError(
            f"{source.name} cannot hand off to {target.name}, whose output is {_label(given)}: whoever runs "
            f"{source.name} expects {_label(wanted)}. Give both the same output, or use {target.name}.as_tool()."
        )


def _fits(given: Any, wanted: Any) -> bool:
    if given == wanted or wanted in (Any, object):
        return True
    if _is_union(given):
        return all(_fits(one, wanted) for one in typing.get_args(given))
    if _is_union(wanted):
        return any(_fits(given, one) for one in typing.get_args(wanted))
    if typing.get_origin(given) is typing.get_origin(wanted) is typing.Literal:
        return set(typing.get_args(given)) <= set(typing.get_args(wanted))
    return wanted in getattr(given, "__mro__", ())


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, UnionType)


def _label(kind: Any) -> str:
    return "text" if kind is str else kind.__name__ if isinstance(kind, type) else repr(kind)


def holder_for(first: AnyAgent, state: Transcript, agents: Mapping[str, AnyAgent]) -> AnyAgent:
    """Who answers a prompt to `first`. That is `first` again if a deploy has taken the holder out of its reach."""
    holders = (state.holders.get(name, "") for name in (first.name, *first.aliases))
    return next((agents[name] for name in holders if name in first.names and name in agents), first)


def spanning_limits(scope: RunScope, agents: Mapping[str, AnyAgent]) -> dict[str, float]:
    """Those of the run's first agent. They are also stored, for a worker that has only a later one."""
    if (first := agents.get(scope.run.first_agent)) is None:
        return scope.run.limits
    return {name: value for name in _SPANNING if (value := getattr(first.limits, name)) is not None}


def within(own: Limits, spanning: Mapping[str, float]) -> Limits:
    tighter: Any = {
        name: most for name, most in spanning.items() if (mine := getattr(own, name)) is None or most < mine
    }
    return dataclasses.replace(own, **tighter)


async def hand_off(scope: RunScope, source: AnyAgent, agents: Mapping[str, AnyAgent]) -> HandedOff:
    assert scope.run.handoff is not None
    call_id, tool_name, target = scope.run.handoff
    tool = next((one for one in handoffs_of(source) if one.name == tool_name), None)
    if target not in agents:
        raise ConfigError(f"{source.name} was handing the run to {target}, which it no longer reaches. Send a prompt.")
    messages = await _filtered(scope, tool.history) if tool and tool.history else None
    return HandedOff(source.name, agents[target].name, call_id, spanning_limits(scope, agents), messages)


async def _filtered(scope: RunScope, history: HistoryFilter) -> tuple[Message | Ref, ...] | None:
    slots = list(scope.state.window.slots)
    match await call_user(history, scope.ctx, [slot.message for slot in slots]):
        case None:
            return None
        case [*messages] if all(isinstance(message, Message) for message in messages):
            stored = {id(slot.message): slot.ref for slot in slots}
            return tuple(stored.pop(id(message), message) for message in messages)
    raise ConfigError("The history function of a handoff must return a list of messages, or None")
