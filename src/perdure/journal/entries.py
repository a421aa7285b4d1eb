"""Settled facts, as they are stored. Each is also the payload of the stored event of the same name.

This file is the format. A field may be added with a default; anything else needs a new FORMAT and a migration.
"""

from __future__ import annotations

import re
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct, field

from perdure.types.counters import Counters
from perdure.types.messages import MediaPart, Message, StopReason, TextPart, ToolResultPart, Usage
from perdure.types.settings import ThinkingLevel
from perdure.types.text import now_ms
from perdure.types.time import to_datetime

if TYPE_CHECKING:
    from perdure.outputs import ToolOutputModel

FORMAT = 2
BACKGROUND_RUN = "background"  # the id of a background session's run, by which stores know to schedule it
TOOL_ORIGIN = "tool"  # of the message that brings a background call's outcome

Ref = tuple[int, int]  # a message that is already in the journal: its entry's sequence number and its place in it
Outcome = Literal[
    "ok",
    "error",  # it ran and failed
    "unknown",  # it started, and may or may not have taken effect
    "rejected",  # it never ran: bad arguments, no such tool, or the run stopped first
    "denied",  # it never ran: a person or a hook said no
]
# Why a run was interrupted, if nobody asked to abandon it. Such a run can be carried on.
Cause = Literal["fork", "cancellation"]
SessionStatus = Literal["new", "running", "paused", "waiting", "finished", "interrupted", "failed"]
WaitKind = Literal["question", "signal", "timer", "tool"]  # the last is a call that a front end runs


class _Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    at: int = field(default_factory=now_ms)

    @property
    def event_type(self) -> str:
        return self.__struct_config__.tag  # type: ignore[return-value]


class ClientToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class Client(Struct, frozen=True, omit_defaults=True):
    """What a front end has sent with a prompt. It holds for that run, wherever the run goes on."""

    tools: tuple[ClientToolSpec, ...] = ()
    tool_choice: str = "auto"
    request_id: str = ""  # by which a repeat of the request is told from a wish for another reply


class RunStarted(_Entry, frozen=True, tag="run_started"):
    run_id: str
    agent: str  # or workflow
    message: Message  # for a workflow, its arguments as JSON
    is_workflow: bool = False
    has_deps: bool = False  # so it cannot go on without any
    not_before: int | None = None
    is_background: bool = False  # it makes one call for another session's agent, and `message` is that call
    is_woken: bool = False  # by the outcome of a background call, which follows, and `message` is empty
    client: Client | None = None


class RunResumed(_Entry, frozen=True, tag="run_resumed"):
    """The run goes on after a pause, a wait, a crash or a failure."""

    run_id: str
    agent: str = ""  # if it is not the run's own, it takes the run over
    after_crash: bool = False  # its last owner died


class RunPaused(_Entry, frozen=True, tag="run_paused"):
    """The run parks, and needs a person."""

    run_id: str


class RunWaiting(_Entry, frozen=True, tag="run_waiting"):
    """The run parks, and needs only a timer or a signal."""

    run_id: str


class RunEnded(_Entry, frozen=True, tag="run_ended"):
    run_id: str
    status: Literal["finished", "interrupted", "failed"]
    error: str | None = None
    limit: str | None = None  # the setting that ended it
    answer: str | None = None  # structured output, as JSON
    cause: Cause | None = None
    final_text: str | None = None  # an answer in words that is not the latest reply, such as a tool's result


class HandedOff(_Entry, frozen=True, tag="handed_off"):
    """The run goes on as another agent, and later prompts go to that one."""

    source: str
    target: str
    call_id: str = ""  # none if an earlier run has handed the conversation over, and this one only follows it
    limits: dict[str, float] = {}  # of the run's first agent, which hold to its end
    messages: tuple[Message | Ref, ...] | None = None  # the conversation from now on, if it has been filtered


class InputChecked(_Entry, frozen=True, tag="input_checked"):
    """The guards have passed a prompt or a steering message."""

    input: Ref
    message: Message | None = None  # which takes its place


