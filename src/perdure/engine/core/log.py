"""A session's transcript and inbox, kept in step with its store."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, get_args

from msgspec.structs import replace

from perdure.engine.core.metrics import count_entries
from perdure.engine.core.services import Clock
from perdure.engine.core.tracing import log_entries
from perdure.journal import codec, snapshot
from perdure.journal.apply import apply
from perdure.journal.due import Due, Inbox, next_due
from perdure.journal.entries import BackgroundStarted, Ending, Entry, InboxItem, RunStarted, ToolStarted
from perdure.journal.transcript import Transcript
from perdure.ports.store import Commit, Lease, Reservation, Store, Tail
from perdure.types.errors import StoreError

T = TypeVar("T")
PAGE = 200  # entries read at a time
_SNAPSHOT_EVERY = 200
_SYNCED = frozenset({*get_args(Ending), BackgroundStarted})
_MOST_SAVED = 8_000  # bytes; more is not worth writing twice
_MOST_KEPT = 1_000  # entries of an agent's run; a workflow needs all of its own for a replay


async def entries_of(store: Store, session_id: str, first: int, last: int) -> AsyncIterator[tuple[int, Entry]]:
    for start in range(first, last + 1, PAGE):
        page = await store.read(session_id, range(start, min(start + PAGE, last + 1)))
        for numbered in enumerate(page, start):
            yield numbered
        if len(page) < PAGE:
            return


class Log:
    """Only the holder of the lease writes, and only from one task at a time.

    `stage` applies an entry at once, so that the next decision can build on it. `flush` stores all that is staged in
    one commit, and only then is it published. After a write that fails, the transcript is read again from the store.
    """

    def __init__(
        self,
        store: Store,
        session_id: str,
        clock: Clock,
        publish: Callable[[int, Entry], None] = lambda _seq, _entry: None,
        inbox_is_known: Callable[[], None] = lambda: None,
    ) -> None:
        """`inbox_is_known` is called whenever `inbox` has been read, or items have left it for good."""
        self.store, self.session_id, self.clock = store, session_id, clock
        self.state = Transcript()
        self.lock = threading.RLock()  # held while `state` changes, for readers in other threads
        self.lease: Lease | None = None
        self.stored = 0  # entries that are stored and published
        self.inbox = Inbox()
        self.reserved: dict[str, str] = {}  # as `Tail` has it
        self.inbox_changes = 0  # that this process has heard of
        self.inbox_as_of = 0  # how many of those `inbox` is known to show
        self.is_writing = False
        self.is_broken = False  # `state` may hold what the store does not
        self._publish, self._inbox_is_known = publish, inbox_is_known
        self._inbox_version = 0
        self._peeked: tuple[int, Inbox] | None = None  # a version that is newer than `inbox`
        self._stored_due: Due | None = None
        self._staged: list[Entry] = []
        self._taken: list[str] = []
        self._snapshot_at = 0
        self._latest: list[Entry] = []  # the last that are stored, from the start of the latest run at most

    @property
    def due(self) -> Due | None:
        return next_due(self.state, self.inbox, self.clock.now_ms())

    @property
    def latest_inbox(self) -> Inbox:
        """To show, and not to act on: during a step it may be newer than `inbox`."""
        return peeked[1] if (peeked := self._peeked) else self.inbox

    @property
    def inbox_has_changed(self) -> bool:
        return self.inbox_changes > self.inbox_as_of

    @property
    def is_ahead_of_store(self) -> bool:
        return bool(self._staged or self._taken) or self.is_writing or self.is_broken

    def note_inbox_change(self) -> int:
        """Once `inbox_as_of` reaches the number that this returns, `inbox` shows the change."""
        self.inbox_changes += 1
        return self.inbox_changes

    async def post(self, key: str, item: InboxItem, reservation: Reservation | None = None) -> bool:
        """Any task may call this, with or without the lease."""
        try:
            return await self.store.post(self.session_id, key, item, reservation)
        finally:
            self.note_inbox_change()

    async def load(self, through: int) -> None:
        """Fold the first `through` entries, starting from the snapshot if there is a usable one."""
        state = await self._restore(through) if through > _SNAPSHOT_EVERY else None
        state = state or Transcript()
        self._snapshot_at = state.head
        latest: list[Entry] = []
        async for _, entry in entries_of(self.store, self.session_id, state.head + 1, through):
            self._apply_stored(state, entry)
            _keep(latest, entry, state)
        if self.is_broken or not self.stored:  # else another task has got there first
            with self.lock:
                self.state, self.stored, self.is_broken, self._latest = state, state.head, False, latest

    async def _restore(self, through: int) -> Transcript | None:
        data = await self.store.snapshot(self.session_id)
        if not data or not (checkpoint := snapshot.read(data)) or checkpoint.facts.head > through:
            return None
        entries = await self.store.read(self.session_id, seqs := checkpoint.seqs)
        with suppress(LookupError):
            return snapshot.restore(checkpoint, dict(zip(seqs, entries, strict=False)))
        return None

    def _apply_stored(self, state: Transcript, entry: Entry) -> None:
        try:
            apply(state, entry)
        except (LookupError, ValueError):
            where = f"Entry {state.head} of session {self.session_id!r}"
            raise StoreError(f"{where} contradicts those before it. Restore a backup of the store.") from None

    def kept(self, first: int, last: int) -> list[tuple[int, Entry]] | None:
        """These stored entries with their numbers, if they are still in memory."""
        if (start := first - (self.stored - len(self._latest) + 1)) < 0 or last > self.stored:
            return None
        return list(enumerate(self._latest[start : start + max(0, last + 1 - first)], first))

    async def entries(self, first: int, last: int) -> AsyncIterator[tuple[int, Entry]]:
        if (kept := self.kept(first, last)) is None:
            async for numbered in entries_of(self.store, self.session_id, first, last):
                yield numbered
        for numbered in kept or ():
            yield numbered

    async def peek(self) -> Inbox:
        """The inbox as it is now. Any task may call this."""
        return self._note_peek(await self.store.tail(self.session_id, None))

    def _note_peek(self, tail: Tail) -> Inbox:
        inbox = Inbox(tail.inbox)
        if tail.inbox_version > (self._peeked[0] if self._peeked else self._inbox_version):
            self._peeked = tail.inbox_version, inbox
        return inbox

    async def catch_up(self) -> Inbox:
        """Take in what others have written, and return the inbox. Any task may call this."""
        if self.is_broken and self.lease is None:
            await self.load(self.stored)
        after, changes = self.stored, self.inbox_changes
        tail = await self.store.tail(self.session_id, after)
        if self.lease is None:
            self._take_in(after, tail.entries)
            if after + len(tail.entries) == self.stored and tail.inbox_version >= self._inbox_version:
                self._see_inbox(tail, changes)
                return self.inbox
        return self._note_peek(tail)

    def _see_inbox(self, tail: Tail, changes: int) -> None:
        with self.lock:
            self.inbox, self.reserved = Inbox(tail.inbox), tail.reserved
        self._inbox_version, self._stored_due = tail.inbox_version, tail.due
        if self._peeked and self._peeked[0] <= tail.inbox_version:
            self._peeked = None
        self.inbox_as_of = max(changes, self.inbox_as_of)
        self._inbox_is_known()

    def _take_in(self, after: int, entries: list[Entry]) -> None:
        for seq, entry in enumerate(entries, after + 1):
            if seq == self.stored + 1 and not self.is_broken:
                with self.lock:
                    self._apply_stored(self.state, entry)
                self.stored = seq
                _keep(self._latest, entry, self.state)
                self._publish(seq, entry)

    async def acquire(self) -> bool:
        """Take the lease if it is free, and bring the transcript and the inbox up to date."""
        if self.is_broken:
            await self.load(self.stored)
        self.lease = await self.store.acquire(self.session_id)
        tail = await self._read(self.stored)
        if self.lease is not None and tail.staged:  # the owner before this one was cut off ahead of its commit
            for line in tail.staged.split("\n"):
                self._staged.append(entry := codec.decode(line))
                with self.lock:
                    self._apply_stored(self.state, entry)
            await self._write()
        return self.lease is not None

    async def read_inbox(self) -> None:
        await self._read(None)

    async def _read(self, after: int | None) -> Tail:
        changes = self.inbox_changes
        try:
            tail = await self.store.tail(self.session_id, after)
        except StoreError:
            self.is_broken = True
            raise
        self._take_in(after or 0, tail.entries)
        self._see_inbox(tail, changes)
        return tail

    async def release(self) -> None:
        lease, self.lease = self.lease, None
        if self._staged or self._taken:
            self._staged, self._taken, self.is_broken = [], [], True
        if lease is not None:
            await self.store.release(lease)

    def stage(self, entry: Entry) -> None:
        self._staged.append(entry := replace(entry, at=self.clock.now_ms()))
        with self.lock:
            apply(self.state, entry)

    def take(self, key: str, item: InboxItem) -> None:
        """Remove an item from the inbox, in the same commit as whatever is staged for it."""
        with self.lock:
            self.inbox.remove(key, item)
        self._taken.append(key)

    async def correct_due(self) -> None:
        """The store has the session looked at after any arrival, which may turn out to be nothing that it waits for."""
        stored, due, now = self._stored_due, self.due, self.clock.now_ms()
        if stored and due and stored.has_come(now) and due.has_come(now):
            stored = replace(stored, at_ms=due.at_ms)
        if stored != due:
            await self._write()

    async def flush(self) -> None:
        if self._staged or self._taken:
            await self._write()

    async def save_staged(self) -> None:
        """Make what is staged outlast a killed process, for less than a commit costs. Nothing need be published yet."""
        media: dict[str, bytes] = {}
        staged = b"\n".join([codec.encode(entry, media) for entry in self._staged])
        if self.lease is None or self.is_broken or self._taken or media or not 0 < len(staged) <= _MOST_SAVED:
            await self.flush()
        else:
            await self._await_write(self.store.save_staged(self.lease, self.stored, staged.decode()))

    async def _await_write(self, write: Awaitable[T]) -> T:
        self.is_writing = True
        try:
            return await write
        except BaseException:
            self.is_broken = True
            raise
        finally:
            self.is_writing = False

    async def _write(self) -> None:
        if self.lease is None or self.is_broken:
            raise StoreError(f"Session {self.session_id!r} cannot be written after a failed write; resume it")
        state, entries = self.state, self._staged
        commit = Commit(
            self.stored,
            entries,
            state.status,
            state.counters.total_tokens,
            self._taken,
            self._snapshot_if_due() if state.window.generation else None,
            _must_outlast_power_cut(entries),
            next_due(state, self.inbox, self.clock.now_ms()),
            self._inbox_version,
        )
        self._staged, self._taken = [], []
        inbox_version = await self._await_write(self.store.append(self.lease, commit))
        self._stored_due = commit.due
        if inbox_version != self._inbox_version:
            self.note_inbox_change()
        log_entries(self.session_id, entries)
        count_entries(state.run, entries)
        for entry in entries:
            self.stored += 1
            _keep(self._latest, entry, state)
            self._publish(self.stored, entry)
        if commit.taken:
            self._inbox_is_known()

    def _snapshot_if_due(self) -> bytes | None:
        """A snapshot saves reading the entries that the window has left behind, so it waits until there are many."""
        state = self.state
        if state.head - self._snapshot_at < max(_SNAPSHOT_EVERY, len(state.window.slots)):
            return None
        self._snapshot_at = state.head
        return snapshot.take(state)


def _keep(latest: list[Entry], entry: Entry, state: Transcript) -> None:
    if type(entry) is RunStarted or (len(latest) >= _MOST_KEPT and not (state.run and state.run.is_workflow)):
        latest.clear()
    latest.append(entry)


def _must_outlast_power_cut(entries: list[Entry]) -> bool:
    return any(not entry.repeatable if type(entry) is ToolStarted else type(entry) in _SYNCED for entry in entries)
