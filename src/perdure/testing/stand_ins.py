"""A model and tools that give what was recorded, and an agent that is otherwise itself."""

from __future__ import annotations

import asyncio
import copy
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import replace as changed
from functools import partial, wraps
from typing import Any, cast

from msgspec.structs import replace

from perdure.agent import Agent
from perdure.context import AgentContext
from perdure.engine.agents.handoffs import Handoff, HistoryFilter, handoffs_of
from perdure.engine.core.log import Log
from perdure.engine.core.scope import RunScope, Stop, current
from perdure.hook_lists import Hook, each
from perdure.hooks import Deny, Hooks
from perdure.journal import entries as e
from perdure.journal.cuts import PAGING_TOOL
from perdure.journal.repeats import fingerprints
from perdure.journal.transcript import ANSWER_TOOL
from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest
from perdure.ports.model_settings import Compaction
from perdure.testing.recording import Call, Input, RecordedRun, Turn
from perdure.tools.base import Arguments, Tool
from perdure.tools.threads import call_user
from perdure.types.errors import ModelError
from perdure.types.jsonable import with_defaults
from perdure.types.messages import Message, ToolCallPart
from perdure.types.text import new_id


class RecordedModel(Model):
    provider, name = "replay", "recording"
    context_window = 2**40  # a compaction would need a summary that was never recorded

    def __init__(self, unknown: Mapping[str, frozenset[str]]) -> None:
        self._unknown = unknown
        self._run: RecordedRun | None = None
        self._turns: deque[Turn] = deque()
        self._calls: dict[str, Call] = {}

    def play(self, run: RecordedRun) -> None:
        self._run, self._turns = run, deque(run.turns)

    def recorded(self, log: Log, call_id: str) -> Call:
        return self._calls[log.state.calls[call_id].part.provider_id]

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        if not self._turns:
            await self._stop_as_recorded()
        turn = self._turns.popleft()
        self._calls = {call.part.id: call for call in turn.calls}
        if turn.calls:  # settlements and background outcomes have changed these, and are replayed only as messages
            _scope().state.unknown = set(self._unknown[turn.calls[0].part.id])
        for held in (call.held for call in turn.calls if call.held and call.held.is_repeat):
            _scope().state.unknown |= fingerprints(held.name, held.arguments, held.arguments)  # perhaps a parent's
        await post_inputs(_scope().log, turn.inputs)
        message = turn.reply.message  # the engine mints new ids, and leaves the recorded ones in `provider_id`
        parts = [replace(part, provider_id=part.id) if type(part) is ToolCallPart else part for part in message.parts]
        yield ModelReply(replace(message, parts=tuple(parts)), turn.reply.stop_reason, turn.reply.usage)

    async def hand_off(
        self, history: HistoryFilter | None, ctx: AgentContext[Any], messages: Sequence[Message]
    ) -> Sequence[Message] | None:
        """The recorded run may have been stopped before its handoff took effect."""
        if self._run and self._run.was_cut_short and not (self._turns or self._run.turns[-1].handed_to):
            await self._stop_as_recorded()
        return None if history is None else cast(Sequence[Message] | None, await call_user(history, ctx, messages))

    async def _stop_as_recorded(self) -> None:
        if self._run is None or not self._run.was_cut_short:
            raise ModelError("the model was asked again, and the recording has no further reply")
        if self._run.ending and self._run.ending.error is not None:
            raise ModelError(self._run.ending.error)
        _scope().request_stop(Stop("interrupt"))
        await asyncio.Event().wait()


