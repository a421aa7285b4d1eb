"""Setting up the `perdure` schema, and bringing one that is there to this release's format."""

from contextlib import suppress
from importlib.resources import files
from typing import Any

from psycopg import AsyncConnection
from psycopg.errors import DeadlockDetected

from perdure.journal import codec
from perdure.journal.entries import FORMAT
from perdure.stores.backfill import readable_items, work_out
from perdure.stores.columns import INFO, due_columns, item_columns, read_info, tags_column
from perdure.types.errors import StoreError

_LOCK = 0x50524455  # "PRDU"
_LOOK = """
SELECT current_setting('server_encoding'),
    EXISTS (SELECT FROM pg_namespace WHERE nspname = 'perdure'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = 'perdure' AND tablename = 'store')
"""
_MIGRATION_SETTINGS = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = 0;
SET LOCAL lock_timeout = 0;
SET LOCAL idle_in_transaction_session_timeout = '5min'
"""
_WHOLE_SESSIONS = f"""
SELECT n, ARRAY(SELECT body FROM perdure.entries WHERE session = s.n ORDER BY seq),
    ARRAY(SELECT ARRAY[key, body] FROM perdure.inbox WHERE session = s.n ORDER BY n), {INFO}
FROM perdure.sessions s ORDER BY n
"""
_SET_DUE = "SET due_ms = %s, due_program = %s, due_run = %s"
_FILL_SESSION = f"""
UPDATE perdure.sessions {_SET_DUE}, tags = %s, root = (SELECT coalesce(root, n) FROM perdure.sessions WHERE id = %s)
WHERE n = %s
"""


async def set_up(db: AsyncConnection[Any], shown: str) -> str:
    """Returns the store's id. Any number of processes may do this at once."""
    encoding, _, is_set_up = await _row(db, _LOOK)
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"The store {shown} has the encoding {encoding}. Create the database with ENCODING 'UTF8'.")
    while not is_set_up or await _format_of(db, shown) < FORMAT:
        with suppress(DeadlockDetected):  # with a writer of the older format
            await _migrate(db, shown)
            is_set_up = True
    return str((await _row(db, "SELECT id FROM perdure.store"))[0])


async def _format_of(db: AsyncConnection[Any], shown: str) -> int:
    version: int = (await _row(db, "SELECT format FROM perdure.store"))[0]
    if version > FORMAT:
        raise StoreError(f"The store {shown} has the newer format {version}; this perdure reads {FORMAT}. Upgrade it.")
    return version


async def _migrate(db: AsyncConnection[Any], shown: str) -> None:
    """One transaction, so that one that is cut off changes nothing. A new store is made by all the migrations."""
    async with db.transaction():
        await db.execute(_MIGRATION_SETTINGS)
        await db.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        _, has_schema, is_set_up = await _row(db, _LOOK)
        version = await _format_of(db, shown) if is_set_up else 0
        if version == FORMAT:  # another process has come first
            return
        if not has_schema:  # else an administrator has made it, for a role that may not
            await db.execute("CREATE SCHEMA perdure")
        if is_set_up:
            await db.execute("LOCK TABLE perdure.sessions")  # every write starts there
        for number in range(version + 1, FORMAT + 1):
            await _run_script(db, f"migrations/{number}.sql")
        for name in ("sessions", "leases", "recording"):
            await _run_script(db, f"functions/{name}.sql")
        if version == 1:
            await _fill_in(db)
        record = "UPDATE perdure.store SET format = %s" if is_set_up else "INSERT INTO perdure.store VALUES (%s)"
        await db.execute(record, [FORMAT])


async def _run_script(db: AsyncConnection[Any], name: str) -> None:
    await db.execute(files(__package__).joinpath(name).read_bytes())


async def _fill_in(db: AsyncConnection[Any]) -> None:
    """Works out from each journal what format 2 keeps beside it. A parent comes before its children."""
    await db.execute("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")  # the new tables are planned while empty
    async with db.cursor("sessions") as sessions, db.cursor() as writer:
        await sessions.execute(_WHOLE_SESSIONS)
        while batch := await sessions.fetchmany(50):
            items, filled, runs = [], [], []
            for n, bodies, waiting, *columns in batch:
                info, inbox = read_info(columns), readable_items(waiting)
                due, changes = work_out(info, bodies, inbox)
                items += [(*item_columns(item), n, key) for key, item in inbox.items()]
                filled.append((*due_columns(due), tags_column(info), info.parent, n))
                runs.append((n, codec.to_json(changes).decode()))
            await writer.executemany(f"UPDATE perdure.inbox {_SET_DUE} WHERE session = %s AND key = %s", items)
            await writer.executemany(_FILL_SESSION, filled)
            await writer.executemany("SELECT perdure.record_runs(%s, %s, false)", runs)
    await db.execute("ANALYZE perdure.sessions, perdure.runs, perdure.requests, perdure.usage_days")


async def _row(db: AsyncConnection[Any], sql: str) -> Any:
    return await (await db.execute(sql.encode())).fetchone()
