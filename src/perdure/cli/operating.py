"""The commands that look across a whole store: runs, usage and purge, and the settling of an unknown outcome."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from perdure.cli import options as o
from perdure.types.errors import ConfigError, NotFoundError

if TYPE_CHECKING:
    from perdure import RunInfo, Runtime

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_WHEN = "Such as 90m, 12h, 30d, 2030-01-31 or 2030-01-31T12:00Z."

Metadata = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Only sessions with this in their metadata. May be repeated.")
]
Since = Annotated[str | None, Option(metavar="WHEN", help=f"From this time on. {_WHEN}")]
Until = Annotated[str | None, Option(metavar="WHEN", help="Before this time.")]


def runs(
    status: Annotated[
        str | None,
        Option("--status", metavar="STATUS", help="running, paused, waiting, finished, interrupted or failed."),
    ] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only those of this agent or workflow.")] = None,
    unknown: Annotated[bool, Option("--unknown", help="Only those with an unknown outcome to settle.")] = False,
    since: Since = None,
    until: Until = None,
    metadata: Metadata = None,
    limit: Annotated[int, Option("--limit", "-n", min=0, metavar="N", help="How many; 0 for all.")] = 20,
    store: o.StoreUrl = None,
    as_json: o.AsJson = False,
) -> None:
    """List runs, with their errors and costs, the latest first."""
    from perdure.cli.display.operations import show_runs, show_unserved
    from perdure.cli.streams import tell

    chosen: dict[str, Any] = {"status": status, "agent": agent, "unknown": unknown, **_filters(since, until, metadata)}

    async def work(runtime: Runtime) -> None:
        found: list[RunInfo] = []
        has_more = False
        async for run in runtime.runs(**chosen):
            if has_more := 0 < limit == len(found):
                break
            found.append(run)
        show_runs(found, store, has_more=has_more, as_json=as_json)
        if not found and agent and ":" in agent:
            tell("Here --agent takes an agent's name, as `perdure sessions` lists it, and not MODULE:NAME.")
        show_unserved(await runtime.queues())

    _report(store, work)


def usage(
    group_by: Annotated[
        str | None, Option("--group-by", "-g", metavar="KEY", help="agent, model, day, or a metadata key.")
    ] = None,
    since: Since = None,
    until: Until = None,
    metadata: Metadata = None,
    store: o.StoreUrl = None,
    as_json: o.AsJson = False,
) -> None:
    """Sum the tokens and dollars that have been spent."""
    from perdure.cli.display.operations import show_usage

    chosen = _filters(since, until, metadata)

    async def work(runtime: Runtime) -> None:
        show_usage(await runtime.usage(group_by=group_by, **chosen), group_by, as_json=as_json)

    _report(store, work)


def purge(
    older_than: Annotated[str, Option(metavar="WHEN", help=f"How long a session must have been idle. {_WHEN}")],
    metadata: Metadata = None,
    unfinished: Annotated[
        bool, Option("--unfinished", help="Also those that are paused, waiting, queued or crashed.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the ids of the sessions, and delete nothing.")] = False,
    store: o.StoreUrl = None,
) -> None:
    """Delete idle sessions for good, with their sub-agents and media."""
    from perdure.cli.display.operations import show_purged

    chosen: dict[str, Any] = {"older_than": _moment("--older-than", older_than), "metadata": _metadata(metadata)}

    async def work(runtime: Runtime) -> None:
        show_purged(await runtime.purge(**chosen, unfinished=unfinished, dry_run=dry_run), dry_run=dry_run)

    _report(store, work)


def settle(
    session: o.SessionId,
    call: Annotated[str, Argument(metavar="CALL", help="The call's id, as `perdure runs --unknown` lists it.")],
    happened: Annotated[bool, Option("--happened/--did-not-happen", help="Whether the call took effect.")],
    result: Annotated[
        str | None, Option(metavar="VALUE", help="What the tool would have returned, or what you found. JSON or text.")
    ] = None,
    by: Annotated[str | None, Option(metavar="NAME", help="Who found out. Default: your user name.")] = None,
    store: o.StoreUrl = None,
) -> None:
    """Record what became of a call whose outcome is unknown."""
    from perdure.cli.loading import user_name
    from perdure.cli.streams import tell
    from perdure.cli.typed_values import json_or_text

    async def work(runtime: Runtime) -> None:
        value = None if result is None else json_or_text(result)
        await (await runtime.open(session)).settle(call, happened=happened, result=value, by=by or user_name())
        tell(f"Recorded that the call {'took' if happened else 'did not take'} effect.")

    _run(store, work)


def _run(store: str | None, work: Callable[[Runtime], Awaitable[None]]) -> None:
    from perdure.cli.managing import with_commands

    with_commands(store, lambda commands: work(commands.runtime))


def _report(store: str | None, work: Callable[[Runtime], Awaitable[None]]) -> None:
    from perdure.cli.streams import tell

    try:
        _run(store, work)
    except NotFoundError as error:  # a store that nothing has written to yet is empty, which is no failure
        tell(str(error))


def _filters(since: str | None, until: str | None, pairs: list[str] | None) -> dict[str, Any]:
    return {"since": _moment("--since", since), "until": _moment("--until", until), "metadata": _metadata(pairs)}


def _metadata(pairs: list[str] | None) -> dict[str, Any]:
    from perdure.cli.session_commands import metadata_pair

    return dict(map(metadata_pair, pairs or ()))


def _moment(option: str, text: str | None) -> datetime | timedelta | None:
    """A time with no zone is in UTC, as the days of usage and budgets are."""
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text):
            return timedelta(**{_UNITS[found[2]]: float(found[1])})
        return moment if (moment := datetime.fromisoformat(text)).tzinfo else moment.replace(tzinfo=UTC)
    raise ConfigError(f"{option} takes a length of time or a date, not {text!r}. {_WHEN}")
