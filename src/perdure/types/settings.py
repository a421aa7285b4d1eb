"""Settings, as immutable values."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from perdure.types.errors import ConfigError

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]


def require_kind(name: str, value: object, kind: type) -> None:
    if not (value is None or isinstance(value, kind)):
        raise ConfigError(f"Expected {name}={kind.__name__}(…), not {type(value).__name__}")


def require_number(name: str, value: object, minimum: float = 0, *, inclusive: bool = False) -> None:
    """Refuse anything but None or a number above `minimum`."""
    if value is None:
        return
    if isinstance(value, int | float) and (value > minimum or (inclusive and value == minimum)):
        return
    raise ConfigError(f"{name} must be a number {'of at least' if inclusive else 'above'} {minimum}, not {value!r}")


def require_count(name: str, value: object) -> None:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ConfigError(f"{name} must be a whole number from 0 up, not {value!r}")


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """What one run may use. None is no limit. Tokens, tool calls and cost include those of sub-agents."""

    max_turns: int | None = 100  # model replies
    max_tokens: int | None = None  # input plus output
    max_tool_calls: int | None = None
    max_seconds: float | None = None  # of work: waiting for approval is free
    max_cost: float | None = None  # dollars
    max_steps: int = 100_000  # of a workflow, its waits included
    max_parallel_calls: int = 64
    max_depth: int = 5  # levels of sub-agents
    max_result_chars: int = 50_000  # of one tool result, as the model sees it
    max_call_attempts: int = 3  # starts of one repeatable call, across crashes
    max_output_attempts: int = 3  # answers that may fail to validate as `output`
    max_identical_calls: int | None = None  # turns in which one call gives the same result

    def __post_init__(self) -> None:
        for limit in fields(self):
            may_be_zero = limit.name in ("max_tool_calls", "max_depth")
            require_number(f"Limits.{limit.name}", getattr(self, limit.name), inclusive=may_be_zero)
        require_number("Limits.max_identical_calls", self.max_identical_calls, 1)


@dataclass(frozen=True, slots=True)
class ContextConfig:
    """Settings of one execution."""

    timeout_ms: int | None = None
    max_retries: int = 3  # of one model call
    enable_tracing: bool = False
    custom: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_number("ContextConfig.timeout_ms", self.timeout_ms)
        require_count("ContextConfig.max_retries", self.max_retries)
