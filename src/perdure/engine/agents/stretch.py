"""An agent at work in a scope: the configuration of its present turn, and how its calls are admitted and stored."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.engine.agents.answers import OutputType
from perdure.engine.agents.background import start_in_background
from perdure.engine.agents.client_tools import ClientTool, answered_by_client, ask_client
from perdure.engine.agents.config import TurnConfig, cache_of, edits_of, list_tools
from perdure.engine.agents.definition import Definition
from perdure.engine.agents.guards import result_as_answer
from perdure.engine.agents.handoffs import Handoff
from perdure.engine.calls.admission import Admission, Admitted, admit, invalid, without_tool, written_arguments
from perdure.engine.calls.background_tool import Background
from perdure.engine.calls.results import result_of
from perdure.engine.core.scope import RunScope
from perdure.journal.actions import not_run
from perdure.journal.cuts import PAGING_TOOL, head_and_tail
from perdure.journal.entries import (
    TOOL_ORIGIN,
    AnswerDenied,
    BackgroundFinished,
    ToolFinished,
    ToolsChanged,
    WaitStarted,
    message_at,
)
from perdure.journal.plan import framed
from perdure.journal.streaks import key_of
from perdure.journal.transcript import OpenCall
from perdure.journal.weight import weigh_text
from perdure.tools.base import Tool
from perdure.tools.threads import call_user
from perdure.types.errors import ToolError

_ALWAYS_FITS = 600  # characters
_SHARE_OF_WINDOW = 0.25  # that one result may take
_NOTE_ROOM = 100
_TOLD_AT = 3  # turns with the same call and the same result


class AgentStretch:
    def __init__(self, scope: RunScope, definition: Definition) -> None:
        self.scope, self.definition, self.agent = scope, definition, definition.settings
        self.state, self.log, self.live = scope.state, scope.log, scope.live
        self.cache = cache_of(scope.live)
        self._config: TurnConfig | None = None
        self._config_is_for: object = None
        self._denials: dict[str, AnswerDenied] = {}  # by call id, until that call's result is staged
        self._changing: list[Any] = [one for one in self.agent.tools if hasattr(one, "revision")]
        self._revisions: list[int] = []

    @property
    def config(self) -> TurnConfig:
        state = self.state
        offered = state.has_cuts, state.found, state.withheld
        if self._config is None or self._config_is_for != offered:
            self._config_is_for = offered
            edits = edits_of(self.scope.services.edits, self.log.session_id)
            paging = [ReadResult(self)] if self.state.has_cuts else []
            self._config = TurnConfig(self.definition, self.state, self.cache, edits, paging)
        return self._config

    async def list_tools(self) -> None:
        self._revisions = [toolset.revision for toolset in self._changing]
        self.cache.listed = self.agent, await list_tools(self.agent.tools, self.scope.ctx)
        self.forget_config()

    async def choose_tools(self) -> None:
        """Settle which the next request offers."""
        if self._changing and self._revisions != [toolset.revision for toolset in self._changing]:
            await self.list_tools()
        if not (self.config.conditional or self.state.withheld):
            return
        conditions = [(tool.name, tool.offered_when) for tool in self.config.conditional]
        withheld = tuple([name for name, when in conditions if when and not await call_user(when, self.scope.ctx)])
        if withheld != self.state.withheld:
            self.log.stage(ToolsChanged(withheld))
            self.scope.tracer.note("perdure.tools_changed", {"perdure.withheld": withheld})

    def find_tool(self, name: str) -> Tool | None:
        """For a background call, whose own session knows nothing of its conversation's edits and searches."""
        edits = edits_of(self.scope.services.edits, self.scope.conversation_id)
        return edits.known_tools(self.agent, filter(None, [self.config.find(name)])).get(name)

    def forget_config(self) -> None:
        self._config = None

    async def admit(self, call: OpenCall) -> Admission | WaitStarted:
        if answered := answered_by_client(call):
            return answered
        tools = self.config.tools
        if (tool := tools.get(call.part.name)) is None:
            return await without_tool(self.scope, call) if call.started else no_such_tool(call, list(tools))
        if call.is_cut:
            return not_run(call, "the reply reached its output limit inside this call. Try again with less")
        if isinstance(tool, OutputType):
            try:
                return result_of(call, await tool.run(self.scope.ctx, written_arguments(call, tool).value))
            except ToolError as error:
                return invalid(call, error)
        if isinstance(tool, ClientTool):
            return await ask_client(self.scope, call, tool)
        if isinstance(tool, Background):
            return await start_in_background(self.scope, call, tool)
        if isinstance(tool, Handoff) and call.started is None and self._follows_handoff(call):
            return not_run(call, "only the first transfer of a reply counts")
        admission = await admit(self.scope, call, tool)
        if type(admission) is Admitted and (tool.ends_run or isinstance(tool, Handoff)):
            admission.finish = partial(self._finish, tool)
        return admission

    def _follows_handoff(self, call: OpenCall) -> bool:
        earlier = takewhile(lambda one: one is not call, self.state.calls.values())
        tools = (self.config.tools.get(one.part.name) for one in earlier)
        return self.scope.run.handoff is not None or any(isinstance(tool, Handoff) for tool in tools)

    async def _finish(self, tool: Tool, result: ToolFinished) -> ToolFinished:
        if isinstance(tool, Handoff):
            return replace(result, hands_to=tool.target.name)
        result, denial = await result_as_answer(self.scope, self.definition.output, result)
        if denial is not None:
            self._denials[result.call_id] = denial
        return result

    def fit(self, result: ToolFinished) -> ToolFinished:
        """Mark a result that keeps coming, and cut a long one. The note in the cut names its place in the journal."""
        call = self.state.calls[result.call_id]
        if self._denials and (denial := self._denials.pop(result.call_id, None)):
            self.log.stage(denial)
        if (streaks := self.scope.run.streaks).has_repeats:
            times = streaks.length_with(key_of(call.part.arguments, call.started, result))
            result = replace(result, times_alike=times) if times >= _TOLD_AT else result
        if len(result.content) <= (room := self.room_for(result.content)):
            return result
        cut = head_and_tail(result.content, room, (self.state.head + 1, 0))
        return replace(result, content=cut, uncut=result.content)

    def room_for(self, text: str) -> int:
        """How many characters of text like this the model is shown at once."""
        most = self.agent.limits.max_result_chars
        if len(text) <= _ALWAYS_FITS:
            return most
        sample = text[:most]
        tokens = weigh_text(sample) * self.state.window.calibration.scale
        window = self.config.window(tokens / _SHARE_OF_WINDOW)
        if window is None:
            return most
        return min(most, max(_ALWAYS_FITS, int(len(sample) * window * _SHARE_OF_WINDOW / tokens)))


