"""What a journal folds into."""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from perdure.journal import entries as e
from perdure.journal.entries import ApprovalDecided, ApprovalRequested, Cause, PendingCall, SessionStatus, ToolStarted
from perdure.journal.streaks import Streaks
from perdure.journal.window import Window
from perdure.types.counters import Counters
from perdure.types.messages import Message, ToolCallPart
from perdure.types.settings import ThinkingLevel
from perdure.types.time import time_ms, to_datetime

ANSWER_TOOL = "final_answer"  # how a model without native structured output gives its answer
CLIENT_ORIGIN = "perdure.client"  # of history that a server's caller has sent, which guards check as input


class Approval(Struct):
    request: ApprovalRequested
    decision: ApprovalDecided | None = None

    @property
    def call(self) -> PendingCall:
        call = self.request.call  # format 1 has the time only in the entry
        return call if call.raised_at else replace(call, raised_at=to_datetime(self.request.at))

    @property
    def deadline(self) -> int | None:
        return None if (expires_at := self.request.call.expires_at) is None else time_ms("expires_at", expires_at)


class OpenCall(Struct):
    """A call with no result yet."""

    part: ToolCallPart
    is_cut: bool = False  # the reply hit its output limit inside this call
    step: e.StepStarted | None = None  # if a workflow has asked for it, and not a model
    started: ToolStarted | None = None
    starts: int = 0
    approval: Approval | None = None
    times_asked: int = 0  # if it has been asked and has no `approval`, it must be asked again
    # The questions for which it last paused, by id, each with its ending once it has one.
    paused_for: dict[str, tuple[e.WaitStarted, e.WaitEnded | None]] = field(default_factory=dict)
    # The rest is for a call with a session of its own: a sub-agent or a workflow.
    nested: dict[str, Approval] = field(default_factory=dict)  # what that session has asked
    ended_waits: list[e.WaitEnded] = field(default_factory=list)  # of that session, which may not have heard yet
    is_parked: bool = False  # nothing has come for that session since the run parked

    @property
    def approvals(self) -> list[Approval]:
        return [*filter(None, [self.approval]), *self.nested.values()]

    @property
    def is_waiting(self) -> bool:
        if self.paused_for and any(ending is None for _, ending in self.paused_for.values()):
            return True
        return self.is_parked or (self.approval is not None and self.approval.decision is None)

    @property
    def news(self) -> int:
        """Rises with each decision, answer, signal or deadline that comes for its session."""
        return len(self.ended_waits) + sum(one.decision is not None for one in self.nested.values())


class BackgroundCall(Struct):
    """One whose outcome has yet to come."""

    start: e.BackgroundStarted
    seq: int  # of that entry
    is_told: bool = False  # the model has replied since
    as_of: int = 0  # with the next two, as `BackgroundWaiting` has it
    pending: tuple[PendingCall, ...] = ()
    waits: tuple[e.WaitStarted, ...] = ()
    signalled: set[str] = field(default_factory=set)  # the waits to which a signal has been passed on


class Spent(Struct):
    """What counts against a run's limits, its finished sub-agents included."""

    tokens: int = 0
    tool_calls: int = 0
    cost: float = 0


class RunState(Struct):
    id: str
    agent: str
    start: int  # the sequence number of its first entry
    last_at: int
    status: Literal["running", "paused", "waiting", "finished", "interrupted", "failed"] = "running"
    is_workflow: bool = False
    is_background: bool = False
    has_deps: bool = False
    client: e.Client | None = None
    has_new_agent: bool = False  # it has been taken over or handed off since the last reply
    first_agent: str = ""  # the one that it was sent to, or that has taken it over
    is_handed_off: bool = False
    limits: dict[str, float] = field(default_factory=dict)  # as `HandedOff` has them
    handoff: tuple[str, str, str] | None = None  # that waits for the other calls: its call, its tool and its target
    denial: e.InputDenied | e.AnswerDenied | None = None  # for which it must fail
    due_since: int = 0  # when it last started, resumed or was given what it had parked for
    has_news: bool = False  # it is parked, and something that it waited for has come
    progress_at: int = 0
    crashes: list[int] = field(default_factory=list)  # the time of each recovery since then
    is_recovering: bool = False  # it has crashed, and has started no call since
    has_lost_call: bool = False  # a call crashed in each attempt, so a new reply may only ask for that again
    can_retry: bool = False
    limit: str | None = None  # that it last ended on
    cause: Cause | None = None
    resumed_at: int = 0  # the sequence number of the latest retry
    turns: int = 0
    spent: Spent = field(default_factory=Spent)
    worked_ms: int = 0
    answer: str | None = None  # what the model has offered, unless something has come after it
    is_answered_by_tool: bool = False
    answer_before_steering: str | None = None  # which stands again if the steering is denied
    rejected_answers: int = 0
    missing_answer: Literal["empty", "cut"] | None = None  # why the latest reply is blank where it should not be
    reminders: int = 0  # in a row
    streaks: Streaks = field(default_factory=Streaks)
    overflows: int = 0  # since the last reply
    just_compacted: bool = False

    @property
    def is_active(self) -> bool:
        return self.status in ("running", "paused", "waiting")

    @property
    def is_parked(self) -> bool:
        return self.status in ("paused", "waiting")