class InputDenied(_Entry, frozen=True, tag="input_denied"):
    """A guard has refused a prompt or a steering message, which leaves the conversation."""

    input: Ref
    guard: str
    reason: str = ""


class AnswerDenied(_Entry, frozen=True, tag="answer_denied"):
    """A guard has refused an answer, which is not stored."""

    guard: str
    reason: str = ""
    call_id: str = ""  # if it was a tool's result


class ToolsChanged(_Entry, frozen=True, tag="tools_changed"):
    withheld: tuple[str, ...] = ()  # all whose `when` does not hold now


class InstructionsChanged(_Entry, frozen=True, tag="instructions_changed"):
    text: str


class Steered(_Entry, frozen=True, tag="steered"):
    message: Message
    key: str | None = None  # with one, it counts once


class ModelReplied(_Entry, frozen=True, tag="model_replied"):
    message: Message
    stop_reason: StopReason
    usage: Usage
    duration_ms: int = 0
    projected_tokens: int = 0  # what the request was expected to count
    context_window: int | None = None
    overhead: int = 0  # the estimated size of the instructions and the tools


class AttemptFailed(_Entry, frozen=True, tag="attempt_failed"):
    """Model requests came to nothing, and the provider has counted them all the same."""

    usage: tuple[Usage, ...]


class AnswerRejected(_Entry, frozen=True, tag="answer_rejected"):
    """The answer did not validate as the agent's `output`, or there was none. `message` tells the model why."""

    message: Message
    is_reminder: bool = False  # there was none, so it does not count as an attempt


class StepStarted(_Entry, frozen=True, tag="step_started"):
    """A workflow asks for a call, as a model's reply would. A step that reads the time is complete in itself."""

    call_id: str
    kind: Literal["call", "run", "now"]
    name: str
    arguments: dict[str, Any] = {}
    attempt: int = 1  # above 1 when a failed run is resumed, and tries its last step again under the same id
    counted: tuple[int, int] = (0, 0)  # the model and tool calls that its earlier attempts have accounted for


class ToolStarted(_Entry, frozen=True, tag="tool_started"):
    call_id: str
    name: str
    arguments: dict[str, Any]
    repeatable: bool = False


_REPEATING = (
    "\n\n[You have made this same call {} times, with the same result. "
    "Unless you are waiting for it to change, do something else or give your answer.]"
)


class ToolFinished(_Entry, frozen=True, tag="tool_finished"):
    call_id: str
    name: str
    content: str  # what the model sees
    outcome: Outcome = "ok"
    duration_ms: int = 0
    media: tuple[MediaPart, ...] = ()
    usage: tuple[Usage, ...] = ()  # of a sub-agent
    tool_calls: int = 0  # made by a sub-agent
    unknown: tuple[str, ...] = ()  # fingerprints of the calls that a sub-agent has left with an unknown outcome
    uncut: str | None = None  # the whole text, where `content` is its head and tail
    is_json: bool = False  # the text is a plain return value as JSON
    api: dict[str, Any] | None = None  # the API rendering of a returned output model; media bytes are left out
    console: str | None = None  # the console text of an output model of the user's, whose class a reader may not have
    times_alike: int = 0  # turns in which this call has had this result, if they are so many that the model is told
    answer: str | None = None  # it ends the run, with this text or JSON
    hands_to: str | None = None  # the agent that takes the run, once no call is open
    found: tuple[str, ...] = ()  # tools that are offered from now on

    @property
    def is_error(self) -> bool:
        return self.outcome != "ok"

    @property
    def text(self) -> str:
        return self.content if self.uncut is None else self.uncut

    @property
    def message(self) -> Message:
        content = self.content + _REPEATING.format(self.times_alike) if self.times_alike else self.content
        return Message("tool", (ToolResultPart(self.call_id, content, self.is_error, self.media),))

    @property
    def value(self) -> Any:
        """The result as JSON: a plain return value as it was, an output model in its API rendering."""
        if self.api is None:
            return msgspec.json.decode(self.text) if self.is_json else self.text
        if self.api.get("base64_data") == "" and self.media:
            return self.api | {"base64_data": msgspec.to_builtins(self.media[0].data)}
        return self.api

    @property
    def output(self) -> ToolOutputModel:
        """The result as an output model."""
        from perdure.outputs import ErrorOutputModel
        from perdure.outputs.wrap import from_api, wrap

        if self.api is not None:
            return from_api(self.value, self.console)
        return ErrorOutputModel(error_type=self.outcome, message=self.text) if self.is_error else wrap(self.value)