def no_such_tool(call: OpenCall, names: list[str]) -> ToolFinished:
    return not_run(call, f"there is no tool {call.part.name!r}. The tools are: {', '.join(names) or 'none'}")


class ReadResult(Tool):
    """With this a model reads the rest of a result that was cut. It is offered once there is one."""

    name = PAGING_TOOL
    description = "Read part of an earlier tool result that was cut short."
    repeatable = True

    def __init__(self, stretch: AgentStretch) -> None:
        self._stretch = stretch

    @property
    def parameters(self) -> dict[str, Any]:
        offset = {"type": "integer", "description": "The character to start from."}
        return {"type": "object", "properties": {"id": {"type": "string"}, "offset": offset}, "required": ["id"]}

    async def run(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> str:
        text = await self._text(str(arguments.get("id")))
        offset = max(0, int(arguments.get("offset") or 0))
        rest = text[offset : offset + self._stretch.agent.limits.max_result_chars]
        page = rest[: max(1, int(self._stretch.room_for(rest) * 0.9) - _NOTE_ROOM)]
        end = offset + len(page)
        return (
            f"{page}\n[Up to character {end} of {len(text)}.]" if end < len(text) else f"{page}\n[End of the result.]"
        )

    async def _text(self, result_id: str) -> str:
        log = self._stretch.log
        seq, _, index = result_id.partition(".")
        with suppress(ValueError, LookupError):
            (entry,) = await log.store.read(log.session_id, [int(seq)])
            if isinstance(entry, BackgroundFinished):
                return entry.result.text
            if isinstance(entry, ToolFinished):
                return entry.text
            message = message_at(entry, int(index or 0))
            return framed(message)[1] if message.origin == TOOL_ORIGIN else message.tool_results[0].content
        raise ToolError(f"There is no result {result_id!r}. Use the id that the note in the result gives.")
