"""The payloads of the built-in events, to `match` on `event.data`. Each has its event's name as `event_type`."""

from perdure.journal.entries import (
    AnswerRejected,
    ApprovalDecided,
    ApprovalRequested,
    Compacted,
    ContextOverflowed,
    Edited,
    InstructionsChanged,
    ModelReplied,
    RunEnded,
    RunPaused,
    RunResumed,
    RunStarted,
    Steered,
    ToolFinished,
    ToolStarted,
    ValuesChanged,
)
from perdure.journal.events import CompactionStarted, ModelStarted, StateChanged, SubagentEvent, ToolOutput
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta

__all__ = [
    "AnswerRejected",
    "ApprovalDecided",
    "ApprovalRequested",
    "Compacted",
    "CompactionStarted",
    "ContextOverflowed",
    "Edited",
    "InstructionsChanged",
    "ModelReplied",
    "ModelRetry",
    "ModelStarted",
    "ReasoningDelta",
    "RunEnded",
    "RunPaused",
    "RunResumed",
    "RunStarted",
    "StateChanged",
    "Steered",
    "SubagentEvent",
    "TextDelta",
    "ToolFinished",
    "ToolOutput",
    "ToolStarted",
    "ValuesChanged",
]
