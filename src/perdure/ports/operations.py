"""What an operator asks of a store: its runs, what they have spent, what is waiting, and the removal of old data."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, Protocol

from msgspec import Struct, field

RunInfoStatus = Literal["running", "paused", "waiting", "finished", "interrupted", "failed"]
DAY_MS = 86_400_000
END_OF_TIME = 2**62


class UnknownCall(Struct, frozen=True):
    """A call that may or may not have taken effect. For a sub-agent or a workflow, one of its own calls did."""

    id: str
    name: str
    seq: int  # of its result in the journal


class RunInfo(Struct, frozen=True):
    """A run as a list shows it. Its tokens and cost include those of the sub-agents that have returned."""

    session_id: str
    run_id: str
    agent: str
    status: RunInfoStatus
    started_at: datetime
    changed_at: datetime  # when it came to this status
    duration: float | None  # seconds from its start to its end, waits included; None until it ends
    error: str | None
    limit: str | None  # the one that ended it
    input_tokens: int
    output_tokens: int
    cost: float | None  # dollars, or None if any price is unknown
    unknown: tuple[UnknownCall, ...]  # those that nobody has settled
    metadata: dict[str, Any]  # of the outermost session
    cursor: str  # give it as `after` for the runs that follow this one


class UsageRow(Struct, frozen=True):
    """What one group has spent."""

    group: Any  # a metadata value, an agent's or a model's name, or a date; None for all that has none
    requests: int
    input_tokens: int
    output_tokens: int
    cost: float | None  # dollars, or None if any price is unknown
    known_cost: float  # of the requests whose price is known


class RunQuery(Struct, frozen=True):
    """Which runs of outermost sessions to list. They come by their last change of status, the latest first."""

    status: RunInfoStatus | None = None
    agent: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    since_ms: int = 0
    until_ms: int = END_OF_TIME
    unknown: bool = False  # only those with an unsettled unknown outcome, and the steps of `session.call` too
    after: tuple[int, int] | None = None  # a cursor: the time of a run's last change, and its number in the store
    limit: int = 100


class UsageQuery(Struct, frozen=True):
    """Which requests to sum. Each counts under the metadata that its outermost session had at the time."""

    group_by: str | None = None  # "agent", "model", "day", or a metadata key
    metadata: Mapping[str, Any] = field(default_factory=dict)
    since_ms: int = 0
    until_ms: int = END_OF_TIME


class Purge(Struct, frozen=True):
    """One batch of the outermost sessions in whose family nothing has been written since a time, and none is leased."""

    before_ms: int
    metadata: Mapping[str, Any] = field(default_factory=dict)
    unfinished: bool = False  # also those with a run that has not ended, or with prompts or steering in the inbox
    dry_run: bool = False
    after: int = 0  # where the batch before has stopped


class Purged(Struct, frozen=True):
    session_ids: list[str]  # empty once there are no more
    last: int


class Backlog(Struct, frozen=True):
    oldest_due_ms: int | None  # of the outermost sessions that are due, and that nobody is working on
    paused: int
    waiting: int
    unknown: int  # unsettled outcomes


class Mention(Struct, frozen=True, order=True):
    outermost: str
    session_id: str
    seq: int


class Operations(Protocol):
    """A store records runs and usage in the commits that it makes anyway. Deleting a session leaves its usage."""

    async def runs(self, query: RunQuery) -> list[RunInfo]: ...

    async def usage(self, query: UsageQuery) -> list[UsageRow]:
        """Days in order, and other groups with the most tokens first."""
        ...

    async def purge(self, purge: Purge) -> Purged: ...

    async def mentions(self, session_ids: Sequence[str], text: str) -> list[Mention]:
        """The entries of these outermost sessions and their descendants whose JSON has the text, in any ASCII case."""
        ...

    async def backlog(self, now_ms: int) -> Backlog: ...
