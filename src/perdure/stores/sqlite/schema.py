"""Opening a database file, and its tables."""

import sqlite3
import time
from pathlib import Path

from perdure.journal.entries import FORMAT
from perdure.types.errors import StoreError

BUSY_SECONDS = 10
_APPLICATION_ID = 0x50524455  # "PRDU"

_TABLES = """
CREATE TABLE sessions (
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    agent TEXT NOT NULL,
    status TEXT NOT NULL,
    metadata TEXT NOT NULL,
    parent TEXT,
    head INTEGER NOT NULL,
    total_tokens INTEGER NOT NULL,
    created_ms INTEGER NOT NULL,
    updated_ms INTEGER NOT NULL,
    inbox_version INTEGER NOT NULL DEFAULT 0,
    epoch TEXT
);
CREATE INDEX sessions_by_parent ON sessions (parent);
CREATE INDEX sessions_by_status ON sessions (parent, status);
CREATE TABLE labels (
    label TEXT NOT NULL,
    session INTEGER NOT NULL,
    PRIMARY KEY (label, session)
) WITHOUT ROWID;
CREATE INDEX labels_by_session ON labels (session);
CREATE TABLE entries (
    session INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    key TEXT,
    body TEXT NOT NULL,
    UNIQUE (session, seq)
);
CREATE UNIQUE INDEX entries_by_key ON entries (session, key) WHERE key IS NOT NULL;
CREATE TABLE inbox (
    n INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    key TEXT NOT NULL,
    type TEXT NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (session, key)
);
CREATE TABLE snapshots (session INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE media (hash TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE media_uses (
    session INTEGER NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (session, hash)
) WITHOUT ROWID;
CREATE INDEX media_uses_by_hash ON media_uses (hash)
"""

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


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        is_set_up = _check_format(db, path)  # before anything is written
        _use_wal(db)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        if not is_set_up:
            db.execute("BEGIN IMMEDIATE")
            if not _check_format(db, path):  # another process may have come first
                for statement in _TABLES.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT}")
            db.execute("COMMIT")
    except BaseException:
        db.close()
        raise
    return db


def _check_format(db: sqlite3.Connection, path: Path) -> bool:
    """Whether the file is set up. Raises if it is not ours to use."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION_ID and tables:
        raise StoreError(f"{path} is another program's database. Give perdure a file of its own.")
    if version > FORMAT:
        raise StoreError(f"The store {path} has the newer format {version}; this perdure reads {FORMAT}. Upgrade it.")
    return bool(tables)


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
