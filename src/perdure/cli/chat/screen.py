"""`Screen`: an input box and a status line at the bottom of the terminal, with ordinary scrollback above."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Protocol

from prompt_toolkit import ANSI, Application
from prompt_toolkit.application import in_terminal
from prompt_toolkit.application.current import set_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.layout import BufferControl, Dimension, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.output import ColorDepth, create_output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar
from rich.console import RenderableType

from perdure.cli.chat import keys
from perdure.cli.display.paint import paint, size_of, styled
from perdure.cli.streams import Lines, err, out

_FRAME_SECONDS = 0.08
_BOX_ROWS = 10
_ESCAPE_SECONDS = 0.05  # how long Esc waits to turn out to be part of another key


class Owner(Protocol):
    """What a screen shows, and whom it tells of the keys."""

    @property
    def is_animated(self) -> bool: ...
    @property
    def folder(self) -> str: ...
    def above_box(self) -> RenderableType: ...
    def below_box(self) -> RenderableType: ...
    def box_label(self) -> tuple[str, str]: ...
    def on_enter(self) -> None: ...
    def on_escape(self) -> None: ...
    def on_ctrl_c(self) -> None: ...
    def on_ctrl_d(self) -> None: ...


class Screen:
    def __init__(self, owner: Owner) -> None:
        self.box = Buffer(multiline=True, history=keys.open_history())
        self._owner = owner
        self._unprinted: list[str] = []
        self._above = self._below = ANSI("")
        search = SearchToolbar()
        box = Window(
            BufferControl(self.box, search_buffer_control=search.control, preview_search=True),
            height=Dimension(max=_BOX_ROWS),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=self._prefix,
        )
        rule = Window(height=1, char="─", style="class:rule")
        output = create_output(out.file)
        output.enable_cpr = False  # type: ignore[attr-defined]  # some terminals never say where their cursor is
        self._app: Application[None] = Application(
            Layout(HSplit([_text(lambda: self._above), rule, box, search, rule, _text(lambda: self._below)]), box),
            style=Style.from_dict({"rule": "ansibrightblack"}),
            key_bindings=keys.bindings(
                self.box,
                lambda: owner.folder,
                on_enter=owner.on_enter,
                on_escape=owner.on_escape,
                on_ctrl_c=owner.on_ctrl_c,
                on_ctrl_d=owner.on_ctrl_d,
            ),
            color_depth=ColorDepth.DEPTH_8_BIT if out.is_styled else ColorDepth.DEPTH_1_BIT,
            erase_when_done=True,
            min_redraw_interval=0.01,
            before_render=self._before_render,
            output=output,
        )
        self._app.timeoutlen = self._app.ttimeoutlen = _ESCAPE_SECONDS

    def show(self, renderable: RenderableType) -> None:
        """Add to the scrollback."""
        self._unprinted += paint(renderable, out)
        self.refresh()

    def refresh(self) -> None:
        self._app.invalidate()

    def close(self) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit()

    async def run(self) -> None:
        """Until `close`, or the end of the terminal's input."""
        stray = Lines(lambda line: self.show(styled(line)), asyncio.get_running_loop())  # what tools print
        animating = asyncio.create_task(self._animate())
        try:
            with redirect_stdout(stray), redirect_stderr(stray), suppress(EOFError):
                await self._app.run_async(set_exception_handler=False)
        finally:
            animating.cancel()
            stray.close()

    def print_rest(self) -> None:
        out.write("".join(f"{line}\n" for line in self._unprinted))
        self._unprinted = []

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """The bare terminal, for something that draws by itself."""
        with set_app(self._app):
            async with in_terminal():
                self.print_rest()
                with redirect_stderr(err.file):
                    yield

    async def _animate(self) -> None:
        while True:
            await asyncio.sleep(_FRAME_SECONDS)
            if self._owner.is_animated:
                self.refresh()

    def _before_render(self, app: Application[None]) -> None:
        """Printing here, and not by leaving the application, keeps raw mode on: no key is echoed or lost."""
        try:
            above, below = paint(self._owner.above_box(), out), paint(self._owner.below_box(), out)
        except Exception as error:  # it would only fail again at every frame
            if not app.is_done:
                app.exit(exception=error)
            return
        room = size_of(out)[1] - len(below) - min(self.box.document.line_count, _BOX_ROWS) - 4
        self._above, self._below = ANSI("\n".join([*above[-max(room, 1) :], ""])), ANSI("\n".join(below))
        if self._unprinted:
            app.renderer.erase()
            self.print_rest()

    def _prefix(self, line: int, wraps: int) -> StyleAndTextTuples:
        label, style = self._owner.box_label()
        return [(style, " " * len(label) if line or wraps else label)]


def _text(source: Callable[[], ANSI]) -> Window:
    return Window(FormattedTextControl(source), dont_extend_height=True)
