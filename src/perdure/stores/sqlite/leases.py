"""The SQL that says who may work on a session: leases, reservations, claims and workers' offers."""

import asyncio
import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from sqlite3 import Connection
from typing import Any

import msgspec

from perdure.journal.due import Due
from perdure.ports.store import Claim, Claimed, Lease, Reservation
from perdure.stores.columns import DUE, INFO, SCHEDULED, read_info, skipped_labels
from perdure.stores.holds import CRASHED, Hold, hold_of
from perdure.stores.sqlite.owners import Owners
from perdure.stores.sqlite.queries import json_text, session_row

_TIMED = "sessions s INDEXED BY sessions_by_due"
_CANDIDATES = f"""
SELECT due_ms, n, id, epoch, due_run, token, owner
FROM {_TIMED} LEFT JOIN reservations ON session = n AND run_id = due_run
WHERE {SCHEDULED} AND due_program = :program AND due_ms BETWEEN :from AND :now AND claimed_until <= :now AND (
    :skipped = '[]'
    OR NOT EXISTS (SELECT 1 FROM labels WHERE session = s.n AND +label IN (SELECT value FROM json_each(:skipped)))
) ORDER BY due_ms
"""
_NEXT = f"""
SELECT min((SELECT min(due_ms) FROM {_TIMED} WHERE {SCHEDULED} AND due_program = value AND due_ms > ?))
FROM json_each(?)
"""


def is_leased(session_id: str, epoch: str | None, is_live: Callable[[str, Hold], bool]) -> bool:
    return epoch is not None and is_live(epoch.partition(".")[0], Hold("lease", epoch, session_id))


def acquire(db: Connection, session_id: str, owners: Owners, loop: asyncio.AbstractEventLoop) -> Lease | None:
    n, last = session_row(db, session_id, "n, epoch")
    if is_leased(session_id, last, owners.liveness()):
        return None
    follows_crash = last is not None and not owners.holds.was_let_go(Hold("lease", last, session_id))
    lease = Lease(session_id, f"{owners.own_name()}.{os.urandom(6).hex()}", follows_crash)
    db.execute("UPDATE sessions SET epoch = ?, claimed_until = 0 WHERE n = ?", (lease.epoch, n))
    owners.holds.add(hold_of(lease), loop)
    return lease


def reserve(db: Connection, reservation: Reservation, owners: Owners) -> bool:
    return reserve_in(db, session_row(db, reservation.session_id)[0], reservation, owners)


def reserve_in(db: Connection, n: int, reservation: Reservation, owners: Owners) -> bool:
    row = (n, reservation.run_id, reservation.token, owners.own_name())
    if db.execute("INSERT OR IGNORE INTO reservations VALUES (?, ?, ?, ?)", row).rowcount:
        return True
    sql = "SELECT token, owner FROM reservations WHERE session = ? AND run_id = ?"
    token, owner = db.execute(sql, row[:2]).fetchone()
    other = Hold("reservation", token, reservation.session_id, reservation.run_id)
    if token != reservation.token and owners.liveness()(owner, other):
        return False
    db.execute("REPLACE INTO reservations VALUES (?, ?, ?, ?)", row)
    return True


def end(db: Connection, hold: Hold, was_let_go: bool) -> bool:
    """Returns whether a scheduler should hear of it."""
    if hold.kind == "offer":
        db.execute("DELETE FROM offers WHERE token = ?", (hold.token,))
        return False
    if (row := db.execute("SELECT n, due_ms FROM sessions WHERE id = ?", (hold.session_id,)).fetchone()) is None:
        return False
    n, due_ms = row
    if hold.kind == "lease":
        epoch = None if was_let_go else CRASHED
        db.execute("UPDATE sessions SET epoch = ? WHERE n = ? AND epoch = ?", (epoch, n, hold.token))
    else:
        sql = "DELETE FROM reservations WHERE session = ? AND run_id = ? AND token = ?"
        db.execute(sql, (n, hold.run_id, hold.token))
    return due_ms is not None


def claim(db: Connection, claim: Claim, owners: Owners) -> Claimed:
    is_live, skipped = owners.liveness(), json_text(skipped_labels(claim))

    def free(program: str) -> Iterator[tuple[int, int]]:
        values = {"program": program, "from": claim.from_ms, "now": claim.now_ms, "skipped": skipped}
        with closing(db.execute(_CANDIDATES, values)) as rows:
            for due_ms, n, session_id, epoch, run_id, token, owner in rows:
                is_reserved = token is not None and is_live(owner, Hold("reservation", token, session_id, run_id))
                if not (is_reserved or is_leased(session_id, epoch, is_live)):
                    yield due_ms, n

    taken = json_text([n for _, n in islice(heapq.merge(*map(free, set(claim.programs))), claim.limit)])
    rows: list[Any] = []
    if taken != "[]":
        which = "n IN (SELECT value FROM json_each(?))"
        db.execute(f"UPDATE sessions SET claimed_until = ? WHERE {which}", (claim.until_ms, taken))
        rows = db.execute(f"SELECT {DUE}, {INFO} FROM sessions WHERE {which} ORDER BY due_ms, n", (taken,)).fetchall()
    (next_ms,) = db.execute(_NEXT, (claim.now_ms, json_text(list(claim.programs)))).fetchone()
    return Claimed([(read_info(row[3:]), Due(*row[:3])) for row in rows], next_ms)


def postpone(db: Connection, session_id: str, until_ms: int) -> None:
    db.execute("UPDATE sessions SET claimed_until = ? WHERE n = ?", (until_ms, *session_row(db, session_id)))


def offer(db: Connection, token: str, programs: Sequence[str], owners: Owners) -> None:
    name = owners.own_name()
    for (other,) in db.execute("SELECT DISTINCT owner FROM offers WHERE owner != ?", (name,)).fetchall():
        if not owners.is_running(other):
            db.execute("DELETE FROM offers WHERE owner = ?", (other,))
    db.execute("REPLACE INTO offers VALUES (?, ?, ?)", (token, name, json_text(list(programs))))


def offered(db: Connection, owners: Owners) -> list[str]:
    """Each program once for each worker that has it."""
    is_live = owners.liveness()
    rows = db.execute("SELECT token, owner, programs FROM offers")
    live = (programs for token, owner, programs in rows if is_live(owner, Hold("offer", token)))
    return [name for programs in live for name in msgspec.json.decode(programs)]
