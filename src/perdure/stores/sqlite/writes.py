"""The SQL that changes sessions. Each function runs inside a transaction on the database's thread."""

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
    Reservation,
    inbox_full,
    lease_lost,
    no_such_session,
    room_for,
)
from perdure.stores.activity import changes_in, changes_since_creation
from perdure.stores.columns import DUE, INFO, DueColumns, due_columns, item_columns, tags_column
from perdure.stores.holds import ended_runs
from perdure.stores.labels import labels, tags
from perdure.stores.sqlite import leases
from perdure.stores.sqlite.owners import Owners
from perdure.stores.sqlite.queries import info, json_text, session_row
from perdure.stores.sqlite.recording import ROOT_OF, record
from perdure.types.text import now_ms

_ACTIVE = ("running", "paused", "waiting")
_BEFORE_POST = f"""
SELECT n, status,
    EXISTS (SELECT 1 FROM entries WHERE session = s.n AND key = :key)
        OR EXISTS (SELECT 1 FROM inbox WHERE session = s.n AND key = :key),
    (SELECT count(*) FROM inbox WHERE session = s.n AND type = :type), {DUE}
FROM sessions s WHERE id = :id
"""


def _encode(db: Connection, n: int, item: Entry | InboxItem) -> str:
    media: dict[str, bytes] = {}
    body = codec.encode(item, media)
    for digest, data in media.items():
        db.execute("INSERT OR IGNORE INTO media VALUES (?, ?)", (digest, data))
        db.execute("INSERT OR IGNORE INTO media_uses VALUES (?, ?)", (n, digest))
    return body.decode()


def _add_entries(db: Connection, n: int, head: int, entries: Sequence[Entry]) -> None:
    if rows := [(n, seq, key_of(entry), _encode(db, n, entry)) for seq, entry in enumerate(entries, head + 1)]:
        db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)


