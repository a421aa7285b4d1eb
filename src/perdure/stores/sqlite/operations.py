"""An operator's questions. Each function runs inside a transaction on the database's thread."""

from collections.abc import Sequence
from contextlib import closing
from sqlite3 import Connection

import msgspec

from perdure.ports.operations import Backlog, Mention, Purge, Purged, RunInfo, RunQuery, UsageQuery, UsageRow
from perdure.stores import reports
from perdure.stores.columns import SCHEDULED, needing_people
from perdure.stores.labels import labels
from perdure.stores.sqlite import writes
from perdure.stores.sqlite.leases import is_leased
from perdure.stores.sqlite.owners import Owners
from perdure.stores.sqlite.queries import DIALECT, json_text
from perdure.stores.sums import hidden_labels, usage_rows

_FEW = 2_000  # sessions with a label, up to which it is quicker to sort their runs than to go through all in order
_WITH_LABEL = """
SELECT value, metadata FROM json_each(?) JOIN sessions ON n = (SELECT session FROM labels WHERE label = value LIMIT 1)
"""
_COUNTS = f"""
SELECT (SELECT count(*) FROM ({needing_people("sessions")})),
    (SELECT count(*) FROM sessions WHERE parent IS NULL AND status = 'waiting'),
    (SELECT count(*) FROM unknown_calls JOIN sessions s ON n = session WHERE parent IS NULL OR {DIALECT.is_step})
"""
_OLDEST_BY_EPOCH = f"""
SELECT min(due_ms), id, epoch FROM sessions INDEXED BY sessions_by_due
WHERE {SCHEDULED} AND due_ms <= ? GROUP BY epoch
"""


def runs(db: Connection, query: RunQuery) -> list[RunInfo]:
    sql = f"SELECT count(*) < {_FEW} FROM (SELECT 1 FROM labels WHERE label = ? LIMIT {_FEW})"
    rare = {
        key: value
        for (key, value), label in zip(query.metadata.items(), labels(query.metadata), strict=True)
        if db.execute(sql, (label,)).fetchone()[0]
    }
    rare_first = msgspec.structs.replace(query, metadata={**rare, **query.metadata})
    return [reports.read_run(row) for row in db.execute(*reports.runs(DIALECT, rare_first, joined=bool(rare)))]


def usage(db: Connection, query: UsageQuery) -> list[UsageRow]:
    sums = reports.read_sums(db.execute(*reports.usage(DIALECT, query)))
    found = db.execute(_WITH_LABEL, (json_text(hidden),)) if (hidden := hidden_labels(query, sums)) else ()
    return usage_rows(query, sums, {label: msgspec.json.decode(metadata) for label, metadata in found})


def purge(db: Connection, purge: Purge, owners: Owners) -> Purged:
    is_live, idle = owners.liveness(), reports.idle_sessions(DIALECT, purge)

    def is_free(n: int) -> bool:
        family = db.execute("SELECT id, epoch FROM sessions WHERE (n = :n OR root = :n) AND epoch != ''", {"n": n})
        return not any(is_leased(session_id, epoch, is_live) for session_id, epoch in family.fetchall())

    with closing(db.execute(f"SELECT n, id, head FROM sessions s WHERE {idle.sql} ORDER BY n", idle.values)) as rows:
        batch = reports.purge_batch(row for row in rows if is_free(row[0]))
    for _, session_id in () if purge.dry_run else batch:
        writes.delete(db, session_id)
    return reports.purged(purge, batch)


def mentions(db: Connection, session_ids: Sequence[str], text: str) -> list[Mention]:
    return [Mention(*row) for row in db.execute(*reports.mentions(DIALECT, session_ids, text))]


def backlog(db: Connection, now_ms: int, owners: Owners) -> Backlog:
    is_live, rows = owners.liveness(), db.execute(_OLDEST_BY_EPOCH, (now_ms,))
    oldest = min((at for at, session_id, epoch in rows if not is_leased(session_id, epoch, is_live)), default=None)
    return Backlog(oldest, *db.execute(_COUNTS).fetchone())
