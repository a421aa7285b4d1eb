"""Text, code and errors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from perdure.outputs.base import ToolOutputModel
from perdure.types.jsonable import compact_json, jsonable
from perdure.types.terminal import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

MAX_HIGHLIGHTED_CHARS = 100_000  # lexers are slow, and some are worse than linear


class TextOutputModel(ToolOutputModel):
    """Plain text."""

    content: str

    def handle_console(self) -> str:
        return printable(self.content)

    def handle_api(self) -> dict[str, Any]:
        return {"type": "text", "content": self.content}

    def handle_model(self) -> str:
        return self.content


class CodeOutputModel(ToolOutputModel):
    """Source code. `language` is a Pygments name; with an unknown one the code is shown without colour."""

    content: str
    language: str

    def handle_console(self) -> str:
        return printable(self.content)

    def handle_api(self) -> dict[str, Any]:
        return {"type": "code", "content": self.content, "language": self.language}

    def handle_model(self) -> str:
        return self.content

    def renderable(self) -> RenderableType:
        from rich.syntax import Syntax
        from rich.text import Text

        code = printable(self.content).removesuffix("\n")
        if len(code) > MAX_HIGHLIGHTED_CHARS:
            return Text(code)
        # The ANSI theme follows the terminal's own palette. Only its colours are kept: a Syntax crops long lines.
        coloured = Syntax(code, self.language, theme="ansi_dark").highlight(code)
        coloured.remove_suffix("\n")
        return Text().append_text(coloured)


class ErrorOutputModel(ToolOutputModel):
    """A failure. Returning one marks the tool's result as an error."""

    error_type: str
    message: str
    context: dict[Any, Any] | None = None

    def handle_console(self) -> str:
        return printable(self._describe())

    def handle_api(self) -> dict[str, Any]:
        context = jsonable(self.context)
        return {"type": "error", "error_type": self.error_type, "message": self.message, "context": context}

    def handle_model(self) -> str:
        return self._describe()

    def renderable(self) -> RenderableType:
        from rich.text import Text

        text = Text(printable(self._describe()), style="red")
        text.stylize("bold", 0, len(printable(self.error_type)))
        return text

    def _describe(self) -> str:
        lines = [": ".join(filter(None, (self.error_type, self.message)))]
        for key, value in jsonable(self.context or {}).items():
            lines.append(f"  {key}: {value if isinstance(value, str) else compact_json(value)}")
        return "\n".join(lines)
