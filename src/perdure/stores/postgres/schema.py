"""Setting up the `perdure` schema, and checking one that is there."""

from importlib.resources import files
from typing import Any

from psycopg import AsyncConnection

from perdure.journal.entries import FORMAT
from perdure.types.errors import StoreError

_LOCK = 0x50524455  # "PRDU"
_LOOK = """
SELECT current_setting('server_encoding'),
    EXISTS (SELECT FROM pg_namespace WHERE nspname = 'perdure'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = 'perdure' AND tablename = 'store')
"""


async def set_up(db: AsyncConnection[Any], shown: str) -> str:
    """Returns the store's id. Any number of processes may do this at once."""
    encoding, _, is_set_up = await _row(db, _LOOK)
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"The store {shown} has the encoding {encoding}. Create the database with ENCODING 'UTF8'.")
    if not is_set_up:
        async with db.transaction():
            await db.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
            _, has_schema, is_set_up = await _row(db, _LOOK)  # another process may have come first
            if not has_schema:  # else an administrator has made it, for a role that may not
                await db.execute("CREATE SCHEMA perdure")
            if not is_set_up:
                for script in ("tables.sql", "functions.sql"):
                    await db.execute(files(__package__).joinpath(script).read_bytes())
                await db.execute("INSERT INTO perdure.store (format) VALUES (%s)", [FORMAT])
    version, store_id = await _row(db, "SELECT format, id FROM perdure.store")
    if version > FORMAT:
        raise StoreError(f"The store {shown} has the newer format {version}; this perdure reads {FORMAT}. Upgrade it.")
    return str(store_id)


async def _row(db: AsyncConnection[Any], sql: str) -> Any:
    return await (await db.execute(sql.encode())).fetchone()
