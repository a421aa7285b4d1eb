"""What an agent is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from perdure.types.content import SHARED_KINDS, Content
from perdure.types.errors import ConfigError
from perdure.types.jsonable import is_record, jsonable
from perdure.types.media import parse_part, part_from_bytes, part_label
from perdure.types.messages import MediaPart, Message, TextPart
from perdure.types.variant import read_list, read_map
from perdure.types.wire import Decoder

_NO_INPUT = Message.user("(no input)")  # providers refuse an empty message


class AgentInput(Content):
    """Text, Texts, Json, Map, Binary, Multimodal or Empty, which is the default."""

    __slots__ = ()
    _KINDS: ClassVar[Mapping[str, Decoder[Any] | None]] = {**SHARED_KINDS, "Map": read_map, "Multimodal": read_list}
    EMPTY: ClassVar[AgentInput]

    @classmethod
    def map(cls, values: Mapping[str, Any]) -> AgentInput:
        return cls("Map", values)

    @classmethod
    def multimodal(cls, parts: Sequence[Any]) -> AgentInput:
        """Content parts, such as `{"type": "text", "content": ...}` and `{"type": "image_url", "url": ...}`."""
        return cls("Multimodal", parts)

    @classmethod
    def of(cls, value: object) -> AgentInput:
        """Convert a plain value, if it can only mean one variant."""
        if isinstance(value, str):
            return cls.text(value)
        if isinstance(value, AgentInput):
            return value
        if value is None:
            return cls.empty()
        if isinstance(value, bytes | bytearray | memoryview):
            return cls.binary(value)
        if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
            return cls.texts(value)
        if isinstance(value, Mapping):
            return cls.map(value)
        if is_record(value) and not isinstance(value, Message):
            return cls.json(jsonable(value))
        raise ConfigError(
            f"cannot tell what kind of input this {type(value).__name__} is; say so with "
            "AgentInput.text, .texts, .json, .map, .binary or .multimodal"
        )

    def to_text(self) -> str:
        if self.kind == "Multimodal":
            return "\n".join(part_label(part) for part in self._value)
        return super().to_text()

    def to_json(self) -> Any:
        return {"parts": self.value} if self.kind == "Multimodal" else super().to_json()

    def to_message(self) -> Message:
        """The user message that a model gets, which is never empty. Raises `ConfigError` for what cannot be sent."""
        parts: list[TextPart | MediaPart]
        if self.kind == "Multimodal":
            parts = [parse_part(part, f"parts[{index}]") for index, part in enumerate(self._value)]
        elif self.kind == "Binary":
            parts = [part_from_bytes(self._value, "the Binary input")]
        else:
            parts = [TextPart(self.to_text())]
        parts = [part for part in parts if isinstance(part, MediaPart) or (part.text and not part.text.isspace())]
        return Message("user", tuple(parts)) if parts else _NO_INPUT