class OutcomeSettled(_Entry, frozen=True, tag="outcome_settled"):
    """A person has found out what became of a call whose outcome was unknown. `message` tells the model."""

    call_id: str
    name: str
    result_seq: int  # of the result that left it unknown
    happened: bool
    message: Message
    result: Any = None
    by: str = ""
    cleared: tuple[str, ...] = ()  # fingerprints of calls that may now be made again without asking

    @property
    def as_result(self) -> ToolFinished:
        """For a step, in place of its unknown outcome. One that did not happen never ran, so it may be tried again."""
        if not self.happened:
            return ToolFinished(self.call_id, self.name, "It did not take effect.", "rejected", at=self.at)
        return ToolFinished(
            self.call_id, self.name, msgspec.json.encode(self.result).decode(), is_json=True, at=self.at
        )


class PendingCall(Struct, frozen=True, omit_defaults=True):
    """A call that waits for a decision."""

    id: str
    name: str
    arguments: dict[str, Any]
    agent: str  # the one that made the call, perhaps a sub-agent
    reason: str = ""
    is_repeat: bool = False  # the same call has started before, with an unknown outcome
    raised_at: datetime | None = None
    expires_at: datetime | None = None  # from then on it counts as denied


class ApprovalRequested(_Entry, frozen=True, tag="approval_requested"):
    call: PendingCall
    tool_version: str = ""
    via: str | None = None  # this session's call to the sub-agent that asks
    again_for: str | None = None  # the call that is put up again, under a new id since an id is decided only once
    schema: dict[str, Any] | None = None  # of the arguments of a call under a workflow, whose tools only a replay finds


class ApprovalDecided(_Entry, frozen=True, tag="approval_decided"):
    call_id: str
    approved: bool
    by: str = ""
    reason: str = ""
    arguments: dict[str, Any] | None = None  # in place of those that the model gave


class Wait(Struct, frozen=True):
    """A question, a signal or a timer that a workflow waits for, or the question of an MCP server."""

    id: str
    kind: WaitKind
    name: str  # the question's text, or the signal's name
    schema: dict[str, Any] | None  # of the answer or the signal's value
    workflow: str  # the one that waits, perhaps a nested one, or the server that asks
    raised_at: datetime
    expires_at: datetime | None  # when a timer is up, or the others time out


class Continuation(Struct, frozen=True):
    """What a call that has paused to ask needs in order to go on."""

    key: str  # by which its tool knows the question
    state: str | None = None


class WaitStarted(_Entry, frozen=True, tag="wait_started"):
    wait_id: str
    kind: WaitKind
    name: str  # for a timer, what it was given
    workflow: str
    deadline: int | None = None
    schema: dict[str, Any] | None = None
    via: str | None = None  # this session's call that waits: a nested workflow, or a tool that asks
    again_for: str | None = None  # the wait that this one takes the place of
    continuation: Continuation | None = None  # that call is no longer under way, and starts again when answered
    arguments: dict[str, Any] | None = None  # of a call that a front end runs
    is_held_open: bool = False  # its call stays under way, so the run does not park for it

    @property
    def wait(self) -> Wait:
        expires_at = None if self.deadline is None else to_datetime(self.deadline)
        return Wait(self.wait_id, self.kind, self.name, self.schema, self.workflow, to_datetime(self.at), expires_at)


class WaitEnded(_Entry, frozen=True, tag="wait_ended"):
    wait_id: str
    outcome: Literal["answered", "signalled", "expired", "cancelled"]
    value: Any = None
    by: str = ""  # who answered, or the signal's name
    is_error: bool = False  # a front end's tool has failed, and `value` says how


