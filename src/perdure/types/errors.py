"""Every error that perdure raises on purpose."""

from typing import Literal

ModelErrorKind = Literal[
    "auth",  # a missing or refused key
    "quota",  # out of credit, or told to wait longer than is reasonable
    "rate_limit",
    "overflow",  # the request does not fit the context window
    "request",  # the provider refuses this request, and would again
    "unsupported",  # the model cannot take this input
    "refusal",  # the model or a content filter declined to answer
    "server",
    "connection",
    "timeout",
    "protocol",  # the reply was cut off or cannot be read
    "too_large",  # the reply ran past a size limit
]
_TRANSIENT: frozenset[ModelErrorKind] = frozenset({"rate_limit", "server", "connection", "timeout", "protocol"})


class AgentError(Exception):
    """The base of perdure's errors. The message names the cause and, where there is one, the remedy."""


class ConfigError(AgentError, ValueError):
    """An argument, a setting or the installation is wrong."""


class DecodeError(AgentError, ValueError):
    """Serialized data is malformed. `field` is the path to the fault, such as `tools_used[0].name`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class ModelError(AgentError):
    """A model call failed. `kind` decides whether it is tried again, unless `retryable` is given."""

    def __init__(
        self,
        message: str,
        kind: ModelErrorKind = "request",
        *,
        status: int | None = None,
        retry_after: float | None = None,
        context_window: int | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.retry_after = retry_after  # seconds
        self.context_window = context_window  # the real limit, where an overflow names it
        self._retryable = retryable

    @property
    def retryable(self) -> bool:
        return self.kind in _TRANSIENT if self._retryable is None else self._retryable


class ToolError(AgentError):
    """A tool call failed, or its arguments are invalid."""


class UnknownOutcomeError(ToolError):
    """A call started and left no result, so it may or may not have taken effect."""


class StoreError(AgentError):
    """The store cannot be read or written."""


class LeaseLostError(StoreError):
    """Another owner has taken the session, so this one may not write."""


class SessionError(AgentError):
    """The request conflicts with the session's state."""


class NotFoundError(SessionError, LookupError):
    """No such session, run or pending call."""


class LimitError(AgentError):
    """A run reached a limit. `limit` is the setting's name, such as `max_turns`."""

    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


def missing_extra(extra: str, purpose: str) -> ConfigError:
    """The one line shown when an optional dependency is absent."""
    return ConfigError(f"{purpose} needs the '{extra}' extra: pip install 'perdure[{extra}]'")


def describe(error: BaseException) -> str:
    """An exception in one line. perdure's own messages stand alone; others need their type."""
    if isinstance(error, AgentError):
        return str(error)
    if isinstance(error, BaseExceptionGroup):  # its own text only counts them
        return "; ".join(map(describe, error.exceptions))
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
