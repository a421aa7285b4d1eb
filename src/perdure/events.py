"""The payloads of the built-in events, to `match` on `event.data`. Each has its event's name as `event_type`."""

from typing import Any

import msgspec

from perdure.journal import codec
from perdure.journal.entries import (
    AnswerDenied,
    AnswerRejected,
    ApprovalDecided,
    ApprovalRequested,
    AttemptFailed,
    BackgroundFinished,
    BackgroundStarted,
    BackgroundWaiting,
    Compacted,
    ContextOverflowed,
    Edited,
    HandedOff,
    InputChecked,
    InputDenied,
    InstructionsChanged,
    ModelReplied,
    OutcomeSettled,
    RunEnded,
    RunPaused,
    RunResumed,
    RunStarted,
    RunWaiting,
    Signalled,
    Steered,
    StepStarted,
    ToolFinished,
    ToolsChanged,
    ToolStarted,
    ValuesChanged,
    WaitEnded,
    WaitStarted,
)
from perdure.journal.events import CompactionStarted, ModelStarted, StateChanged, SubagentEvent, ToolOutput
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.event import AgentEvent
from perdure.types.jsonable import jsonable
from perdure.types.text import clean_json

__all__ = [
    "AnswerDenied",
    "AnswerRejected",
    "ApprovalDecided",
    "ApprovalRequested",
    "AttemptFailed",
    "BackgroundFinished",
    "BackgroundStarted",
    "BackgroundWaiting",
    "Compacted",
    "CompactionStarted",
    "ContextOverflowed",
    "Edited",
    "HandedOff",
    "InputChecked",
    "InputDenied",
    "InstructionsChanged",
    "ModelReplied",
    "ModelRetry",
    "ModelStarted",
    "OutcomeSettled",
    "ReasoningDelta",
    "RunEnded",
    "RunPaused",
    "RunResumed",
    "RunStarted",
    "RunWaiting",
    "Signalled",
    "StateChanged",
    "Steered",
    "StepStarted",
    "SubagentEvent",
    "TextDelta",
    "ToolFinished",
    "ToolOutput",
    "ToolStarted",
    "ToolsChanged",
    "ValuesChanged",
    "WaitEnded",
    "WaitStarted",
    "to_json",
]


def to_json(event: AgentEvent) -> dict[str, Any]:
    """An event as `perdure run --json` and the server write it. A tool's result is in its API rendering."""
    return {
        "event_type": event.event_type,
        "data": _payload(event.data),
        "timestamp_ms": event.timestamp_ms,
        "source": event.source,
        "seq": event.seq,
    }


def _payload(data: Any) -> Any:
    match data:
        case TextDelta(text) | ReasoningDelta(text):
            return {"text": clean_json(text)}
        case SubagentEvent():
            return {"call_id": data.call_id, "session_id": data.session_id, "event": to_json(data.event)}
        case StateChanged():
            return {"previous": data.previous.to_dict(), "state": data.state.to_dict()}
        case BackgroundFinished():
            return _payload(data.result) | {"wakes": data.wakes}
        case BackgroundWaiting():
            waiting = {"call_id": data.call_id, "pending": data.pending, "waits": [wait.wait for wait in data.waits]}
            return msgspec.json.decode(codec.to_json(waiting))
        case ToolFinished():
            shown = ("call_id", "name", "outcome", "is_error", "content", "duration_ms", "usage")
            fields = {name: getattr(data, name) for name in shown}
            return msgspec.to_builtins(fields) | {"output": jsonable(data.output.handle_api())}
        case msgspec.Struct() if type(data).__name__ in __all__:  # with the defaults, which storage leaves out
            fields = {name: getattr(data, name) for name in data.__struct_fields__ if name != "at"}
            return msgspec.json.decode(codec.to_json(fields))
    return clean_json(jsonable(data))
