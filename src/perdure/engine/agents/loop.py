"""The loop. It is the same in memory, on SQLite and in a cluster, and after a crash it is also the recovery."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, cast

from perdure.engine.agents.background import BackgroundRun
from perdure.engine.agents.compaction import compact
from perdure.engine.agents.definition import Definition
from perdure.engine.agents.guards import check_answer, check_inputs
from perdure.engine.agents.handoffs import (
    AnyAgent,
    hand_off,
    handoffs_of,
    holder_for,
    reached_from,
    require_fit,
    spanning_limits,
    within,
)
from perdure.engine.agents.non_answers import asks_again
from perdure.engine.agents.stretch import AgentStretch
from perdure.engine.agents.turn import call_model
from perdure.engine.calls.background_tool import unwrapped
from perdure.engine.calls.children import ProgramTool
from perdure.engine.calls.executor import Executor
from perdure.engine.core.scope import RunScope
from perdure.engine.core.tracing import provider_of
from perdure.hooks import Hooks
from perdure.journal.actions import CallModel, Compact, Fail, Finish, HandOff, Park, RunCalls, next_action
from perdure.journal.entries import (
    AnswerDenied,
    AnswerRejected,
    Ending,
    HandedOff,
    InstructionsChanged,
    PendingCall,
    RunEnded,
)
from perdure.journal.transcript import ANSWER_TOOL, Transcript
from perdure.tools.base import Tool
from perdure.tools.threads import call_user, settle
from perdure.types.errors import AgentError, ConfigError, ToolError
from perdure.types.input import AgentInput
from perdure.types.messages import Message
from perdure.types.text import clean

_READ_INPUTS = (CallModel, Compact, HandOff)


class AgentProgram(AnyAgent):
    kind = "agent"

    def __init__(self, definition: Definition) -> None:
        agent, self.definition = definition.settings, definition
        self.name, self.aliases = agent.name, agent.aliases
        self.limits, self.hooks, self.context_config = agent.limits, agent.hooks, agent.context_config
        is_plain = isinstance(agent.instructions, str) and all(
            isinstance(tool, Tool) and tool.offered_when is None for tool in agent.tools
        )
        self.has_user_code = not is_plain or agent.hooks != Hooks()
        self.parse_answer = definition.output.parse if definition.output else None
        self.original = object()
        for one in handoffs_of(self):
            if not one.is_lazy:
                require_fit(self, one.target)

    @cached_property
    def reached(self) -> Mapping[str, "AgentProgram"]:
        return cast(Mapping[str, AgentProgram], reached_from(self))

    def in_charge(self, state: Transcript) -> "AgentProgram":
        """The agent that has the conversation: this one, unless it has handed that off."""
        if (run := state.active_run) and run.is_handed_off and run.agent in self.reached:
            return self.reached[run.agent]
        return cast(AgentProgram, holder_for(self, state, self.reached)) if state.holders else self

    def prompt(self, input: object) -> Message:
        _ = self.reached  # so that a handoff that cannot work is refused before anything is stored
        return AgentInput.of(input).to_message()

    async def advance(self, scope: RunScope) -> Ending | None:
        """Each agent works in turn, until one of them does something other than hand off."""
        if scope.run.is_background:
            await (stretch := AgentStretch(scope, self.definition)).list_tools()
            return await BackgroundRun(scope, stretch.find_tool, stretch.fit).advance()
        run, agents = scope.run, cast(Mapping[str, AgentProgram], scope.caller.program.reached)
        outcome: HandedOff | Ending | None = None
        if not (run.turns or run.is_handed_off) and (holder := holder_for(self, scope.state, agents)) is not self:
            outcome = HandedOff(self.name, holder.name, limits=spanning_limits(scope, agents))
        while True:
            if outcome is not None:
                scope.log.stage(outcome)
                await scope.commit()
            agent = agents[run.agent]
            if run.is_handed_off:
                await scope.go_on_as(agent, within(agent.limits, spanning_limits(scope, agents)))
            with nullcontext() if agent is self else scope.tracer.of_handoff():
                outcome = await agent.work(scope, agents)
            if not isinstance(outcome, HandedOff):
                return outcome

    async def work(self, scope: RunScope, agents: Mapping[str, "AgentProgram"]) -> HandedOff | Ending | None:
        stretch, state, run = await _prepare(scope, self.definition), scope.state, scope.run
        async with Executor(scope, stretch) as calls:
            while True:
                action = next_action(state, run, stretch.config.policy(state), calls.parked)
                # Whatever is not a call is a turn boundary, where steering, edits and decisions come in.
                if type(action) is not RunCalls and await _take_arrivals(stretch):
                    continue
                if scope.must_yield and not isinstance(action, Finish | Park | Fail):
                    return None
                if type(action) in _READ_INPUTS and await check_inputs(scope, self.hooks.on_input):
                    continue

                match action:
                    case CallModel():
                        await call_model(stretch)
                    case RunCalls(ready):
                        await calls.run(ready)
                    case Compact():
                        if not await compact(stretch):
                            await call_model(stretch)
                    case Park():
                        if not await scope.ask_approver():
                            return scope.park()
                    case Finish() if state.background and not scope.services.is_stored:
                        await scope.sleep()  # nothing could wake it later
                    case Finish(answer):
                        if ending := await _accept(stretch, answer):
                            return ending
                    case HandOff():
                        return await hand_off(scope, self, agents)
                    case Fail(error):
                        raise AgentError(error)

    async def compact(self, scope: RunScope) -> None:
        await compact(await _prepare(scope, self.in_charge(scope.state).definition), on_request=True)

    def find_tool(self, call: PendingCall) -> Tool | None:
        agents = [self]
        for agent in agents:  # which grows, by handoffs and sub-agents
            tools = [unwrapped(tool) for tool in agent.definition.settings.tools if isinstance(tool, Tool)]
            if call.agent in (agent.name, *agent.aliases):
                return next((tool for tool in tools if tool.name == call.name), None)
            near = [*agent.reached.values(), *(tool.internal for tool in tools if isinstance(tool, ProgramTool))]
            agents += [one for one in dict.fromkeys(near) if isinstance(one, AgentProgram) and one not in agents]
        return None

    def span_attributes(self) -> dict[str, Any]:
        model = self.definition.resolve_model(self.definition.settings.config.model)
        kind = "json" if self.definition.output else "text"
        return {"gen_ai.provider.name": provider_of(model), "gen_ai.output.type": kind}


async def _prepare(scope: RunScope, definition: Definition) -> AgentStretch:
    stretch, text = AgentStretch(scope, definition), definition.settings.instructions
    await stretch.list_tools()
    if scope.run_id and (isinstance(text, str) or not scope.run.turns or scope.run.has_new_agent):
        if not isinstance(text, str) and not isinstance(text := await call_user(text, scope.ctx), str):
            raise ConfigError(f"The instructions function must return a string, not {type(text).__name__}")
        if (text := clean(text)) != scope.state.instructions:
            scope.log.stage(InstructionsChanged(text))
    return stretch


async def _take_arrivals(stretch: AgentStretch) -> bool:
    """Says whether the transcript has changed."""
    scope = stretch.scope
    if has_changed := await scope.take_inbox():
        stretch.forget_config()
    if scope.state.waits:
        has_changed |= bool(list(scope.end_waits()))
    if (request := scope.compaction) is None or request.done():
        return has_changed
    try:
        await compact(stretch, on_request=True)
        await scope.commit()
    except Exception as error:
        settle(request, error=error)
        if scope.log.is_broken:
            raise
    settle(request)
    return True


async def _accept(stretch: AgentStretch, answer: str) -> RunEnded | None:
    """End the run, or else tell the model why its answer will not do."""
    scope, output = stretch.scope, stretch.definition.output
    if scope.run.is_answered_by_tool:
        if output is None:
            return RunEnded(scope.run_id, "finished", final_text=answer)
    elif asks_again(stretch, answer):
        return None
    elif output is None and not answer.strip():  # only now is it known to be the answer, so no guard has seen it
        if isinstance(checked := await check_answer(scope, None, answer), AnswerDenied):
            scope.log.stage(checked)
            return None
        return RunEnded(scope.run_id, "finished", final_text=None if checked == answer else checked)
    try:
        return RunEnded(stretch.scope.run_id, "finished", answer=output.accept(answer) if output else None)
    except ToolError as error:
        how = "Reply with JSON that fits the schema" if stretch.config.output_schema else f"Call {ANSWER_TOOL}"
        stretch.log.stage(AnswerRejected(Message.user(f"That answer is not valid: {error}. {how}.")))
        return None
