"""The base of every output model."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from perdure.types.errors import ConfigError
from perdure.types.jsonable import compact_json, jsonable
from perdure.types.messages import MediaPart, TextPart
from perdure.types.terminal import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

ModelContent = str | Sequence[TextPart | MediaPart]


class ToolOutputModel(BaseModel, ABC):
    """A tool's result. A subclass needs `handle_console` and `handle_api`; the rest has defaults."""

    model_config = ConfigDict(defer_build=True)  # a program pays only for the models that it uses

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass that rewords its parent's text must not be printed as the parent.
        if "handle_console" in vars(cls) and "renderable" not in vars(cls):
            cls.renderable = ToolOutputModel.renderable  # type: ignore[method-assign]

    @abstractmethod
    def handle_console(self) -> str:
        """The text for a terminal. It is returned, not printed."""

    @abstractmethod
    def handle_api(self) -> dict[str, Any]:
        """The dictionary for a JSON response."""

    def handle_model(self) -> ModelContent:
        """What the language model reads: text, or text and media parts. By default, the API dictionary as JSON."""
        return compact_json(jsonable(self.handle_api()))

    def renderable(self) -> RenderableType:
        """What Rich prints. By default, the console text, with no markup or escape code obeyed."""
        from rich.text import Text

        return Text(printable(self.handle_console()))

    def handle(self) -> str | dict[str, Any]:
        """Do as DISPLAY_MODE says: print and return text (console), return a dictionary (api), or both (hybrid)."""
        setting = os.environ.get("DISPLAY_MODE", "")
        mode = setting.strip().lower() or "console"
        if mode not in ("console", "api", "hybrid"):
            raise ConfigError(f"DISPLAY_MODE must be console, api or hybrid, not {setting!r}")
        if mode != "api":
            _print(self.renderable())
        return self.handle_console() if mode == "console" else self.handle_api()


def _print(renderable: RenderableType) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console()
    with console.capture() as captured:
        # Text is left for the terminal to wrap, so that a long line survives a pipe or a copy.
        console.print(renderable, soft_wrap=isinstance(renderable, Text))
    console.file.write(captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding))
    console.file.flush()
