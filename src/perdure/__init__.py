"""A runtime for LLM agents that do real work: journaled, stoppable, resumable."""

import logging

from perdure.agent import Agent, handoff
from perdure.background_tools import background
from perdure.context import AgentContext
from perdure.engine.flows.flow import Flow
from perdure.hooks import Allow, Ask, Deny, Hooks, Rewrite, ToolCall
from perdure.journal.background import BackgroundTask
from perdure.journal.entries import PendingCall, Wait
from perdure.ports.model_settings import AgentConfig, Compaction
from perdure.ports.operations import RunInfo, UnknownCall, UsageRow
from perdure.ports.scheduling import QueueInfo
from perdure.ports.store import SessionInfo
from perdure.rich_context import RichAgentContext
from perdure.run import Run
from perdure.runtime import Runtime
from perdure.runtime_state import RuntimeState, Snapshot
from perdure.scheduling.schedule import Schedule
from perdure.session import Session
from perdure.tools.base import Tool, Toolset
from perdure.tools.function import tool
from perdure.types.budget import Budget
from perdure.types.conversation import ConversationState, Projection, TokenSource, ToolResult
from perdure.types.errors import (
    AgentError,
    ConfigError,
    DecodeError,
    LimitError,
    ModelError,
    NotFoundError,
    SessionError,
    StoreError,
    ToolError,
    UnknownOutcomeError,
)
from perdure.types.event import AgentEvent
from perdure.types.input import AgentInput
from perdure.types.lifecycle import AgentState
from perdure.types.messages import (
    MediaPart,
    Message,
    OpaquePart,
    ReasoningPart,
    StopReason,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from perdure.types.output import AgentOutput, OutputContent, RunError
from perdure.types.settings import ContextConfig, Limits, ThinkingLevel
from perdure.types.trace import ReasoningStep, ReasoningStepType, TokenUsage, ToolUsage
from perdure.workflows import Workflow, workflow

__all__ = [
    "Agent",
    "AgentConfig",
    "AgentContext",
    "AgentError",
    "AgentEvent",
    "AgentInput",
    "AgentOutput",
    "AgentState",
    "Allow",
    "Ask",
    "BackgroundTask",
    "Budget",
    "Compaction",
    "ConfigError",
    "ContextConfig",
    "ConversationState",
    "DecodeError",
    "Deny",
    "Flow",
    "Hooks",
    "LimitError",
    "Limits",
    "MediaPart",
    "Message",
    "ModelError",
    "NotFoundError",
    "OpaquePart",
    "OutputContent",
    "PendingCall",
    "Projection",
    "QueueInfo",
    "ReasoningPart",
    "ReasoningStep",
    "ReasoningStepType",
    "Rewrite",
    "RichAgentContext",
    "Run",
    "RunError",
    "RunInfo",
    "Runtime",
    "RuntimeState",
    "Schedule",
    "Session",
    "SessionError",
    "SessionInfo",
    "Snapshot",
    "StopReason",
    "StoreError",
    "TextPart",
    "ThinkingLevel",
    "TokenSource",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolCallPart",
    "ToolError",
    "ToolResult",
    "ToolResultPart",
    "ToolUsage",
    "Toolset",
    "UnknownCall",
    "UnknownOutcomeError",
    "UsageRow",
    "Wait",
    "Workflow",
    "background",
    "handoff",
    "tool",
    "workflow",
]

logging.getLogger("perdure").addHandler(logging.NullHandler())
