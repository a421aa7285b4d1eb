"""Numbered migrations. A new store is made by all of them, so it is the same as one that has been upgraded."""

from importlib.resources import files
from sqlite3 import Connection

from perdure.journal.entries import FORMAT
from perdure.stores.backfill import readable_items, work_out
from perdure.stores.columns import INFO, due_columns, item_columns, read_info, tags_column
from perdure.stores.sqlite.recording import ROOT_OF, record

# Format 1 checks the format only when it connects, but each of its writes changes `sessions`. A trigger there names
# this function, which it lacks, so the statement fails with the name as its message. The function is never called.
FENCE = "the store has a newer format than this program writes, so upgrade perdure"
_SET_DUE = "SET due_ms = ?, due_program = ?, due_run = ?"


def migrate(db: Connection, version: int) -> None:
    """Call it inside a transaction, so that one that is cut off changes nothing."""
    for number in range(version + 1, FORMAT + 1):
        script = files(__package__).joinpath(f"migrations/{number}.sql").read_text(encoding="utf-8")
        for statement in script.split(";\n"):  # executescript would commit
            db.execute(statement)
        if number == 2:
            _fill_in(db)
            _fence_out_format_1(db)
    db.execute(f"PRAGMA user_version = {FORMAT}")


def _fill_in(db: Connection) -> None:
    """Works out from each journal what format 2 keeps beside it. A parent comes before its children."""
    for (n,) in db.execute("SELECT n FROM sessions ORDER BY n").fetchall():
        info = read_info(db.execute(f"SELECT {INFO} FROM sessions WHERE n = ?", (n,)).fetchone())
        inbox = readable_items(db.execute("SELECT key, body FROM inbox WHERE session = ? ORDER BY n", (n,)))
        for key, item in inbox.items():
            db.execute(f"UPDATE inbox {_SET_DUE} WHERE session = ? AND key = ?", (*item_columns(item), n, key))
        rows = db.execute("SELECT CAST(body AS BLOB) FROM entries WHERE session = ? ORDER BY seq", (n,)).fetchall()
        due, changes = work_out(info, (body.decode() for (body,) in rows), inbox)
        values = (*due_columns(due), tags_column(info), info.parent, n)
        db.execute(f"UPDATE sessions {_SET_DUE}, tags = ?, root = {ROOT_OF} WHERE n = ?", values)
        record(db, n, changes)


def _fence_out_format_1(db: Connection) -> None:
    for event in ("insert", "update", "delete"):
        db.execute(f'CREATE TRIGGER fence_{event} BEFORE {event} ON sessions WHEN 0 BEGIN SELECT "{FENCE}"(); END')
