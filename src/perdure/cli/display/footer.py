"""The last lines of a terminal, redrawn on stderr while the lines above it stay."""

from rich.console import RenderableType

from perdure.cli.display.paint import paint, show, size_of
from perdure.cli.streams import Stream, err


class Footer:
    """It neither hides the cursor nor changes a mode, so the terminal is sound however the process ends."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def draw(self, renderable: RenderableType) -> None:
        self._replace(paint(renderable, err)[-max(size_of(err)[1] - 2, 1) :])

    def clear(self) -> None:
        self._replace([])

    def show_above(self, renderable: RenderableType, stream: Stream = err) -> None:
        self.clear()
        show(renderable, stream)

    def _replace(self, lines: list[str]) -> None:
        if lines != self._lines:
            back = f"\r\x1b[{len(self._lines)}A\x1b[J" if self._lines else ""
            err.write(back + "".join(f"{line}\n" for line in lines))
            self._lines = lines
