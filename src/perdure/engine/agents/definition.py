"""An agent's settings, as the engine is given them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure.context import AgentContext
from perdure.engine.agents.answers import OutputType
from perdure.hooks import Hooks, MaybeAwaitable
from perdure.ports.model import Model
from perdure.ports.model_settings import AgentConfig, Compaction
from perdure.tools.base import Tool, Toolset
from perdure.types.settings import ContextConfig, Limits

Instructions = str | Callable[[AgentContext[Any]], MaybeAwaitable[str]]


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    """Those that users see as an agent's attributes."""

    name: str
    aliases: tuple[str, ...]
    config: AgentConfig
    instructions: Instructions
    tools: tuple[Tool | Toolset, ...]
    limits: Limits
    hooks: Hooks
    compaction: Compaction
    context_config: ContextConfig | None


class Definition(NamedTuple):
    settings: Settings
    output: OutputType | None
    resolve_model: Callable[[Model | str], Model]  # given from above, since the engine knows no provider
