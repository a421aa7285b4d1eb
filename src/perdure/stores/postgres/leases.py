"""The holds of this process. They expire by the database's clock unless they are renewed."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import psycopg

from perdure.ports.store import DUE_WORK, Change
from perdure.stores.holds import Hold, Holds
from perdure.stores.postgres import writes
from perdure.stores.postgres.connection import Connection, rows
from perdure.stores.postgres.database import Database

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
    """`start` and `close` belong to the database's thread. The rest is safe from any."""

    def __init__(self, database: Database, announce: Callable[[str, Change], None]) -> None:
        self.owner = writes.Owner(os.urandom(8).hex(), timedelta(seconds=database.address.lease_seconds))
        self.holds = Holds()
        self._database, self._announce = database, announce
        self._being_taken: dict[Hold, asyncio.AbstractEventLoop] = {}
        self._keeper: asyncio.Task[None] | None = None
        self._db: Connection | None = None  # its own, so that a renewal never waits behind other work

    def new_lease(self, session_id: str) -> Hold:
        return Hold("lease", f"{self.owner.name}.{os.urandom(6).hex()}", session_id)

    def start(self) -> None:
        self._keeper = asyncio.create_task(self._keep())

    async def take(self, db: Connection, hold: Hold, call: writes.Call) -> Any:
        """Send the write that starts a hold."""
        await self._end_holds(db)
        self._being_taken[hold] = asyncio.get_running_loop()
        try:
            return await writes.one(db, call)
        finally:
            self._being_taken.pop(hold, None)
            if not self.holds.is_live(hold):  # its caller has gone, and its end may have overtaken this write
                self.holds.give_up(hold)

    async def after_ending_holds(self, db: Connection, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """So that a hold whose loop has closed, or whose release has failed, never stands in this process's way."""
        await self._end_holds(db)
        return await work(db, *arguments)

    async def _end_holds(self, db: Connection) -> None:
        for hold, was_let_go in self.holds.ended().items():
            if (loop := self._being_taken.get(hold)) is not None and not loop.is_closed():
                continue
            if hold in self.holds and not self.holds.is_live(hold):  # else another task has seen to it
                await self.end(db, hold, was_let_go)
                self.holds.forget(hold)

    async def end(self, db: Connection, hold: Hold, was_let_go: bool) -> None:
        if await writes.one(db, writes.end(hold, was_let_go)):
            self._announce(DUE_WORK, "inbox")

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
                self._announce(DUE_WORK, "inbox")
        if self._db is not None:
            await self._db.close()
