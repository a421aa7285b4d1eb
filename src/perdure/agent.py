"""`Agent`: a frozen definition, which any number of sessions share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import FrozenInstanceError
from functools import cache
from typing import Any, Generic, TypedDict, Unpack, overload

from perdure.context import AgentContext
from perdure.engine.agents.answers import OutputType
from perdure.engine.agents.config import checked_tools
from perdure.engine.agents.definition import Definition, Settings
from perdure.engine.agents.handoffs import Handoff, HistoryFilter
from perdure.engine.agents.loop import AgentProgram
from perdure.engine.agents.sub_agent import SubAgent
from perdure.engine.core.scope import Deps, Output
from perdure.hook_lists import combined
from perdure.hooks import Hooks, MaybeAwaitable
from perdure.models.resolve import resolve_model
from perdure.ports.model import Model
from perdure.ports.model_settings import AgentConfig, Compaction
from perdure.runnable import RunOptions, RunsInOneCall
from perdure.tools.base import Condition, ContextToolset, Tool, Toolset
from perdure.types.errors import ConfigError
from perdure.types.output import AgentOutput
from perdure.types.settings import ContextConfig, Limits, ThinkingLevel, require_kind
from perdure.types.text import require_name, require_names
from perdure.types.time import Duration


class _Settings(TypedDict, Generic[Deps], total=False):
    name: str
    aliases: Iterable[str]
    instructions: str | Callable[[AgentContext[Deps]], MaybeAwaitable[str]]
    tools: Iterable[Tool | Toolset | ContextToolset | Callable[..., Any]]
    limits: Limits | None
    hooks: Hooks | Sequence[Hooks] | None
    thinking_level: ThinkingLevel | None
    compaction: Compaction | None
    context_config: ContextConfig | None


class Agent(Settings, RunsInOneCall[Output, Deps]):
    """A model with instructions and tools.

    Args:
        model: A `Model`, a string such as "anthropic:NAME", or an `AgentConfig`.
        name: How stored sessions, servers and workers know this agent.
        aliases: Earlier names, which stored runs may still have.
        instructions: A string, or a function of the context, which is called once a run.
        tools: Functions, tools, and sets of tools such as an MCP server.
        output: Any type that pydantic validates. By default the answer is text.
        hooks: One `Hooks`, or a list of them, which act in order.
    """

    internal: AgentProgram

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
        aliases: Iterable[str] = (),
        instructions: str | Callable[[AgentContext[Deps]], MaybeAwaitable[str]] = "",
        tools: Iterable[Tool | Toolset | ContextToolset | Callable[..., Any]] = (),
        output: object = str,
        limits: Limits | None = None,
        hooks: Hooks | Sequence[Hooks] | None = None,
        thinking_level: ThinkingLevel | None = None,
        compaction: Compaction | None = None,
        context_config: ContextConfig | None = None,
    ) -> None:
        if isinstance(model, AgentConfig):
            thinking_level, model = thinking_level or model.thinking_level, model.model
        if not (isinstance(instructions, str) or callable(instructions)):
            raise ConfigError(f"instructions must be a string or a function, not {type(instructions).__name__}")
        require_kind("limits", limits, Limits)
        require_kind("compaction", compaction, Compaction)
        require_kind("context_config", context_config, ContextConfig)
        named = cache(resolve_model)
        super().__init__(
            require_name(name, "An agent's name"),
            require_names(aliases, "aliases"),
            AgentConfig(model, thinking_level),
            instructions,
            checked_tools(tools),
            limits or Limits(),
            combined(hooks),
            compaction or Compaction(),
            context_config,
        )
        definition = Definition(
            self,
            None if output in (str, None) else OutputType(output),
            lambda spec: named(spec) if isinstance(spec, str) else resolve_model(spec),
        )
        vars(self)["internal"] = AgentProgram(definition)
        for spec in (model, self.compaction.model or model):  # so that a wrong one is refused now
            definition.resolve_model(spec)

    @property
    def model(self) -> Model:
        return self.internal.definition.resolve_model(self.config.model)

    @property
    def thinking_level(self) -> ThinkingLevel | None:
        return self.config.thinking_level

    async def run(self, input: object, **options: Unpack[RunOptions[Deps]]) -> AgentOutput[Output]:
        """Run until it ends, parks or is interrupted. Cancelling this stops the run. A failure raises `RunError`."""
        return await self._output(input, options)

    def replace(self, model: Model | str | None = None, **changes: Unpack[_Settings[Deps]]) -> Agent[Output, Deps]:
        """A copy with another model or other settings."""
        settings: Any = {name: getattr(self, name) for name in _Settings.__optional_keys__} | changes
        output: Any = kind.kind if (kind := self.internal.definition.output) else str
        copy: Agent[Output, Deps] = Agent(model or self.config.model, output=output, **settings)
        copy.internal.original = self.internal.original
        return copy

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        input: type | None = None,
        approval: bool | Callable[..., Any] = False,
        approval_timeout: Duration | None = None,
        when: Condition | None = None,
    ) -> Tool:
        """This agent as a tool of another. Each call gets a session of its own.

        Args:
            input: A pydantic model, dataclass or TypedDict, whose fields are the tool's parameters in place of `task`.
                The agent is given them as JSON.
            approval: As for `tool`, and so are `approval_timeout` and `when`.
        """
        description = description or f"Hand a task to the agent {self.name}."
        return SubAgent(self.internal, name or self.name, description, input, approval, approval_timeout, when)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError("An Agent is frozen. Make another, or change one session with session.edit().")

    def __repr__(self) -> str:
        return f"<Agent {self.name!r}>"


def handoff(
    agent: Agent[Any, Any] | Callable[[], Agent[Any, Any]],
    *,
    name: str | None = None,
    description: str | None = None,
    when: Condition | None = None,
    history: HistoryFilter | None = None,
) -> Tool:
    """A tool by which a model hands the run, and the conversation after it, to another agent.

    Args:
        agent: The target, or a function that returns it, for one that is defined later.
        name: By default `transfer_to_` and the target's name.
        when: As for `tool`.
        history: Takes the context and the messages, and returns those that the conversation goes on with.
    """
    return Handoff(agent, name, description, when, history)
