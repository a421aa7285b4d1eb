"""Images, PDFs and audio."""

from __future__ import annotations

from binascii import b2a_base64
from typing import Any, Self

from perdure.outputs.base import ModelContent, ToolOutputModel
from perdure.types.errors import ConfigError
from perdure.types.media import decode_base64, part_from_bytes, sniff
from perdure.types.messages import TextPart
from perdure.types.terminal import printable


class MediaOutputModel(ToolOutputModel):
    """A file in base64. The model gets it as media, not as text."""

    media_type: str
    base64_data: str
    filename: str | None = None

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str | None = None, filename: str | None = None) -> Self:
        """Encode `data`. Without a `media_type`, its signature decides."""
        return cls(
            media_type=media_type or sniff(data) or "application/octet-stream",
            base64_data=b2a_base64(data, newline=False).decode(),
            filename=filename,
        )

    def handle_console(self) -> str:
        return printable(self._describe())

    def handle_api(self) -> dict[str, Any]:
        return {
            "type": "media",
            "media_type": self.media_type,
            "base64_data": self.base64_data,
            "filename": self.filename,
        }

    def handle_model(self) -> ModelContent:
        # What no provider takes is described instead: a refused result would fail every later request too.
        data = decode_base64(self.base64_data)
        if not data:
            return f"{self._describe()}: not shown, because its data is {'not base64' if data is None else 'empty'}"
        try:
            part = part_from_bytes(data, "the result", self.media_type, self.filename)
        except ConfigError:
            return f"{self._describe()}: not shown, because it is not an image, a PDF, audio or text"
        return part.text if isinstance(part, TextPart) else [TextPart(self._describe()), part]

    def _describe(self) -> str:
        digits = len("".join(self.base64_data.split()).rstrip("="))
        details = f"{self.media_type}, {_format_size(digits * 3 // 4)}"
        return f"{self.filename} ({details})" if self.filename else details


def _format_size(size: int) -> str:
    if size < 1024:
        return f"{size} byte{'' if size == 1 else 's'}"
    return f"{size / 1024:.1f} KB" if size < 1024**2 else f"{size / 1024**2:.1f} MB"
