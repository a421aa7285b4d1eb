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

from perdure.stores.sqlite.owners import Owners
from perdure.stores.sqlite.schema import connect, explain
from perdure.types.errors import AgentError

T = TypeVar("T")
POLL_SECONDS = 0.05
_IDLE_SECONDS = 5
_BATCH = 500


class Access(IntEnum):
    READ = 0
    WRITE = 1  # survives a killed process
    SYNC = 2  # survives a power cut


class _Job(Struct):
    access: Access
    work: Callable[..., Any]
    arguments: tuple[Any, ...]
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


class Worker:
    def __init__(self, path: Path, poll: Callable[[], Callable[[sqlite3.Connection], None] | None]) -> None:
        """`poll` is asked often, and answers with a chore, or with None while there is none."""
        self.owners = Owners(path)
        self._path = path
        self._poll = poll
        self._db: sqlite3.Connection | None = None
        self._syncs = True
        self._reset()
        _workers.add(self)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._using_db = threading.Lock()
        self._starting = threading.Lock()
        self._running = False

    def submit(self, access: Access, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Call `work(db, *arguments)` in a transaction. It must raise an `AgentError` only before it has written."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put(_Job(access, work, arguments, future))
        self.start()
        return future

    def start(self) -> None:
        with self._starting:
            if not self._running:
                self._running = True
                threading.Thread(target=self._serve, name="perdure-sqlite", daemon=True).start()

    def _serve(self) -> None:
        last_job = last_poll = time.monotonic()
        while True:
            with suppress(queue.Empty):
                batch = [self._jobs.get(timeout=POLL_SECONDS)]
                while len(batch) < _BATCH and not self._jobs.empty():
                    batch.append(self._jobs.get())
                self._run([job for job in batch if job])
                last_job = 0 if None in batch else time.monotonic()
                del batch
            if (now := time.monotonic()) - last_poll >= POLL_SECONDS:
                last_poll = now
                if chore := self._poll():
                    with self._using_db, suppress(sqlite3.Error, AgentError):  # a job will meet it, and report it
                        chore(self._connection())
            with self._starting:  # an idle store has no thread, so one that is dropped is freed
                if now - last_job > _IDLE_SECONDS and self._jobs.empty() and not self._poll():
                    self._running = False
                    return

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._db, self._syncs = connect(self._path), True
        return self._db

    def _run(self, jobs: list[_Job]) -> None:
        if not jobs:
            return
        with self._using_db:
            self._attempt(jobs)
        by_loop = defaultdict(list)
        for job in jobs:
            by_loop[job.future.get_loop()].append(job)
        for loop, done in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, done)

    def _attempt(self, jobs: list[_Job]) -> None:
        try:
            self._transact(self._connection(), jobs)
        except Exception as error:
            self._disconnect()  # which rolls back
            is_shared = len(jobs) == 1 or isinstance(error, AgentError | sqlite3.OperationalError)
            for job in jobs:
                if is_shared:
                    job.error = error if isinstance(error, AgentError) else explain(error, self._path)
                else:  # one job's bad data must not fail the others
                    job.error = None
                    self._attempt([job])

    def _transact(self, db: sqlite3.Connection, jobs: list[_Job]) -> None:
        access = max(job.access for job in jobs)
        if access is not Access.READ and self._syncs != (access is Access.SYNC):
            self._syncs = not self._syncs
            db.execute(f"PRAGMA synchronous = {'FULL' if self._syncs else 'NORMAL'}")
        db.execute("BEGIN" if access is Access.READ else "BEGIN IMMEDIATE")
        for job in jobs:
            try:
                job.result = job.work(db, *job.arguments)
            except AgentError as error:
                job.error = error
        db.execute("COMMIT")

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            with suppress(sqlite3.Error):
                db.close()

    def close(self) -> None:
        """Blocks. Using the worker again opens the file again."""
        with self._using_db:
            self._disconnect()
            self.owners.close()
        self._jobs.put(None)

    def __del__(self) -> None:
        self._disconnect()
        self.owners.close()


def _deliver(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if job.error is None:
            job.future.set_result(job.result)
        else:
            job.future.set_exception(job.error)


# A connection that crosses a fork can corrupt its database, so each is closed first and opened again when needed.
_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_held_for_fork: list[Worker] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    _held_for_fork[:] = _workers
    for worker in _held_for_fork:
        worker._using_db.acquire()
        worker._disconnect()


def _after_fork(in_child: bool) -> None:
    for worker in _held_for_fork:
        worker._using_db.release()
        if in_child:
            worker._reset()
            worker.owners.forget()
    _held_for_fork.clear()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
