"""The SQL for schedules and queues."""

from perdure.ports.scheduling import QueueInfo, Ticks, queues_of
from perdure.stores.columns import SCHEDULED, read_ticks
from perdure.stores.postgres import reads
from perdure.stores.postgres.connection import Connection, rows

_DUE = f"""
SELECT due_program, count(*) FROM perdure.sessions WHERE {SCHEDULED} AND due_ms <= %s
    AND (epoch IS NULL OR split_part(epoch, '.', 1) NOT IN (SELECT name FROM perdure.live_owners))
GROUP BY due_program
"""


async def ticks(db: Connection, schedule: str | None) -> dict[str, Ticks]:
    sql = "SELECT name, plan, through_ms, fired_ms FROM perdure.schedules"
    return read_ticks(await (rows(db, sql) if schedule is None else rows(db, f"{sql} WHERE name = %s", [schedule])))


async def queues(db: Connection, now_ms: int) -> list[QueueInfo]:
    return queues_of(await rows(db, _DUE, [now_ms]), await reads.offered(db))
