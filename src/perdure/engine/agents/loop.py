"""The loop. It is the same in memory, on SQLite and in a cluster, and after a crash it is also the recovery."""

from typing import Any

from perdure.engine.agents.background import BackgroundRun, unwrapped
from perdure.engine.agents.compaction import compact
from perdure.engine.agents.definition import Definition
from perdure.engine.agents.non_answers import asks_again
from perdure.engine.agents.stretch import AgentStretch
from perdure.engine.agents.turn import call_model
from perdure.engine.calls.children import ProgramTool
from perdure.engine.calls.executor import Executor
from perdure.engine.core.scope import Program, RunScope
from perdure.engine.core.tracing import provider_of
from perdure.hooks import Hooks
from perdure.journal.actions import CallModel, Compact, Finish, Park, RunCalls, next_action
from perdure.journal.entries import AnswerRejected, Ending, InstructionsChanged, PendingCall, RunEnded
from perdure.journal.transcript import ANSWER_TOOL
from perdure.tools.base import Arguments, Tool
from perdure.tools.threads import call_user, settle
from perdure.types.errors import ConfigError, ToolError
from perdure.types.input import AgentInput
from perdure.types.messages import Message
from perdure.types.text import clean


class AgentProgram(Program):
    kind = "agent"

    def __init__(self, definition: Definition) -> None:
        agent, self.definition = definition.settings, definition
        self.name, self.aliases = agent.name, agent.aliases
        self.limits, self.hooks, self.context_config = agent.limits, agent.hooks, agent.context_config
        is_plain = isinstance(agent.instructions, str) and all(isinstance(tool, Tool) for tool in agent.tools)
        self.has_user_code = not is_plain or agent.hooks != Hooks()
        self.parse_answer = definition.output.parse if definition.output else None

    def prompt(self, input: object) -> Message:
        return AgentInput.of(input).to_message()

    async def advance(self, scope: RunScope) -> Ending | None:
        if scope.run.is_background:
            await (stretch := AgentStretch(scope, self.definition)).list_tools()
            return await BackgroundRun(scope, stretch.config.tools.get, stretch.fit).advance()
        stretch, state, run = await self._prepare(scope), scope.state, scope.run
        async with Executor(scope, stretch) as calls:
            while True:
                action = next_action(state, run, stretch.config.policy(state), calls.parked)
                # Whatever is not a call is a turn boundary, where steering, edits and decisions come in.
                if type(action) is not RunCalls and await _take_arrivals(stretch):
                    continue
                if scope.must_yield and not isinstance(action, Finish | Park):
                    return None

                match action:
                    case CallModel():
                        if stretch.has_stale_tools:
                            await stretch.list_tools()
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
                        if ending := _accept(stretch, answer):
                            return ending

    async def _prepare(self, scope: RunScope) -> AgentStretch:
        stretch, text = AgentStretch(scope, self.definition), self.definition.settings.instructions
        await stretch.list_tools()
        if scope.run_id and (isinstance(text, str) or not scope.run.turns or scope.run.has_new_agent):
            if not isinstance(text, str) and not isinstance(text := await call_user(text, scope.ctx), str):
                raise ConfigError(f"The instructions function must return a string, not {type(text).__name__}")
            if (text := clean(text)) != scope.state.instructions:
                scope.log.stage(InstructionsChanged(text))
        return stretch

    async def compact(self, scope: RunScope) -> None:
        await compact(await self._prepare(scope), on_request=True)

    def find_tool(self, call: PendingCall) -> Tool | None:
        tools = [unwrapped(tool) for tool in self.definition.settings.tools if isinstance(tool, Tool)]
        if call.agent in self.names:
            return next((tool for tool in tools if tool.name == call.name), None)
        found = (tool.internal.find_tool(call) for tool in tools if isinstance(tool, ProgramTool))
        return next(filter(None, found), None)

    def span_attributes(self) -> dict[str, Any]:
        model = self.definition.resolve_model(self.definition.settings.config.model)
        kind = "json" if self.definition.output else "text"
        return {"gen_ai.provider.name": provider_of(model), "gen_ai.output.type": kind}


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


def _accept(stretch: AgentStretch, answer: str) -> RunEnded | None:
    """End the run, or else tell the model why its answer will not do."""
    if asks_again(stretch, answer):
        return None
    output = stretch.definition.output
    try:
        return RunEnded(stretch.scope.run_id, "finished", answer=output.accept(answer) if output else None)
    except ToolError as error:
        how = "Reply with JSON that fits the schema" if stretch.config.output_schema else f"Call {ANSWER_TOOL}"
        stretch.log.stage(AnswerRejected(Message.user(f"That answer is not valid: {error}. {how}.")))
        return None


class SubAgent(ProgramTool):
    def __init__(self, program: AgentProgram, name: str, description: str) -> None:
        self.internal, self.name, self.description = program, name, description

    @property
    def parameters(self) -> dict[str, Any]:
        task = {"type": "string", "description": "What to do, with all that is needed: it sees nothing else."}
        return {"type": "object", "properties": {"task": task}, "required": ["task"]}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        if not isinstance(task := arguments.get("task"), str):
            raise ToolError("task: a string is required")
        return Arguments({"task": task}, AgentInput.text(task).to_message())
