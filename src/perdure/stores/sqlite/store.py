"""`Store` on SQLite."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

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
)
from perdure.stores.holds import Hold, ended_runs, hold_of
from perdure.stores.sqlite import leases, operations, queries, scheduling, writes
from perdure.stores.sqlite.thread import Access, DatabaseThread
from perdure.stores.watchers import Watchers
from perdure.tools.threads import in_thread
from perdure.types.errors import AgentError


class SqliteStore(Store):
    def __init__(self, path: str | Path) -> None:
        self._watchers: Watchers[Change] = Watchers()
        self._path = Path(path).expanduser().resolve()
        self._thread = DatabaseThread(self._path, self._watchers)
        self._submit, self._owners = self._thread.submit, self._thread.owners

    def __str__(self) -> str:
        return f"sqlite:///{self._path}"

    async def create(self, sessions: Sequence[NewSession]) -> bool:
        has_content = any(new.entries or new.inbox for new in sessions)  # an empty one is synced with its first prompt
        created = await self._submit(Access.SYNC if has_content else Access.WRITE, writes.create, sessions)
        if created and any(new.due for new in sessions):
            self._watchers.notify(DUE_WORK, "inbox")
        return created

    async def info(self, session_id: str) -> SessionInfo | None:
        return await self._submit(Access.READ, queries.info, session_id)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        return await self._submit(Access.READ, queries.sessions, query)

    async def set_metadata(self, session_id: str, metadata: dict[str, Any]) -> None:
        await self._submit(Access.SYNC, writes.set_metadata, session_id, metadata)

    async def delete(self, session_id: str) -> None:
        await self._submit(Access.ERASE, writes.delete, session_id)
        self._watchers.notify(session_id, "inbox")

    async def read(self, session_id: str, seqs: Sequence[int]) -> list[Entry]:
        return await self._submit(Access.READ, queries.read, session_id, seqs)

    async def tail(self, session_id: str, after: int | None) -> Tail:
        return await self._submit(Access.READ, queries.tail, session_id, after, self._owners)

    async def snapshot(self, session_id: str) -> bytes | None:
        return await self._submit(Access.READ, queries.snapshot, session_id)

    async def find(self, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
        return await self._submit(Access.READ, queries.find, session_id, key)

    async def post(self, session_id: str, key: str, item: InboxItem, reservation: Reservation | None = None) -> bool:
        posting = partial(self._submit, Access.SYNC, writes.post, session_id, key, item, reservation, self._owners)
        if posted := await (self._owners.holds.take(hold_of(reservation), posting) if reservation else posting()):
            self._watchers.notify(session_id, "inbox")
            if not reservation:
                self._watchers.notify(DUE_WORK, "inbox")
        return posted

    async def withdraw(self, session_id: str, key: str) -> bool:
        if withdrawn := await self._submit(Access.SYNC, writes.withdraw, session_id, key):
            self._watchers.notify(session_id, "inbox")
            self._watchers.notify(DUE_WORK, "inbox")
        return withdrawn

    async def reserve(self, reservation: Reservation) -> bool:
        reserving = partial(self._submit, Access.WRITE, leases.reserve, reservation, self._owners)
        return await self._owners.holds.take(hold_of(reservation), reserving)

    async def claim(self, claim: Claim) -> Claimed:
        return await self._submit(Access.WRITE, leases.claim, claim, self._owners)

    async def postpone(self, session_id: str, until_ms: int) -> None:
        await self._submit(Access.WRITE, leases.postpone, session_id, until_ms)

    async def offer(self, token: str, programs: Sequence[str]) -> None:
        if programs:
            self._owners.holds.add(Hold("offer", token), asyncio.get_running_loop())
            await self._submit(Access.WRITE, leases.offer, token, programs, self._owners)
        else:
            await self._end(Hold("offer", token))

    async def offered(self) -> set[str]:
        return set(await self._submit(Access.READ, leases.offered, self._owners))

    async def queues(self, now_ms: int) -> list[QueueInfo]:
        return await self._submit(Access.READ, scheduling.queues, now_ms, self._owners)

    async def ticks(self, schedule: str | None = None) -> dict[str, Ticks]:
        return await self._submit(Access.READ, scheduling.ticks, schedule)

    async def tick(self, schedule: str, before_ms: int | None, after: Ticks, new: NewSession | None = None) -> bool:
        if (has_moved := await self._submit(Access.SYNC, scheduling.tick, schedule, before_ms, after, new)) and new:
            self._watchers.notify(DUE_WORK, "inbox")
        return has_moved

    async def acquire(self, session_id: str) -> Lease | None:
        acquiring = self._submit(Access.WRITE, leases.acquire, session_id, self._owners, asyncio.get_running_loop())
        try:
            return await asyncio.shield(acquiring)
        except asyncio.CancelledError:  # nobody else would ever release it
            await asyncio.shield(self._release_once_given(acquiring))  # its caller may be cancelled again
            raise

    async def _release_once_given(self, acquiring: Awaitable[Lease | None]) -> None:
        with suppress(AgentError):
            if lease := await acquiring:
                await self.release(lease)

    async def release(self, held: Lease | Reservation) -> None:
        if (hold := hold_of(held)) in self._owners.holds or isinstance(held, Lease):
            await self._end(hold)

    async def _end(self, hold: Hold) -> None:
        with self._owners.holds.letting_go(hold):
            if await self._submit(Access.WRITE, leases.end, hold, True):
                self._watchers.notify(DUE_WORK, "inbox")

    async def save_staged(self, lease: Lease, head: int, staged: str) -> None:
        await self._submit(Access.WRITE, writes.save_staged, lease, head, staged)

    async def append(self, lease: Lease, commit: Commit) -> int:
        version = await self._submit(Access.SYNC if commit.sync else Access.WRITE, writes.append, lease, commit)
        self._owners.holds.forget_reservations(lease.session_id, ended_runs(commit.entries))
        self._watchers.notify(lease.session_id, "journal")
        return version

    async def runs(self, query: RunQuery) -> list[RunInfo]:
        return await self._submit(Access.READ, operations.runs, query)

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        return await self._submit(Access.READ, operations.usage, query)

    async def purge(self, purge: Purge) -> Purged:
        access = Access.READ if purge.dry_run else Access.ERASE
        purged = await self._submit(access, operations.purge, purge, self._owners)
        for session_id in () if purge.dry_run else purged.session_ids:
            self._watchers.notify(session_id, "inbox")
        if not (purge.dry_run or purged.session_ids):
            await in_thread(self._thread.finish_erasing)
        return purged

    async def mentions(self, session_ids: Sequence[str], text: str) -> list[Mention]:
        return await self._submit(Access.READ, operations.mentions, session_ids, text)

    async def backlog(self, now_ms: int) -> Backlog:
        return await self._submit(Access.READ, operations.backlog, now_ms, self._owners)

    def watch(self, session_id: str, notify: Callable[[Change], None]) -> Callable[[], None]:
        stop = self._watchers.add(session_id, notify)
        self._thread.start()
        return stop

    async def close(self) -> None:
        await in_thread(self._thread.close)
