"""The leases that this process holds. They expire by the database's clock unless they are renewed."""

import asyncio
import os
import time
from contextlib import suppress
from datetime import timedelta

import psycopg

from perdure.ports.store import Lease, no_such_session
from perdure.stores.postgres.database import RETRY_SECONDS, Connection, Database, rows
from perdure.types.errors import StoreError

_RELEASE = "UPDATE perdure.sessions SET epoch = NULL WHERE id = %s AND epoch = %s"
_TIDY_SECONDS = 60
_TIDY = """
WITH gone AS (DELETE FROM perdure.owners WHERE renewed + lease < now() - interval '1 day')
DELETE FROM perdure.receipts WHERE request = ANY (ARRAY(
    SELECT request FROM perdure.receipts WHERE at < now() - interval '2 days' LIMIT 20000 FOR UPDATE SKIP LOCKED
))
"""


class Leases:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._name = os.urandom(8).hex()
        self._term = timedelta(seconds=database.address.lease_seconds)
        self._held: set[Lease] = set()
        self._unwanted: set[Lease] = set()  # the database may still show these as ours
        self._keeper: asyncio.Task[None] | None = None
        self._db: Connection | None = None  # its own, so that a renewal never waits behind other work

    async def acquire(self, session_id: str) -> Lease | None:
        lease = Lease(session_id, f"{self._name}.{os.urandom(6).hex()}")
        self._keeper = self._keeper or asyncio.create_task(self._keep())
        try:
            values = (session_id, lease.epoch, self._term)
            ((verdict,),) = await self._database.run(rows, "SELECT perdure.acquire(%s, %s, %s)", values)
        except BaseException:
            self.abandon(lease)
            raise
        if verdict == "missing":
            raise no_such_session(session_id)
        if verdict != "done":
            return None
        self._held.add(lease)
        return lease

    async def release(self, lease: Lease) -> None:
        try:
            await self._database.run(rows, _RELEASE, (lease.session_id, lease.epoch), may_wait=False)
            self._held.discard(lease)
        except StoreError:
            pass
        finally:
            if lease in self._held:
                self.abandon(lease)

    def abandon(self, lease: Lease) -> None:
        """Have it released with the next renewal."""
        self._held.discard(lease)
        self._unwanted.add(lease)

    async def _keep(self) -> None:
        pause = period = self._term.total_seconds() / 5
        tidied = time.monotonic() - _TIDY_SECONDS
        while True:
            await asyncio.sleep(pause)
            if not (self._held or self._unwanted):
                continue
            try:
                self._db = self._db or await self._database.connect()
                await rows(self._db, "SELECT perdure.renew(%s, %s)", (self._name, self._term))
                for lease in list(self._unwanted):
                    await rows(self._db, _RELEASE, (lease.session_id, lease.epoch))
                    self._unwanted.remove(lease)
                if time.monotonic() - tidied > _TIDY_SECONDS:
                    tidied = time.monotonic()
                    await rows(self._db, _TIDY)
                pause = period
            except psycopg.Error:
                await self._disconnect()
                pause = min(period, RETRY_SECONDS)

    async def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            await db.close()

    async def close(self) -> None:
        """End every lease, if the database can be told."""
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        if self._held or self._unwanted:
            with suppress(psycopg.Error):
                self._db = self._db or await self._database.connect()
                await rows(self._db, "DELETE FROM perdure.owners WHERE name = %s", (self._name,))
        await self._disconnect()
