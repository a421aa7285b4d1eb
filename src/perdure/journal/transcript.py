"""What a journal folds into."""

from __future__ import annotations

import hashlib
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from perdure.journal.entries import ApprovalDecided, ApprovalRequested, Cause, PendingCall, SessionStatus, ToolStarted
from perdure.journal.window import Window
from perdure.types.counters import Counters
from perdure.types.messages import ToolCallPart
from perdure.types.settings import ThinkingLevel

ANSWER_TOOL = "final_answer"  # how a model without native structured output gives its answer


class Approval(Struct):
    request: ApprovalRequested
    decision: ApprovalDecided | None = None


class OpenCall(Struct):
    """A call with no result yet."""

    part: ToolCallPart
    is_cut: bool = False  # the reply hit its output limit inside this call
    started: ToolStarted | None = None
    starts: int = 0
    approval: Approval | None = None
    nested: dict[str, Approval] = field(default_factory=dict)  # what the sub-agent behind it has asked

    @property
    def approvals(self) -> list[Approval]:
        return [*filter(None, [self.approval]), *self.nested.values()]

    @property
    def is_waiting(self) -> bool:
        return any(approval.decision is None for approval in self.approvals)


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
    status: Literal["running", "paused", "finished", "interrupted", "failed"] = "running"
    can_retry: bool = False
    cause: Cause | None = None
    resumed_at: int = 0  # the sequence number of the latest retry
    turns: int = 0
    spent: Spent = field(default_factory=Spent)
    worked_ms: int = 0
    answer: str | None = None  # what the model has offered, unless something has come after it
    rejected_answers: int = 0
    overflows: int = 0  # since the last reply
    just_compacted: bool = False

    @property
    def is_active(self) -> bool:
        return self.status in ("running", "paused")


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
    unknown: set[str] = field(default_factory=set)  # fingerprints of calls whose outcome is unknown
    windows: dict[str, int] = field(default_factory=dict)  # by model, as overflows have shown them
    was_refused: bool = False  # the latest request, of any run, overflowed
    has_cuts: bool = False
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
    def undecided(self) -> list[PendingCall]:
        return [one.request.call for call in self.calls.values() for one in call.approvals if one.decision is None]

    @property
    def pending(self) -> list[PendingCall]:
        return self.undecided if self.active_run else []

    @property
    def status(self) -> SessionStatus:
        if self.run is None:
            return "new"
        return "running" if self.run.status == "paused" and not self.pending else self.run.status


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


def fingerprints(call: ToolCallPart, validated: dict[str, Any]) -> set[str]:
    """What identifies a call as the same call again.

    Validation may fill in a fresh default, such as the time. So the arguments that were written count by themselves
    too, both as they were written and as they were validated.
    """
    written = parse_arguments(call.arguments)
    forms = (validated, written, _without_defaults(validated, written))
    return {hashlib.sha256(msgspec.json.encode((call.name, form), order="sorted")).hexdigest()[:32] for form in forms}


def _without_defaults(validated: Any, written: Any) -> Any:
    if isinstance(validated, dict) and isinstance(written, dict):
        return {key: _without_defaults(validated.get(key, value), value) for key, value in written.items()}
    if isinstance(validated, list) and isinstance(written, list) and len(validated) == len(written):
        return list(map(_without_defaults, validated, written))
    return validated
