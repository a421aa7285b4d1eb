"""What an operator asks of a runtime: its runs, what they have spent, and the removal of old sessions."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from datetime import datetime
from typing import Any, get_args

from msgspec.structs import replace

from perdure.ports.operations import END_OF_TIME, Operations, Purge, RunInfo, RunInfoStatus, RunQuery, UsageQuery
from perdure.types.errors import ConfigError
from perdure.types.metadata import checked_filter
from perdure.types.text import require_name
from perdure.types.time import Duration, duration_ms, time_ms

Moment = datetime | Duration  # a time, or how long ago
MAX_PAGE = 10_000


class RunListing:
    """What `Runtime.runs` returns."""

    def __init__(self, page: Callable[[RunQuery], Awaitable[list[RunInfo]]], query: RunQuery) -> None:
        self._page, self._query = page, query

    def __await__(self) -> Generator[Any, None, list[RunInfo]]:
        return self._page(self._query).__await__()

    async def __aiter__(self) -> AsyncIterator[RunInfo]:
        query = self._query
        while True:
            for run in (page := await self._page(query)):
                yield run
            if len(page) < query.limit:
                return
            query = replace(query, after=_place(page[-1].cursor))


def require_page_size(limit: int) -> int:
    if type(limit) is not int or not 0 < limit <= MAX_PAGE:
        raise ConfigError(f"limit must be from 1 to {MAX_PAGE}, not {limit!r}; use `async for` to get them all")
    return limit


def period(now: int, since: Moment | None, until: Moment | None) -> tuple[int, int]:
    start = 0 if since is None else _moment_ms("since", since, now)
    return start, END_OF_TIME if until is None else _moment_ms("until", until, now)


def _moment_ms(name: str, moment: Moment, now: int) -> int:
    return time_ms(name, moment) if isinstance(moment, datetime) else max(0, now - duration_ms(name, moment))


def _place(cursor: str) -> tuple[int, int]:
    if not (isinstance(cursor, str) and (found := re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,18})", cursor))):
        raise ConfigError(f"after takes the `cursor` of the last run of the page before, not {cursor!r:.60}")
    return int(found[1]), int(found[2])


def run_query(
    status: RunInfoStatus | None,
    agent: str | None,
    metadata: dict[str, Any] | None,
    between: tuple[int, int],
    unknown: bool,
    after: str | None,
    limit: int,
) -> RunQuery:
    if status not in (None, *(statuses := get_args(RunInfoStatus))):
        raise ConfigError(f"status must be one of {', '.join(statuses)}, not {status!r}")
    if agent is not None:
        require_name(agent, "agent", 4_000)
    place = None if after is None else _place(after)
    return RunQuery(status, agent, checked_filter(metadata), *between, bool(unknown), place, require_page_size(limit))


def usage_query(group_by: str | None, metadata: dict[str, Any] | None, between: tuple[int, int]) -> UsageQuery:
    group_by = None if group_by is None else require_name(group_by, "group_by")
    return UsageQuery(group_by, checked_filter(metadata), *between)


async def purge(
    store: Operations, now: int, older_than: Moment, metadata: dict[str, Any] | None, unfinished: bool, dry_run: bool
) -> list[str]:
    before = min(_moment_ms("older_than", older_than, now), now) + 1
    batch, session_ids = Purge(before, checked_filter(metadata), bool(unfinished), bool(dry_run)), list[str]()
    while True:
        started = time.monotonic()
        if not (purged := await store.purge(batch)).session_ids:
            return session_ids
        session_ids += purged.session_ids
        batch = replace(batch, after=purged.last)
        await asyncio.sleep(0 if dry_run else time.monotonic() - started)  # which leaves half the time to live runs
