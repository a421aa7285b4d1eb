"""Tool calls, their results, and requests for approval."""

import json
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from perdure import PendingCall
from perdure.cli.display.paint import one_line, styled
from perdure.events import ToolFinished
from perdure.outputs import CodeOutputModel, ErrorOutputModel, TableOutputModel, TextOutputModel, ToolOutputModel

RESULT_LINES = 8
DIFF_LINES = 40
_LINE_CHARACTERS = 400
_ARGUMENT_CHARACTERS = 60
_MARKS = {
    "ok": ("●", "green"),
    "error": ("✗", "red"),
    "unknown": ("?", "bold yellow"),
    "rejected": ("○", "red"),
    "denied": ("○", "yellow"),
}


class Gutter:
    """A renderable behind a rule. With `most`, long lines are cut, and so is the middle."""

    def __init__(self, body: RenderableType, most: int | None = None, style: str = "dim") -> None:
        self._body, self._most, self._rule = body, most, Segment("  │ ", Style.parse(style))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        inner = options.update(width=max(options.max_width - len(self._rule.text), 1))
        lines = console.render_lines(self._body, inner, pad=False)
        if self._most is not None and len(lines) > self._most + 1:
            head, left_out, tail = _ends(lines, self._most)
            lines = [*head, [Segment(left_out, Style(dim=True))], *tail]
        for line in lines:
            yield self._rule
            yield from line
            yield Segment.line()


def heading(name: str, arguments: dict[str, Any], mark: tuple[str, str], note: str = "") -> Text:
    return one_line((f"{mark[0]} ", mark[1]), (name, "bold"), (_summary(arguments), ""), (note and f"  {note}", "dim"))


def finished(name: str, result: ToolFinished, arguments: dict[str, Any]) -> Text:
    took = f"{result.duration_ms / 1000:.1f} s" if result.duration_ms >= 1000 else ""
    return heading(name, arguments, _MARKS[result.outcome], took)


def result_body(result: ToolFinished, *, in_full: bool, in_colour: bool) -> RenderableType:
    if result.outcome not in ("ok", "error"):
        return Gutter(styled(result.text, _MARKS[result.outcome][1]))
    output = result.output
    if in_full:
        return Gutter(_drawn(output, in_colour))
    most = DIFF_LINES if isinstance(output, CodeOutputModel) and output.language == "diff" else RESULT_LINES
    if isinstance(output, TableOutputModel):  # cut by rows, so that its frame stays whole
        table = _drawn(output.model_copy(update={"rows": output.rows[:most]}), in_colour)
        rest = len(output.rows) - most
        return Gutter(Group(table, Text(f"… {rest:,} more rows", "dim")) if rest > 0 else table, DIFF_LINES)
    if isinstance(output, TextOutputModel | CodeOutputModel):  # cut first, since colouring all of it would be slow
        lines = output.content.rstrip("\n").split("\n")
        if len(lines) > most + 1:
            head, left_out, tail = _ends(lines, most)
            lines = [*head, left_out, *tail]
        output = output.model_copy(update={"content": "\n".join(_cut(line, _LINE_CHARACTERS) for line in lines)})
    body = _drawn(output, in_colour)
    if isinstance(body, Text) and not isinstance(output, ErrorOutputModel):
        body.no_wrap, body.overflow = "\n" in body.plain, "ellipsis"
        body.highlight_regex(r"(?m)^… [\d,]+ more lines$", "dim not bold default")
    return Gutter(body, most)


def request(call: PendingCall, preview: ToolOutputModel | None, asker: str = "") -> RenderableType:
    """All that a person decides on. Nothing in it is cut."""
    title = Text.assemble(("◆ ", "yellow"), styled(call.name, "bold"), styled(f"{asker} needs approval"))
    shown = [] if preview is None else [preview.renderable()]
    if preview is None or isinstance(preview, ErrorOutputModel):
        shown.insert(0, _arguments(call.arguments))
    if call.reason:
        warning = " Approving it may do the same thing twice." if call.is_repeat else ""
        shown.append(styled(call.reason + warning, "bold yellow"))
    return Group(title, Gutter(Group(*shown), style="yellow"))


def _arguments(arguments: dict[str, Any]) -> Text:
    lines = []
    for name, value in arguments.items():
        is_prose = isinstance(value, str) and "\n" in value
        shown = f"\n{value}".replace("\n", "\n  ") if is_prose else json.dumps(value, ensure_ascii=False)
        lines.append(Text.assemble(styled(f"{name}: ".replace("\n", "\\n"), "dim"), styled(shown)))
    return Text("\n").join(lines) if lines else Text("(no arguments)", "dim")


def _drawn(output: ToolOutputModel, in_colour: bool) -> RenderableType:
    drawn = output.renderable() if in_colour else styled(output.handle_console())
    if isinstance(drawn, Text):
        drawn.rstrip()
    return drawn


def _summary(arguments: dict[str, Any]) -> str:
    """The first argument bare, if it is text. What would not fit on a line is left to the result to show."""
    words = []
    for index, (name, value) in enumerate(arguments.items()):
        if index == 0 and isinstance(value, str):
            words.append(_cut(value, _LINE_CHARACTERS))
        elif not (isinstance(value, str) and "\n" in value):
            words.append(f"{name}={_cut(json.dumps(value, ensure_ascii=False), _ARGUMENT_CHARACTERS)}")
    return "".join(f" {word}" for word in words)


def _ends(lines: list[Any], most: int) -> tuple[list[Any], str, list[Any]]:
    tail = most * 3 // 8
    return lines[: most - tail], f"… {len(lines) - most:,} more lines", lines[-tail:]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
