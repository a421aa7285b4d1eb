"""What the content of an input and of an output have in common."""

from __future__ import annotations

from binascii import b2a_base64
from collections.abc import Sequence
from typing import Any, Self

from perdure.types.jsonable import compact_json
from perdure.types.variant import Variant, read_bytes, read_json, read_text, read_texts

SHARED_KINDS = {"Text": read_text, "Texts": read_texts, "Json": read_json, "Binary": read_bytes, "Empty": None}


class Content(Variant):
    __slots__ = ()
    _DEFAULT = "Empty"

    @classmethod
    def text(cls, text: str) -> Self:
        return cls._make("Text", text) if type(text) is str else cls("Text", text)

    @classmethod
    def texts(cls, texts: Sequence[str]) -> Self:
        return cls("Texts", texts)

    @classmethod
    def json(cls, value: Any) -> Self:
        return cls("Json", value)

    @classmethod
    def binary(cls, data: bytes | bytearray | memoryview | Sequence[int]) -> Self:
        return cls("Binary", data)

    @classmethod
    def empty(cls) -> Self:
        return cls("Empty")

    def as_text(self) -> str | None:
        """The string of a Text, and None for every other variant."""
        return self._value if self.kind == "Text" else None

    def as_json(self) -> Any:
        """The value of a Json, and None for every other variant."""
        return self.value if self.kind == "Json" else None

    def is_empty(self) -> bool:
        """True for Empty alone, not for an empty string or list."""
        return self.kind == "Empty"

    def to_text(self) -> str:
        """Any variant as text."""
        match self.kind:
            case "Text":
                return str(self._value)
            case "Texts":
                return "\n".join(self._value)
            case "Binary":
                return str(self._value, "utf-8", "replace")
            case "Empty":
                return ""
        return compact_json(self._value)

    def to_json(self) -> Any:
        """Any variant as a JSON value. Unlike `to_dict`, this does not say which variant it was."""
        if self.kind == "Binary":
            return {"binary": b2a_base64(self._value, newline=False).decode()}
        return self.value
