"""The SQL for schedules and queues. Each function runs inside a transaction on the database's thread."""

from sqlite3 import Connection

from perdure.ports.scheduling import QueueInfo, Ticks, queues_of
from perdure.ports.store import NewSession
from perdure.stores.columns import SCHEDULED, read_ticks, ticks_columns
from perdure.stores.sqlite import leases, writes
from perdure.stores.sqlite.owners import Owners

_DUE = f"""
SELECT due_program, count(*), id, epoch FROM sessions INDEXED BY sessions_by_due
WHERE {SCHEDULED} AND due_ms <= ? GROUP BY due_program, epoch
"""


def ticks(db: Connection, schedule: str | None) -> dict[str, Ticks]:
    sql = "SELECT name, plan, through_ms, fired_ms FROM schedules"
    return read_ticks(db.execute(sql) if schedule is None else db.execute(f"{sql} WHERE name = ?", (schedule,)))


def tick(db: Connection, schedule: str, before_ms: int | None, after: Ticks, new: NewSession | None) -> bool:
    (through_ms,) = db.execute("SELECT (SELECT through_ms FROM schedules WHERE name = ?)", (schedule,)).fetchone()
    if through_ms != before_ms or (new and not writes.create(db, [new])):
        return False
    db.execute("REPLACE INTO schedules VALUES (?, ?, ?, ?)", (schedule, *ticks_columns(after)))
    return True


def queues(db: Connection, now_ms: int, owners: Owners) -> list[QueueInfo]:
    is_live, rows = owners.liveness(), db.execute(_DUE, (now_ms,)).fetchall()
    due = [(program, count) for program, count, id, epoch in rows if not leases.is_leased(id, epoch, is_live)]
    return queues_of(due, leases.offered(db, owners))
