"""The SQL that reads. Each function runs inside a transaction on the database's thread."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from perdure.journal import codec
from perdure.journal.entries import Entry, InboxItem
from perdure.ports.store import Query, SessionInfo, Tail, lost_entries, no_such_session
from perdure.stores.columns import DUE, INFO, SCHEDULED, needing_people, read_due, read_info
from perdure.stores.holds import Hold
from perdure.stores.labels import labels
from perdure.stores.reports import STEP, Dialect, has_labels
from perdure.stores.sqlite.owners import Owners
from perdure.stores.sqlite.recording import SUMMED_TOGETHER

DIALECT = Dialect(
    schema="",
    tag="json_extract(tags, '$.\"' || ? || '\"')",
    has_tag="instr(tags, json_quote(?) || ':' || json_quote(?))",  # exact, since a quote within a tag is escaped
    is_unsummed=f"n > (SELECT max(n) FROM requests) / {SUMMED_TOGETHER} * {SUMMED_TOGETHER}",
    unknown_calls="""(
        SELECT json_group_array(json_array(call_id, name, seq)) FROM unknown_calls WHERE session = s.n AND run = r.n
    )""",
    is_step=f"instr(s.id, '{STEP}')",
    matching="entries WHERE session = family.n AND body LIKE ? ESCAPE '!'",
)
_DUE_BY = f"n IN (SELECT n FROM sessions INDEXED BY sessions_by_due WHERE {SCHEDULED} AND due_ms <= ?)"
_TAIL = f"""n, head, inbox_version, staged, EXISTS (SELECT 1 FROM inbox WHERE session = sessions.n),
    EXISTS (SELECT 1 FROM reservations WHERE session = sessions.n), {DUE}"""


def json_text(value: Any) -> str:
    return codec.to_json(value).decode()


def session_row(db: Connection, session_id: str, columns: str = "n") -> Any:
    if (row := db.execute(f"SELECT {columns} FROM sessions WHERE id = ?", (session_id,)).fetchone()) is None:
        raise no_such_session(session_id)
    return row


def _decode(db: Connection, n: int, body: str) -> Any:
    def load(digest: str) -> bytes | None:
        sql = "SELECT data FROM media_uses JOIN media USING (hash) WHERE session = ? AND hash = ?"
        return next((data for (data,) in db.execute(sql, (n, digest))), None)

    return codec.decode(body, load)


def info(db: Connection, session_id: str) -> SessionInfo | None:
    return next(map(read_info, db.execute(f"SELECT {INFO} FROM sessions WHERE id = ?", (session_id,))), None)


def listing(db: Connection, query: Query) -> tuple[str, list[Any]]:
    conditions: list[tuple[str, Any]] = [] if query.is_for_due_work else [("parent IS ?", query.parent)]
    if query.is_for_people:
        conditions = [(f"n IN ({needing_people('sessions')}) AND ?", True)]
    elif query.status is not None:
        conditions.append(("status = ?", query.status))
    if query.agent is not None:
        conditions.append(("agent = ?", query.agent))
    if query.after is not None:
        conditions.append(("n < ?", session_row(db, query.after)[0]))
    if query.programs is not None:
        conditions.append(("due_program IN (SELECT value FROM json_each(?))", json_text(list(query.programs))))
    if query.due_by is not None:
        conditions.append((_DUE_BY if query.parent is None else "due_ms <= ?", query.due_by))
    where = " AND ".join(condition for condition, _ in conditions)
    labelled = has_labels(DIALECT, "s.n", labels(query.metadata))
    sql = f"SELECT {INFO} FROM sessions s WHERE {where} AND {labelled.sql} ORDER BY n DESC LIMIT ?"
    return sql, [*(value for _, value in conditions), *labelled.values, query.limit]


def sessions(db: Connection, query: Query) -> list[SessionInfo]:
    return list(map(read_info, db.execute(*listing(db, query))))


def read(db: Connection, session_id: str, seqs: Sequence[int]) -> list[Entry]:
    n, head = session_row(db, session_id, "n, head")
    return _entries(db, session_id, n, head, seqs)


def _entries(db: Connection, session_id: str, n: int, head: int, seqs: Sequence[int]) -> list[Entry]:
    if isinstance(seqs, range):
        seqs = range(max(seqs.start, 1), min(seqs.stop, head + 1))
        which, values = "seq >= ? AND seq < ?", (seqs.start, seqs.stop)
    else:
        seqs = [seq for seq in seqs if 0 < seq <= head]
        which, values = "seq IN (SELECT value FROM json_each(?))", (json_text(seqs),)  # type: ignore[assignment]
    rows = db.execute(f"SELECT body FROM entries WHERE session = ? AND {which} ORDER BY seq", (n, *values)).fetchall()
    if len(rows) != len(seqs):
        raise lost_entries(session_id)
    return [_decode(db, n, body) for (body,) in rows]


def tail(db: Connection, session_id: str, after: int | None, owners: Owners) -> Tail:
    n, head, version, staged, has_inbox, has_reservations, *due = session_row(db, session_id, _TAIL)
    has_entries = after is not None and after < head
    entries = _entries(db, session_id, n, head, range((after or 0) + 1, head + 1)) if has_entries else []
    rows = db.execute("SELECT key, body FROM inbox WHERE session = ? ORDER BY n", (n,)).fetchall() if has_inbox else []
    inbox = {key: _decode(db, n, body) for key, body in rows}
    reserved = _reserved(db, session_id, n, owners) if has_reservations else {}
    return Tail(entries, inbox, version, read_due(due), reserved, staged)


def _reserved(db: Connection, session_id: str, n: int, owners: Owners) -> dict[str, str]:
    rows = db.execute("SELECT run_id, token, owner FROM reservations WHERE session = ?", (n,))
    is_live = owners.liveness()
    return {run: token for run, token, owner in rows if is_live(owner, Hold("reservation", token, session_id, run))}


def snapshot(db: Connection, session_id: str) -> bytes | None:
    rows = db.execute("SELECT body FROM snapshots WHERE session = ?", session_row(db, session_id))
    return next((body for (body,) in rows if isinstance(body, bytes)), None)


def find(db: Connection, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
    (n,) = session_row(db, session_id)
    row = db.execute(
        "SELECT seq, body FROM entries WHERE session = :n AND key = :key"
        " UNION ALL SELECT NULL, body FROM inbox WHERE session = :n AND key = :key",
        {"n": n, "key": key},
    ).fetchone()
    return (row[0], _decode(db, n, row[1])) if row else None


def versions(db: Connection, session_ids: list[str]) -> dict[str, tuple[int, int]]:
    sql = "SELECT id, head, inbox_version FROM sessions WHERE id IN (SELECT value FROM json_each(?))"
    return {session_id: (head, inbox) for session_id, head, inbox in db.execute(sql, (json_text(session_ids),))}
