"""The one message type, and its parts. All are immutable, and their text is cleaned when they are made."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from perdure.types.text import clean, is_plain


def _clean_fields(part: Struct, *names: str) -> None:
    for name in names:
        if (text := getattr(part, name)) and (cleaned := clean(text)) is not text:
            force_setattr(part, name, cleaned)


class _Part(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    pass


class TextPart(_Part, frozen=True, tag="text"):
    text: str
    native: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        _clean_fields(self, "text")


class ReasoningPart(_Part, frozen=True, tag="reasoning"):
    text: str
    native: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        _clean_fields(self, "text")


class MediaPart(_Part, frozen=True, tag="media"):
    """An image, a document or audio: either its bytes or a URL that the provider fetches."""

    media_type: str  # may be a wildcard such as image/* for a URL
    data: bytes = b""
    url: str | None = None
    filename: str | None = None

    def __post_init__(self) -> None:
        _clean_fields(self, "media_type", "url", "filename")

    def __repr__(self) -> str:
        return f"MediaPart({self.media_type!r}, {self.url or f'{len(self.data)} bytes'})"


class ToolCallPart(_Part, frozen=True, tag="tool_call"):
    """A call that the model asked for.

    A `Model` puts the provider's id, which may be empty or repeated, in `id`. The engine moves it to `provider_id`
    and mints a unique one.
    """

    id: str
    name: str
    arguments: str = "{}"  # as the model wrote them, so perhaps not valid JSON
    provider_id: str = ""
    native: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not is_plain(f"{self.id}{self.name}{self.arguments}{self.provider_id}"):
            _clean_fields(self, "id", "name", "arguments", "provider_id")


class ToolResultPart(_Part, frozen=True, tag="tool_result"):
    tool_call_id: str
    content: str
    is_error: bool = False
    media: tuple[MediaPart, ...] = ()

    def __post_init__(self) -> None:
        if not (is_plain(self.tool_call_id) and is_plain(self.content)):
            _clean_fields(self, "tool_call_id", "content")


class OpaquePart(_Part, frozen=True, tag="opaque"):
    """A block that perdure does not know, kept so that it can go back to the provider that sent it."""

    native: dict[str, Any]


Part = TextPart | ReasoningPart | MediaPart | ToolCallPart | ToolResultPart | OpaquePart
Role = Literal["user", "assistant", "tool"]


class Message(Struct, frozen=True, omit_defaults=True):
    """One message of a conversation.

    A part's `native` holds what only its provider understands, such as a signature. `origin` says which provider
    that is; any other ignores it.
    """

    role: Role
    parts: tuple[Part, ...]
    origin: str = ""

    def __post_init__(self) -> None:
        if type(self.parts) is not tuple:
            force_setattr(self, "parts", tuple(self.parts))

    @classmethod
    def user(cls, text: str) -> Message:
        return cls("user", (TextPart(text),))

    @classmethod
    def assistant(cls, text: str) -> Message:
        return cls("assistant", (TextPart(text),))

    @classmethod
    def tool_result(cls, tool_call_id: str, content: str, is_error: bool = False) -> Message:
        return cls("tool", (ToolResultPart(tool_call_id, content, is_error),))

    @property
    def text(self) -> str:
        """The visible text: neither reasoning nor tool results."""
        return "".join([part.text for part in self.parts if type(part) is TextPart])

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if type(part) is ToolCallPart]

    @property
    def tool_results(self) -> list[ToolResultPart]:
        return [part for part in self.parts if type(part) is ToolResultPart]


class StopReason(StrEnum):
    """Why a reply ended."""

    STOP = "Stop"
    LENGTH = "Length"
    TOOL_USE = "ToolUse"
    ERROR = "Error"
    ABORTED = "Aborted"


class Usage(Struct, frozen=True, omit_defaults=True):
    """What one model call used. `input_tokens` includes both cache counts, and `output_tokens` includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    model: str = ""  # provider:name, for the price; the engine fills it in if the model does not
    cost: float | None = None  # dollars, where it is already known
    reread_tokens: int = 0  # those of `input_tokens` that further requests read, to continue a reply that was paused
