"""Tables."""

from __future__ import annotations

import csv
import io
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from perdure.outputs.base import ToolOutputModel
from perdure.types.terminal import printable

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType, RenderResult

_NO_ROWS = "(no rows)"
_UNLIMITED_WIDTH = 1_000_000
_MIN_COLUMN_WIDTH = 8  # with its padding and border


class TableOutputModel(ToolOutputModel):
    """Rows under headers. A row may be shorter or longer than the headers."""

    headers: list[str]
    rows: list[list[str]]

    def handle_console(self) -> str:
        from rich.console import Console

        drawn = io.StringIO()
        console = Console(file=drawn, width=_UNLIMITED_WIDTH, height=1, color_system=None, force_jupyter=False)
        console.print(_Grid(self.headers, self.rows))
        return drawn.getvalue().removesuffix("\n")

    def handle_api(self) -> dict[str, Any]:
        return {"type": "table", "headers": list(self.headers), "rows": [list(row) for row in self.rows]}

    def handle_model(self) -> str:
        """CSV, which takes fewer tokens than JSON and stays unambiguous whatever the cells hold."""
        lines = [_csv_line(self.headers)] if self.headers else []
        return "\n".join(lines + ([_csv_line(row) for row in self.rows] or [_NO_ROWS]))

    def renderable(self) -> RenderableType:
        return _Grid(self.headers, self.rows)


def _csv_line(cells: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # only with its own line ending does the writer quote both CR and LF
    return line.getvalue().removesuffix("\r\n")


class _Grid:
    """A Rich table; or, where Rich would squeeze columns down to nothing, a block of lines for each row."""

    def __init__(self, headers: list[str], rows: list[list[str]]) -> None:
        self._headers, *self._rows = [[printable(cell).expandtabs(4) for cell in row] for row in (headers, *rows)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        from rich.table import Table
        from rich.text import Text

        columns = max(map(len, [self._headers, *self._rows]))
        headers = self._headers + [""] * (columns - len(self._headers))
        if not columns:
            yield Text(_NO_ROWS)
        elif columns * _MIN_COLUMN_WIDTH < options.max_width:
            table = Table(show_header=bool(self._headers))
            for header in headers:
                table.add_column(Text(header), overflow="fold")
            for row in self._rows:
                table.add_row(*map(Text, row))
            yield table
        else:
            for index, row in enumerate(self._rows or [[]]):
                if index:
                    yield Text()
                for header, cell in zip_longest(headers, row, fillvalue=""):
                    yield Text.assemble((f"{header}: " if header else "", "bold"), cell)
