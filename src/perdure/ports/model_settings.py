"""The settings that name a model."""

from dataclasses import dataclass
from typing import get_args

from perdure.ports.model import Model
from perdure.types.errors import ConfigError
from perdure.types.settings import ThinkingLevel, require_number


@dataclass(frozen=True, slots=True)
class AgentConfig:
    """Which model answers, and how hard it thinks."""

    model: Model | str
    thinking_level: ThinkingLevel | None = None

    def __post_init__(self) -> None:
        if self.thinking_level not in (None, *(levels := get_args(ThinkingLevel))):
            raise ConfigError(f"thinking_level must be one of {', '.join(levels)}, not {self.thinking_level!r}")


@dataclass(frozen=True, kw_only=True, slots=True)
class Compaction:
    """When and how a conversation is shortened to fit the context window."""

    threshold: float = 0.8  # the share of the window at which it starts
    keep_turns: int = 2  # the latest turns, which stay word for word
    model: Model | str | None = None  # writes the summaries; by default the agent's own

    def __post_init__(self) -> None:
        require_number("Compaction.keep_turns", self.keep_turns)
        if not 0 < self.threshold <= 1:
            raise ConfigError(f"Compaction.threshold must be above 0 and at most 1, not {self.threshold!r}")
