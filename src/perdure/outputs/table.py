"""Tables."""

from __future__ import annotations

import csv
import io
from typing import TYPE_CHECKING, Any

from perdure.outputs.base import ToolOutputModel
from perdure.types.terminal import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_UNLIMITED_WIDTH = 1_000_000


class TableOutputModel(ToolOutputModel):
    """Rows under headers. A row may be shorter or longer than the headers."""

    headers: list[str]
    rows: list[list[str]]

    def handle_console(self) -> str:
        from rich.console import Console

        drawn = io.StringIO()
        Console(file=drawn, width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False).print(self._table())
        return drawn.getvalue().removesuffix("\n")

    def handle_api(self) -> dict[str, Any]:
        return {"type": "table", "headers": list(self.headers), "rows": [list(row) for row in self.rows]}

    def handle_model(self) -> str:
        """CSV, which takes fewer tokens than JSON and stays unambiguous whatever the cells hold."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([self.headers, *self.rows] if self.headers else self.rows)
        return text.getvalue().removesuffix("\n") if self.rows else f"{text.getvalue()}(no rows)"

    def renderable(self) -> RenderableType:
        return self._table()

    def _table(self) -> RenderableType:
        from rich.table import Table
        from rich.text import Text

        def cell(text: str) -> Text:
            return Text(printable(text).expandtabs(4))

        columns = max(map(len, [self.headers, *self.rows]))
        if not columns:
            return Text("(no rows)")
        table = Table(show_header=bool(self.headers))
        for header in self.headers + [""] * (columns - len(self.headers)):
            table.add_column(cell(header), overflow="fold")
        for row in self.rows:
            table.add_row(*map(cell, row))
        return table
