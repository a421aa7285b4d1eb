"""What the engine asks of a store. One test suite, tests/stores, holds every store to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from perdure.journal.due import Due
from perdure.journal.entries import Entry, InboxItem, SessionStatus
from perdure.ports.operations import Operations
from perdure.ports.scheduling import QueueInfo, Ticks
from perdure.types.errors import LeaseLostError, NotFoundError, SessionError, StoreError
from perdure.types.text import now_ms

MAX_INBOX = 1_000  # prompts that wait in one session, and as many steering messages
MAX_SIGNALS = 10_000  # that wait in one session to be received
DUE_WORK = ""  # in place of a session's id, `watch` takes this to hear when any session may have become due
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
    forked_from: str | None = None  # a session's id


class NewSession(Struct, frozen=True):
    info: SessionInfo
    entries: Sequence[Entry] = ()
    inbox: Mapping[str, InboxItem] = field(default_factory=dict)
    due: Due | None = None


class Query(Struct, frozen=True):
    """Which sessions to list. They come newest first."""

    status: SessionStatus | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)  # each key has exactly this value
    agent: str | None = None
    parent: str | None = None  # None lists those that have none
    after: str | None = None  # the last id of the page before
    limit: int = 100
    due_by: int | None = None  # only those that are due by this time, whether or not someone is working on them
    programs: Sequence[str] | None = None  # only those whose next run needs one of these

    @property
    def is_for_due_work(self) -> bool:
        """Then it lists all that are scheduled: those with no parent, and those of background calls."""
        return self.parent is None and self.due_by is not None

    @property
    def is_for_people(self) -> bool:
        """Then it also lists the sessions with a paused background call, since that is where the call is decided."""
        return self.parent is None and self.due_by is None and self.status == "paused"


class Lease(Struct, frozen=True):
    session_id: str
    epoch: str  # never used twice, even by a session that is deleted and made again
    follows_crash: bool = False  # the holder before this one died without letting go


class Reservation(Struct, frozen=True):
    """A run is kept for the caller who waits for it, so that nobody else runs it with other `deps`."""

    session_id: str
    run_id: str
    token: str  # random, and chosen by the caller, who can so release it even after a write with no answer


class Claim(Struct, frozen=True):
    """What a scheduler asks for: outermost or background sessions, due, with no lease, reservation or claim."""

    programs: Sequence[str]
    now_ms: int
    until_ms: int  # nobody else is given them before this time, unless their lease is taken and let go first
    limit: int
    skipping: Sequence[tuple[str, Any]] = ()  # leave out the sessions whose metadata has any of these pairs
    from_ms: int = -(2**63)  # and those that fell due before this time


class Claimed(Struct, frozen=True):
    sessions: list[tuple[SessionInfo, Due]]  # the longest due first
    next_ms: int | None  # the earliest due time after `now_ms` for these programs


class Commit(Struct, frozen=True):
    head: int  # the number of entries that the session must have now
    entries: Sequence[Entry]
    status: SessionStatus
    total_tokens: int
    taken: Sequence[str] = ()  # keys of the inbox items that these entries deal with
    snapshot: bytes | None = None
    sync: bool = False  # must survive a power cut, not only a killed process
    due: Due | None = None
    inbox_version: int = 0  # of the inbox that `due` was worked out from


class Tail(Struct, frozen=True):
    """One consistent reading of a session."""

    entries: list[Entry]
    inbox: dict[str, InboxItem]  # by key, oldest first
    inbox_version: int  # rises with every post and withdrawal
    due: Due | None = None  # as it is stored
    reserved: dict[str, str] = field(default_factory=dict)  # the tokens of the live reservations, by run id
    staged: str | None = None  # as `save_staged` left it


class Store(Operations, Protocol):
    """Journals, inboxes and leases. Entries are numbered from 1. Every method is atomic.

    A method that names a session that does not exist raises `NotFoundError`, unless it says otherwise.
    Any other failure is a `StoreError`, after which a write may or may not have happened.

    A lease, a reservation or a worker's offer is live until it is released, its store is closed, its process dies, or
    the event loop that took it is closed.

    A store keeps each session's `Due`, which the owner works out with `next_due`. It has no transcript, so when the
    inbox changes it errs towards having the session looked at. With an active run (running, paused or waiting), an item
    that `may_wake` brings the due time forward to the item's own. With none, the session's `Due` is the earliest
    `due_of` its items.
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

    async def post(self, session_id: str, key: str, item: InboxItem, reservation: Reservation | None = None) -> bool:
        """Add an item to the inbox, synced to disk, and `reserve` with it.

        Does neither, and returns False, if the inbox or the journal (`key_of`) has the key.
        """
        ...

    async def reserve(self, reservation: Reservation) -> bool:
        """Keep a run for a caller, unless another's reservation is live. It ends with the run, or its withdrawal."""
        ...

    async def claim(self, claim: Claim) -> Claimed: ...

    async def postpone(self, session_id: str, until_ms: int) -> None:
        """Give the session to no claim before this time, unless its lease is taken first."""
        ...

    async def offer(self, token: str, programs: Sequence[str]) -> None:
        """Make known that a worker has these agents and workflows. With none, its offer ends."""
        ...

    async def offered(self) -> set[str]:
        """The agents and workflows that some live worker has."""
        ...

    async def queues(self, now_ms: int) -> list[QueueInfo]:
        """By name, each agent and workflow that some live worker has, or that a due session with no owner needs."""
        ...

    async def ticks(self, schedule: str | None = None) -> dict[str, Ticks]:
        """By name: of the schedule that is given, or of all."""
        ...

    async def tick(self, schedule: str, before_ms: int | None, after: Ticks, new: NewSession | None = None) -> bool:
        """Move a schedule on from `before_ms` and add a session. Does neither if it has moved, or the id is taken."""
        ...

    async def withdraw(self, session_id: str, key: str) -> bool:
        """Remove an item from the inbox. False if it is not there."""
        ...

    async def acquire(self, session_id: str) -> Lease | None:
        """Become the one writer, unless a live owner holds the lease. The store keeps it alive until `release`."""
        ...

    async def release(self, held: Lease | Reservation) -> None:
        """Give it up. Does nothing if it is already lost. If this fails, the store goes on trying by itself."""
        ...

    async def append(self, lease: Lease, commit: Commit) -> int:
        """Write a commit and return the inbox version.

        Raises `LeaseLostError`, and writes nothing, if the lease or the head is stale or a taken item is gone.
        If the inbox has moved past `commit.inbox_version`, the rule for a changed inbox is applied to `commit.due`.
        """
        ...

    async def save_staged(self, lease: Lease, head: int, staged: str) -> None:
        """Keep this text beside the journal until the next commit, safe from a killed process but not synced.

        Raises `LeaseLostError`, and writes nothing, if the lease or the head is stale.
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


def inbox_full(session_id: str, item: InboxItem) -> SessionError:
    remedy = {"run_started": "resume it, or withdraw some", "steered": "send it a prompt"}
    advice = remedy.get(item.event_type, "its workflow must receive some of those signals first")
    return SessionError(f"Session {session_id!r} has {room_for(item)} items waiting; {advice}")


def room_for(item: InboxItem) -> int:
    """How many items of this one's type may wait. A way to stop, decide or answer is never refused."""
    return {"run_started": MAX_INBOX, "steered": MAX_INBOX, "signalled": MAX_SIGNALS}.get(item.event_type, 2**31 - 1)
