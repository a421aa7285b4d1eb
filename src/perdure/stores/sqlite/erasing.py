"""Making sure that what has been deleted cannot be read from the files.

SQLite overwrites a deleted row, but copies of it may be left in two places: the write-ahead log, and now and then the
unused part of a page that the row was once moved from. Only writing the whole file anew clears those parts.
"""

import logging
import sqlite3
from contextlib import suppress

from perdure.stores.sqlite import schema

MAX_REWRITE_BYTES = 32_000_000  # every writer waits for a rewrite, and this much takes a few tenths of a second
MAX_IDLE_REWRITE_BYTES = 256_000_000  # a few seconds, well short of what a writer will wait
_WAIT_MS = 100  # for other connections, after which it is left for another try
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_IS_IDLE = "SELECT NOT EXISTS (SELECT 1 FROM sessions WHERE epoch IS NOT NULL)"
_logger = logging.getLogger("perdure")


class Eraser:
    def __init__(self) -> None:
        self._must_empty_log = self._must_rewrite = self._has_warned = False

    def __bool__(self) -> bool:
        """Whether there is something left to do."""
        return self._must_empty_log or self._must_rewrite

    def note_deletion(self) -> None:
        self._must_empty_log = self._must_rewrite = True

    def erase(self, db: sqlite3.Connection, may_rewrite: bool, is_last: bool = False) -> None:
        """Call it outside a transaction. One rewrite serves many deletions, so it is for when they seem to be over.

        `is_last` says that they are, so that a larger file is worth it, if no run is at work.
        """
        if not (self._must_empty_log or (self._must_rewrite and may_rewrite)):
            return
        db.execute(f"PRAGMA busy_timeout = {_WAIT_MS}")
        if self._must_rewrite and may_rewrite:
            self._must_rewrite, self._must_empty_log = not self._rewrite(db, is_last), True
        with suppress(sqlite3.Error):
            self._must_empty_log = bool(db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
        db.execute(f"PRAGMA busy_timeout = {round(schema.BUSY_SECONDS * 1000)}")

    def _rewrite(self, db: sqlite3.Connection, is_last: bool) -> bool:
        """False if it is worth another try."""
        try:
            (size,) = db.execute(_USED_BYTES).fetchone()
            if size <= MAX_REWRITE_BYTES or (
                is_last and size <= MAX_IDLE_REWRITE_BYTES and db.execute(_IS_IDLE).fetchone()[0]
            ):
                db.execute("VACUUM")
            elif not self._has_warned:
                self._has_warned = True
                _logger.warning(
                    "Deleted sessions have been overwritten, but a few fragments may be left in the SQLite file, "
                    "which is too large to write anew without stalling runs. At a quiet time, run: sqlite3 FILE VACUUM"
                )
        except sqlite3.Error as error:
            return schema.error_code(error) != sqlite3.SQLITE_BUSY
        return True
