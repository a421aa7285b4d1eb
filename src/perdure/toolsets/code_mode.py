"""`CodeMode`: the model writes one Python script, which calls many tools."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from perdure.context import AgentContext
from perdure.engine.agents.config import checked_tools, list_tools
from perdure.engine.agents.finder import Finder
from perdure.engine.agents.handoffs import Handoff
from perdure.engine.calls.background_tool import unwrapped
from perdure.engine.calls.children import ProgramTool
from perdure.engine.core.scope import current
from perdure.tools.base import Arguments, ContextToolset, Tool, Toolset
from perdure.tools.threads import call_user
from perdure.toolsets.script import ScriptProgram
from perdure.toolsets.script_sandbox import SandboxLimits
from perdure.toolsets.script_stubs import function_names, stub_of
from perdure.types.errors import ConfigError, ToolError, missing_extra
from perdure.types.settings import require_number
from perdure.types.time import Duration, duration_ms

MAX_CODE = 100_000  # characters of one script
_USAGE = """\
Run a Python script that calls the functions below. You get what it prints and the value of its last expression, and \
nothing else, so do a whole job in one script and keep only what you need. Nothing is kept between scripts.

Await each call. asyncio.gather(a, b) makes calls side by side, and takes no keywords. Values are plain JSON: dicts, \
lists, strings and numbers. A call that fails or is denied raises RuntimeError. The script has no files, network or \
environment, and only some of the standard library, such as asyncio, collections, datetime, json, math and re."""


class CodeMode:
    """Tools and toolsets as functions of a script, behind the one tool `run_code`.

    Args:
        max_seconds: How long a script may compute. The time that its calls take does not count.
        max_memory: The bytes that a script may hold.
    """

    def __init__(
        self,
        tools: Iterable[Tool | Toolset | ContextToolset | Callable[..., Any]],
        *,
        max_seconds: Duration = 10,
        max_memory: int = 128 * 2**20,
    ) -> None:
        if find_spec("pydantic_monty") is None:
            raise missing_extra("code", "CodeMode")
        require_number("max_seconds", seconds := duration_ms("max_seconds", max_seconds) / 1000)
        require_number("max_memory", max_memory, 2**20, inclusive=True)
        self._given, self._limits = checked_tools(tools), SandboxLimits(seconds, int(max_memory))
        for one in self._given:
            _require_callable_from_script(one)
        self._has_conditions = False
        self._turns = 0

    @property
    def revision(self) -> int:
        """Goes up with those of its toolsets, and for each turn if some tool's `when` must be asked."""
        self._turns += self._has_conditions
        return self._turns + sum(getattr(one, "revision", 0) for one in self._given)

    async def list_tools(self, ctx: AgentContext[Any]) -> list[Tool]:
        tools = [unwrapped(tool) for tool in await list_tools(self._given, ctx)]
        for tool in tools:
            _require_callable_from_script(tool)
            self._has_conditions |= tool.offered_when is not None
        functions = function_names(tools)
        stubs = [
            stub_of(name, tool)
            for name, tool in functions.items()
            if tool.offered_when is None or await call_user(tool.offered_when, ctx)
        ]
        agent = scope.program if (scope := current.get()) else None
        return [_RunCode(ScriptProgram(functions, self._limits, agent), "\n\n".join([_USAGE, *stubs]))]


def _require_callable_from_script(tool: object) -> None:
    if isinstance(tool, Handoff | Finder | CodeMode) or getattr(tool, "ends_run", False):
        raise ConfigError(
            "A script cannot hand off, end the run, search for tools or run another script. Give "
            f"{getattr(tool, 'name', 'that CodeMode')} to the agent itself, beside the CodeMode."
        )


class _RunCode(ProgramTool):
    def __init__(self, program: ScriptProgram, description: str) -> None:
        self.internal, self.name, self.description = program, "run_code", description

    @property
    def parameters(self) -> dict[str, Any]:
        code = {"type": "string", "description": "The Python script."}
        return {"type": "object", "properties": {"code": code}, "required": ["code"]}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        if not isinstance(code := arguments.get("code"), str):
            raise ToolError("code: a string is required")
        if len(code) > MAX_CODE:
            raise ToolError(f"code: a script may have at most {MAX_CODE} characters")
        return Arguments({"code": code}, self.internal.prompt({"code": code}))