class Overrides(Struct):
    """What the session's edits have put in place of the agent's own settings."""

    system_prompt: str | None = None
    tools: tuple[str, ...] | None = None
    max_messages: int = 0
    model: str = ""
    thinking_level: ThinkingLevel | Literal["default"] | None = None


class Facts(Struct):
    """All of a transcript but its window, which is why a snapshot can copy it."""

    head: int = 0
    instructions: str = ""
    overrides: Overrides = field(default_factory=Overrides)
    counters: Counters = field(default_factory=Counters)
    values: dict[str, Any] = field(default_factory=dict)
    run: RunState | None = None
    calls: dict[str, OpenCall] = field(default_factory=dict)
    waits: dict[str, e.WaitStarted] = field(default_factory=dict)  # the open ones, nested workflows' included
    background: dict[str, BackgroundCall] = field(default_factory=dict)  # by call id
    unknown: set[str] = field(default_factory=set)  # fingerprints of calls whose outcome is unknown
    windows: dict[str, int] = field(default_factory=dict)  # by model, as overflows have shown them
    was_refused: bool = False  # the latest request, of any run, overflowed
    has_cuts: bool = False
    unchecked: list[e.Ref] = field(default_factory=list)  # inputs that neither a guard nor a model has read
    holders: dict[str, str] = field(default_factory=dict)  # to whom the prompts for an agent have been handed
    earlier_overrides: dict[str, Overrides] = field(default_factory=dict)  # by the agent that has handed off
    withheld: tuple[str, ...] = ()  # as `ToolsChanged` has them
    found: tuple[str, ...] = ()  # the tools that searches have found, earliest first
    first_drift: int = 0  # the first reply whose count was far above the estimate: the one that is warned of
    error: str | None = None


class Transcript(Facts):
    window: Window = field(default_factory=Window)

    @property
    def system_prompt(self) -> str:
        return self.instructions if self.overrides.system_prompt is None else self.overrides.system_prompt

    @property
    def active_run(self) -> RunState | None:
        return self.run if self.run and self.run.is_active else None

    @property
    def has_background(self) -> bool:
        """Whether it has calls in the background, or is the session of one."""
        return bool(self.background) or (self.run is not None and self.run.is_background)

    @property
    def undecided(self) -> list[Approval]:
        asking = [call for call in self.calls.values() if call.approval or call.nested]
        return [one for call in asking for one in call.approvals if one.decision is None]

    @property
    def pending(self) -> list[PendingCall]:
        return [one.call for one in self.undecided] if self.active_run else []

    @property
    def needs_person(self) -> bool:
        return bool(self.undecided) or any(wait.kind in ("question", "tool") for wait in self.waits.values())

    @property
    def deadlines(self) -> list[int]:
        """When each timer is up, and each wait or approval expires."""
        expiring: list[e.WaitStarted | Approval] = [*self.waits.values(), *self.undecided]
        return [deadline for one in expiring if (deadline := one.deadline) is not None]

    @property
    def status(self) -> SessionStatus:
        if self.run is None:
            return "new"
        if not self.run.is_parked:
            return self.run.status
        return "paused" if self.needs_person else "running" if self.run.has_news else "waiting"


def from_client(message: Message) -> Message:
    return Message("user", message.parts, CLIENT_ORIGIN) if message.role == "user" else message


def parse_arguments(text: str) -> dict[str, Any]:
    """The arguments of a call, or ValueError. Servers write none as nothing or null, and some encode twice."""
    try:
        arguments = msgspec.json.decode(text) if text.strip() else None
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments) if arguments.strip() else None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"they are not valid JSON ({error})") from None
    if arguments is not None and not isinstance(arguments, dict):
        raise ValueError("they are not a JSON object")
    return arguments or {}
