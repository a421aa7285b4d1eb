"""What `perdure sessions` and `perdure show` print."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from perdure import Session, SessionInfo
from perdure.cli.display import figures
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.display.paint import show
from perdure.cli.display.tables import STATUS_STYLES, show_table
from perdure.cli.hints import Hints
from perdure.cli.streams import out, tell


def show_sessions(found: Sequence[SessionInfo]) -> None:
    rows = [
        [
            (info.id, ""),
            (info.status, STATUS_STYLES.get(info.status, "")),
            (figures.ago(info.updated_ms), "dim"),
            (figures.tokens(info.total_tokens), "dim"),
            (info.agent, ""),
            (str(info.metadata.get("title", "")), ""),
        ]
        for info in found
    ]
    show_table(("SESSION", "STATUS", "UPDATED", "TOKENS", "AGENT", "TITLE"), rows)


async def show_session(
    session: Session[Any, Any], parts: Sequence[SessionInfo], after: int, hints: Hints, *, in_full: bool
) -> None:
    """`parts` are the sessions of its sub-agents, nested workflows, scripts and background calls."""
    printer = EventPrinter(partial(show, stream=out), in_colour=out.is_styled, in_full=in_full)
    if out.is_styled:
        from perdure.cli.display.markdown import MarkdownProse

        printer.prose = MarkdownProse(printer.block)
    async for event in session.events(after):
        printer.take(event)
        if out.has_no_reader:
            return
    printer.announce_open_calls()
    info, in_background = session.info, {task.session_id for task in session.background}
    for part in parts:
        if part.id not in in_background and (in_full or part.status in ("running", "paused", "waiting")):
            printer.note(f"Within it: {part.agent}, {part.status}, as session {part.id}")
    for call in session.pending:
        printer.ask(call, None, info.agent)
    for task in session.background:
        printer.note(f"In the background: {task.name}, {task.status}, as session {task.session_id}")
    for wait in session.waits:
        printer.show_wait(wait)
    cost = await session.cost()
    facts = [session.status, f"{info.total_tokens:,} tokens", figures.dollars(cost) if cost else ""]
    printer.note(" · ".join(filter(None, [*facts, f"agent {info.agent}", f"session {session.id}"])))
    if session.pending or session.waits:
        tell("\n".join(["", *hints.to_go_on(session.pending, session.waits)]))
    elif session.status == "failed" and info.parent is None:
        tell(await hints.after_failure(session))
    elif session.status in ("running", "paused"):
        aim = "Follow it, or carry it on if no process is running it," if session.status == "running" else "Go on"
        tell(f"{aim} with: {hints.command('resume')}")
