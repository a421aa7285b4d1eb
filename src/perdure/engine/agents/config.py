"""The model, the tools and the instructions in force: the agent's own, with the session's edits laid over them."""

from __future__ import annotations

import asyncio
import copy
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import count
from typing import Any, Literal

import msgspec

from perdure.context import AgentContext
from perdure.engine.agents.client_tools import client_tools
from perdure.engine.agents.definition import Definition, Settings
from perdure.engine.agents.finder import Finder
from perdure.engine.agents.handoffs import Handoff
from perdure.engine.core.live import Live
from perdure.journal.actions import Policy
from perdure.journal.cuts import PAGING_TOOL
from perdure.journal.history import History
from perdure.journal.transcript import ANSWER_TOOL, Overrides, Transcript
from perdure.journal.weight import weigh_text
from perdure.ports.model import Model, ToolSpec, model_id
from perdure.ports.model_settings import AgentConfig
from perdure.tools.base import Tool, Toolset
from perdure.tools.function import as_tool
from perdure.tools.signature import Signature
from perdure.types.conversation import Projection
from perdure.types.errors import AgentError, ConfigError, describe

_RESERVED = (ANSWER_TOOL, PAGING_TOOL)
_OBJECT = "object:"
_SMALLEST_WINDOW = 2_000  # of any model in the table, which is slow to load and so is not consulted below it


class RequestCache:
    """What an open session keeps from one request to the next."""

    def __init__(self) -> None:
        self.history = History()
        self.memo: dict[Any, Any] = {}
        self.specs: tuple[ToolSpec, ...] = ()
        self.listed: tuple[Settings, list[Tool]] | None = None  # an agent's tools as last listed, toolsets included

    def tools_of(self, agent: Settings) -> list[Tool]:
        if self.listed is not None and self.listed[0] is agent:
            return self.listed[1]
        return [one for one in agent.tools if isinstance(one, Tool)]


def cache_of(live: Live) -> RequestCache:
    cache: RequestCache = live.kept.get(RequestCache) or live.kept.setdefault(RequestCache, RequestCache())
    return cache


class EditedObjects:
    """The models and tools that a session's edits have given. They cannot be stored, so the runtime keeps them."""

    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        self.tools: dict[tuple[str, str], Tool] = {}  # by the agent whose edit it was, and by name

    def copy(self) -> EditedObjects:
        twin = EditedObjects()
        twin.models, twin.tools = dict(self.models), dict(self.tools)
        return twin

    def keep(self, model: Model) -> str:
        """A name for the journal. It means this object here, and the agent's own model in any other process."""
        self.models[name := f"{_OBJECT}{model_id(model)}@{id(model):x}"] = model
        return name

    def config(self, agent: Settings, overrides: Overrides) -> AgentConfig:
        level = overrides.thinking_level
        if not (overrides.model or level):
            return agent.config
        level = agent.config.thinking_level if level is None else None if level == "default" else level
        model = self.models.get(overrides.model) if overrides.model.startswith(_OBJECT) else overrides.model
        return AgentConfig(model or agent.config.model, level)

    def known_tools(self, agent: Settings, own: Iterable[Tool]) -> dict[str, Tool]:
        """What was given to another agent never takes the place of one of this agent's own."""
        known = {name: tool for (_, name), tool in self.tools.items()} | {tool.name: tool for tool in own}
        return known | {
            name: tool for whose in (agent.name, "") for (one, name), tool in self.tools.items() if one == whose
        }

    def chosen_tools(self, agent: Settings, own: list[Tool], overrides: Overrides) -> list[Tool]:
        if overrides.tools is None:
            return own
        known = self.known_tools(agent, own)
        return [known[name] for name in overrides.tools if name in known]


def edits_of(edits: dict[str, EditedObjects], session_id: str) -> EditedObjects:
    return edits.get(session_id) or EditedObjects()


