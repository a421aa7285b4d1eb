"""A store that lasts as long as the process. Entries are immutable, so it keeps them as they are."""

import asyncio
import copy
import os
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count, islice
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from perdure.journal import codec
from perdure.journal.due import Due, due_of, may_wake
from perdure.journal.entries import BACKGROUND_RUN, Entry, InboxItem, RunEnded, RunStarted, Steered, key_of
from perdure.ports.operations import Backlog, Mention, Purge, Purged, RunInfo, RunQuery, UsageQuery, UsageRow
from perdure.ports.scheduling import QueueInfo, Ticks, queues_of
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
    room_for,
)
from perdure.stores.labels import labels
from perdure.stores.memory_records import Records
from perdure.stores.watchers import Watchers
from perdure.types.text import now_ms


class _Hold(NamedTuple):
    token: str
    loop: asyncio.AbstractEventLoop

    @property
    def is_live(self) -> bool:
        return not self.loop.is_closed()


class _Session:
    def __init__(self, new: NewSession, n: int, parent: "_Session | None") -> None:
        self.n = n
        self.root: _Session | None = parent and (parent.root or parent)  # the outermost session, for the others
        self.info = replace(_own_copy(new.info), entries=len(new.entries))
        self.entries: list[Entry] = []
        self.keys: dict[str, int] = {}
        self.inbox = dict(new.inbox)
        self.inbox_version = 0
        self.waiting = Counter(map(type, self.inbox.values()))
        self.due = new.due
        self.claimed_until = 0
        self.lease: _Hold | None = None
        self.reservations: dict[str, _Hold] = {}  # by run id
        self.snapshot: bytes | None = None
        self.staged: str | None = None
        self.extend(new.entries)

    def extend(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.entries.append(entry)
            if key := key_of(entry):
                self.keys[key] = len(self.entries)
            elif type(entry) is RunEnded:
                self.reservations.pop(entry.run_id, None)

    def take(self, key: str) -> InboxItem:
        self.waiting[type(item := self.inbox.pop(key))] -= 1
        return item

    def reserve(self, reservation: Reservation) -> bool:
        if self.reserved().get(reservation.run_id, reservation.token) != reservation.token:
            return False
        self.reservations[reservation.run_id] = _Hold(reservation.token, asyncio.get_running_loop())
        return True

    def reserved(self) -> dict[str, str]:
        return {run_id: hold.token for run_id, hold in self.reservations.items() if hold.is_live}

    @property
    def is_scheduled(self) -> bool:
        return self.info.parent is None or (self.due is not None and self.due.run_id == BACKGROUND_RUN)

    def update_due(self, arrived: Iterable[InboxItem]) -> None:
        if self.info.status not in ("running", "paused", "waiting"):
            asked = filter(None, map(due_of, self.inbox.values()))
            self.due = min(asked, key=lambda due: due.at_ms or 0, default=None)
        elif self.due and (times := [item.at for item in arrived if may_wake(item)]):
            self.due = replace(self.due, at_ms=min(times if self.due.at_ms is None else [*times, self.due.at_ms]))

    def is_free_for(self, claim: Claim, due: Due, skipped: set[str]) -> bool:
        is_held = (self.lease and self.lease.is_live) or due.run_id in self.reserved()
        is_skipped = skipped and not skipped.isdisjoint(labels(self.info.metadata))
        return self.claimed_until <= claim.now_ms and not (is_held or is_skipped)

    def is_idle(self, purge: Purge) -> bool:
        if self.info.updated_ms >= purge.before_ms or (self.lease and self.lease.is_live):
            return False
        if self.root:
            return purge.unfinished or not (self.info.status in ("paused", "waiting") or self.is_scheduled)
        if any(may_wake(item) and item.at >= purge.before_ms for item in self.inbox.values()):
            return False
        return purge.unfinished or not (self.due or self.waiting[Steered])

    def matches(self, query: Query, with_paused_call: Container[str | None]) -> bool:
        info = self.info
        is_in_place = self.is_scheduled if query.is_for_due_work else info.parent == query.parent
        return (
            is_in_place
            and (query.status in (None, info.status) or info.id in with_paused_call)
            and query.agent in (None, info.agent)
            and (query.due_by is None or (self.due is not None and self.due.has_come(query.due_by)))
            and (query.programs is None or (self.due is not None and self.due.program in query.programs))
            and set(labels(query.metadata)) <= set(labels(info.metadata))
        )


class MemoryStore(Store):
    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}
        self._numbers = count(1)
        self._records = Records()
        self._offers: dict[str, tuple[_Hold, Sequence[str]]] = {}
        self._ticks: dict[str, Ticks] = {}
        self._lock = threading.RLock()
        self._watchers: Watchers[Change] = Watchers()

    def __str__(self) -> str:
        return "memory:"

    def _get(self, session_id: str) -> _Session:
        try:
            return self._sessions[session_id]
        except KeyError:
            raise no_such_session(session_id) from None

    async def create(self, sessions: Sequence[NewSession]) -> bool:
        with self._lock:
            if len({new.info.id for new in sessions if new.info.id not in self._sessions}) < len(sessions):
                return False
            for new in sessions:
                session = _Session(new, next(self._numbers), self._sessions.get(new.info.parent or ""))
                self._sessions[new.info.id] = session
                self._records.add(session.info, (session.root or session).info.metadata, new.entries, None)
        if any(new.due for new in sessions):
            self._watchers.notify(DUE_WORK, "inbox")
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
            also = self._with_paused_call() if query.is_for_people else ()
            return list(islice((_own_copy(one.info) for one in newest_first if one.matches(query, also)), query.limit))

    def _with_paused_call(self) -> set[str | None]:
        return {one.info.parent for one in self._sessions.values() if one.info.status == "paused" and one.is_scheduled}

    async def set_metadata(self, session_id: str, metadata: dict[str, Any]) -> None:
        with self._lock:
            session = self._get(session_id)
            session.info = replace(session.info, metadata=copy.deepcopy(metadata))

    async def delete(self, session_id: str) -> None:
        with self._lock:
            self._get(session_id)
            self._delete([session_id])
        self._watchers.notify(session_id, "inbox")

    def _delete(self, session_ids: Iterable[str]) -> None:
        doomed = set(session_ids)
        for one in self._sessions.values():  # a parent comes before its children
            if one.info.parent in doomed:
                doomed.add(one.info.id)
        self._records.forget(doomed)
        for doomed_id in doomed:
            del self._sessions[doomed_id]

    async def read(self, session_id: str, seqs: Sequence[int]) -> list[Entry]:
        entries = self._get(session_id).entries
        return [entries[seq - 1] for seq in seqs if 0 < seq <= len(entries)]

    async def tail(self, session_id: str, after: int | None) -> Tail:
        with self._lock:
            session = self._get(session_id)
            entries = [] if after is None else session.entries[after:]
            return Tail(
                entries, dict(session.inbox), session.inbox_version, session.due, session.reserved(), session.staged
            )

    async def snapshot(self, session_id: str) -> bytes | None:
        return self._get(session_id).snapshot

    async def find(self, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
        with self._lock:
            session = self._get(session_id)
            if seq := session.keys.get(key):
                return seq, cast(InboxItem, session.entries[seq - 1])
            return (None, session.inbox[key]) if key in session.inbox else None

    async def post(self, session_id: str, key: str, item: InboxItem, reservation: Reservation | None = None) -> bool:
        with self._lock:
            session = self._get(session_id)
            if key in session.keys or key in session.inbox:
                return False
            if session.waiting[type(item)] >= room_for(item):
                raise inbox_full(session_id, item)
            session.inbox[key] = item
            session.waiting[type(item)] += 1
            session.inbox_version += 1
            if due_of(item) or session.due:
                session.update_due([item])
            if reservation:
                session.reserve(reservation)
        self._watchers.notify(session_id, "inbox")
        if not reservation:
            self._watchers.notify(DUE_WORK, "inbox")
        return True

    async def withdraw(self, session_id: str, key: str) -> bool:
        with self._lock:
            session = self._get(session_id)
            if key not in session.inbox:
                return False
            if type(item := session.take(key)) is RunStarted:
                session.reservations.pop(item.run_id, None)
            session.inbox_version += 1
            session.update_due([])
        self._watchers.notify(session_id, "inbox")
        self._watchers.notify(DUE_WORK, "inbox")
        return True

    async def reserve(self, reservation: Reservation) -> bool:
        with self._lock:
            return self._get(reservation.session_id).reserve(reservation)

    async def claim(self, claim: Claim) -> Claimed:
        skipped = {label for key, value in claim.skipping for label in labels({key: value})}
        with self._lock:
            timed = [
                (due.at_ms, due, one)
                for one in self._sessions.values()
                if (due := one.due) and due.at_ms is not None and due.program in claim.programs and one.is_scheduled
            ]
            timed.sort(key=lambda found: found[0])
            ripe = ((due, one) for at, due, one in timed if claim.from_ms <= at <= claim.now_ms)
            free = ((due, one) for due, one in ripe if one.is_free_for(claim, due, skipped))
            taken = list(islice(free, claim.limit))
            for _, one in taken:
                one.claimed_until = claim.until_ms
        later = next((at for at, _, _ in timed if at > claim.now_ms), None)
        return Claimed([(_own_copy(one.info), due) for due, one in taken], later)

    async def offer(self, token: str, programs: Sequence[str]) -> None:
        self._offers[token] = _Hold(token, asyncio.get_running_loop()), programs
        if not programs:
            del self._offers[token]

    async def offered(self) -> set[str]:
        return set(self._offered())

    def _offered(self) -> list[str]:
        return [name for hold, programs in list(self._offers.values()) if hold.is_live for name in programs]

    def _unowned_dues(self) -> list[Due]:
        with self._lock:
            outermost = [one for one in self._sessions.values() if not one.info.parent]
        return [one.due for one in outermost if one.due and not (one.lease and one.lease.is_live)]

    async def queues(self, now_ms: int) -> list[QueueInfo]:
        return queues_of([(due.program, 1) for due in self._unowned_dues() if due.has_come(now_ms)], self._offered())

    async def ticks(self, schedule: str | None = None) -> dict[str, Ticks]:
        with self._lock:
            return {name: one for name, one in self._ticks.items() if schedule in (None, name)}

    async def tick(self, schedule: str, before_ms: int | None, after: Ticks, new: NewSession | None = None) -> bool:
        with self._lock:  # `create` never waits
            through_ms = self._ticks[schedule].through_ms if schedule in self._ticks else None
            if through_ms != before_ms or (new and not await self.create([new])):
                return False
            self._ticks[schedule] = after
            return True

    async def acquire(self, session_id: str) -> Lease | None:
        with self._lock:
            session = self._get(session_id)
            if (last := session.lease) is not None and last.is_live:
                return None
            session.lease, session.claimed_until = _Hold(os.urandom(8).hex(), asyncio.get_running_loop()), 0
            return Lease(session_id, session.lease.token, follows_crash=last is not None)

    async def release(self, held: Lease | Reservation) -> None:
        with self._lock:
            if (session := self._sessions.get(held.session_id)) is None:
                return
            if isinstance(held, Lease):
                if session.lease and session.lease.token == held.epoch:
                    session.lease = None
            elif session.reserved().get(held.run_id) == held.token:
                del session.reservations[held.run_id]
        if session.due and session.due.at_ms is not None:
            self._watchers.notify(DUE_WORK, "inbox")

    async def postpone(self, session_id: str, until_ms: int) -> None:
        self._get(session_id).claimed_until = until_ms

    def _leased(self, lease: Lease, head: int) -> _Session:
        session = self._sessions.get(lease.session_id)
        if not (session and session.lease) or session.lease.token != lease.epoch or len(session.entries) != head:
            raise lease_lost(lease.session_id)
        return session

    async def save_staged(self, lease: Lease, head: int, staged: str) -> None:
        with self._lock:
            self._leased(lease, head).staged = staged

    async def append(self, lease: Lease, commit: Commit) -> int:
        with self._lock:
            session = self._leased(lease, commit.head)
            if commit.taken and not all(key in session.inbox for key in commit.taken):
                raise lease_lost(lease.session_id)
            for key in commit.taken:
                session.take(key)
            session.extend(commit.entries)
            self._records.add(session.info, (session.root or session).info.metadata, commit.entries, commit.head)
            session.snapshot = commit.snapshot or session.snapshot
            session.info = replace(
                session.info,
                status=commit.status,
                entries=len(session.entries),
                total_tokens=commit.total_tokens,
                updated_ms=now_ms(),
            )
            session.due, session.staged = commit.due, None
            if session.inbox_version != commit.inbox_version:
                session.update_due(session.inbox.values())
        self._watchers.notify(lease.session_id, "journal")
        return session.inbox_version

    async def runs(self, query: RunQuery) -> list[RunInfo]:
        with self._lock:
            return self._records.runs(query, lambda session_id: ((one := self._get(session_id)).root or one).info)

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        with self._lock:
            return self._records.usage(query, (one.info for one in self._sessions.values()))

    async def purge(self, purge: Purge) -> Purged:
        wanted = Query(metadata=purge.metadata)
        with self._lock:  # all in one batch, since each takes a look at every session
            busy = {one.root or one for one in self._sessions.values() if not one.is_idle(purge)}
            idle = [one for one in self._sessions.values() if one.n > purge.after and one not in busy]
            session_ids = [one.info.id for one in idle if one.matches(wanted, ())]
            self._delete([] if purge.dry_run else session_ids)
        for session_id in () if purge.dry_run else session_ids:
            self._watchers.notify(session_id, "inbox")
        return Purged(session_ids, idle[-1].n if idle else purge.after)

    async def mentions(self, session_ids: Sequence[str], text: str) -> list[Mention]:
        outermost, wanted = {id: id for id in session_ids}, text.encode().lower()
        with self._lock:
            for one in self._sessions.values():  # a parent comes before its children
                if one.info.parent in outermost:
                    outermost[one.info.id] = outermost[one.info.parent]
            return [
                Mention(top, id, seq)
                for id, top in outermost.items()
                if id in self._sessions
                for seq, entry in enumerate(self._sessions[id].entries, 1)
                if wanted in codec.encode(entry, {}).lower()
            ]

    async def backlog(self, now_ms: int) -> Backlog:
        with self._lock:
            outermost = [one for one in self._sessions.values() if not one.info.parent]
        oldest = min((due.at_ms or 0 for due in self._unowned_dues() if due.has_come(now_ms)), default=None)
        paused = len(await self.sessions(Query("paused", limit=2**31)))
        waiting = sum(one.info.status == "waiting" for one in outermost)
        unknown = sum(len(run.unknown) for run in await self.runs(RunQuery(unknown=True, limit=2**31)))
        return Backlog(oldest, paused, waiting, unknown)

    def watch(self, session_id: str, notify: Callable[[Change], None]) -> Callable[[], None]:
        return self._watchers.add(session_id, notify)

    async def close(self) -> None:
        """There is nothing to let go of."""


def _own_copy(info: SessionInfo) -> SessionInfo:
    return replace(info, metadata=copy.deepcopy(info.metadata))