class StandIn(Tool):
    """Checks a call as the real tool would, but never runs it."""

    def __init__(self, name: str, real: Tool | None, model: RecordedModel) -> None:
        self.name, self.real, self._model = name, real, model
        self.description, self.repeatable = (real.description, real.repeatable) if real else ("", True)
        if real:
            self.offered_when, self.ends_run = real.offered_when, real.ends_run

    @property
    def parameters(self) -> dict[str, Any]:
        return self.real.parameters if self.real else {"type": "object"}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        if self.real:
            return self.real.validate(arguments)
        for call in self._recorded_with(arguments):  # hooks see the defaults that the real one filled in
            if settled := call.held or call.start:
                return Arguments(with_defaults(arguments, settled.arguments), arguments)
        return super().validate(arguments)

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        if self.real:
            return await self.real.needs_approval(ctx, arguments)
        return any(call.held for call in self._recorded_with(arguments))

    def _recorded_with(self, arguments: dict[str, Any]) -> list[Call]:
        """Those of its open calls that were written with these arguments, or held with them."""
        if (scope := current.get()) is None:
            return []
        calls = [self._model.recorded(scope.log, call_id) for call_id in scope.state.calls]
        return [
            call
            for call in calls
            if call.part.name == self.name and arguments in (call.written, call.held and call.held.arguments)
        ]

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> e.ToolFinished:
        call = self._model.recorded(_scope().log, ctx.idempotency_key)
        set_values(ctx, call.values)
        result = call.result or e.ToolFinished("", self.name, "No result was recorded.", "error")
        if call.start and call.decision and call.decision.arguments is not None:  # the engine will say so again
            result = replace(result, content=result.content.split("\n", 1)[-1])
        return replace(result, call_id=ctx.idempotency_key, hands_to=None, answer=None if self.real else result.answer)


def offline(first: Agent[Any, Any], runs: Sequence[RecordedRun], model: RecordedModel) -> dict[str, Agent[Any, Any]]:
    """A copy of the agent, and of each that it reaches by handoffs, by name."""
    copies: dict[str, Agent[Any, Any]] = {}
    for program in dict.fromkeys(first.internal.reached.values()):
        agent = cast(Agent[Any, Any], program.definition.settings)
        tools: list[Tool] = [*_stand_ins_for(agent, runs, model)]
        for one in handoffs_of(program):
            target = partial(copies.__getitem__, one.target.name)
            tools.append(
                Handoff(target, one.name, one.description, one.offered_when, partial(model.hand_off, one.history))
            )
        # Recorded results and answers have been through their hooks, so all that is left to find is a new denial.
        guards = [Hooks(on_output=_only_denying(guard)) for guard in each(agent.hooks.on_output)]
        hooks = [changed(agent.hooks, after_tool=None, on_output=None), *guards]
        copies[agent.name] = agent.replace(model, tools=tools, hooks=hooks, compaction=Compaction())
    return copies


def _stand_ins_for(agent: Agent[Any, Any], runs: Sequence[RecordedRun], model: RecordedModel) -> list[StandIn]:
    """A toolset cannot be listed without connecting to it, so the recording names its tools, and an edit's too."""
    tools: dict[str, Tool | None] = {tool.name: tool for tool in agent.tools if isinstance(tool, Tool)}
    turns = [turn for run in runs for turn in run.turns]
    inputs = [one for run in runs for one in run.inputs] + [one for turn in turns for one in turn.inputs]
    names = [name for one in inputs if isinstance(one, e.Edited) for name in one.tools or ()]
    if len(tools) < len(agent.tools):
        names += [call.part.name for turn in turns for call in turn.calls]
    tools |= {name: None for name in names if name not in (*tools, ANSWER_TOOL, PAGING_TOOL)}
    return [StandIn(name, real, model) for name, real in tools.items() if not isinstance(real, Handoff)]


def _only_denying(guard: Hook) -> Hook:
    @wraps(guard, updated=())
    async def check(ctx: AgentContext[Any], value: Any) -> Deny | None:
        return verdict if isinstance(verdict := await call_user(guard, ctx, value), Deny) else None

    return check


async def post_inputs(log: Log, inputs: Iterable[Input]) -> None:
    for one in inputs:
        if isinstance(one, e.Edited):
            through = None if one.replaces_through is None else log.state.head
            one = replace(one, model=None, replaces_through=through)
        await log.post(f"replay:{new_id()}", one)


def set_values(ctx: AgentContext[Any], changes: Iterable[e.ValuesChanged]) -> None:
    for change in changes:
        for key in change.removed:
            ctx.remove(key)
        for key, value in change.values.items():
            ctx.set(key, copy.deepcopy(value))


def _scope() -> RunScope:
    scope = current.get()
    assert scope is not None
    return scope
