"""The holds of this process. They expire by the database's clock unless they are renewed."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import psycopg

from perdure.ports.store import DUE_WORK, Lease, no_such_session
from perdure.stores.holds import Hold, Holds
from perdure.stores.postgres import writes
from perdure.stores.postgres.database import Connection, Database, rows
from perdure.stores.postgres.notifier import Notifier

T = TypeVar("T")
_LOOK_SECONDS = 0.5  # for holds whose loop has closed
_TIDY_SECONDS = 60
_TIDY = """
WITH gone AS (DELETE FROM perdure.owners WHERE renewed + lease < now() - interval '1 day'),
    withdrawn AS (DELETE FROM perdure.offers WHERE owner NOT IN (SELECT name FROM perdure.owners))
DELETE FROM perdure.receipts WHERE request = ANY (ARRAY(
    SELECT request FROM perdure.receipts WHERE at < now() - interval '2 days' LIMIT 20000 FOR UPDATE SKIP LOCKED
))
"""


class Leases:
    """All but `owner`, `holds` and `new_lease` belong to the database's thread."""

    def __init__(self, database: Database, notifier: Notifier) -> None:
        self.owner = writes.Owner(os.urandom(8).hex(), timedelta(seconds=database.address.lease_seconds))
        self.holds = Holds()
        self._database, self._notifier = database, notifier
        self._writing: WeakValueDictionary[Hold, asyncio.Lock] = WeakValueDictionary()
        self._keeper: asyncio.Task[None] | None = None
        self._db: Connection | None = None  # its own, so that a renewal never waits behind other work

    def new_lease(self, session_id: str) -> Hold:
        return Hold("lease", f"{self.owner.name}.{os.urandom(6).hex()}", session_id)

    def writing(self, hold: Hold) -> asyncio.Lock:
        """Take it for each write of a hold, so that its end cannot overtake a start whose caller was cancelled."""
        self._keeper = self._keeper or asyncio.create_task(self._keep())
        return self._writing.setdefault(hold, asyncio.Lock())

    async def acquire(self, hold: Hold) -> Lease | None:
        async with self.writing(hold):
            try:
                call = writes.acquire(hold, self.owner)
                answer = await self._database.run(self.after_ending_holds, writes.one, call)
            finally:
                if not self.holds.is_live(hold):  # its caller has gone, and the write may have come after its end
                    self.holds.give_up(hold)
        if answer == "missing":
            raise no_such_session(hold.session_id)
        return None if answer == "unchanged" else Lease(hold.session_id, hold.token, follows_crash=answer != "done")

    async def release(self, hold: Hold) -> None:
        async with self.writing(hold):
            await self._database.run(self._end, hold, True, may_wait=False)

    async def after_ending_holds(self, db: Connection, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """So that a hold whose loop has closed, or whose release has failed, never stands in this process's way."""
        await self._end_holds(db)
        return await work(db, *arguments)

    async def _end_holds(self, db: Connection) -> None:
        for hold, was_let_go in self.holds.ended().items():
            if hold in self.holds and not self.holds.is_live(hold):  # else another task has seen to it
                await self._end(db, hold, was_let_go)
                self.holds.forget(hold)

    async def _end(self, db: Connection, hold: Hold, was_let_go: bool) -> None:
        if await writes.one(db, writes.end(hold, was_let_go)):
            self._notifier.announce(DUE_WORK, "inbox")

    async def _keep(self) -> None:
        period = self.owner.term.total_seconds() / 5
        renewed, tidied = time.monotonic(), time.monotonic() - _TIDY_SECONDS
        while True:
            await asyncio.sleep(min(period, _LOOK_SECONDS))
            now = time.monotonic()
            must_renew = bool(self.holds) and now - renewed >= period
            if not (must_renew or self.holds.ended()):
                continue
            try:
                self._db = self._db or await self._database.connect()
                if must_renew:
                    await writes.one(self._db, writes.renew(self.owner))
                    renewed = now
                await self._end_holds(self._db)
                if now - tidied > _TIDY_SECONDS:
                    tidied = now
                    await rows(self._db, _TIDY)
            except psycopg.Error:
                if self._db is not None and self._db.closed:
                    self._db = None

    async def close(self) -> None:
        """End every hold, if the database can be told."""
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        if self.holds:
            with suppress(psycopg.Error):
                self._db = self._db or await self._database.connect()
                await rows(self._db, "DELETE FROM perdure.owners WHERE name = %s", (self.owner.name,))
                await self._end_holds(self._db)
                self._notifier.announce(DUE_WORK, "inbox")
        if self._db is not None:
            await self._db.close()
