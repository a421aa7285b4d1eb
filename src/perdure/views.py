"""A session's `ConversationState` and `RuntimeState`: two readings of its one transcript, and its draft in an edit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from perdure.editing import draft_of
from perdure.engine.agents.config import cache_of, edits_of
from perdure.engine.agents.definition import Definition, Settings
from perdure.engine.agents.loop import AgentProgram
from perdure.engine.sessions.host import Handle
from perdure.engine.sessions.owner import SessionOwner
from perdure.runtime_state import RuntimeState
from perdure.types.collections import ReadOnlyList, ReadOnlySet, refuse_change
from perdure.types.conversation import ConversationState, ToolResult
from perdure.types.counters import Counters
from perdure.types.messages import Message


def definition_of(handle: Handle) -> Definition | None:
    """Of the agent that has the conversation. None for a session that was opened with a workflow, or with nothing."""
    program = handle.caller and handle.caller.program
    return program.in_charge(handle.owner.log.state).definition if isinstance(program, AgentProgram) else None


def _tools(owner: SessionOwner, agent: Settings | None) -> list[Any]:
    if agent is None:
        return ReadOnlyList()
    edits = edits_of(owner.services.edits, owner.id)
    return ReadOnlyList(edits.chosen_tools(agent, cache_of(owner.live).tools_of(agent), owner.log.state.overrides))


def _system_prompt(owner: SessionOwner, agent: Settings | None) -> str:
    state = owner.log.state
    is_due = state.overrides.system_prompt is None and not (state.active_run and state.instructions)
    return agent.instructions if agent and is_due and isinstance(agent.instructions, str) else state.system_prompt


def _stream_message(owner: SessionOwner, _: Settings | None) -> Message | None:
    return owner.live.partial_reply() if owner.live.is_streaming else None


def _tool_results(owner: SessionOwner, _: Settings | None) -> list[ToolResult]:
    parts = (part for slot in owner.log.state.window.slots for part in slot.message.tool_results)
    return ReadOnlyList(ToolResult(part.tool_call_id, part.content, part.is_error) for part in parts)


def _messages(owner: SessionOwner, _: Settings | None) -> list[Message]:
    return ReadOnlyList(owner.log.state.window.messages)


_READERS: dict[str, Callable[[SessionOwner, Settings | None], Any]] = {
    "_messages": _messages,
    "runtime_state.internal": _messages,
    "conversation.internal": lambda owner, _: owner.log.state.counters,
    "_lock": lambda owner, _: owner.log.lock,
    "tool_results": _tool_results,
    "system_prompt": _system_prompt,
    "tools": _tools,
    "is_streaming": lambda owner, _: owner.live.is_streaming,
    "stream_message": _stream_message,
    "pending_tool_calls": lambda owner, _: ReadOnlySet(owner.log.state.calls),
    "error": lambda owner, _: owner.log.state.error,
    "max_messages": lambda owner, _: owner.log.state.overrides.max_messages,
}


class _View:
    """Has no fields of its own, so each that a base class's method touches comes through here."""

    _handle: Handle
    _PART: str

    def __init__(self, handle: Handle) -> None:
        vars(self)["_handle"] = handle

    @property
    def _draft(self) -> Any:
        draft = draft_of(self._handle.owner)
        return draft and getattr(draft, self._PART)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_handle":
            raise AttributeError(name)
        if (draft := self._draft) is not None:
            return getattr(draft, name)
        if (read := _READERS.get(name) or _READERS.get(f"{self._PART}.{name}")) is None:
            raise AttributeError(f"{type(self).__bases__[-1].__name__!r} object has no attribute {name!r}")
        owner = self._handle.owner
        with owner.log.lock:
            return read(owner, (definition := definition_of(self._handle)) and definition.settings)

    def __setattr__(self, name: str, value: object) -> None:
        if (draft := self._draft) is None:
            refuse_change()
        setattr(draft, name, value)


class ConversationView(_View, ConversationState):
    _PART = "conversation"

    def _counters_to_change(self) -> Counters:
        return self.internal if self._draft is not None else refuse_change()

    def estimate_tokens(self) -> int:
        return super().estimate_tokens() if self._draft is not None else self._handle.owner.log.state.window.size // 4

    def clone(self) -> ConversationState:
        with self._handle.owner.log.lock:
            return super().clone()


class RuntimeView(_View, RuntimeState):
    _PART = "runtime_state"
