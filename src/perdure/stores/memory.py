"""A store that lasts as long as the process. Entries are immutable, so it keeps them as they are."""

import copy
import os
import threading
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, cast

from msgspec.structs import replace

from perdure.journal.entries import Entry, InboxItem, Steered, key_of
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
    room_for,
)
from perdure.stores.labels import labels
from perdure.stores.watchers import Watchers
from perdure.types.text import now_ms


class _Session:
    def __init__(self, new: NewSession) -> None:
        self.info = replace(_own_copy(new.info), entries=len(new.entries))
        self.entries: list[Entry] = []
        self.keys: dict[str, int] = {}
        self.inbox = dict(new.inbox)
        self.inbox_version = 0
        self.epoch: str | None = None
        self.snapshot: bytes | None = None
        self.extend(new.entries)

    def extend(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.entries.append(entry)
            if key := key_of(entry):
                self.keys[key] = len(self.entries)

    def matches(self, query: Query) -> bool:
        info = self.info
        has_work = info.status == "running" or any(type(item) is not Steered for item in self.inbox.values())
        return (
            info.parent == query.parent
            and query.status in (None, info.status)
            and query.agent in (None, info.agent)
            and (has_work or not query.unfinished)
            and set(labels(query.metadata)) <= set(labels(info.metadata))
        )


class MemoryStore(Store):
    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}
        self._lock = threading.Lock()
        self._watchers: Watchers[Change] = Watchers()

    def _get(self, session_id: str) -> _Session:
        try:
            return self._sessions[session_id]
        except KeyError:
            raise no_such_session(session_id) from None

    async def create(self, sessions: Sequence[NewSession]) -> bool:
        with self._lock:
            if len({new.info.id for new in sessions if new.info.id not in self._sessions}) < len(sessions):
                return False
            self._sessions.update({new.info.id: _Session(new) for new in sessions})
            return True

    async def info(self, session_id: str) -> SessionInfo | None:
        session = self._sessions.get(session_id)
        return _own_copy(session.info) if session else None

    async def sessions(self, query: Query) -> list[SessionInfo]:
        with self._lock:
            newest_first = reversed(self._sessions.values())
            if query.after is not None:
                last = self._get(query.after)
                next(one for one in newest_first if one is last)
            return list(islice((_own_copy(one.info) for one in newest_first if one.matches(query)), query.limit))

    async def set_metadata(self, session_id: str, metadata: dict[str, Any]) -> None:
        with self._lock:
            session = self._get(session_id)
            session.info = replace(session.info, metadata=copy.deepcopy(metadata))

    async def delete(self, session_id: str) -> None:
        with self._lock:
            self._get(session_id)
            doomed = {session_id}
            for one in self._sessions.values():  # a parent comes before its children
                if one.info.parent in doomed:
                    doomed.add(one.info.id)
            for doomed_id in doomed:
                del self._sessions[doomed_id]
        self._watchers.notify(session_id, "inbox")

    async def read(self, session_id: str, seqs: Sequence[int]) -> list[Entry]:
        entries = self._get(session_id).entries
        return [entries[seq - 1] for seq in seqs if 0 < seq <= len(entries)]

    async def tail(self, session_id: str, after: int | None) -> Tail:
        with self._lock:
            session = self._get(session_id)
            return Tail([] if after is None else session.entries[after:], dict(session.inbox), session.inbox_version)

    async def snapshot(self, session_id: str) -> bytes | None:
        return self._get(session_id).snapshot

    async def find(self, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
        with self._lock:
            session = self._get(session_id)
            if seq := session.keys.get(key):
                return seq, cast(InboxItem, session.entries[seq - 1])
            return (None, session.inbox[key]) if key in session.inbox else None

    async def post(self, session_id: str, key: str, item: InboxItem) -> bool:
        with self._lock:
            session = self._get(session_id)
            if key in session.keys or key in session.inbox:
                return False
            if len(session.inbox) >= room_for(item):
                raise inbox_full(session_id)
            session.inbox[key] = item
            session.inbox_version += 1
        self._watchers.notify(session_id, "inbox")
        return True

    async def withdraw(self, session_id: str, key: str) -> bool:
        with self._lock:
            session = self._get(session_id)
            if session.inbox.pop(key, None) is None:
                return False
            session.inbox_version += 1
        self._watchers.notify(session_id, "inbox")
        return True

    async def acquire(self, session_id: str) -> Lease | None:
        with self._lock:
            session = self._get(session_id)
            if session.epoch is not None:
                return None
            session.epoch = os.urandom(8).hex()
            return Lease(session_id, session.epoch)

    async def release(self, lease: Lease) -> None:
        if (session := self._sessions.get(lease.session_id)) and session.epoch == lease.epoch:
            session.epoch = None

    async def append(self, lease: Lease, commit: Commit) -> int:
        with self._lock:
            session = self._sessions.get(lease.session_id)
            if not session or session.epoch != lease.epoch or len(session.entries) != commit.head:
                raise lease_lost(lease.session_id)
            if commit.taken and not all(key in session.inbox for key in commit.taken):
                raise lease_lost(lease.session_id)
            for key in commit.taken:
                del session.inbox[key]
            session.extend(commit.entries)
            session.snapshot = commit.snapshot or session.snapshot
            session.info = replace(
                session.info,
                status=commit.status,
                entries=len(session.entries),
                total_tokens=commit.total_tokens,
                updated_ms=now_ms(),
            )
        self._watchers.notify(lease.session_id, "journal")
        return session.inbox_version

    def watch(self, session_id: str, notify: Callable[[Change], None]) -> Callable[[], None]:
        return self._watchers.add(session_id, notify)

    async def close(self) -> None:
        """There is nothing to let go of."""


def _own_copy(info: SessionInfo) -> SessionInfo:
    return replace(info, metadata=copy.deepcopy(info.metadata))
