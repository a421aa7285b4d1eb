"""Turning a Rich renderable into lines. All that is drawn goes through here, so the only escapes are our colours."""

import io
import os
from collections.abc import Iterable

from rich.color import ColorSystem
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.text import Text
from rich.theme import Theme

from perdure.cli.streams import Stream
from perdure.types.terminal import printable

_UNWRAPPED = 1_000_000
# No backgrounds and no fixed colours, so that it suits any terminal's palette.
_THEME = Theme(
    {
        "markdown.code": "cyan",
        "markdown.code_block": "none",
        "markdown.block_quote": "italic",
        "markdown.h1": "bold underline",
        "markdown.link_url": "dim",
        **{f"markdown.h{level}": "bold" for level in range(2, 7)},
    }
)
_console = Console(file=io.StringIO(), theme=_THEME, markup=False, highlight=False, emoji=False, force_jupyter=False)


def size_of(stream: Stream) -> tuple[int, int]:
    """Columns and rows. A pipe has no edge to wrap at."""
    if not stream.is_terminal:
        return _UNWRAPPED, _UNWRAPPED
    columns, rows = os.get_terminal_size(stream.file.fileno())
    return columns or 80, rows or 24


def styled(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def one_line(*pieces: tuple[str, str]) -> Text:
    """Pieces of text, each with its style, cut at the terminal's edge."""
    line = Text(no_wrap=True, overflow="ellipsis")
    for text, style in pieces:
        line.append(printable(text).replace("\n", " ↵ ").replace("\t", " "), style)
    return line


def paint(renderable: RenderableType, stream: Stream) -> list[str]:
    width = size_of(stream)[0]
    lines = _console.render_lines(renderable, _console.options.update(width=width), pad=False)
    return [_painted(line, stream.is_styled) for line in lines]


def show(renderable: RenderableType, stream: Stream) -> None:
    stream.write("".join(f"{line}\n" for line in paint(renderable, stream)))


def _painted(line: Iterable[Segment], in_colour: bool) -> str:
    segments = [segment for segment in Segment.simplify(line) if not segment.control]
    while segments and not segments[-1].text.strip(" "):  # Rich pads with spaces, which a copy would take along
        segments.pop()
    pieces = []
    for index, (text, style, _) in enumerate(segments, 1):
        text = printable(text.rstrip(" ") if index == len(segments) else text)
        if style and in_colour:
            text = style.clear_meta_and_links().render(text, color_system=ColorSystem.EIGHT_BIT)
        pieces.append(text)
    return "".join(pieces)