def checked_tools(given: Iterable[Any]) -> tuple[Tool | Toolset, ...]:
    """Functions become tools, and lists are opened. Whatever a model could not be offered is refused now."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ConfigError(f"tools must be a list, not {type(given).__name__}")
    tools: list[Tool | Toolset] = []
    for one in given:
        if isinstance(one, Settings):
            raise ConfigError(f"To give the agent {one.name} to another as a tool, pass its as_tool()")
        if isinstance(one, list | tuple):
            tools += checked_tools(one)
        else:
            tools.append(one if isinstance(one, Toolset) else as_tool(one))
    names = Counter(tool.spec.name for tool in tools if isinstance(tool, Tool) and not _is_lazy(tool))
    for name, uses in names.items():
        if uses > 1 or name in _RESERVED:
            problem = "is used twice" if uses > 1 else "is perdure's own"
            raise ConfigError(f"The tool name {name!r} {problem}. Give another with tool(name=…) or as_tool(name=…).")
    return tuple(tools)


def _is_lazy(tool: Tool) -> bool:
    return isinstance(tool, Handoff) and tool.is_lazy


async def list_tools(given: Sequence[Tool | Toolset], ctx: AgentContext[Any]) -> list[Tool]:
    tools = {tool.name: tool for tool in given if isinstance(tool, Tool)}
    # Side by side, since each may be a server that takes seconds to start.
    listings = [asyncio.ensure_future(_listed(one, ctx)) for one in given if not isinstance(one, Tool)]
    try:
        for listed in await asyncio.gather(*listings) if listings else ():
            for tool in listed:
                if isinstance(tool, Handoff):
                    raise ConfigError("A handoff goes in Agent(tools=…), not in a toolset. Its when= can hide it.")
                _add(tool, tools)
    finally:
        for listing in listings:
            listing.cancel()
    every = dict(tools)
    for finder in (tool for tool in tools.values() if isinstance(tool, Finder)):
        finder.tools = [_add(tool, every) for tool in finder.tools]
    return list(tools.values())


def _add(tool: Tool, tools: dict[str, Tool]) -> Tool:
    if tool.name in tools or tool.name in _RESERVED:
        tool = _renamed(tool, tools)
    return tools.setdefault(tool.name, tool)


async def _listed(toolset: Toolset, ctx: AgentContext[Any]) -> Sequence[Tool]:
    try:
        listing: Callable[..., Awaitable[Sequence[Tool]]] = toolset.list_tools
        signature = Signature(listing)  # which knows the context by its name or its type, but any name will do here
        required = {
            name: ctx for name, one in signature.parameters.items() if one.default is one.empty or name == "ctx"
        }
        positional, keywords = signature.bind(ctx, required)
        return await listing(*positional, **keywords)
    except SystemExit as error:  # which would end the event loop, from a task of its own
        raise AgentError(f"A toolset raised {describe(error)}") from error


def _renamed(tool: Tool, taken: Iterable[str]) -> Tool:
    twin = copy.copy(tool)
    twin.name = next(name for n in count(2) if (name := f"{tool.name}_{n}") not in taken)
    vars(twin).pop("spec", None)
    return twin


def _found(chosen: list[Tool], names: tuple[str, ...]) -> list[Tool]:
    hidden = {tool.name: tool for one in chosen if names and isinstance(one, Finder) for tool in one.tools}
    return [hidden[name] for name in names if name in hidden]


def window_of(model: Model) -> int | None:
    if model.context_window:
        return model.context_window
    from perdure.types.pricing import window_of

    return window_of(model_id(model))


class TurnConfig:
    def __init__(
        self,
        definition: Definition,
        state: Transcript,
        cache: RequestCache,
        edits: EditedObjects,
        extra: Sequence[Tool] = (),
    ) -> None:
        agent, output = definition.settings, definition.output
        config = edits.config(agent, state.overrides)
        self.model = definition.resolve_model(config.model)
        self.model_id = model_id(self.model)
        self.thinking_level = config.thinking_level
        self.instructions = state.system_prompt
        self.output_schema = output.parameters if output and self.model.native_output else None
        answer = [output] if output and not self.output_schema else []
        chosen = edits.chosen_tools(agent, cache.tools_of(agent), state.overrides)
        in_view = (*chosen, *answer, *extra, *_found(chosen, state.found))
        self.conditional = [tool for tool in in_view if tool.offered_when is not None]
        self.tools = {
            tool.name: tool for tool in in_view if tool.offered_when is None or tool.name not in state.withheld
        }
        if state.run and state.run.client:
            own = (*cache.tools_of(agent), *in_view)
            findable = (tool for one in own if isinstance(one, Finder) for tool in one.tools)
            taken = {*_RESERVED, *(tool.name for tool in (*own, *findable))}
            self.tools |= {tool.name: tool for tool in client_tools(state.run, taken)}
        if (specs := tuple(tool.spec for tool in self.tools.values())) != cache.specs:
            cache.specs = specs
        self.specs = cache.specs
        described = msgspec.json.encode((self.specs, self.output_schema)).decode()
        self.overhead = round(weigh_text(self.instructions) + weigh_text(described))
        self._learnt_window = state.windows.get(self.model_id)
        self._threshold = agent.compaction.threshold
        self._window, self._policy = self._limits(self.model.context_window)
        self._may_be_in_table = not self.model.context_window

    def find(self, name: str) -> Tool | None:
        """A tool on offer, or one that a search could find."""
        return self.tools.get(name) or next(iter(_found(list(self.tools.values()), (name,))), None)

    def window(self, tokens: float) -> int | None:
        """The context window, as far as it matters to something of this size."""
        if self._may_be_in_table and (tokens > _SMALLEST_WINDOW or self.model.context_window):
            self._window, self._policy = self._limits(window_of(self.model))
            self._may_be_in_table = False
        return self._window

    def _limits(self, stated: int | None) -> tuple[int | None, Policy]:
        window = min(filter(None, (stated, self._learnt_window)), default=None)
        return window, Policy(self.overhead, window and self.compact_at(window))

    def compact_at(self, window: int) -> int:
        """The threshold, or less if the reply would not fit above it."""
        return min(int(window * self._threshold), window - min(self.model.max_output_tokens or 0, window // 2))

    def policy(self, state: Transcript) -> Policy:
        if self._may_be_in_table:
            self.window(state.window.project(self.overhead))
        return self._policy

    def projection(self, state: Transcript) -> Projection:
        known, window = state.window.calibration, self.window(math.inf)
        source: Literal["real", "heuristic"] = "heuristic" if known.model is None else "real"
        tokens = state.window.project(self.overhead)
        return Projection(tokens, source, known.scale, window, window and self.compact_at(window))
