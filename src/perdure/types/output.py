"""What an agent gives back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Literal, Self, cast, get_args

from msgspec import UNSET, UnsetType
from typing_extensions import TypeVar

from perdure.types.content import SHARED_KINDS, Content
from perdure.types.errors import AgentError, ConfigError, DecodeError
from perdure.types.jsonable import jsonable
from perdure.types.messages import Usage
from perdure.types.trace import ReasoningStep, ReasoningStepType, TokenUsage, ToolUsage
from perdure.types.variant import read_text
from perdure.types.wire import Count, Decoder, Fields, join_path, read

__all__ = [
    "STATUS_KEY",
    "AgentOutput",
    "OutputContent",
    "ReasoningStep",
    "ReasoningStepType",
    "RunError",
    "RunStatus",
    "TokenUsage",
    "ToolUsage",
]

T = TypeVar("T", default=str)
RunStatus = Literal["finished", "paused", "waiting", "interrupted", "failed"]
STATUS_KEY = "perdure.status"  # in `metadata`; left out when finished
_WHY_NO_VALUE = {
    "paused": "the run is paused, so it has no value yet; approve or deny its calls, or answer it, then resume it",
    "waiting": "the run waits for a timer or a signal, so it has no value yet; await run.result() waits for it",
    "interrupted": "the run was interrupted, so it has no value; to_text() gives what it had written",
    "failed": "the run failed",
}


class OutputContent(Content):
    """Text, Texts, Json, Binary, Stream, Error or Empty."""

    __slots__ = ()
    _KINDS: ClassVar[Mapping[str, Decoder[Any] | None]] = {**SHARED_KINDS, "Stream": None, "Error": read_text}
    EMPTY: ClassVar[OutputContent]
    STREAM: ClassVar[OutputContent]

    @classmethod
    def stream(cls) -> OutputContent:
        """A marker for content that is delivered separately, as a stream."""
        return cls("Stream")

    @classmethod
    def error(cls, message: str) -> OutputContent:
        return cls("Error", message)

    def is_error(self) -> bool:
        return self.kind == "Error"

    def to_text(self) -> str:
        if self.kind == "Stream":
            return "[STREAM]"
        return f"Error: {self._value}" if self.is_error() else super().to_text()

    def to_json(self) -> Any:
        if self.kind == "Stream":
            return {"stream": True}
        return {"error": self._value} if self.is_error() else super().to_json()


@dataclass(frozen=True)
class AgentOutput(Generic[T]):
    """The result of a run. `T` is the type of `value`. Every `with_*` method returns a new output."""

    content: OutputContent = OutputContent.EMPTY
    metadata: dict[str, Any] = field(default_factory=dict)
    tools_used: list[ToolUsage] = field(default_factory=list)
    reasoning_steps: list[ReasoningStep] = field(default_factory=list)
    duration_ms: int = 0
    token_usage: TokenUsage | None = None
    # These two stay in this process: they are neither serialized nor compared.
    usage: tuple[Usage, ...] = field(default=(), kw_only=True, compare=False, repr=False)  # one per model call
    parsed: T | UnsetType = field(default=UNSET, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.content, OutputContent):
            raise ConfigError(
                f"AgentOutput.content must be an OutputContent, not a {type(self.content).__name__}; "
                "use AgentOutput.text, .json or .error"
            )

    @staticmethod
    def text(text: str) -> AgentOutput[str]:
        return AgentOutput(OutputContent.text(text))

    @staticmethod
    def json(value: Any) -> AgentOutput[Any]:
        return AgentOutput(OutputContent.json(value))

    @staticmethod
    def error(message: str) -> AgentOutput[Any]:
        return AgentOutput(OutputContent.error(message))

    def with_duration(self, duration_ms: int) -> Self:
        if type(duration_ms) is not int or duration_ms < 0:
            raise ConfigError(f"duration_ms must be a whole number of milliseconds, not {duration_ms!r}")
        return replace(self, duration_ms=duration_ms)

    def with_metadata(self, key: str, value: Any) -> Self:
        try:
            entry = _read_metadata({key: value}, "metadata")
        except DecodeError as error:
            raise ConfigError(str(error)) from None
        return replace(self, metadata=self.metadata | entry)

    def with_tool_usage(self, usage: ToolUsage) -> Self:
        return replace(self, tools_used=[*self.tools_used, usage])

    def with_tools_used(self, usages: Iterable[ToolUsage]) -> Self:
        return replace(self, tools_used=list(usages))

    def with_reasoning_step(self, step: ReasoningStep) -> Self:
        return replace(self, reasoning_steps=[*self.reasoning_steps, step])

    def with_reasoning_steps(self, steps: Iterable[ReasoningStep]) -> Self:
        return replace(self, reasoning_steps=list(steps))

    def with_token_usage(self, usage: TokenUsage) -> Self:
        return replace(self, token_usage=usage)

    def as_text(self) -> str | None:
        """The string of Text content, and None for any other."""
        return self.content.as_text()

    def to_text(self) -> str:
        return self.content.to_text()

    def is_error(self) -> bool:
        return self.content.is_error()

    @property
    def status(self) -> RunStatus:
        return cast(RunStatus, self.metadata.get(STATUS_KEY, "failed" if self.is_error() else "finished"))

    @property
    def value(self) -> T:
        """An instance of the agent's `output` type, or else the text. Raises `RunError` unless finished."""
        if self.is_error():
            raise RunError(self.content.value, self)
        if self.status != "finished":
            raise RunError(_WHY_NO_VALUE[self.status], self)
        if self.parsed is not UNSET:
            return self.parsed
        return cast(T, self.content.value if self.content.kind in ("Json", "Binary") else self.to_text())

    @property
    def cost(self) -> float | None:
        """Dollars, or None if no model was called or a price is not known."""
        if not self.usage:
            return None
        from perdure.types.pricing import cost_of

        return cost_of(self.usage)

    def to_dict(self) -> dict[str, Any]:
        return {
            "content": self.content.to_dict(),
            "metadata": {key: jsonable(value) for key, value in self.metadata.items()},
            "tools_used": [usage.to_dict() for usage in self.tools_used],
            "reasoning_steps": [step.to_dict() for step in self.reasoning_steps],
            "duration_ms": self.duration_ms,
            "token_usage": self.token_usage.to_dict() if self.token_usage else None,
        }

    @staticmethod
    def from_dict(data: Any, path: str = "") -> AgentOutput[Any]:
        """The reverse of `to_dict`. Only `content` is required."""
        fields = Fields(data, path, "AgentOutput")
        return AgentOutput(
            fields.decode("content", OutputContent.from_dict),
            fields.decode("metadata", _read_metadata, {}),
            fields.decode_each("tools_used", ToolUsage.from_dict),
            fields.decode_each("reasoning_steps", ReasoningStep.from_dict),
            fields.get("duration_ms", Count, 0),
            fields.decode("token_usage", TokenUsage.from_dict, None),
        )


class RunError(AgentError):
    """A run did not finish. `output` holds what it did until then."""

    def __init__(self, message: str, output: AgentOutput[Any]) -> None:
        super().__init__(message, output)
        self.output = output

    def __str__(self) -> str:
        return str(self.args[0])


def _read_metadata(data: Any, path: str) -> dict[str, Any]:
    metadata = {key: read(value, Any, join_path(path, key)) for key, value in read(data, dict[str, Any], path).items()}
    if metadata.get(STATUS_KEY, "finished") not in (statuses := get_args(RunStatus)):
        raise DecodeError(join_path(path, STATUS_KEY), f"expected one of {', '.join(statuses)}")
    return metadata
