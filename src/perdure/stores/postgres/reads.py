"""The queries. Each takes what it needs in one statement, and so sees one moment."""

from collections.abc import Sequence
from typing import Any

from perdure.journal import codec
from perdure.journal.entries import Entry, InboxItem
from perdure.ports.store import Query, SessionInfo, Tail, lost_entries, no_such_session
from perdure.stores.columns import DUE, INFO, SCHEDULED, needing_people, read_due, read_info
from perdure.stores.labels import labels
from perdure.stores.postgres.connection import Connection, rows
from perdure.stores.reports import STEP, Dialect, has_labels

DIALECT = Dialect(
    schema="perdure.",
    tag="(tags ->> ?::text)",
    has_tag="tags ->> ?::text = ?",
    is_unsummed="NOT is_summed",
    unknown_calls="""(
        SELECT json_agg(json_build_array(call_id, name, seq))::text
        FROM perdure.unknown_calls WHERE session = s.n AND run = r.n
    )""",
    is_step=f"strpos(s.id, '{STEP}') > 0",
    matching="""LATERAL (
        SELECT seq FROM perdure.entries WHERE session = family.n AND body ILIKE ? ESCAPE '!' OFFSET 0
    ) found""",  # the offset keeps the planner from reading the whole table for each batch
)
_BODIES = "ARRAY(SELECT body FROM perdure.entries WHERE session = s.n AND {} ORDER BY seq)"
_INBOX = "ARRAY(SELECT ARRAY[key, body] FROM perdure.inbox WHERE session = s.n ORDER BY n)"
_RESERVED = (
    "ARRAY(SELECT ARRAY[run_id, token] FROM perdure.reservations WHERE session = s.n AND perdure.is_held(owner))"
)
_FIND = """
(SELECT seq FROM perdure.entries WHERE session = s.n AND key = %s),
coalesce(
    (SELECT body FROM perdure.entries WHERE session = s.n AND key = %s),
    (SELECT body FROM perdure.inbox WHERE session = s.n AND key = %s)
)"""


async def _row(db: Connection, session_id: str, columns: str, *values: Any) -> Any:
    found = await rows(db, f"SELECT {columns} FROM perdure.sessions s WHERE id = %s", (*values, session_id))
    if not found:
        raise no_such_session(session_id)
    return found[0]


async def _decode(db: Connection, n: int, bodies: list[str]) -> list[Any]:
    wanted: list[str] = []
    items = [codec.decode(body, wanted.append) for body in bodies]
    if not wanted:
        return items
    sql = "SELECT hash, data FROM perdure.media_uses JOIN perdure.media USING (hash)"
    media = dict(await rows(db, f"{sql} WHERE session = %s AND hash = ANY (%b::text[])", (n, wanted)))
    return [codec.decode(body, media.get) for body in bodies]


async def info(db: Connection, session_id: str) -> SessionInfo | None:
    return next(
        map(read_info, await rows(db, f"SELECT {INFO} FROM perdure.sessions WHERE id = %s", [session_id])), None
    )


def listing(query: Query, before: int | None = None) -> tuple[str, list[Any]]:
    given: list[tuple[str, Any]] = [
        ("parent = %s", query.parent),
        ("status = %s", None if query.is_for_people else query.status),
        ("agent = %s", query.agent),
    ]
    given += [("due_ms <= %s", query.due_by)]
    given += [("due_program = ANY (%s::text[])", None if query.programs is None else list(query.programs))]
    pairs = [pair for pair in (*given, ("n < %s", before)) if pair[1] is not None]
    labelled = has_labels(DIALECT, "s.n", labels(query.metadata))
    conditions = [*(condition for condition, _ in pairs), labelled.sql.replace("?", "%s")]
    if query.is_for_people:
        conditions.append(f"n = ANY (ARRAY({needing_people('perdure.sessions')}))")
    elif query.parent is None:
        conditions.append(SCHEDULED if query.is_for_due_work else "parent IS NULL")
    sql = f"SELECT {INFO} FROM perdure.sessions s WHERE {' AND '.join(conditions)} ORDER BY n DESC LIMIT %s"
    return sql, [*(value for _, value in pairs), *labelled.values, query.limit]


async def sessions(db: Connection, query: Query) -> list[SessionInfo]:
    sql, values = listing(query, None if query.after is None else (await _row(db, query.after, "n"))[0])
    cursor = await db.execute(sql.encode(), values, prepare=False)  # the best plan depends on the values
    return list(map(read_info, await cursor.fetchall()))


async def read(db: Connection, session_id: str, seqs: Sequence[int]) -> list[Entry]:
    if isinstance(seqs, range):
        which = _BODIES.format("seq >= %s::bigint AND seq < %s::bigint")
        n, head, bodies = await _row(db, session_id, f"n, head, {which}", seqs.start, seqs.stop)
        expected = len(range(max(seqs.start, 1), min(seqs.stop, head + 1)))
    else:
        seqs = [seq for seq in seqs if 0 < seq < 2**31]
        n, head, bodies = await _row(db, session_id, f"n, head, {_BODIES.format('seq = ANY (%s::integer[])')}", seqs)
        expected = sum(seq <= head for seq in seqs)
    if len(bodies) != expected:
        raise lost_entries(session_id)
    return await _decode(db, n, bodies)


async def tail(db: Connection, session_id: str, after: int | None) -> Tail:
    columns = f"n, head, inbox_version, staged, {_BODIES.format('seq > %s::bigint')}, {_INBOX}, {_RESERVED}, {DUE}"
    row = await _row(db, session_id, columns, 2**31 if after is None else after)
    n, head, version, staged, bodies, inbox, reserved, *due = row
    if after is not None and len(bodies) < head - after:
        raise lost_entries(session_id)
    items = await _decode(db, n, [*bodies, *(body for _, body in inbox)])
    waiting = dict(zip((key for key, _ in inbox), items[len(bodies) :], strict=True))
    return Tail(items[: len(bodies)], waiting, version, read_due(due), dict(reserved), staged)


async def offered(db: Connection) -> list[str]:
    """Each program once for each worker that has it."""
    sql = "SELECT unnest(programs) FROM perdure.offers JOIN perdure.live_owners ON name = owner"
    return [name for (name,) in await rows(db, sql)]


async def snapshot(db: Connection, session_id: str) -> bytes | None:
    body: bytes | None = (await _row(db, session_id, "(SELECT body FROM perdure.snapshots WHERE session = s.n)"))[0]
    return body


async def find(db: Connection, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
    n, seq, body = await _row(db, session_id, f"n, {_FIND}", key, key, key)
    return None if body is None else (seq, (await _decode(db, n, [body]))[0])
