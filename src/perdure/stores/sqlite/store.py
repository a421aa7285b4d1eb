"""`Store` on SQLite."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from perdure.journal.entries import Entry, InboxItem
from perdure.ports.store import Change, Commit, Lease, NewSession, Query, SessionInfo, Store, Tail
from perdure.stores.sqlite import queries
from perdure.stores.sqlite.worker import Access, Worker
from perdure.stores.watchers import Versions, Watchers
from perdure.tools.threads import in_thread
from perdure.types.errors import StoreError


class _Poll:
    """Notices what other connections have committed, since SQLite cannot tell us, and retries failed releases."""

    def __init__(self, watchers: Watchers[Change]) -> None:
        self._watchers = watchers
        self.unreleased: list[Lease] = []
        self._stamp: object = None
        self._versions = Versions(watchers)

    def __call__(self) -> Callable[[Connection], None] | None:
        return self._check if self._watchers or self.unreleased else None

    def _check(self, db: Connection) -> None:
        unreleased = self.unreleased
        while unreleased:
            queries.release(db, unreleased[0])
            del unreleased[0]
        stamp = (db, db.execute("PRAGMA data_version").fetchone())
        if stamp == self._stamp:
            return
        session_ids = self._watchers.session_ids()
        self._versions.compare(session_ids, queries.versions(db, session_ids))
        self._stamp = stamp


class SqliteStore(Store):
    def __init__(self, path: str | Path) -> None:
        self._watchers: Watchers[Change] = Watchers()
        self._poll = _Poll(self._watchers)
        self._worker = Worker(Path(path).expanduser().resolve(), self._poll)
        self._submit = self._worker.submit

    async def create(self, sessions: Sequence[NewSession]) -> bool:
        has_content = any(new.entries for new in sessions)  # an empty one is synced along with its first prompt
        return await self._submit(Access.SYNC if has_content else Access.WRITE, queries.create, sessions)

    async def info(self, session_id: str) -> SessionInfo | None:
        return await self._submit(Access.READ, queries.info, session_id)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        return await self._submit(Access.READ, queries.sessions, query)

    async def set_metadata(self, session_id: str, metadata: dict[str, Any]) -> None:
        await self._submit(Access.SYNC, queries.set_metadata, session_id, metadata)

    async def delete(self, session_id: str) -> None:
        await self._submit(Access.SYNC, queries.delete, session_id)
        self._watchers.notify(session_id, "inbox")

    async def read(self, session_id: str, seqs: Sequence[int]) -> list[Entry]:
        return await self._submit(Access.READ, queries.read, session_id, seqs)

    async def tail(self, session_id: str, after: int | None) -> Tail:
        return await self._submit(Access.READ, queries.tail, session_id, after)

    async def snapshot(self, session_id: str) -> bytes | None:
        return await self._submit(Access.READ, queries.snapshot, session_id)

    async def find(self, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
        return await self._submit(Access.READ, queries.find, session_id, key)

    async def post(self, session_id: str, key: str, item: InboxItem) -> bool:
        if posted := await self._submit(Access.SYNC, queries.post, session_id, key, item):
            self._watchers.notify(session_id, "inbox")
        return posted

    async def withdraw(self, session_id: str, key: str) -> bool:
        if withdrawn := await self._submit(Access.SYNC, queries.withdraw, session_id, key):
            self._watchers.notify(session_id, "inbox")
        return withdrawn

    async def acquire(self, session_id: str) -> Lease | None:
        acquiring = self._submit(Access.WRITE, queries.acquire, session_id, self._worker.owners)
        try:
            return await asyncio.shield(acquiring)
        except asyncio.CancelledError:  # nobody else would ever release it
            if lease := await acquiring:
                await self.release(lease)
            raise

    async def release(self, lease: Lease) -> None:
        self._worker.owners.give_up(lease.epoch)  # so this process can take it again even if the write fails
        try:
            await self._submit(Access.WRITE, queries.release, lease)
        except StoreError:
            self._poll.unreleased.append(lease)
            raise

    async def append(self, lease: Lease, commit: Commit) -> int:
        version = await self._submit(Access.SYNC if commit.sync else Access.WRITE, queries.append, lease, commit)
        self._watchers.notify(lease.session_id, "journal")
        return version

    def watch(self, session_id: str, notify: Callable[[Change], None]) -> Callable[[], None]:
        stop = self._watchers.add(session_id, notify)
        self._worker.start()
        return stop

    async def close(self) -> None:
        self._poll.unreleased = []  # closing ends them all
        await in_thread(self._worker.close)
