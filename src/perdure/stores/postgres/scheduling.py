"""The SQL for schedules and queues."""

from perdure.ports.scheduling import QueueInfo, Ticks, queues_of
from perdure.stores.columns import SCHEDULED
from perdure.stores.postgres import reads
from perdure.stores.postgres.database import Connection, rows

_DUE = f"""
SELECT due_program, count(*) FROM perdure.sessions WHERE {SCHEDULED} AND due_ms <= %s
    AND (epoch IS NULL OR split_part(epoch, '.', 1) NOT IN (SELECT name FROM perdure.live_owners))
GROUP BY due_program
"""


async def ticks(db: Connection, schedule: str) -> Ticks | None:
    found = await rows(db, "SELECT through_ms, fired_ms FROM perdure.schedules WHERE name = %s", [schedule])
    return Ticks(*found[0]) if found else None


async def queues(db: Connection, now_ms: int) -> list[QueueInfo]:
    return queues_of(await rows(db, _DUE, [now_ms]), await reads.offered(db))