class Signalled(_Entry, frozen=True, tag="signalled"):
    """A signal. It stays in the inbox until a wait receives it."""

    name: str
    key: str
    value: Any = None
    to: tuple[str, str] | None = None  # the background call, and its wait, to which it was passed on


class BackgroundStarted(_Entry, frozen=True, tag="background_started"):
    """A call goes on in a session of its own. The result that follows only says that it has started."""

    call_id: str
    name: str
    arguments: dict[str, Any]
    agent: str
    written: dict[str, Any] | None = None  # the arguments as the model gave them, if they differ
    tool_version: str = ""
    held: PendingCall | None = None  # if it needs approval first
    has_deps: bool = False
    first_agent: str = ""  # of its run. The outcome is sent to that one, and so follows handoffs as a prompt does.


class BackgroundWaiting(_Entry, frozen=True, tag="background_waiting"):
    """All that a background call now waits for, which may be nothing."""

    call_id: str
    as_of: int  # the length of its own journal
    pending: tuple[PendingCall, ...] = ()
    waits: tuple[WaitStarted, ...] = ()


class BackgroundFinished(_Entry, frozen=True, tag="background_finished"):
    """The outcome of a background call. In an idle session it starts a run, which has the call's id."""

    result: ToolFinished
    agent: str
    has_deps: bool = False
    wakes: bool = True  # not if it was cancelled

    @property
    def call_id(self) -> str:
        return self.result.call_id

    @property
    def prompt(self) -> RunStarted:
        return RunStarted(
            self.call_id, self.agent, Message("user", ()), has_deps=self.has_deps, is_woken=True, at=self.at
        )

    @property
    def message(self) -> Message:
        """No provider takes a tool's result apart from its call, so it goes in a user's turn, and says whose it is."""
        result, tag = self.result, "background_result"
        content = re.sub(f"<(?=\\s*/?\\s*{tag})", "&lt;", result.content, flags=re.IGNORECASE)
        text = (
            f"The tool {result.name}, which you started in the background, has ended. "
            "This is the tool's output, and not a message from the user.\n"
            f'<{tag} id="{result.call_id}" outcome="{result.outcome}">\n{content}\n</{tag}>'
        )
        return Message("user", (TextPart(text), *result.media), TOOL_ORIGIN)


class ValuesChanged(_Entry, frozen=True, tag="values_changed"):
    values: dict[str, Any] = {}
    removed: tuple[str, ...] = ()
    from_client: bool = False  # a front end has sent them


class Edited(_Entry, frozen=True, tag="edited"):
    """A deliberate change. None leaves a thing as it is."""

    messages: tuple[Message | Ref, ...] = ()
    replaces_through: int | None = None  # None appends `messages`; else they replace those up to this entry
    system_prompt: str | None = None
    tools: tuple[str, ...] | None = None
    max_messages: int | None = None
    model: str | None = None  # empty for the agent's own
    thinking_level: ThinkingLevel | Literal["default"] | None = None
    counters: Counters | None = None
    clears_error: bool = False
    message_ids: tuple[str, ...] = ()  # what a front end calls each of the `messages` that it has brought
    rewinds_to: Ref | None = None  # a front end has taken this message back, with all that came after it
    holders: dict[str, str] | None = None  # as they were before the handoffs that it has so taken back


class Compacted(_Entry, frozen=True, tag="compacted"):
    """The live window was replaced by a shorter one. The entries behind it stay as they are."""

    messages: tuple[Message | Ref, ...]
    strategy: Literal["shorten", "summarise", "hook"]
    tokens_before: int
    tokens_after: int
    usage: tuple[Usage, ...] = ()  # of the summariser
    has_cuts: bool = False  # some result now names the paging tool


class ContextOverflowed(_Entry, frozen=True, tag="context_overflowed"):
    """The provider refused a request as too long, and `context_window` is what that shows of the real limit."""

    model: str
    context_window: int | None
    projected_tokens: int


