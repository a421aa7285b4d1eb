"""The thread that talks to SQLite, so that the event loop never does.

Jobs that are waiting at the same time share one transaction, and so one sync to disk.
"""

from __future__ import annotations

import asyncio
import os
import queue
import sqlite3
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from perdure.ports.store import DUE_WORK, Change
from perdure.stores.sqlite import leases, queries
from perdure.stores.sqlite.erasing import Eraser
from perdure.stores.sqlite.owners import Owners
from perdure.stores.sqlite.schema import check_format, connect, explain, is_about_the_file
from perdure.stores.watchers import Versions, Watchers
from perdure.types.errors import AgentError

T = TypeVar("T")
POLL_SECONDS = 0.05
_IDLE_SECONDS = 5
_BATCH = 500
_QUIET_SECONDS = 1  # after which no more deletions are expected


class Access(IntEnum):
    READ = 0
    WRITE = 1  # survives a killed process
    SYNC = 2  # survives a power cut
    ERASE = 3  # also leaves no copy of what it deletes in the write-ahead log


class _Job(Struct):
    access: Access
    work: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Any = None
    error: Exception | None = None


_Request = tuple[_Job, asyncio.Future[Any]]


class DatabaseThread:
    def __init__(self, path: Path, watchers: Watchers[Change]) -> None:
        self.owners = Owners(path)
        self._path = path
        self._watchers = watchers
        self._versions = Versions(watchers)
        self._stamp: object = None
        self._db: sqlite3.Connection | None = None
        self._syncs = True
        self._eraser = Eraser()
        self._reset()
        _threads.add(self)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._using_db = threading.Lock()
        self._starting = threading.Lock()
        self._running = False

    def submit(self, access: Access, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Call `work(db, *arguments)` in a transaction. It must raise an `AgentError` only before it has written."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((_Job(access, work, arguments), future))
        self.start()
        return future

    def start(self) -> None:
        with self._starting:
            if not self._running:
                self._running = True
                threading.Thread(target=self._serve, name="perdure-sqlite", daemon=True).start()

    def _serve(self) -> None:
        last_job = last_poll = last_tidy = time.monotonic()
        while True:
            with suppress(queue.Empty):
                batch = [self._jobs.get(timeout=POLL_SECONDS)]
                while len(batch) < _BATCH and not self._jobs.empty():
                    batch.append(self._jobs.get())
                self._run([request for request in batch if request])
                last_job = 0 if None in batch else time.monotonic()
                del batch
            if (now := time.monotonic()) - last_poll >= POLL_SECONDS:
                last_poll = now
                with self._using_db, suppress(sqlite3.Error, OSError, AgentError):  # a job will meet it, and report it
                    self._end_holds()
                    self._notice_changes()
                    if self._eraser:
                        self._eraser.erase(self._connection(), may_rewrite=now - last_job > _QUIET_SECONDS)
            if now - last_tidy >= _IDLE_SECONDS:
                last_tidy = now
                self._watchers.drop_closed_loops()
            with self._starting:  # an idle store has no thread, so one that is dropped is freed
                has_duties = self._watchers or self.owners.holds or self._eraser
                if now - last_job > _IDLE_SECONDS and self._jobs.empty() and not has_duties:
                    self._running = False
                    return

    def _end_holds(self) -> None:
        """Tell other processes of the holds whose loop has closed, or whose release has failed."""
        if ended := self.owners.holds.ended():
            jobs = [_Job(Access.WRITE, leases.end, pair) for pair in ended.items()]
            self._attempt(jobs)
            for hold, job in zip(ended, jobs, strict=True):
                if job.error is None:
                    self.owners.holds.forget(hold)
            if any(job.result for job in jobs):
                self._watchers.notify(DUE_WORK, "inbox")

    def _notice_changes(self) -> None:
        """Look for what other connections have committed, since SQLite cannot tell us."""
        if not self._watchers:
            return
        db = self._connection()
        if (stamp := (db, db.execute("PRAGMA data_version").fetchone())) != self._stamp:
            session_ids = self._watchers.session_ids()  # no session is named DUE_WORK, so it always seems changed
            self._versions.compare(session_ids, queries.versions(db, session_ids))
            self._stamp = stamp

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._db, self._syncs = connect(self._path), True
        return self._db

    def _run(self, requests: list[_Request]) -> None:
        if not requests:
            return
        with self._using_db:
            self._attempt([job for job, _ in requests])
        by_loop = defaultdict(list)
        for job, future in requests:
            by_loop[future.get_loop()].append((job, future))
        for loop, done in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, done)

    def _attempt(self, jobs: list[_Job]) -> None:
        try:
            self._transact(self._connection(), jobs)
        except Exception as error:
            self._disconnect()  # which rolls back
            is_shared = len(jobs) == 1 or isinstance(error, AgentError) or is_about_the_file(error)
            for job in jobs:
                if is_shared:
                    job.error = error if isinstance(error, AgentError) else explain(error, self._path)
                else:  # one job's bad statement must not fail the others
                    job.error = None
                    self._attempt([job])

    def _transact(self, db: sqlite3.Connection, jobs: list[_Job]) -> None:
        access = max(job.access for job in jobs)
        if access is not Access.READ and self._syncs != (access >= Access.SYNC):
            self._syncs = not self._syncs
            db.execute(f"PRAGMA synchronous = {'FULL' if self._syncs else 'NORMAL'}")
        db.execute("BEGIN" if access is Access.READ else "BEGIN IMMEDIATE")
        if access is not Access.READ:
            check_format(db, self._path)
        for job in jobs:
            try:
                job.result = job.work(db, *job.arguments)
            except AgentError as error:
                job.error = error
        db.execute("COMMIT")
        if access is Access.ERASE:
            self._eraser.note_deletion()
            self._eraser.erase(db, may_rewrite=False)

    def finish_erasing(self) -> None:
        """Blocks. Without it, the file is written anew once the store is quiet, or closed."""
        with self._using_db:
            if self._db is not None:
                self._eraser.erase(self._db, may_rewrite=True, is_last=True)

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            with suppress(sqlite3.Error):
                db.close()

    def close(self) -> None:
        """Blocks. Using it again opens the file again."""
        self.finish_erasing()
        with self._using_db:
            self._eraser = Eraser()
            self._disconnect()
            self.owners.close()
        self._jobs.put(None)

    def before_fork(self) -> None:
        self._using_db.acquire()
        self._disconnect()

    def after_fork(self, in_child: bool) -> None:
        self._using_db.release()
        if in_child:
            self._reset()
            self.owners.forget()

    def __del__(self) -> None:
        self._disconnect()
        self.owners.close()


def _deliver(requests: list[_Request]) -> None:
    for job, future in requests:
        if future.done():
            continue
        if job.error is None:
            future.set_result(job.result)
        else:
            future.set_exception(job.error)


# A connection that crosses a fork can corrupt its database, so each is closed first and opened again when needed.
_threads: weakref.WeakSet[DatabaseThread] = weakref.WeakSet()
_held_for_fork: list[DatabaseThread] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    _held_for_fork[:] = _threads
    for thread in _held_for_fork:
        thread.before_fork()


def _after_fork(in_child: bool) -> None:
    for thread in _held_for_fork:
        thread.after_fork(in_child)
    _held_for_fork.clear()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
