"""`Store` on PostgreSQL, and what a cluster needs of it besides."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from perdure.journal.entries import Entry, InboxItem
from perdure.ports.store import (
    Change,
    Commit,
    Lease,
    NewSession,
    Query,
    SessionInfo,
    Store,
    Tail,
    inbox_full,
    lease_lost,
    no_such_session,
)
from perdure.stores.postgres import reads, writes
from perdure.stores.postgres.address import parse
from perdure.stores.postgres.database import rows
from perdure.stores.postgres.link import Link, is_being_cancelled
from perdure.stores.watchers import Watchers

T = TypeVar("T")


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        self.address = parse(url)
        self._watchers: Watchers[Change] = Watchers()
        self._listeners: Watchers[str] = Watchers()
        self._current: Link | None = None
        self._starting = threading.Lock()

    @property
    def _link(self) -> Link:
        """Made on first use, and again after `close` or a fork."""
        if (link := self._current) is not None and link.pid == os.getpid():
            return link
        with self._starting:
            if (link := self._current) is None or link.pid != os.getpid():
                link = self._current = Link(self.address, self._watchers, self._listeners)
                weakref.finalize(self, link.close)
            return link

    async def _run(self, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        link = self._link  # the clean-up of a cancelled task must not sit out an outage
        return await link.run(link.database.run(work, *arguments, may_wait=not is_being_cancelled()))

    async def _write(self, session_id: str, call: writes.Call, change: Change | None) -> Any:
        link = self._link

        async def write() -> Any:
            await link.radio.flush(session_id)  # so that live events reach their listeners before what follows them
            answer = await link.database.run(writes.one, call)
            if change and (answer == "done" or isinstance(answer, int)):
                link.radio.announce(session_id, change)
            return answer

        answer = await link.run(write())
        if answer == "missing":
            raise no_such_session(session_id)
        return answer

    async def create(self, sessions: Sequence[NewSession]) -> bool:
        return await self._run(writes.all_or_none, [writes.create(new) for new in sessions])

    async def info(self, session_id: str) -> SessionInfo | None:
        return await self._run(reads.info, session_id)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        return await self._run(reads.sessions, query)

    async def set_metadata(self, session_id: str, metadata: dict[str, Any]) -> None:
        await self._write(session_id, writes.set_metadata(session_id, metadata), None)

    async def delete(self, session_id: str) -> None:
        await self._write(session_id, writes.delete(session_id), "inbox")

    async def read(self, session_id: str, seqs: Sequence[int]) -> list[Entry]:
        return await self._run(reads.read, session_id, seqs)

    async def tail(self, session_id: str, after: int | None) -> Tail:
        tail = await self._run(reads.tail, session_id, after)
        if tail.entries and session_id in self._listeners:  # live events come before the entries that followed them
            await self.catch_word()
        return tail

    async def snapshot(self, session_id: str) -> bytes | None:
        return await self._run(reads.snapshot, session_id)

    async def find(self, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
        return await self._run(reads.find, session_id, key)

    async def post(self, session_id: str, key: str, item: InboxItem) -> bool:
        if (answer := await self._write(session_id, writes.post(session_id, key, item), "inbox")) == "full":
            raise inbox_full(session_id, item)
        return bool(answer == "done")

    async def withdraw(self, session_id: str, key: str) -> bool:
        return bool(await self._write(session_id, writes.withdraw(session_id, key), "inbox") == "done")

    async def acquire(self, session_id: str) -> Lease | None:
        link = self._link
        acquiring = asyncio.ensure_future(link.run(link.leases.acquire(session_id)))

        def give_back(done: asyncio.Future[Lease | None]) -> None:
            if not done.cancelled() and not done.exception() and (lease := done.result()):
                link.soon(link.leases.abandon, lease)

        try:
            return await asyncio.shield(acquiring)
        except asyncio.CancelledError:  # nobody else would ever release it
            acquiring.add_done_callback(give_back)
            raise

    async def release(self, lease: Lease) -> None:
        link = self._link
        await link.run(link.leases.release(lease))

    async def append(self, lease: Lease, commit: Commit) -> int:
        call, started = writes.append(lease, commit), time.monotonic()
        version = await self._write(lease.session_id, call, "journal")
        # A call may start on the strength of this answer. If the process has been frozen since, it is worth nothing.
        if version is not None and time.monotonic() - started > self.address.lease_seconds / 4:
            version = await self._run(writes.one, call)
        if version is None:
            raise lease_lost(lease.session_id)
        return int(version)

    def watch(self, session_id: str, notify: Callable[[Change], None]) -> Callable[[], None]:
        return self._tune(session_id, self._watchers.add(session_id, notify))

    def listen(self, session_id: str, hear: Callable[[str], None]) -> Callable[[], None]:
        """Call `hear`, on this event loop, with what any process broadcasts. Returns what stops that."""
        return self._tune(session_id, self._listeners.add(session_id, hear))

    def broadcast(self, session_id: str, text: str) -> None:
        """Send ASCII text to whoever listens now, from any thread. It is not stored, and may be lost."""
        link = self._link
        link.soon(link.radio.broadcast, session_id, text)

    async def catch_word(self) -> None:
        """Wait until every `listen` is in effect, and has heard what was broadcast before now."""
        link = self._link
        await link.run(link.radio.round_trip())

    def _tune(self, session_id: str, remove: Callable[[], None]) -> Callable[[], None]:
        def stop() -> None:
            remove()
            link.soon(link.radio.tune, session_id)

        link = self._link
        link.soon(link.radio.tune, session_id)
        return stop

    async def identity(self) -> str:
        """What tells this store from others, at whichever address it is reached."""
        database = self._link.database
        if not database.store_id:
            await self._run(rows, "SELECT 1")
        return database.store_id

    async def claim_unattended(self, agents: list[str], quiet_seconds: float, limit: int) -> list[tuple[str, str]]:
        """Sessions that have work for these agents and no owner, each with its agent.

        Only those that have been quiet for so long are given, and then to nobody else for as long again.
        """
        return await self._run(reads.claim_unattended, agents, timedelta(seconds=quiet_seconds), limit)

    async def close(self) -> None:
        link, self._current = self._current, None
        if link is not None and link.pid == os.getpid():
            link.close()
            await asyncio.shield(asyncio.wrap_future(link.closed))
