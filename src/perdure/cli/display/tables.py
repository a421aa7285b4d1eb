"""Plain columns, one line a row."""

from collections.abc import Sequence

from rich.cells import cell_len

from perdure.cli.display.paint import one_line, show
from perdure.cli.streams import out
from perdure.types.terminal import printable

STATUS_STYLES = {
    "running": "cyan",
    "paused": "bold yellow",
    "waiting": "blue",
    "finished": "green",
    "interrupted": "yellow",
    "failed": "red",
}


def show_table(heads: Sequence[str], rows: Sequence[Sequence[tuple[str, str]]]) -> None:
    """Each cell is its text and its style."""
    lines = [[(head, "bold") for head in heads], *rows]
    widths = [max(cell_len(printable(text)) for text, _ in column) for column in zip(*lines, strict=True)]
    for *cells, last in lines:
        padded = [
            (text + " " * (width + 2 - cell_len(printable(text))), style)
            for (text, style), width in zip(cells, widths, strict=False)
        ]
        show(one_line(*padded, last), out)
