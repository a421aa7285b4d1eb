"""`Flow`: what a workflow's function is given. Each of its methods is one step."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from perdure.context import AgentContext
from perdure.engine.calls.children import ProgramTool
from perdure.engine.core.scope import Deps, Runnable
from perdure.engine.flows.arguments import copied, with_named_arguments
from perdure.engine.flows.replay import Replay, Step
from perdure.engine.flows.steps import AgentStep, ToolStep, validated, value_of
from perdure.journal.entries import StepStarted, WaitKind, WaitStarted
from perdure.tools.base import Tool
from perdure.tools.stored import stored_type, to_stored
from perdure.types.errors import ConfigError, ToolError
from perdure.types.text import clean, new_id, require_name
from perdure.types.time import Duration, duration_ms, time_ms, to_datetime

P = ParamSpec("P")
T = TypeVar("T")


class Flow(Generic[Deps]):
    """Takes the steps of one run of a workflow. A step that has been taken gives its stored result in a replay."""

    def __init__(self, replay: Replay) -> None:
        self.internal = self._replay = replay

    @property
    def deps(self) -> Deps:
        deps: Deps = self._replay.scope.ctx.deps
        self._replay.deps_given = deps
        return deps

    @property
    def session_id(self) -> str:
        """The session to signal, which for a nested workflow is the outermost one."""
        return self._replay.scope.root.conversation_id

    @overload
    async def call(
        self, tool: Callable[Concatenate[AgentContext[Any], P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def call(
        self, tool: Callable[Concatenate[AgentContext[Any], P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def call(self, tool: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def call(self, tool: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def call(self, tool: Tool, /, **kwargs: Any) -> Any: ...
    async def call(self, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function or a tool at most once, with its approval and its `reconcile`. Leave out its `ctx`.

        Raises `UnknownOutcomeError` if it started and left no result, and `ToolError` if it failed or was denied.
        """
        self._replay.require_inside()
        if isinstance(tool, Runnable) and not isinstance(tool, Tool):
            raise ConfigError(f"An agent is a step with flow.run({tool.name}, input), not with flow.call")
        tool, objects = with_named_arguments(tool, args, kwargs)
        written = to_stored(objects, f"An argument of {tool.name}")
        try:
            if isinstance(tool, ProgramTool):
                tool.validate(written)
                step: Tool = tool
            else:
                step = ToolStep(tool, validated(tool, copied(objects, written), written))
        except ToolError as error:
            raise ToolError(f"The step {tool.name} was given invalid arguments: {error}") from None
        return await self._take("run" if step is tool else "call", tool, step, written)

    async def run(self, program: Runnable[T, Any], input: object = None) -> T:
        """Run an agent, or a workflow with a mapping of its arguments, and give its typed value.

        It has a session of its own, and this run's `deps`. Raises `RunError` if it fails.
        """
        self._replay.require_inside()
        if not isinstance(program, Runnable):
            raise ConfigError(f"flow.run takes an agent or a workflow, not {program!r}; use flow.call for a function")
        prompt = program.internal.prompt(input)
        value: T
        if isinstance(program, ProgramTool):
            value = await self._take("run", program, program, to_stored(input or {}, "An argument"))
        else:
            step = AgentStep(program.internal, prompt)
            value = await self._take("run", step, step, step.given.json)
        return value

    async def sleep(self, duration: Duration | datetime, /) -> None:
        """Wait for so long, or until a time."""
        if isinstance(duration, datetime):
            deadline = time_ms("The time to sleep until", duration)
            await self._wait("timer", f"sleep(until {to_datetime(deadline).isoformat()})", deadline)
        else:
            ms = duration_ms("The time to sleep", duration)
            await self._wait("timer", f"sleep({ms / 1000:.13g} s)", self._replay.now_ms() + ms)

    @overload
    async def receive(self, name: str, type: type[T], *, timeout: Duration | None = None) -> T: ...
    @overload
    async def receive(self, name: str, type: object = ..., *, timeout: Duration | None = None) -> Any: ...
    async def receive(self, name: str, type: object = Any, *, timeout: Duration | None = None) -> Any:
        """Wait for the next signal of this name, which may have come already. Raises `TimeoutError`."""
        return await self._wait("signal", require_name(name, "A signal's name"), self._deadline(timeout), type)

    @overload
    async def ask(self, question: str, *, timeout: Duration | None = None) -> str: ...
    @overload
    async def ask(self, question: str, type: type[T], *, timeout: Duration | None = None) -> T: ...
    @overload
    async def ask(self, question: str, type: object, *, timeout: Duration | None = None) -> Any: ...
    async def ask(self, question: str, type: object = str, *, timeout: Duration | None = None) -> Any:
        """Wait for a person's answer. Raises `TimeoutError`."""
        if not isinstance(question, str):
            raise ConfigError("flow.ask takes the question's text, and then the type of its answer")
        return await self._wait("question", clean(question), self._deadline(timeout), type)

    async def now(self) -> datetime:
        """The time at which this step was first taken."""
        self._replay.require_inside()
        time: datetime = await self._replay.take(Step(StepStarted(new_id("call"), "now", "now")))
        return time

    def _take(self, kind: Any, given: Tool, tool: Tool, written: dict[str, Any]) -> "asyncio.Future[Any]":
        opening = StepStarted(new_id("call"), kind, tool.name, written)
        return self._replay.take(Step(opening, partial(value_of, given), tool))

    def _deadline(self, timeout: Duration | None) -> int | None:
        return None if timeout is None else self._replay.now_ms() + duration_ms("timeout", timeout)

    def _wait(self, kind: WaitKind, name: str, deadline: int | None, type: object = Any) -> "asyncio.Future[Any]":
        replay = self._replay
        replay.require_inside()
        stored = None if type is Any else stored_type(type)
        opening = WaitStarted(
            new_id("wait"), kind, name, replay.scope.program.name, deadline, stored.schema if stored else None
        )
        return replay.take(Step(opening, stored.load if stored else None))
