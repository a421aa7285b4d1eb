"""Opening a database file, and bringing it to this release's format."""

import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path

from perdure.journal.entries import FORMAT
from perdure.stores.sqlite.migrate import FENCE, migrate
from perdure.types.errors import StoreError

BUSY_SECONDS = 10
_MIGRATION_SECONDS = 3600  # how long to wait for another process that is migrating
_APPLICATION_ID = 0x50524455  # "PRDU"

_REMEDIES = {
    sqlite3.SQLITE_FULL: "the disk is full. Free some space, then resume",
    sqlite3.SQLITE_IOERR: "the disk gave an error, as it does when full or over a quota. Check it, then resume",
    sqlite3.SQLITE_BUSY: f"another program has kept it locked for {BUSY_SECONDS} s. Close that program, then resume",
    sqlite3.SQLITE_READONLY: "it is read-only. The file and its folder must both be writable",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Its folder must exist and be writable",
    sqlite3.SQLITE_CORRUPT: "it is corrupt. Restore a backup, or salvage it with the sqlite3 shell's .recover",
    sqlite3.SQLITE_NOTADB: "it is corrupt, or is not a SQLite database. Restore a backup, or name another file",
}


def error_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def explain(error: Exception, path: Path) -> StoreError:
    return StoreError(f"The store {path} cannot be used: {_REMEDIES.get(error_code(error), error)}.")


def is_about_the_file(error: Exception) -> bool:
    """Whether any statement would have met this error, and not only the one that did."""
    return error_code(error) in _REMEDIES


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        version = _format_of(db, path)  # before anything is written
        _use_wal(db)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        db.execute("PRAGMA secure_delete = ON")
        db.create_function(FENCE, 0, int)
        if version < FORMAT:
            with ExitStack() as stack:
                if version:
                    stack.enter_context(closing(_migration_lock(path)))
                db.execute("BEGIN IMMEDIATE")
                migrate(db, _format_of(db, path))  # another process may have come first
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute("COMMIT")
    except BaseException:
        db.close()
        raise
    return db


def owners_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}-owners")


def _migration_lock(path: Path) -> sqlite3.Connection:
    """A large store takes longer to migrate than any other writer is waited for."""
    (folder := owners_folder(path)).mkdir(exist_ok=True)
    lock = sqlite3.connect(folder / "migration.lock", timeout=_MIGRATION_SECONDS, isolation_level=None)
    lock.execute("PRAGMA journal_mode = OFF")
    lock.execute("BEGIN EXCLUSIVE")
    return lock


def _format_of(db: sqlite3.Connection, path: Path) -> int:
    """0 for a file that is not set up. Raises if it is not ours to use."""
    application, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
    ).fetchone()
    if application != _APPLICATION_ID and tables:
        raise StoreError(f"{path} is another program's database. Give perdure a file of its own.")
    version = check_format(db, path)
    return version if tables else 0


def check_format(db: sqlite3.Connection, path: Path) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise StoreError(f"The store {path} has the newer format {version}; this perdure reads {FORMAT}. Upgrade it.")
    return version


def _use_wal(db: sqlite3.Connection) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:  # this statement does not wait for a lock by itself
            if error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
