"""The commands that look at stored sessions and act on them. None needs the agent, and none runs it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from perdure.cli import options as o

if TYPE_CHECKING:
    from perdure.cli.session_commands import SessionCommands

CallId = Annotated[str | None, Argument(metavar="CALL", help="The call's id. Not needed if only one is waiting.")]
Every = Annotated[bool, Option("--all", help="Every waiting call.")]
By = Annotated[str | None, Option(metavar="NAME", help="Who decided, for the journal. Default: your user name.")]
NewId = Annotated[str | None, Option("--id", metavar="ID", help="The new session's id.")]


def with_commands(
    store: str | None, work: Callable[[SessionCommands], Awaitable[None]], *, may_create: bool = False
) -> None:
    import asyncio

    from perdure import Runtime
    from perdure.cli.loading import existing_store_url, store_url
    from perdure.cli.session_commands import SessionCommands

    async def main() -> None:
        async with Runtime(store_url(store) if may_create else existing_store_url(store)) as runtime:
            await work(SessionCommands(runtime, store))

    asyncio.run(main())


def sessions(
    status: Annotated[
        str | None,
        Option("--status", metavar="STATUS", help="new, running, paused, waiting, finished, interrupted or failed."),
    ] = None,
    metadata: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Only those with this in their metadata. May be repeated.")
    ] = None,
    limit: Annotated[int, Option("--limit", "-n", min=0, metavar="N", help="How many; 0 for all.")] = 20,
    store: o.StoreUrl = None,
    as_json: o.AsJson = False,
) -> None:
    """List sessions, newest first."""
    from perdure import NotFoundError
    from perdure.cli.streams import tell

    try:
        with_commands(store, lambda commands: commands.list_sessions(status, metadata or (), limit, as_json=as_json))
    except NotFoundError as error:  # a store that nothing has written to yet is empty, which is no failure
        tell(str(error))


def show(
    session: o.SessionId,
    full: Annotated[bool, Option("--full", help="Do not shorten prompts and results.")] = False,
    after: Annotated[int, Option(min=0, metavar="SEQ", help="Only the events after this one.")] = 0,
    store: o.StoreUrl = None,
    as_json: o.AsJson = False,
) -> None:
    """Print a session's conversation or steps, and what it waits for."""
    with_commands(store, lambda commands: commands.show(session, after, in_full=full, as_json=as_json))


def approve(
    session: o.SessionId,
    call: CallId = None,
    every: Every = False,
    arguments: Annotated[str | None, Option(metavar="JSON", help="Run it with these arguments instead.")] = None,
    by: By = None,
    store: o.StoreUrl = None,
) -> None:
    """Let a waiting call run once the session is resumed."""
    with_commands(store, lambda commands: commands.approve(session, call, every, arguments, by))


def deny(
    session: o.SessionId,
    call: CallId = None,
    every: Every = False,
    reason: Annotated[str, Option(metavar="TEXT", help="What the model is told.", show_default=False)] = "",
    by: By = None,
    store: o.StoreUrl = None,
) -> None:
    """Refuse a waiting call."""
    with_commands(store, lambda commands: commands.deny(session, call, every, reason, by))


def waits(
    session: Annotated[str | None, Argument(metavar="SESSION", help="Default: all whose run is unfinished.")] = None,
    store: o.StoreUrl = None,
    as_json: o.AsJson = False,
) -> None:
    """List the questions, signals and timers that runs wait for."""
    with_commands(store, lambda commands: commands.list_waits(session, as_json=as_json))


def answer(
    session: o.SessionId,
    value: Annotated[str, Argument(metavar="VALUE", help="Text, yes or no, or JSON, as the question's type needs.")],
    wait: Annotated[str | None, Option(metavar="ID", help="The question. Not needed if only one is open.")] = None,
    by: By = None,
    store: o.StoreUrl = None,
) -> None:
    """Answer a question of a workflow or of an MCP server."""
    with_commands(store, lambda commands: commands.answer(session, value, wait, by))


def signal(
    session: o.SessionId,
    name: Annotated[str, Argument(metavar="NAME", help="As the workflow gives it to flow.receive.")],
    value: Annotated[str | None, Argument(metavar="VALUE", help="JSON, or else text. Default: null.")] = None,
    key: Annotated[str | None, Option("--key", metavar="KEY", help="Signals with the same key count once.")] = None,
    store: o.StoreUrl = None,
) -> None:
    """Send a signal, which is kept until a workflow receives it."""
    with_commands(store, lambda commands: commands.signal(session, name, value, key))


def stop(session: o.SessionId, store: o.StoreUrl = None) -> None:
    """Interrupt a session's run, in whichever process it is."""
    with_commands(store, lambda commands: commands.stop(session))


def fork(
    session: o.SessionId,
    turn: Annotated[int | None, Option(min=0, metavar="N", help="Keep only the first N replies of the model.")] = None,
    new_id: NewId = None,
    store: o.StoreUrl = None,
) -> None:
    """Copy a session, and print the copy's id."""
    with_commands(store, lambda commands: commands.fork(session, turn, new_id))


def export(
    session: o.SessionId,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="In place of stdout.")] = None,
    store: o.StoreUrl = None,
) -> None:
    """Write a session, with its sub-agents and media, as JSON Lines."""
    with_commands(store, lambda commands: commands.export(session, output))


def import_(
    file: Annotated[str | None, Argument(metavar="FILE", help="What `export` wrote. Default: piped input.")] = None,
    new_id: NewId = None,
    store: o.StoreUrl = None,
) -> None:
    """Store an exported session, and print its id."""
    from perdure.cli.session_commands import read_export

    data = read_export(file)
    with_commands(store, lambda commands: commands.import_session(data, new_id), may_create=True)


def delete(
    sessions: Annotated[list[str], Argument(metavar="SESSION", help="The ids of the sessions.")],
    store: o.StoreUrl = None,
) -> None:
    """Remove sessions for good, with their sub-agents and media."""
    with_commands(store, lambda commands: commands.delete(sessions))
