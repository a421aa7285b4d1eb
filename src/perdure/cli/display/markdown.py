"""Markdown that arrives in pieces. A block is printed once it is whole, so that only the last is ever redrawn."""

from collections.abc import Callable, Iterable
from typing import ClassVar, cast

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table

from perdure.cli.display.paint import styled
from perdure.outputs import CodeOutputModel
from perdure.types.terminal import printable

MAX_BLOCK_CHARACTERS = 100_000  # a longer block is shown as it is written
_REDRAWN_CHARACTERS, _REDRAWN_LINES = 6_000, 120  # a longer block is plain text until it is whole
_DEEPEST = 16  # the parser drops what is nested much deeper
# Without HTML or link definitions, which Rich would drop along with the text in them.
_parser = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("reference")


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = CodeOutputModel(content=str(self.text).rstrip(), language=self.lexer_name)
        yield Padding(code.renderable(), (0, 0, 0, 2), expand=False)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in cast(Table, table).columns:
                column.overflow = "fold"  # Rich would cut a long path short
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)  # an address is shown, never hidden behind its label
        self.parsed = _parser.parse(printable(source))
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # a model that starts a new line means it
                    child.type = "hardbreak"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Without the blank lines that Rich puts around some blocks."""
        lines = list(Segment.split_lines(cast(Iterable[Segment], super().__rich_console__(console, options))))
        filled = [index for index, line in enumerate(lines) if any(segment.text.strip() for segment in line)]
        for line in lines[filled[0] : filled[-1] + 1] if filled else ():
            yield from line
            yield Segment.line()


def rendered(source: str) -> RenderableType:
    if len(source) > MAX_BLOCK_CHARACTERS:
        return styled(source.strip("\n"))
    if source.lstrip().startswith(('{"', "{\n", "[{")):  # a structured answer
        return CodeOutputModel(content=source.strip(), language="json").renderable()
    drawn = _Markdown(source)
    return styled(source.strip("\n")) if any(token.level > _DEEPEST for token in drawn.parsed) else drawn


class MarkdownProse:
    def __init__(self, show_block: Callable[[RenderableType], None]) -> None:
        self._show_block = show_block
        self._unshown = ""
        self._has_new_line = False

    def add(self, text: str) -> None:
        self._unshown += text
        self._has_new_line |= "\n" in text

    def settle(self) -> None:
        """Print every block but the last. Only whole lines count: "2" may yet become the list item "2. b"."""
        if not self._has_new_line or len(self._unshown) > MAX_BLOCK_CHARACTERS:
            return
        self._has_new_line = False
        *lines, _ = self._unshown.split("\n")
        tokens = _parser.parse(printable("".join(f"{line}\n" for line in lines)))
        if len(starts := [token.map[0] for token in tokens if token.level == 0 and token.map]) > 1:
            whole = "".join(f"{line}\n" for line in lines[: starts[-1]])
            self._unshown = self._unshown[len(whole) :]
            self._show_block(rendered(whole))

    def tail(self) -> RenderableType | None:
        if len(self._unshown) > _REDRAWN_CHARACTERS or self._unshown.count("\n") > _REDRAWN_LINES:
            return styled("\n".join(self._unshown[-_REDRAWN_CHARACTERS:].split("\n")[-_REDRAWN_LINES:]))
        return rendered(self._unshown) if self._unshown.strip() else None

    def end(self, *, is_answer: bool) -> None:
        self.settle()
        if self._unshown.strip():
            self._show_block(rendered(self._unshown))
        self.discard()

    def discard(self) -> None:
        self._unshown = ""