def _add_to_inbox(db: Connection, n: int, key: str, item: InboxItem) -> None:
    row = (n, key, item.event_type, _encode(db, n, item), *item_columns(item))
    db.execute("INSERT INTO inbox VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)


def _label(db: Connection, n: int, metadata: dict[str, Any]) -> None:
    db.executemany("INSERT INTO labels VALUES (?, ?)", [(label, n) for label in labels(metadata)])


def _update(db: Connection, n: int, changes: str, values: Sequence[Any], due: Sequence[Any], new: DueColumns) -> None:
    """SQLite rewrites an index whenever a statement names one of its columns, so an unchanged due is left out."""
    if tuple(due) != new:
        changes, values = f"{changes}, due_ms = ?, due_program = ?, due_run = ?", (*values, *new)
    db.execute(f"UPDATE sessions SET {changes} WHERE n = ?", (*values, n))


def _first_asked(db: Connection, n: int) -> DueColumns:
    """The due of a session that has no active run."""
    sql = f"SELECT {DUE} FROM inbox WHERE session = ? AND due_program IS NOT NULL ORDER BY due_ms, n LIMIT 1"
    return db.execute(sql, (n,)).fetchone() or due_columns(None)


def _brought_forward(due: Sequence[Any], wake_ms: int | None) -> DueColumns:
    at_ms, program, run_id = due
    if program is not None and wake_ms is not None:
        at_ms = wake_ms if at_ms is None else min(at_ms, wake_ms)
    return at_ms, program, run_id


def create(db: Connection, sessions: Sequence[NewSession]) -> bool:
    if len({new.info.id for new in sessions if not info(db, new.info.id)}) < len(sessions):
        return False
    for new in sessions:
        row = msgspec.structs.asdict(new.info) | {"metadata": json_text(new.info.metadata), "entries": len(new.entries)}
        sql = f"INSERT INTO sessions ({INFO}, {DUE}, tags, root) VALUES ({'?, ' * 14}{ROOT_OF})"
        n = db.execute(sql, [*row.values(), *due_columns(new.due), tags_column(new.info), new.info.parent]).lastrowid
        assert n is not None
        _label(db, n, new.info.metadata)
        _add_entries(db, n, 0, new.entries)
        record(db, n, changes_since_creation(new.info, new.entries), is_imported=True)
        for key, item in new.inbox.items():
            _add_to_inbox(db, n, key, item)
    return True


def set_metadata(db: Connection, session_id: str, metadata: dict[str, Any]) -> None:
    (n,) = session_row(db, session_id)
    values = (json_text(metadata), json_text(tags(metadata)), n)
    db.execute("UPDATE sessions SET metadata = ?, tags = ? WHERE n = ?", values)
    db.execute("DELETE FROM labels WHERE session = ?", (n,))
    _label(db, n, metadata)


def delete(db: Connection, session_id: str) -> None:
    (n,) = session_row(db, session_id)
    for (child,) in db.execute("SELECT id FROM sessions WHERE parent = ?", (session_id,)).fetchall():
        delete(db, child)
    db.execute(
        "DELETE FROM media WHERE hash IN (SELECT hash FROM media_uses WHERE session = :n)"
        " AND NOT EXISTS (SELECT 1 FROM media_uses WHERE hash = media.hash AND session != :n)",
        {"n": n},
    )
    for table in ("labels", "entries", "inbox", "snapshots", "media_uses", "reservations", "runs", "unknown_calls"):
        db.execute(f"DELETE FROM {table} WHERE session = ?", (n,))
    db.execute("DELETE FROM sessions WHERE n = ?", (n,))


def post(
    db: Connection, session_id: str, key: str, item: InboxItem, reservation: Reservation | None, owners: Owners
) -> bool:
    if (row := db.execute(_BEFORE_POST, {"id": session_id, "key": key, "type": item.event_type}).fetchone()) is None:
        raise no_such_session(session_id)
    n, status, is_known, waiting, *due = row
    if is_known:
        return False
    if waiting >= room_for(item):
        raise inbox_full(session_id, item)
    _add_to_inbox(db, n, key, item)
    at_ms, program, _ = item_columns(item)
    new = _brought_forward(due, None if program else at_ms) if status in _ACTIVE else _first_asked(db, n)
    _update(db, n, "inbox_version = inbox_version + 1", (), due, new)
    if reservation:
        leases.reserve_in(db, n, reservation, owners)
    return True


def withdraw(db: Connection, session_id: str, key: str) -> bool:
    n, status, *due = session_row(db, session_id, f"n, status, {DUE}")
    row = db.execute("SELECT type, due_run FROM inbox WHERE session = ? AND key = ?", (n, key)).fetchone()
    if row is None:
        return False
    db.execute("DELETE FROM inbox WHERE session = ? AND key = ?", (n, key))
    if row[0] == "run_started":
        db.execute("DELETE FROM reservations WHERE session = ? AND run_id = ?", (n, row[1]))
    new = _brought_forward(due, None) if status in _ACTIVE else _first_asked(db, n)
    _update(db, n, "inbox_version = inbox_version + 1", (), due, new)
    return True


def save_staged(db: Connection, lease: Lease, head: int, staged: str) -> None:
    sql = "UPDATE sessions SET staged = ? WHERE id = ? AND epoch = ? AND head = ?"
    if not db.execute(sql, (staged, lease.session_id, lease.epoch, head)).rowcount:
        raise lease_lost(lease.session_id)


def append(db: Connection, lease: Lease, commit: Commit) -> int:
    row = db.execute(
        f"SELECT n, status, inbox_version, {DUE} FROM sessions WHERE id = ? AND epoch = ? AND head = ?",
        (lease.session_id, lease.epoch, commit.head),
    ).fetchone()
    if row is None:
        raise lease_lost(lease.session_id)
    n, status, inbox_version, *due = row
    if taken := [(n, key) for key in commit.taken]:
        if not all(db.execute("SELECT 1 FROM inbox WHERE session = ? AND key = ?", one).fetchone() for one in taken):
            raise lease_lost(lease.session_id)
        db.executemany("DELETE FROM inbox WHERE session = ? AND key = ?", taken)
    _add_entries(db, n, commit.head, commit.entries)
    record(db, n, changes_in(lease.session_id, commit.entries, commit.head))
    changes = "head = ?, total_tokens = ?, updated_ms = ?, staged = NULL"
    values: list[Any] = [commit.head + len(commit.entries), min(commit.total_tokens, 2**63 - 1), now_ms()]
    if status != commit.status:  # so that its index is written only when it changes
        changes, values = f"{changes}, status = ?", [*values, commit.status]
    new = due_columns(commit.due) if inbox_version == commit.inbox_version else _due_after_a_race(db, n, commit)
    _update(db, n, changes, values, due, new)
    for run_id in ended_runs(commit.entries):
        db.execute("DELETE FROM reservations WHERE session = ? AND run_id = ?", (n, run_id))
    if commit.snapshot is not None:
        db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?)", (n, commit.snapshot))
    return int(inbox_version)


def _due_after_a_race(db: Connection, n: int, commit: Commit) -> DueColumns:
    """The inbox has changed since the commit's due was worked out."""
    if commit.status not in _ACTIVE:
        return _first_asked(db, n)
    (wake_ms,) = db.execute("SELECT min(due_ms) FROM inbox WHERE session = ? AND due_program IS NULL", (n,)).fetchone()
    return _brought_forward(due_columns(commit.due), wake_ms)
