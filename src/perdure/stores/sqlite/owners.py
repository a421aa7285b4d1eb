"""Telling a live owner from a dead one, at once and without a clock.

Each store holds an operating-system lock on a small file of its own, which ends with its process. The lock is taken
through SQLite, which knows how on every platform, and between connections of one process.
"""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from perdure.stores.sqlite.schema import error_code


class Owners:
    def __init__(self, database: Path) -> None:
        self._folder = database.with_name(f"{database.name}-owners")
        self._lock: sqlite3.Connection | None = None
        self._name = ""
        self._held: set[str] = set()

    def new_epoch(self) -> str:
        if self._lock is None:
            self._register()
        self._held.add(epoch := f"{self._name}.{os.urandom(6).hex()}")
        return epoch

    def give_up(self, epoch: str) -> None:
        self._held.discard(epoch)

    def is_live(self, epoch: str) -> bool:
        name = epoch.partition(".")[0]
        return epoch in self._held if name == self._name else name.isalnum() and self._is_locked(self._folder / name)

    def _register(self) -> None:
        """Call it inside a write transaction, so that nobody takes the new file for a dead owner's."""
        self._folder.mkdir(exist_ok=True)
        for file in self._folder.iterdir():
            self._is_locked(file)
        name = os.urandom(8).hex()
        lock = sqlite3.connect(self._folder / name, isolation_level=None, check_same_thread=False)
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
        self._lock, self._name = lock, name

    @staticmethod
    def _is_locked(file: Path) -> bool:
        """Removes the file if it is not."""
        try:
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            if error_code(error) == sqlite3.SQLITE_BUSY:
                return True
            if error_code(error) == sqlite3.SQLITE_CANTOPEN and file.exists():  # no telling, so take nothing over
                raise
        with suppress(OSError):
            file.unlink()
        return False

    def forget(self) -> None:
        """Stop being an owner. In a forked child, the parent's lock is not affected."""
        if self._lock is not None:
            self._lock.close()
        self._lock, self._name, self._held = None, "", set()

    def close(self) -> None:
        name = self._name
        self.forget()
        if name:
            with suppress(OSError):
                (self._folder / name).unlink()
