"""The ways in which a model's text reaches the person. Which one depends on where it goes."""

from collections.abc import Callable
from typing import Protocol

from rich.console import RenderableType

from perdure.cli.display.paint import styled
from perdure.cli.streams import Stream
from perdure.types.terminal import printable

_TAIL_CHARACTERS = 4_000


class Prose(Protocol):
    def add(self, text: str) -> None: ...

    def settle(self) -> None:
        """Called a few times a second: print what can no longer change."""
        return

    def tail(self) -> RenderableType | None:
        """What has not been printed yet, for a place that is redrawn."""
        return None

    def end(self, *, is_answer: bool) -> None: ...

    def discard(self) -> None:
        """The attempt has failed."""


class WholeProse(Prose):
    """Each reply as it is written, once it is whole. Without `shows_answer`, the caller prints the last one."""

    def __init__(self, show_block: Callable[[RenderableType], None], *, shows_answer: bool) -> None:
        self._show_block = show_block
        self._shows_answer = shows_answer
        self._text = ""

    def add(self, text: str) -> None:
        self._text += text

    def tail(self) -> RenderableType | None:
        return styled(text) if (text := self._text[-_TAIL_CHARACTERS:].strip("\n")) else None

    def end(self, *, is_answer: bool) -> None:
        if self._text.strip() and (self._shows_answer or not is_answer):
            self._show_block(styled(self._text.strip("\n")))
        self.discard()

    def discard(self) -> None:
        self._text = ""


class TypedProse(Prose):
    """Piece by piece, for a terminal that takes no escapes."""

    def __init__(self, stream: Stream, start_block: Callable[[], None]) -> None:
        self._stream = stream
        self._start_block = start_block
        self._has_started = False
        self._held = ""  # line ends, since the reply may stop after them, or a CR be half of a CRLF

    def add(self, text: str) -> None:
        text = self._held + text
        if body := text.rstrip("\r\n"):
            if not self._has_started:
                self._has_started = True
                self._start_block()
            self._stream.write(printable(body))
        self._held = text[len(body) :]

    def end(self, *, is_answer: bool) -> None:
        self.discard()

    def discard(self) -> None:
        if self._has_started:
            self._stream.write("\n")
        self._has_started, self._held = False, ""
