"""What the engine is given: an agent's definition, and what one caller binds to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from perdure.context import AgentContext
from perdure.engine.answers import OutputType
from perdure.hooks import Hooks, MaybeAwaitable, Verdict
from perdure.journal.entries import PendingCall
from perdure.ports.model import Model
from perdure.tools.base import Tool, Toolset
from perdure.types.settings import AgentConfig, Compaction, ContextConfig, Limits, ThinkingLevel

Instructions = str | Callable[[AgentContext[Any]], MaybeAwaitable[str]]
Approver = Callable[[PendingCall], MaybeAwaitable[bool | Verdict]]


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    name: str
    config: AgentConfig
    instructions: Instructions
    tools: tuple[Tool | Toolset, ...]
    limits: Limits
    hooks: Hooks
    compaction: Compaction
    context_config: ContextConfig | None
    _output: OutputType | None
    _resolve_model: Callable[[Model | str], Model]  # given from above, since the engine knows no provider

    @property
    def model(self) -> Model:
        return self._resolve_model(self.config.model)

    @property
    def thinking_level(self) -> ThinkingLevel | None:
        return self.config.thinking_level


class Binding(Struct, frozen=True):
    agent: Definition
    deps: Any = None
    approve: Approver | None = None
