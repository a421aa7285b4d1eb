"""What the engine asks of a model."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypedDict, Unpack

from msgspec import Struct, field, structs

from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.errors import ConfigError
from perdure.types.messages import Message, StopReason, Usage
from perdure.types.settings import ThinkingLevel

# Whom a model tells of the tokens that its provider has counted for an attempt that failed.
on_failed_attempt: ContextVar[Callable[[Usage], None] | None] = ContextVar("perdure_on_failed_attempt", default=None)


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]  # JSON Schema of an object


class RequestChanges(TypedDict, total=False):
    messages: Sequence[Message]
    instructions: str
    tools: Sequence[ToolSpec]
    thinking_level: ThinkingLevel | None
    output_schema: dict[str, Any] | None
    max_output_tokens: int | None
    tool_choice: str


class ModelRequest(Struct, frozen=True):
    """One request, already valid in the terms that all providers share.

    `messages` starts with a user message and ends with a user or tool message. No message is empty. An assistant
    message with calls is followed by one tool message for each call, in call order. Two user or two assistant
    messages may be neighbours.
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    thinking_level: ThinkingLevel | None = None  # None leaves it to the provider
    output_schema: dict[str, Any] | None = None  # of an object; set only if the model has `native_output`
    max_output_tokens: int | None = None  # overrides the model's own setting
    # Lives as long as the session is open, so that a model can encode each message once.
    # Between requests, unchanged messages and `tools` are the same objects.
    memo: dict[Any, Any] = field(default_factory=dict)
    tool_choice: str = "auto"  # or "none", "required", or the name of the one tool to call

    def __post_init__(self) -> None:
        if (choice := self.tool_choice) in ("auto", "none"):
            return
        names = [tool.name for tool in self.tools]
        if not (names and choice in ("required", *names)):
            raise ConfigError(
                f"tool_choice must be 'auto', 'none', 'required' or the name of one of the request's tools, "
                f"not {choice!r}. The request has {', '.join(names) or 'no tools'}."
            )

    def replace(self, **changes: Unpack[RequestChanges]) -> "ModelRequest":
        """A copy with these fields changed."""
        return structs.replace(self, **changes)


class ModelReply(Struct, frozen=True):
    """The whole reply: the last item of every stream that succeeds."""

    message: Message
    stop_reason: StopReason = StopReason.STOP
    usage: Usage | None = None


ModelEvent = TextDelta | ReasoningDelta | ModelRetry | ModelReply


class Model(Protocol):
    """Subclass this to add a provider. Only `name` and `stream` are required."""

    name: str
    provider: str = "custom"
    context_window: int | None = None  # None: look it up, or learn it from the first overflow
    max_output_tokens: int | None = None
    native_output: bool = False  # honours `output_schema`, also when the request has tools

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        """Make one attempt: yield deltas and then a `ModelReply`, or raise `ModelError`. The engine retries."""
        ...


def model_id(model: Model) -> str:
    return f"{model.provider}:{model.name}"
