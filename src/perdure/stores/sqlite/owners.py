"""Telling a live owner from a dead one, at once and without a clock.

Each store holds an operating-system lock on a small file of its own, which ends with its process. The lock is taken
through SQLite, which knows how on every platform, and between connections of one process.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from perdure.stores.holds import Hold, Holds
from perdure.stores.sqlite.schema import error_code, owners_folder


class Owners:
    def __init__(self, database: Path) -> None:
        self.holds = Holds()
        self._folder = owners_folder(database)
        self._lock: sqlite3.Connection | None = None
        self._name = ""

    def own_name(self) -> str:
        """Call it inside a write transaction, so that nobody takes a new file for a dead owner's."""
        if self._lock is None:
            self._folder.mkdir(exist_ok=True)
            for file in self._folder.iterdir():
                self.is_running(file.name)
            name = os.urandom(8).hex()
            lock = sqlite3.connect(self._folder / name, isolation_level=None, check_same_thread=False)
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
            self._lock, self._name = lock, name
        return self._name

    def is_running(self, name: str) -> bool:
        return name.isalnum() and self._is_locked(self._folder / name)

    def liveness(self) -> Callable[[str, Hold], bool]:
        """Tells whether a named owner still has a hold. It looks at each other owner once, so use it for one job."""
        running: dict[str, bool] = {}

        def is_live(name: str, hold: Hold) -> bool:
            if name == self._name:
                return self.holds.is_live(hold)
            if name not in running:
                running[name] = self.is_running(name)
            return running[name]

        return is_live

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
        self._lock, self._name, self.holds = None, "", Holds()

    def close(self) -> None:
        name = self._name
        self.forget()
        if name:
            with suppress(OSError):
                (self._folder / name).unlink()
