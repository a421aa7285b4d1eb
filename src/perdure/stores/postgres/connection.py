"""One connection, and the statements that are sent on it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

import psycopg


class Connection(psycopg.AsyncConnection[Any]):
    @cached_property
    def cursors(self) -> dict[str, tuple[bytes, psycopg.AsyncCursor[Any]]]:
        """By statement. A cursor that is given the same object again keeps its adapters, which halves its cost."""
        return {}


async def rows(db: Connection, sql: str, values: Sequence[Any] = ()) -> list[Any]:
    """For a statement whose text is one of a fixed few."""
    if (known := db.cursors.get(sql)) is None:
        known = db.cursors[sql] = sql.encode(), db.cursor(binary=True)
    statement, cursor = known
    await cursor.execute(statement, values)
    found = await cursor.fetchall() if cursor.rownumber is not None else []
    if cursor.pgresult is not None:
        cursor.pgresult.clear()
    return found


@asynccontextmanager
async def transaction(db: Connection) -> AsyncIterator[None]:
    async with db.transaction():
        await db.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")  # so a frozen client holds no lock
        yield


async def is_pooled(db: Connection) -> bool:
    """Whether a pooler such as PgBouncer stands in between. One gives out process ids of its own making."""
    cursor = await db.execute("SELECT pg_backend_pid()", prepare=False)
    return await cursor.fetchone() != (db.info.backend_pid,)


async def configure(db: Connection) -> None:
    if await is_pooled(db):  # each statement may go to another server connection, so none may leave anything there
        db.prepare_threshold = None
    else:
        await db.execute("SET default_transaction_isolation = 'read committed'")
