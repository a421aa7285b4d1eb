"""Tools and agents as steps, whose results are exact JSON for code to read, and not text for a model."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from perdure.context import AgentContext
from perdure.context.questions import Pause
from perdure.engine.calls.background_tool import unwrapped
from perdure.engine.calls.children import ProgramTool
from perdure.engine.calls.results import exact_result
from perdure.engine.core.scope import Program
from perdure.journal.entries import ToolFinished
from perdure.ports.model import ToolSpec
from perdure.tools.base import Arguments, Tool
from perdure.tools.function import FunctionTool
from perdure.tools.stored import StoredType, stored_type, to_stored
from perdure.types.errors import ConfigError, ToolError, UnknownOutcomeError
from perdure.types.jsonable import jsonable
from perdure.types.messages import Message

_cached_tool = lru_cache(maxsize=512)(FunctionTool)
_PLAIN = frozenset({str, int, float, bool, type(None), list, dict})


def tool_of(candidate: Tool | Callable[..., Any]) -> Tool:
    """Reading a function's signature into validators takes many times as long as a step, so it is done once."""
    if isinstance(candidate, Tool):
        return unwrapped(candidate)
    try:
        return _cached_tool(candidate)
    except TypeError:  # it cannot be hashed
        return FunctionTool(candidate)


@lru_cache(maxsize=512)
def _return_type(tool: FunctionTool[..., Any]) -> StoredType | None:
    """None for a hint that pydantic cannot use."""
    with suppress(ConfigError):
        return None if (hint := tool.signature.return_type()) is Any else stored_type(hint)
    return None


def validated(tool: Tool, objects: dict[str, Any], written: dict[str, Any]) -> Arguments:
    """Objects reach a function without passing through JSON. Raises `ToolError`."""
    if isinstance(tool, FunctionTool):
        with suppress(ValueError):
            return Arguments(written, tool.validate_objects(objects))
    return Arguments(written, tool.validate(written).value)


class ToolStep(Tool):
    def __init__(self, tool: Tool, given: Arguments) -> None:
        self.name, self.repeatable, self.timeout = tool.name, tool.repeatable, tool.timeout
        self.approval_timeout, self.asks_questions = tool.approval_timeout, tool.asks_questions
        self.offered_when = tool.offered_when
        self._tool, self._given = tool, given

    @property
    def parameters(self) -> dict[str, Any]:
        return self._tool.parameters

    @property
    def spec(self) -> ToolSpec:
        return self._tool.spec

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        """A step that is carried on keeps the arguments that it started with, whatever it is given now."""
        if arguments == self._given.json:
            return self._given
        return Arguments(arguments, self._tool.validate(arguments).value)

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return await self._tool.needs_approval(ctx, arguments)

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> ToolFinished | Pause:
        value = await self._tool.run(ctx, arguments)
        return value if isinstance(value, Pause) else self._result(value)

    async def reconcile(self, ctx: AgentContext[Any], arguments: Any) -> ToolFinished | None:
        answer = await self._tool.reconcile(ctx, arguments)
        return None if answer is None else self._result(answer)

    def _result(self, value: Any) -> ToolFinished:
        if type(value) not in _PLAIN:
            from perdure.outputs import ToolOutputModel

            if isinstance(value, ToolOutputModel):
                return ToolFinished("", self.name, "", api=jsonable(value.handle_api()))
        return exact_result(self.name, self._stored(value))

    def _stored(self, value: Any) -> Any:
        return to_stored(value, "The tool ran, but its result")


class AgentStep(ProgramTool):
    def __init__(self, program: Program, prompt: Message) -> None:
        self.internal, self.name = program, program.name
        self.given = Arguments({"input": prompt.text}, prompt)

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object"}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        is_given = arguments == self.given.json
        return self.given if is_given else Arguments(arguments, self.internal.prompt(arguments.get("input")))


def value_of(tool: Tool, result: ToolFinished) -> Any:
    """The same the first time and every later time: what was stored, as the function's return type."""
    if result.api is not None:
        from perdure.outputs.wrap import from_api

        return from_api(result.value)
    if isinstance(tool, ProgramTool):
        return (tool.internal.parse_answer or stored_type(str).parse)(result.text)
    kind = _return_type(tool) if isinstance(tool, FunctionTool) else None
    return result.value if kind is None else kind.parse(result.text) if result.is_json else kind.load(result.text)


def error_of_step(step: str, result: ToolFinished, advice: str = "") -> ToolError:
    if result.outcome == "unknown":
        return UnknownOutcomeError(f"The step {step}: {result.text}{advice}")
    return ToolError(f"The step {step} failed: {result.text}")
