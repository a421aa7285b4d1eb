"""What `perdure sessions` and `perdure show` print."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rich.cells import cell_len

from perdure import Session, SessionInfo
from perdure.cli.display import figures
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.display.paint import one_line, show
from perdure.cli.hints import Hints
from perdure.cli.streams import out, tell
from perdure.types.terminal import printable

_STYLES = {"running": "cyan", "paused": "bold yellow", "finished": "green", "interrupted": "yellow", "failed": "red"}


def show_sessions(found: Sequence[SessionInfo]) -> None:
    """Plain columns, one line a session."""
    rows = [("SESSION", "STATUS", "UPDATED", "TOKENS", "AGENT", "TITLE")]
    for info in found:
        facts = (info.id, info.status, figures.ago(info.updated_ms), figures.tokens(info.total_tokens), info.agent)
        rows.append((*facts, str(info.metadata.get("title", ""))))
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)][:-1]
    for index, (*cells, title) in enumerate(rows):
        styles = ["", _STYLES.get(cells[1], ""), "dim", "dim", "", ""] if index else ["bold"] * 6
        padded = [
            cell + " " * (width + 2 - cell_len(printable(cell))) for cell, width in zip(cells, widths, strict=True)
        ]
        show(one_line(*zip([*padded, title], styles, strict=True)), out)


async def show_session(session: Session[Any, Any], after: int, hints: Hints, *, in_full: bool) -> None:
    printer = EventPrinter(partial(show, stream=out), in_colour=out.is_styled, in_full=in_full)
    if out.is_styled:
        from perdure.cli.display.markdown import MarkdownProse

        printer.prose = MarkdownProse(printer.block)
    async for event in session.events(after):
        printer.take(event)
        if out.has_no_reader:
            return
    printer.announce_open_calls()
    info = session.info
    for call in session.pending:
        printer.ask(call, None, info.agent)
    cost = await session.cost()
    facts = [session.status, f"{info.total_tokens:,} tokens", figures.dollars(cost) if cost else ""]
    printer.note(" · ".join(filter(None, [*facts, f"agent {info.agent}", f"session {session.id}"])))
    if session.pending:
        tell("\n".join(["", *hints.to_decide(session.pending)]))
    elif session.status in ("running", "paused", "failed"):
        aim = "Follow it, or carry it on if no process is running it," if session.status == "running" else "Go on"
        tell(f"{aim} with: {hints.command('resume')}")
