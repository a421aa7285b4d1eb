"""The SQL. Each function runs inside a transaction on the worker's thread."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

import msgspec

from perdure.journal import codec
from perdure.journal.entries import Entry, InboxItem, key_of
from perdure.ports.store import (
    Commit,
    Lease,
    NewSession,
    Query,
    SessionInfo,
    Tail,
    inbox_full,
    lease_lost,
    lost_entries,
    no_such_session,
    room_for,
)
from perdure.stores.labels import labels
from perdure.stores.sqlite.owners import Owners
from perdure.types.text import now_ms

_INFO = "id, agent, status, metadata, parent, head, total_tokens, created_ms, updated_ms"
_UNFINISHED = """n IN (
    SELECT n FROM sessions WHERE parent IS ? AND status = 'running'
    UNION ALL SELECT session FROM inbox WHERE type != 'steered'
)"""


def _text(value: Any) -> str:
    return codec.to_json(value).decode()


def _row(db: Connection, session_id: str, columns: str = "n") -> Any:
    if (row := db.execute(f"SELECT {columns} FROM sessions WHERE id = ?", (session_id,)).fetchone()) is None:
        raise no_such_session(session_id)
    return row


def _info(row: tuple[Any, ...]) -> SessionInfo:
    session_id, agent, status, metadata, *rest = row
    return SessionInfo(session_id, agent, status, msgspec.json.decode(metadata), *rest)


def _encode(db: Connection, n: int, item: Entry | InboxItem) -> str:
    media: dict[str, bytes] = {}
    body = codec.encode(item, media)
    for digest, data in media.items():
        db.execute("INSERT OR IGNORE INTO media VALUES (?, ?)", (digest, data))
        db.execute("INSERT OR IGNORE INTO media_uses VALUES (?, ?)", (n, digest))
    return body.decode()


def _decode(db: Connection, n: int, body: str) -> Any:
    def load(digest: str) -> bytes | None:
        sql = "SELECT data FROM media_uses JOIN media USING (hash) WHERE session = ? AND hash = ?"
        return next((data for (data,) in db.execute(sql, (n, digest))), None)

    return codec.decode(body, load)


def _add_entries(db: Connection, n: int, head: int, entries: Sequence[Entry]) -> None:
    rows = [(n, seq, key_of(entry), _encode(db, n, entry)) for seq, entry in enumerate(entries, head + 1)]
    db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)


def _add_to_inbox(db: Connection, n: int, key: str, item: InboxItem) -> None:
    db.execute("INSERT INTO inbox VALUES (NULL, ?, ?, ?, ?)", (n, key, item.event_type, _encode(db, n, item)))


def _label(db: Connection, n: int, metadata: dict[str, Any]) -> None:
    db.executemany("INSERT INTO labels VALUES (?, ?)", [(label, n) for label in labels(metadata)])


def create(db: Connection, sessions: Sequence[NewSession]) -> bool:
    if len({new.info.id for new in sessions if not info(db, new.info.id)}) < len(sessions):
        return False
    for new in sessions:
        row = msgspec.structs.asdict(new.info) | {"metadata": _text(new.info.metadata), "entries": len(new.entries)}
        n = db.execute(f"INSERT INTO sessions ({_INFO}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", [*row.values()]).lastrowid
        assert n is not None
        _label(db, n, new.info.metadata)
        _add_entries(db, n, 0, new.entries)
        for key, item in new.inbox.items():
            _add_to_inbox(db, n, key, item)
    return True


def info(db: Connection, session_id: str) -> SessionInfo | None:
    return next(map(_info, db.execute(f"SELECT {_INFO} FROM sessions WHERE id = ?", (session_id,))), None)


def listing(db: Connection, query: Query) -> tuple[str, list[Any]]:
    conditions: list[tuple[str, Any]] = [("parent IS ?", query.parent)]
    conditions += [("n IN (SELECT session FROM labels WHERE label = ?)", label) for label in labels(query.metadata)]
    if query.status is not None:
        conditions.append(("status = ?", query.status))
    if query.agent is not None:
        conditions.append(("agent = ?", query.agent))
    if query.after is not None:
        conditions.append(("n < ?", _row(db, query.after)[0]))
    if query.unfinished:
        conditions.append((_UNFINISHED, query.parent))
    where = " AND ".join(condition for condition, _ in conditions)
    sql = f"SELECT {_INFO} FROM sessions WHERE {where} ORDER BY n DESC LIMIT ?"
    return sql, [*(value for _, value in conditions), query.limit]


def sessions(db: Connection, query: Query) -> list[SessionInfo]:
    return list(map(_info, db.execute(*listing(db, query))))


def set_metadata(db: Connection, session_id: str, metadata: dict[str, Any]) -> None:
    (n,) = _row(db, session_id)
    db.execute("UPDATE sessions SET metadata = ? WHERE n = ?", (_text(metadata), n))
    db.execute("DELETE FROM labels WHERE session = ?", (n,))
    _label(db, n, metadata)


def delete(db: Connection, session_id: str) -> None:
    (n,) = _row(db, session_id)
    for (child,) in db.execute("SELECT id FROM sessions WHERE parent = ?", (session_id,)).fetchall():
        delete(db, child)
    db.execute(
        "DELETE FROM media WHERE hash IN (SELECT hash FROM media_uses WHERE session = :n)"
        " AND NOT EXISTS (SELECT 1 FROM media_uses WHERE hash = media.hash AND session != :n)",
        {"n": n},
    )
    for table in ("labels", "entries", "inbox", "snapshots", "media_uses"):
        db.execute(f"DELETE FROM {table} WHERE session = ?", (n,))
    db.execute("DELETE FROM sessions WHERE n = ?", (n,))


def read(db: Connection, session_id: str, seqs: Sequence[int]) -> list[Entry]:
    n, head = _row(db, session_id, "n, head")
    if isinstance(seqs, range):
        seqs = range(max(seqs.start, 1), min(seqs.stop, head + 1))
        which, values = "seq >= ? AND seq < ?", (seqs.start, seqs.stop)
    else:
        seqs = [seq for seq in seqs if 0 < seq <= head]
        which, values = "seq IN (SELECT value FROM json_each(?))", (_text(seqs),)  # type: ignore[assignment]
    rows = db.execute(f"SELECT body FROM entries WHERE session = ? AND {which} ORDER BY seq", (n, *values)).fetchall()
    if len(rows) != len(seqs):
        raise lost_entries(session_id)
    return [_decode(db, n, body) for (body,) in rows]


def tail(db: Connection, session_id: str, after: int | None) -> Tail:
    n, head, version = _row(db, session_id, "n, head, inbox_version")
    entries = read(db, session_id, range(after + 1, head + 1)) if after is not None and after < head else []
    rows = db.execute("SELECT key, body FROM inbox WHERE session = ? ORDER BY n", (n,)).fetchall()
    return Tail(entries, {key: _decode(db, n, body) for key, body in rows}, version)


def snapshot(db: Connection, session_id: str) -> bytes | None:
    rows = db.execute("SELECT body FROM snapshots WHERE session = ?", _row(db, session_id))
    return next((body for (body,) in rows if isinstance(body, bytes)), None)


def _find(db: Connection, n: int, key: str) -> Any:
    return db.execute(
        "SELECT seq, body FROM entries WHERE session = :n AND key = :key"
        " UNION ALL SELECT NULL, body FROM inbox WHERE session = :n AND key = :key",
        {"n": n, "key": key},
    ).fetchone()


def find(db: Connection, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
    (n,) = _row(db, session_id)
    row = _find(db, n, key)
    return (row[0], _decode(db, n, row[1])) if row else None


def post(db: Connection, session_id: str, key: str, item: InboxItem) -> bool:
    n, waiting = _row(db, session_id, "n, (SELECT count(*) FROM inbox WHERE session = sessions.n)")
    if _find(db, n, key):
        return False
    if waiting >= room_for(item):
        raise inbox_full(session_id, item)
    _add_to_inbox(db, n, key, item)
    db.execute("UPDATE sessions SET inbox_version = inbox_version + 1 WHERE n = ?", (n,))
    return True


def withdraw(db: Connection, session_id: str, key: str) -> bool:
    (n,) = _row(db, session_id)
    if not db.execute("DELETE FROM inbox WHERE session = ? AND key = ?", (n, key)).rowcount:
        return False
    db.execute("UPDATE sessions SET inbox_version = inbox_version + 1 WHERE n = ?", (n,))
    return True


def acquire(db: Connection, session_id: str, owners: Owners) -> Lease | None:
    n, epoch = _row(db, session_id, "n, epoch")
    if epoch is not None and owners.is_live(epoch):
        return None
    lease = Lease(session_id, owners.new_epoch())
    db.execute("UPDATE sessions SET epoch = ? WHERE n = ?", (lease.epoch, n))
    return lease


def release(db: Connection, lease: Lease) -> None:
    db.execute("UPDATE sessions SET epoch = NULL WHERE id = ? AND epoch = ?", (lease.session_id, lease.epoch))


def append(db: Connection, lease: Lease, commit: Commit) -> int:
    row = db.execute(
        "SELECT n, status, inbox_version FROM sessions WHERE id = ? AND epoch = ? AND head = ?",
        (lease.session_id, lease.epoch, commit.head),
    ).fetchone()
    if row is None:
        raise lease_lost(lease.session_id)
    n, status, inbox_version = row
    taken = [(n, key) for key in commit.taken]
    if not all(db.execute("SELECT 1 FROM inbox WHERE session = ? AND key = ?", item).fetchone() for item in taken):
        raise lease_lost(lease.session_id)
    for item in taken:
        db.execute("DELETE FROM inbox WHERE session = ? AND key = ?", item)
    _add_entries(db, n, commit.head, commit.entries)
    db.execute(
        "UPDATE sessions SET head = ?, total_tokens = ?, updated_ms = ? WHERE n = ?",
        (commit.head + len(commit.entries), min(commit.total_tokens, 2**63 - 1), now_ms(), n),
    )
    if status != commit.status:  # apart, so that its index is written only when it changes
        db.execute("UPDATE sessions SET status = ? WHERE n = ?", (commit.status, n))
    if commit.snapshot is not None:
        db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?)", (n, commit.snapshot))
    return int(inbox_version)


def versions(db: Connection, session_ids: list[str]) -> dict[str, tuple[int, int]]:
    sql = "SELECT id, head, inbox_version FROM sessions WHERE id IN (SELECT value FROM json_each(?))"
    return {session_id: (head, inbox) for session_id, head, inbox in db.execute(sql, (_text(session_ids),))}
