"""`session.edit()`: a draft to change freely, whose differences become one journal entry."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from perdure.engine.agents.config import EditedObjects, checked_tools
from perdure.engine.agents.definition import Definition
from perdure.engine.sessions import requests
from perdure.engine.sessions.owner import SessionOwner
from perdure.journal.codec import decode, to_json
from perdure.journal.entries import Edited, Ref
from perdure.ports.model import Model
from perdure.ports.model_settings import AgentConfig
from perdure.runtime_state import RuntimeState
from perdure.tools.base import Tool
from perdure.types.conversation import ConversationState
from perdure.types.errors import ConfigError, DecodeError, StoreError
from perdure.types.messages import Message
from perdure.types.settings import ThinkingLevel
from perdure.types.text import clean_json

_SET_BY_RUNS = ("is_streaming", "stream_message", "pending_tool_calls", "error")


class Draft:
    """The session as it will be. Both states hold the same list of messages."""

    __slots__ = ("_before", "_head", "_slots", "conversation", "model", "runtime_state", "thinking_level")

    def __init__(
        self,
        owner: SessionOwner,
        conversation: ConversationState,
        runtime_state: RuntimeState,
        config: AgentConfig | None,
    ) -> None:
        self.conversation = conversation.clone()
        self.runtime_state = runtime_state.clone()
        self.model: Model | str | None = config.model if config else None
        self.thinking_level: ThinkingLevel | None = config.thinking_level if config else None
        self._before = (
            self.runtime_state.clone(),
            copy.copy(self.conversation.internal),
            self.model,
            self.thinking_level,
        )
        self._head, self._slots = owner.log.state.head, list(owner.log.state.window.slots)
        self.runtime_state.internal = self.conversation.messages

    @property
    def config(self) -> AgentConfig:
        return AgentConfig(self.model or "", self.thinking_level)

    @config.setter
    def config(self, config: AgentConfig) -> None:
        if not isinstance(config, AgentConfig):
            raise ConfigError(f"config takes an AgentConfig(model, thinking_level), not a {type(config).__name__}")
        self.model, self.thinking_level = config.model, config.thinking_level

    def entry(self, edits: EditedObjects, agent: Definition | None) -> Edited | None:
        """The entry for what has changed. Objects, which cannot be stored, are kept in `edits`."""
        (before, counters, model, thinking_level), now = self._before, self.runtime_state
        for name in _SET_BY_RUNS:  # `reset` may clear them
            if getattr(now, name) and getattr(now, name) != getattr(before, name):
                raise ConfigError(f"A session's {name} follows its runs, so an edit cannot set it")
        changes = self._message_changes()
        if now.system_prompt != before.system_prompt:
            changes["system_prompt"] = clean_json(now.system_prompt or "")
        if now.max_messages != before.max_messages:
            now.set_max_messages(now.max_messages)
            changes["max_messages"] = now.max_messages
        if before.error is not None and now.error is None:
            changes["clears_error"] = True
        if self.conversation.internal != counters:
            changes["counters"] = copy.copy(self.conversation.internal)
        if self.config.thinking_level != thinking_level:
            changes["thinking_level"] = self.thinking_level or "default"
        if self.model != model:
            if agent and self.model:
                agent.resolve_model(self.model)
            chosen = self.model or ""
            changes["model"] = chosen if isinstance(chosen, str) else edits.keep(chosen)
        tools = [tool for tool in checked_tools(now.tools) if isinstance(tool, Tool)]
        if len(tools) != len(now.tools):
            raise ConfigError("A toolset goes in Agent(tools=…). An edit takes single tools: use its list_tools().")
        if tools != before.tools:
            changes["tools"] = tuple(tool.name for tool in tools)
        if not changes:
            return None
        entry = _storable(Edited(**changes))
        whose = agent.settings.name if agent else ""
        for tool in (tool for tool in tools if tool not in before.tools):
            edits.tools.pop(("", tool.name), None)
            edits.tools[whose, tool.name] = tool
        return entry

    def _message_changes(self) -> dict[str, Any]:
        """Messages that are already in the journal are named, not stored again."""
        messages, old = list(self.conversation.messages), [slot.message for slot in self._slots]
        if not all(isinstance(message, Message) for message in messages):
            raise ConfigError("A session's messages must be Message objects, such as Message.user('text')")
        if messages[: len(old)] == old:
            return {"messages": tuple(messages[len(old) :])} if len(messages) > len(old) else {}
        refs: defaultdict[int, deque[Ref]] = defaultdict(deque)
        for slot in self._slots:
            refs[id(slot.message)].append(slot.ref)
        kept = tuple(refs[id(message)].popleft() if refs[id(message)] else message for message in messages)
        return {"messages": kept, "replaces_through": self._head}


_drafts: ContextVar[dict[SessionOwner, Draft] | None] = ContextVar("perdure_drafts", default=None)


def draft_of(owner: SessionOwner) -> Draft | None:
    """That of the edit which the current task is inside."""
    return drafts.get(owner) if (drafts := _drafts.get()) else None


@asynccontextmanager
async def editing(
    draft: Draft, viewed: SessionOwner, owner: SessionOwner, agent: Definition | None
) -> AsyncIterator[None]:
    """Inside this, the views of `viewed` show the draft. `owner` is the same session's on this event loop."""
    drafts = {**(_drafts.get() or {}), viewed: draft}
    token = _drafts.set(drafts)
    try:
        yield
    finally:
        drafts.clear()  # for tasks that were started inside the block
        _drafts.reset(token)
    edits = owner.services.edits.get(owner.id) or EditedObjects()
    if entry := draft.entry(edits, agent):
        if edits.models or edits.tools:
            owner.services.edits[owner.id] = edits
        await requests.edit(owner, entry)


def _storable(entry: Edited) -> Edited:
    """An entry that could not be read back would break the session for good, so it is tried first."""
    try:
        checked: Edited = decode(to_json(entry).decode())
        if checked.counters is not None:
            checked.counters.check()
    except (DecodeError, StoreError, TypeError) as error:
        raise ConfigError(f"This edit cannot be stored: {error.__context__ or error}") from None
    return checked


def opening_entries(history: Any) -> list[Edited]:
    """The journal of a session that starts from a `ConversationState` or from messages."""
    if history is None:
        return []
    if isinstance(history, Edited):  # from a front end, with the ids of its messages
        return [_storable(history)]
    if isinstance(history, ConversationState):
        history = history.clone()
        return [_storable(Edited(tuple(history.messages), counters=history.internal))]
    if isinstance(history, list | tuple) and all(isinstance(message, Message) for message in history):
        return [_storable(Edited(tuple(history)))] if history else []
    raise ConfigError(
        "history takes a ConversationState or a list of Message objects. "
        "Convert dictionaries with ConversationState.from_dict or perdure.models.from_openai."
    )
