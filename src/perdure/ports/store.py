"""What the engine asks of a store. One test suite, tests/stores, holds every store to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from perdure.journal.entries import Entry, InboxItem, SessionStatus
from perdure.types.errors import LeaseLostError, NotFoundError, SessionError, StoreError
from perdure.types.text import now_ms

MAX_INBOX = 1_000  # prompts and steering waiting in one session
Change = Literal["journal", "inbox"]


class SessionInfo(Struct, frozen=True):
    """A session as a list shows it."""

    id: str
    agent: str
    status: SessionStatus = "new"
    metadata: dict[str, Any] = field(default_factory=dict)
    parent: str | None = None  # of a sub-agent's or a step's session
    entries: int = 0
    total_tokens: int = 0
    created_ms: int = field(default_factory=now_ms)
    updated_ms: int = field(default_factory=now_ms)


class NewSession(Struct, frozen=True):
    info: SessionInfo
    entries: Sequence[Entry] = ()
    inbox: Mapping[str, InboxItem] = field(default_factory=dict)


class Query(Struct, frozen=True):
    """Which sessions to list. They come newest first."""

    status: SessionStatus | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)  # each key has exactly this value
    agent: str | None = None
    parent: str | None = None  # None lists those that have none
    unfinished: bool = False  # only those that are running, or have more than steering in their inbox
    after: str | None = None  # the last id of the page before
    limit: int = 100


class Lease(Struct, frozen=True):
    session_id: str
    epoch: str  # never used twice, even by a session that is deleted and made again


class Commit(Struct, frozen=True):
    head: int  # the number of entries that the session must have now
    entries: Sequence[Entry]
    status: SessionStatus
    total_tokens: int
    taken: Sequence[str] = ()  # keys of the inbox items that these entries deal with
    snapshot: bytes | None = None
    sync: bool = False  # must survive a power cut, not only a killed process


class Tail(Struct, frozen=True):
    """One consistent reading of a session."""

    entries: list[Entry]
    inbox: dict[str, InboxItem]  # by key, oldest first
    inbox_version: int  # rises with every post and withdrawal


class Store(Protocol):
    """Journals, inboxes and leases. Entries are numbered from 1. Every method is atomic.

    A method that names a session that does not exist raises `NotFoundError`, unless it says otherwise.
    Any other failure is a `StoreError`, after which a write may or may not have happened.
    """

    async def create(self, sessions: Sequence[NewSession]) -> bool:
        """Add all of them or, if an id is taken, none."""
        ...

    async def info(self, session_id: str) -> SessionInfo | None: ...

    async def sessions(self, query: Query) -> list[SessionInfo]: ...

    async def set_metadata(self, session_id: str, metadata: dict[str, Any]) -> None: ...

    async def delete(self, session_id: str) -> None:
        """Remove a session, its descendants, and the media that nothing else refers to."""
        ...

    async def read(self, session_id: str, seqs: Sequence[int]) -> list[Entry]:
        """The entries with these ascending numbers, often a `range`, as far as they exist."""
        ...

    async def tail(self, session_id: str, after: int | None) -> Tail:
        """The inbox, and the entries after this number; none of them if it is None."""
        ...

    async def snapshot(self, session_id: str) -> bytes | None: ...

    async def find(self, session_id: str, key: str) -> tuple[int | None, InboxItem] | None:
        """The item with this key and its number in the journal, which is None while it is in the inbox."""
        ...

    async def post(self, session_id: str, key: str, item: InboxItem) -> bool:
        """Add an item to the inbox, synced to disk. False if the inbox or the journal (`key_of`) has the key."""
        ...

    async def withdraw(self, session_id: str, key: str) -> bool:
        """Remove an item from the inbox. False if it is not there."""
        ...

    async def acquire(self, session_id: str) -> Lease | None:
        """Become the one writer, unless a live owner holds the lease. The store keeps it alive until `release`."""
        ...

    async def release(self, lease: Lease) -> None:
        """Give the lease up. Does nothing if it is already lost."""
        ...

    async def append(self, lease: Lease, commit: Commit) -> int:
        """Write a commit and return the inbox version.

        Raises `LeaseLostError`, and writes nothing, if the lease or the head is stale or a taken item is gone.
        """
        ...

    def watch(self, session_id: str, notify: Callable[[Change], None]) -> Callable[[], None]:
        """Call `notify`, on this event loop, soon after any change by anyone. Returns what stops the watch."""
        ...

    async def close(self) -> None: ...


def no_such_session(session_id: str) -> NotFoundError:
    return NotFoundError(f"There is no session {session_id!r} in this store")


def lease_lost(session_id: str) -> LeaseLostError:
    return LeaseLostError(f"Session {session_id!r} has changed under this writer")


def lost_entries(session_id: str) -> StoreError:
    return StoreError(f"The journal of session {session_id!r} has lost entries. Restore a backup of the store.")


def inbox_full(session_id: str) -> SessionError:
    return SessionError(f"Session {session_id!r} has {MAX_INBOX} items waiting; resume it, or withdraw some")


def room_for(item: InboxItem) -> int:
    """How many waiting items make an inbox too full for this one. A way to stop or decide is never refused."""
    return MAX_INBOX if item.event_type in ("run_started", "steered") else 2**31 - 1
