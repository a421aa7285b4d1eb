"""The payloads of live events, which are never stored, and the events that entries become."""

from typing import ClassVar

from msgspec import Struct

from perdure.journal.entries import Entry, HandedOff, ModelReplied, RunEnded, RunResumed, RunStarted
from perdure.types.deltas import TextDelta
from perdure.types.event import AgentEvent
from perdure.types.lifecycle import AgentState


class ModelStarted(Struct, frozen=True):
    event_type: ClassVar[str] = "model_started"
    model: str
    projected_tokens: int
    context_window: int | None


class ToolOutput(Struct, frozen=True):
    """Output of a call that is still running."""

    event_type: ClassVar[str] = "tool_output"
    call_id: str
    text: str


class CompactionStarted(Struct, frozen=True):
    event_type: ClassVar[str] = "compaction_started"
    projected_tokens: int


class StateChanged(Struct, frozen=True):
    event_type: ClassVar[str] = "state_changed"
    previous: AgentState
    state: AgentState


class SubagentEvent(Struct, frozen=True):
    """An event of the sub-agent behind the call `call_id`, whose own journal is the session `session_id`."""

    event_type: ClassVar[str] = "subagent_event"
    call_id: str
    session_id: str
    event: AgentEvent


def stored_event(seq: int, entry: Entry, source: str) -> AgentEvent:
    return AgentEvent(entry.event_type, entry, entry.at, source, seq)


def source_after(entry: Entry, before: str) -> str:
    """Whose the events are, from this entry on."""
    if type(entry) is HandedOff:
        return entry.target
    return entry.agent or before if isinstance(entry, RunStarted | RunResumed) else before


def unseen_text(entry: Entry, source: str, seen: str = "") -> AgentEvent | None:
    """A reply's text as one delta, for a reader who was not there while it streamed."""
    if type(entry) is ModelReplied and (text := entry.message.text.removeprefix(seen)):
        return AgentEvent(TextDelta.event_type, TextDelta(text), entry.at, source)
    if type(entry) is RunEnded and entry.final_text:
        return AgentEvent(TextDelta.event_type, TextDelta(entry.final_text), entry.at, source)
    return None