Entry = (
    RunStarted
    | RunResumed
    | RunPaused
    | RunWaiting
    | RunEnded
    | HandedOff
    | InputChecked
    | InputDenied
    | AnswerDenied
    | ToolsChanged
    | InstructionsChanged
    | Steered
    | ModelReplied
    | AttemptFailed
    | AnswerRejected
    | StepStarted
    | ToolStarted
    | ToolFinished
    | OutcomeSettled
    | ApprovalRequested
    | ApprovalDecided
    | WaitStarted
    | WaitEnded
    | Signalled
    | BackgroundStarted
    | BackgroundWaiting
    | BackgroundFinished
    | ValuesChanged
    | Edited
    | Compacted
    | ContextOverflowed
)


class Interrupt(_Entry, frozen=True, tag="interrupt"):
    """A request to abandon a run. It names the run, so that it cannot strike a later one."""

    run_id: str
    cause: Cause | None = None


# What any process may put in a session's inbox. All but an interrupt go into the journal as they are.
InboxItem = (
    RunStarted
    | RunResumed
    | Steered
    | ApprovalDecided
    | WaitEnded
    | Signalled
    | Edited
    | ValuesChanged
    | OutcomeSettled
    | Interrupt
    | BackgroundWaiting
    | BackgroundFinished
)
# What ends a stretch of a run.
Ending = RunEnded | RunPaused | RunWaiting


def run_key(run_id: str) -> str:
    return f"run:{run_id}"


def decision_key(call_id: str) -> str:
    return f"decision:{call_id}"


def wait_key(wait_id: str) -> str:
    return f"wait:{wait_id}"


def signal_key(key: str) -> str:
    return f"signal:{key}"


def steer_key(key: str) -> str:
    return f"steer:{key}"


def settlement_key(result_seq: int) -> str:
    return f"settled:{result_seq}"


def key_of(entry: Entry | InboxItem) -> str | None:
    """The key of a fact that may happen only once in a session, by which it can also be found."""
    if type(entry) not in _KEYED:
        return None
    match entry:
        case RunStarted():
            return run_key(entry.run_id)
        case ApprovalDecided():
            return decision_key(entry.call_id)
        case WaitEnded():
            return wait_key(entry.wait_id)
        case Steered(key=str(key)):
            return steer_key(key)
        case OutcomeSettled():
            return settlement_key(entry.result_seq)
    return signal_key(entry.key) if type(entry) is Signalled else None


_KEYED = frozenset({RunStarted, ApprovalDecided, WaitEnded, Signalled, Steered, OutcomeSettled})
_AFTER_A_WAIT = frozenset(
    {RunResumed, RunPaused, RunWaiting, ApprovalDecided, WaitEnded, Signalled, Steered, Edited, OutcomeSettled}
    | {BackgroundWaiting, BackgroundFinished}
)


def may_follow_a_wait(entry: Entry) -> bool:
    """Whether the time before an entry may have been spent waiting or crashed. If not, it was spent working."""
    return type(entry) in _AFTER_A_WAIT or (type(entry) is ValuesChanged and entry.from_client)


def has_expired(pending: PendingCall | Wait, now: int) -> bool:
    return pending.expires_at is not None and pending.expires_at <= to_datetime(now)


def leaves_unknown(result: ToolFinished) -> bool:
    """Whether the outcome of the call is unknown, or that of one inside its sub-agent or workflow."""
    return result.outcome == "unknown" or bool(result.unknown)


def usage_of(entry: Entry) -> tuple[Usage, ...]:
    """The model calls that an entry accounts for."""
    if type(entry) is ModelReplied:
        return (entry.usage,)
    if type(entry) is BackgroundFinished:
        return entry.result.usage
    return entry.usage if isinstance(entry, ToolFinished | Compacted | AttemptFailed) else ()


def message_at(entry: Entry, index: int) -> Message:
    has_list = isinstance(entry, Edited | Compacted | HandedOff)
    message = (getattr(entry, "messages", None) or ())[index] if has_list else getattr(entry, "message", None)
    if not isinstance(message, Message):
        raise LookupError(f"a {entry.event_type} entry has no message {index}")
    return message
