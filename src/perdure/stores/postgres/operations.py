"""An operator's questions."""

from collections.abc import Sequence
from typing import Any

import msgspec

from perdure.ports.operations import Backlog, Mention, Purge, Purged, RunInfo, RunQuery, UsageQuery, UsageRow
from perdure.stores import reports
from perdure.stores.columns import SCHEDULED, needing_people
from perdure.stores.postgres import writes
from perdure.stores.postgres.connection import Connection, rows, transaction
from perdure.stores.postgres.reads import DIALECT
from perdure.stores.sums import hidden_labels, usage_rows

_WITH_LABEL = """
SELECT wanted, metadata FROM unnest(%b::text[]) AS wanted
JOIN perdure.sessions ON n = (SELECT session FROM perdure.labels WHERE label = wanted LIMIT 1)
"""
_IS_FREE = """NOT perdure.is_held(epoch)
    AND NOT EXISTS (SELECT FROM perdure.sessions WHERE root = s.n AND epoch != '' AND perdure.is_held(epoch))"""
_BACKLOG = f"""
SELECT (SELECT min(due_ms) FROM perdure.sessions WHERE {SCHEDULED} AND due_ms <= %s AND (
        epoch IS NULL OR split_part(epoch, '.', 1) NOT IN (SELECT name FROM perdure.live_owners)
    )),
    (SELECT count(*) FROM ({needing_people("perdure.sessions")}) paused),
    (SELECT count(*) FROM perdure.sessions WHERE parent IS NULL AND status = 'waiting'),
    (SELECT count(*) FROM perdure.unknown_calls JOIN perdure.sessions s ON n = session
        WHERE parent IS NULL OR {DIALECT.is_step})
"""


async def _rows(db: Connection, sql: str, values: Any) -> list[Any]:
    cursor = await db.execute(sql.replace("?", "%s").encode(), values, prepare=False)  # the best plan depends on them
    return await cursor.fetchall()


async def runs(db: Connection, query: RunQuery) -> list[RunInfo]:
    return [reports.read_run(row) for row in await _rows(db, *reports.runs(DIALECT, query))]


async def usage(db: Connection, query: UsageQuery) -> list[UsageRow]:
    sums = reports.read_sums(await _rows(db, *reports.usage(DIALECT, query)))
    found = await rows(db, _WITH_LABEL, [hidden]) if (hidden := hidden_labels(query, sums)) else []
    return usage_rows(query, sums, {label: msgspec.json.decode(metadata) for label, metadata in found})


async def purge(db: Connection, purge: Purge) -> Purged:
    idle = reports.idle_sessions(DIALECT, purge)
    search = f"SELECT n, id, head FROM perdure.sessions s WHERE {idle.sql} AND {_IS_FREE}"
    first = f"{search} ORDER BY n LIMIT {reports.PURGE_BATCH}"
    if purge.dry_run:
        return reports.purged(purge, reports.purge_batch(await _rows(db, first, idle.values)))
    async with transaction(db):
        batch: list[tuple[int, str]] = []
        while not batch and (locked := await _rows(db, f"{first} FOR UPDATE OF s SKIP LOCKED", idle.values)):
            # They are looked at again, since an item may have reached an inbox between the search and the lock.
            values = [*idle.values, [row[0] for row in locked]]
            batch = reports.purge_batch(await _rows(db, f"{search} AND n = ANY (?::bigint[]) ORDER BY n", values))
        if batch:
            await writes.one(db, writes.delete([session_id for _, session_id in batch]))
    return reports.purged(purge, batch)


async def mentions(db: Connection, session_ids: Sequence[str], text: str) -> list[Mention]:
    return [Mention(*row) for row in await _rows(db, *reports.mentions(DIALECT, session_ids, text))]


async def backlog(db: Connection, now_ms: int) -> Backlog:
    return Backlog(*(await rows(db, _BACKLOG, [now_ms]))[0])
