"""The places where user code may change what a run does. Events only observe."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from perdure.context import AgentContext
from perdure.journal.entries import PendingCall
from perdure.ports.model import ModelRequest
from perdure.types.messages import MediaPart, Message, TextPart

if TYPE_CHECKING:
    from perdure.outputs import ToolOutputModel

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call with validated arguments."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Allow:
    """Run the call without asking anyone."""


@dataclass(frozen=True, slots=True)
class Deny:
    """Do not run the call, and tell the model the reason. From a guard: refuse the input or the answer."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Run the call with these arguments instead."""

    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Ask:
    """Pause until someone decides."""

    reason: str = ""


class InputText(str):
    """The text of a prompt or a steering message, as `on_input` is given it."""

    media: tuple[MediaPart, ...] = ()  # that came with it

    @classmethod
    def of(cls, message: Message) -> "InputText":
        text = cls("\n".join(part.text for part in message.parts if type(part) is TextPart))
        text.media = tuple(part for part in message.parts if type(part) is MediaPart)
        return text


Verdict = Allow | Deny | Rewrite | Ask | None
Approver = Callable[[PendingCall], MaybeAwaitable[bool | Verdict]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Hooks:
    """Each is sync or async, and returns None to change nothing. After a crash a hook may run a second time."""

    before_model: Callable[[AgentContext[Any], ModelRequest], MaybeAwaitable[ModelRequest | None]] | None = None
    before_tool: Callable[[AgentContext[Any], ToolCall], MaybeAwaitable[Verdict]] | None = None
    after_tool: "Callable[[AgentContext[Any], ToolCall, ToolOutputModel], Any] | None" = None
    compact: Callable[[AgentContext[Any], Sequence[Message]], MaybeAwaitable[str | Sequence[Message] | None]] | None = (
        None
    )
    on_input: Callable[[AgentContext[Any], InputText], Any] | None = None
    on_output: Callable[[AgentContext[Any], Any], Any] | None = None
