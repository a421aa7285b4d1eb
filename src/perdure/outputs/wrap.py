"""Getting an output model from whatever a tool returned, and back from its API dictionary."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import SerializeAsAny, ValidationError

from perdure.outputs.base import ModelContent, ToolOutputModel
from perdure.outputs.files import FileListOutputModel
from perdure.outputs.media import MediaOutputModel
from perdure.outputs.table import TableOutputModel
from perdure.outputs.text import CodeOutputModel, ErrorOutputModel, TextOutputModel
from perdure.types.jsonable import compact_json, jsonable
from perdure.types.media import decode_text, sniff
from perdure.types.messages import MediaPart, TextPart
from perdure.types.terminal import printable
from perdure.types.text import clean

if TYPE_CHECKING:
    from rich.console import RenderableType

NO_OUTPUT = "(no output)"
_BUILT_IN: dict[str, type[ToolOutputModel]] = {
    "text": TextOutputModel,
    "code": CodeOutputModel,
    "file_list": FileListOutputModel,
    "error": ErrorOutputModel,
    "media": MediaOutputModel,
    "table": TableOutputModel,
}


class GroupOutputModel(ToolOutputModel):
    """Several outputs of one call, such as a caption and two images."""

    items: list[SerializeAsAny[ToolOutputModel]]

    def handle_console(self) -> str:
        return "\n".join(printable(item.handle_console()) for item in self.items)

    def handle_api(self) -> dict[str, Any]:
        return {"type": "group", "items": [item.handle_api() for item in self.items]}

    def handle_model(self) -> ModelContent:
        parts: list[TextPart | MediaPart] = []
        for item in self.items:
            content = item.handle_model()
            parts += [TextPart(content)] if isinstance(content, str) else content
        return parts

    def renderable(self) -> RenderableType:
        from rich.console import Group

        return Group(*(item.renderable() for item in self.items))


class UnknownOutputModel(ToolOutputModel):
    """The API dictionary of a model whose class is not at hand."""

    data: dict[Any, Any]
    console: str | None = None

    def handle_console(self) -> str:
        return self._as_code().handle_console() if self.console is None else self.console

    def handle_api(self) -> dict[str, Any]:
        return self.data

    def renderable(self) -> RenderableType:
        return self._as_code().renderable() if self.console is None else super().renderable()

    def _as_code(self) -> CodeOutputModel:
        return CodeOutputModel(content=compact_json(jsonable(self.data)), language="json")


def wrap(value: object) -> ToolOutputModel:
    """The fitting output model for any value. This never raises."""
    if type(value) is str:
        return TextOutputModel(content=clean(value))
    try:
        if isinstance(value, list | tuple) and any(ToolOutputModel in type(item).__mro__ for item in value):
            return GroupOutputModel(items=[_wrap_one(item) for item in value])
        return _wrap_one(value)
    except Exception:  # a lazy proxy can fail when it is merely asked for its class
        return TextOutputModel(content=f"<{type(value).__name__}>")


def _wrap_one(value: object) -> ToolOutputModel:
    if isinstance(value, ToolOutputModel):
        return value
    if value is None:
        return TextOutputModel(content=NO_OUTPUT)
    if isinstance(value, bytes | bytearray | memoryview):
        if sniff(content := bytes(value)) or (text := decode_text(content)) is None:
            return MediaOutputModel.from_bytes(content)
        return TextOutputModel(content=text)
    data = jsonable(value)
    if isinstance(data, dict | list):
        return CodeOutputModel(content=compact_json(data), language="json")
    return TextOutputModel(content=clean(data) if isinstance(data, str) else compact_json(data))


def is_built_in(output: ToolOutputModel) -> bool:
    """Whether `from_api` can make it again."""
    if type(output) is GroupOutputModel:
        return all(map(is_built_in, output.items))
    return type(output) in _BUILT_IN.values()


def from_api(data: dict[str, Any], console: str | None = None) -> ToolOutputModel:
    """An output model whose `handle_api()` equals `data`: the built-in one that wrote it, or else a generic one."""
    if console is not None:
        return UnknownOutputModel(data=data, console=console)
    items = data.get("items")
    if data.keys() == {"type", "items"} and data["type"] == "group" and isinstance(items, list):
        with suppress(ValidationError):
            return GroupOutputModel(items=[_one_from_api(item) for item in items])
    return _one_from_api(data)


def _one_from_api(data: Any) -> ToolOutputModel:
    kind = data.get("type") if isinstance(data, dict) else None
    if isinstance(kind, str) and kind in _BUILT_IN:
        with suppress(ValidationError):
            output = _BUILT_IN[kind].model_validate(data)
            if output.handle_api() == data:  # a user's own model may reuse a built-in's type, with more keys
                return output
    return UnknownOutputModel(data=data)
