"""`Agent`: a frozen definition, which any number of sessions share."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import FrozenInstanceError
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack, overload

from perdure.context import AgentContext
from perdure.engine import requests
from perdure.engine.answers import OutputType
from perdure.engine.definition import Approver, Definition
from perdure.engine.setup import checked_tools
from perdure.hooks import Hooks, MaybeAwaitable
from perdure.models.resolve import resolve_model
from perdure.ports.model import Model
from perdure.run import Output, Run
from perdure.runtime import Runtime
from perdure.session import Deps
from perdure.tools.base import Tool, Toolset
from perdure.types.errors import ConfigError, SessionError
from perdure.types.event import AgentEvent
from perdure.types.input import AgentInput
from perdure.types.output import AgentOutput
from perdure.types.settings import AgentConfig, Compaction, ContextConfig, Limits, ThinkingLevel, require_kind
from perdure.types.text import require_name

if TYPE_CHECKING:
    from collections.abc import Sequence

    from perdure.types.conversation import ConversationState
    from perdure.types.messages import Message


class _Settings(TypedDict, Generic[Deps], total=False):
    name: str
    instructions: str | Callable[[AgentContext[Deps]], MaybeAwaitable[str]]
    tools: Iterable[Tool | Toolset | Callable[..., Any]]
    limits: Limits | None
    hooks: Hooks | None
    thinking_level: ThinkingLevel | None
    compaction: Compaction | None
    context_config: ContextConfig | None


class RunOptions(TypedDict, Generic[Deps], total=False):
    deps: Deps
    approve: Approver | None  # decides on the spot, so that the run need not pause
    context: AgentContext[Deps] | None  # its values, signal, bus and settings become the run's
    history: ConversationState | Sequence[Message] | None  # what a new session starts from
    runtime: Runtime | None  # stores the run
    session: str | None
    key: str | None  # a run with this key that has finished is not made again


class Agent(Definition, Generic[Output, Deps]):
    """A model with instructions and tools.

    Args:
        model: A `Model`, a string such as "anthropic:NAME", or an `AgentConfig`.
        name: How stored sessions, servers and workers know this agent.
        instructions: A string, or a function of the context, which is called once a run.
        tools: Functions, tools, and sets of tools such as an MCP server.
        output: Any type that pydantic validates. By default the answer is text.
    """

    @overload
    def __init__(
        self, model: Model | str | AgentConfig, *, output: type[Output] = ..., **settings: Unpack[_Settings[Deps]]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, Deps], model: Model | str | AgentConfig, *, output: object, **settings: Unpack[_Settings[Deps]]
    ) -> None: ...
    def __init__(
        self,
        model: Model | str | AgentConfig,
        *,
        name: str = "agent",
        instructions: str | Callable[[AgentContext[Deps]], MaybeAwaitable[str]] = "",
        tools: Iterable[Tool | Toolset | Callable[..., Any]] = (),
        output: object = str,
        limits: Limits | None = None,
        hooks: Hooks | None = None,
        thinking_level: ThinkingLevel | None = None,
        compaction: Compaction | None = None,
        context_config: ContextConfig | None = None,
    ) -> None:
        if isinstance(model, AgentConfig):
            thinking_level, model = thinking_level or model.thinking_level, model.model
        if not (isinstance(instructions, str) or callable(instructions)):
            raise ConfigError(f"instructions must be a string or a function, not {type(instructions).__name__}")
        require_kind("limits", limits, Limits)
        require_kind("hooks", hooks, Hooks)
        require_kind("compaction", compaction, Compaction)
        require_kind("context_config", context_config, ContextConfig)
        named = cache(resolve_model)
        super().__init__(
            require_name(name, "An agent's name"),
            AgentConfig(model, thinking_level),
            instructions,
            checked_tools(tools),
            limits or Limits(),
            hooks or Hooks(),
            compaction or Compaction(),
            context_config,
            None if output in (str, None) else OutputType(output),
            lambda spec: named(spec) if isinstance(spec, str) else resolve_model(spec),
        )
        for spec in (model, self.compaction.model or model):  # so that a wrong one is refused now
            self._resolve_model(spec)

    async def run(self, input: object, **options: Unpack[RunOptions[Deps]]) -> AgentOutput[Output]:
        """Run until the answer, a pause or an interrupt. Cancelling this stops the run. A failure raises `RunError`."""
        async with self._attended(input, options, is_read=False) as run:
            return await run.output()

    def run_sync(self, input: object, **options: Unpack[RunOptions[Deps]]) -> AgentOutput[Output]:
        """`run`, for sync code and notebooks."""
        from perdure.engine.portal import run_blocking

        return run_blocking(self.run(input, **options))

    async def stream(self, input: object, **options: Unpack[RunOptions[Deps]]) -> AsyncGenerator[AgentEvent, None]:
        """`run`, as events. Closing the stream stops the run."""
        async with self._attended(input, options, is_read=True) as run, aclosing(aiter(run)) as events:
            async for event in events:
                yield event

    def replace(self, model: Model | str | None = None, **changes: Unpack[_Settings[Deps]]) -> Agent[Output, Deps]:
        """A copy with another model or other settings."""
        settings: Any = {name: getattr(self, name) for name in _Settings.__optional_keys__} | changes
        output: Any = self._output.kind if self._output else str
        return Agent(model or self.config.model, output=output, **settings)

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """This agent as a tool of another. Each call gets a session of its own."""
        from perdure.engine.subagent import SubAgent

        return SubAgent(self, name or self.name, description or f"Hand a task to the agent {self.name}.")

    @asynccontextmanager
    async def _attended(self, input: object, options: RunOptions[Deps], is_read: bool) -> AsyncIterator[Run[Output]]:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"A run takes {', '.join(sorted(RunOptions.__optional_keys__))}, not {unknown.pop()}")
        message = AgentInput.of(input).to_message()
        runtime, session_id, key = options.get("runtime"), options.get("session"), options.get("key")
        if (session_id is not None and runtime is None) or (key is not None and session_id is None):
            raise ConfigError("A key belongs to a session, and a session to a runtime: give runtime= and session=")
        require_kind("runtime", runtime, Runtime)
        require_kind("context", context := options.get("context"), AgentContext)
        if runtime is None:
            runtime = Runtime()
            runtime._keeps_sessions = False
        session = await runtime.session(
            self,
            session_id,
            deps=options.get("deps"),
            approve=options.get("approve"),
            history=options.get("history"),
        )
        driver = session._driver
        ticket = requests.expect_run(driver, requests.run_id_for(key), session._bound)
        if context not in (None, ticket.context) and ticket.is_flowing:
            raise SessionError(f"The run {ticket.run_id!r} is under way, so it cannot be given another context")
        ticket.context = ticket.context or context
        feed = ticket.feed(driver.live.context._bus) if is_read else None
        async with requests.attended(driver, ticket):
            is_new = await requests.send(driver, ticket, message, retry=True)
            yield Run(session, driver, ticket, feed if is_new else None)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError("An Agent is frozen. Make another, or change one session with session.edit().")

    def __repr__(self) -> str:
        return f"<Agent {self.name!r}>"
