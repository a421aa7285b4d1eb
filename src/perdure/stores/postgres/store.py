"""`Store` on PostgreSQL, and what a cluster needs of it besides."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from perdure.journal.entries import Entry, InboxItem
from perdure.ports.operations import Backlog, Mention, Purge, Purged, RunInfo, RunQuery, UsageQuery, UsageRow
from perdure.ports.scheduling import QueueInfo, Ticks
from perdure.ports.store import (
    DUE_WORK,
    Change,
    Claim,
    Claimed,
    Commit,
    Lease,
    NewSession,
    Query,
    Reservation,
    SessionInfo,
    Store,
    Tail,
    inbox_full,
    lease_lost,
    no_such_session,
)
from perdure.stores.holds import Hold, ended_runs, hold_of
from perdure.stores.postgres import operations, reads, scheduling, writes
from perdure.stores.postgres.address import parse
from perdure.stores.postgres.connection import rows
from perdure.stores.postgres.thread import DatabaseThread, is_being_cancelled
from perdure.stores.watchers import Watchers
from perdure.types.errors import NotFoundError, StoreError

T = TypeVar("T")


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        self.address = parse(url)
        self._watchers: Watchers[Change] = Watchers()
        self._listeners: Watchers[str] = Watchers()
        self._current: DatabaseThread | None = None
        self._starting = threading.Lock()
        self._broadcasting: set[str] = set()  # sessions with live text since their last commit

    def __str__(self) -> str:
        return str(self.address)

    @property
    def _thread(self) -> DatabaseThread:
        """Made on first use, and again after `close` or a fork."""
        if (thread := self._current) is not None and thread.pid == os.getpid():
            return thread
        with self._starting:
            if (thread := self._current) is None or thread.pid != os.getpid():
                thread = self._current = DatabaseThread(self.address, self._watchers, self._listeners)
                weakref.finalize(self, thread.close)
            return thread

    async def _run(self, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """The clean-up of a cancelled task does not sit out an outage."""
        return await self._thread.query(work, *arguments, may_wait=not is_being_cancelled())

    async def _transact(self, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        thread = self._thread
        return await thread.run(thread.database.run(work, *arguments, may_wait=not is_being_cancelled()))

    async def _all_or_none(self, calls: list[writes.Call]) -> bool:
        return bool(
            await (self._run(writes.one, *calls) if len(calls) == 1 else self._transact(writes.all_or_none, calls))
        )

    async def _run_on_holds(self, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """For a question whose answer depends on which holds are live."""
        return await self._run(self._thread.leases.after_ending_holds, work, *arguments)

    async def _write(self, session_id: str, call: writes.Call, change: Change | None, hold: Hold | None = None) -> Any:
        thread = self._thread
        answer = await (thread.query(thread.leases.take, hold, call) if hold else thread.query(writes.one, call))
        if answer == "missing":
            raise no_such_session(session_id)
        if change and (answer == "done" or isinstance(answer, int)):
            thread.announce(session_id, change)
            if change == "inbox" and not hold:
                thread.announce(DUE_WORK, change)
        return answer

    async def create(self, sessions: Sequence[NewSession]) -> bool:
        created = await self._all_or_none([writes.create(new) for new in sessions])
        if created and any(new.due for new in sessions):
            self._thread.announce(DUE_WORK, "inbox")
        return created

    async def info(self, session_id: str) -> SessionInfo | None:
        return await self._run(reads.info, session_id)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        return await self._run(reads.sessions, query)

    async def set_metadata(self, session_id: str, metadata: dict[str, Any]) -> None:
        await self._write(session_id, writes.set_metadata(session_id, metadata), None)

    async def delete(self, session_id: str) -> None:
        await self._write(session_id, writes.delete([session_id]), "inbox")

    async def read(self, session_id: str, seqs: Sequence[int]) -> list[Entry]:
        return await self._run(reads.read, session_id, seqs)

    async def tail(self, session_id: str, after: int | None) -> Tail:
        tail = await self._run_on_holds(reads.tail, session_id, after)
        if tail.entries and session_id in self._listeners:  # live events come before the entries that followed them
            await self.sync_listeners()
        return tail

    async def snapshot(self, session_id: str) -> bytes | None:
        return await self._run(reads.snapshot, session_id)

    async def find(self, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
        return await self._run(reads.find, session_id, key)

    async def post(self, session_id: str, key: str, item: InboxItem, reservation: Reservation | None = None) -> bool:
        leases = self._thread.leases

        async def write() -> bool:
            call = writes.post(session_id, key, item, reservation, leases.owner)
            answer = await self._write(session_id, call, "inbox", hold_of(reservation) if reservation else None)
            if answer == "full":
                raise inbox_full(session_id, item)
            return bool(answer == "done")

        return await (leases.holds.take(hold_of(reservation), write) if reservation else write())

    async def reserve(self, reservation: Reservation) -> bool:
        leases = self._thread.leases

        async def write() -> bool:
            call = writes.reserve(reservation, leases.owner)
            return bool(await self._write(reservation.session_id, call, None, hold_of(reservation)) == "done")

        return await leases.holds.take(hold_of(reservation), write)

    async def claim(self, claim: Claim) -> Claimed:
        return await self._run_on_holds(writes.claim, claim)

    async def postpone(self, session_id: str, until_ms: int) -> None:
        await self._write(session_id, writes.postpone(session_id, until_ms), None)

    async def offer(self, token: str, programs: Sequence[str]) -> None:
        leases, hold = self._thread.leases, Hold("offer", token)
        if programs:
            leases.holds.add(hold, asyncio.get_running_loop())
            await self._write("", writes.offer(token, programs, leases.owner), None, hold)
        else:
            await self._end(hold)

    async def offered(self) -> set[str]:
        return set(await self._run_on_holds(reads.offered))

    async def queues(self, now_ms: int) -> list[QueueInfo]:
        return await self._run_on_holds(scheduling.queues, now_ms)

    async def ticks(self, schedule: str | None = None) -> dict[str, Ticks]:
        return await self._run(scheduling.ticks, schedule)

    async def tick(self, schedule: str, before_ms: int | None, after: Ticks, new: NewSession | None = None) -> bool:
        calls = [writes.tick(schedule, before_ms, after), *([writes.create(new)] if new else [])]
        if (has_moved := await self._all_or_none(calls)) and new:
            self._thread.announce(DUE_WORK, "inbox")
        return has_moved

    async def withdraw(self, session_id: str, key: str) -> bool:
        return bool(await self._write(session_id, writes.withdraw(session_id, key), "inbox") == "done")

    async def acquire(self, session_id: str) -> Lease | None:
        leases = self._thread.leases
        hold = leases.new_lease(session_id)

        async def write() -> Lease | None:
            answer = await self._write(session_id, writes.acquire(hold, leases.owner), None, hold)
            return None if answer == "unchanged" else Lease(session_id, hold.token, follows_crash=answer != "done")

        try:
            return await leases.holds.take(hold, write)
        except (StoreError, NotFoundError, asyncio.CancelledError):  # nobody else would ever release it
            leases.holds.give_up(hold)
            raise

    async def release(self, held: Lease | Reservation) -> None:
        if (hold := hold_of(held)) in self._thread.leases.holds or isinstance(held, Lease):
            await self._end(hold)

    async def _end(self, hold: Hold) -> None:
        thread = self._thread
        with suppress(StoreError), thread.leases.holds.letting_go(hold):
            await thread.query(thread.leases.end, hold, True, may_wait=False)

    async def save_staged(self, lease: Lease, head: int, staged: str) -> None:
        if not await self._write(lease.session_id, writes.save_staged(lease, head, staged), None):
            raise lease_lost(lease.session_id)

    async def append(self, lease: Lease, commit: Commit) -> int:
        if lease.session_id in self._broadcasting:  # so that live events arrive before what follows them
            self._broadcasting.discard(lease.session_id)
            await self._thread.run(self._thread.notifier.flush(lease.session_id))
        call, started = writes.append(lease, commit), time.monotonic()
        version = await self._write(lease.session_id, call, "journal")
        # A call may start on the strength of this answer. If the process has been frozen since, it is worth nothing.
        if version is not None and time.monotonic() - started > self.address.lease_seconds / 4:
            version = await self._run(writes.one, call)
        if version is None:
            raise lease_lost(lease.session_id)
        self._thread.leases.holds.forget_reservations(lease.session_id, ended_runs(commit.entries))
        return int(version)

    async def runs(self, query: RunQuery) -> list[RunInfo]:
        return await self._run(operations.runs, query)

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        return await self._run(operations.usage, query)

    async def purge(self, purge: Purge) -> Purged:
        purged: Purged = await self._transact(self._thread.leases.after_ending_holds, operations.purge, purge)
        for session_id in () if purge.dry_run else purged.session_ids:
            self._thread.announce(session_id, "inbox")
        return purged

    async def mentions(self, session_ids: Sequence[str], text: str) -> list[Mention]:
        return await self._run(operations.mentions, session_ids, text)

    async def backlog(self, now_ms: int) -> Backlog:
        return await self._run_on_holds(operations.backlog, now_ms)

    def watch(self, session_id: str, notify: Callable[[Change], None]) -> Callable[[], None]:
        return self._subscribe(session_id, self._watchers.add(session_id, notify))

    def listen(self, session_id: str, hear: Callable[[str], None]) -> Callable[[], None]:
        """Call `hear`, on this event loop, with what any process broadcasts. Returns what stops that."""
        return self._subscribe(session_id, self._listeners.add(session_id, hear))

    def broadcast(self, session_id: str, text: str) -> None:
        """Send ASCII text to whoever listens now, from any thread. It is not stored, and may be lost."""
        thread = self._thread
        self._broadcasting.add(session_id)
        thread.soon(thread.notifier.broadcast, session_id, text)

    async def sync_listeners(self) -> None:
        """Wait until every `listen` is in effect, and has heard what was broadcast before now."""
        thread = self._thread
        thread.soon(lambda: None)  # the subscriptions that are held go first
        await thread.run(thread.notifier.round_trip())

    def _subscribe(self, session_id: str, remove: Callable[[], None]) -> Callable[[], None]:
        def stop() -> None:
            remove()
            thread.later(thread.notifier.subscribe, session_id)

        thread = self._thread
        thread.later(thread.notifier.subscribe, session_id)
        return stop

    async def identity(self) -> str:
        """What tells this store from others, at whichever address it is reached."""
        database = self._thread.database
        if not database.store_id:
            await self._run(rows, "SELECT 1")
        return database.store_id

    async def close(self) -> None:
        thread, self._current = self._current, None
        if thread is not None and thread.pid == os.getpid():
            thread.close()
            await asyncio.shield(asyncio.wrap_future(thread.closed))
