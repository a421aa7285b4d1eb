"""`RuntimeState`: prompt, tools, messages and streaming; and a consistent picture of them."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from perdure.ports.model import Model
from perdure.ports.model_settings import AgentConfig
from perdure.tools.base import Tool
from perdure.types.conversation import ConversationState
from perdure.types.lifecycle import AgentState
from perdure.types.messages import Message, StopReason
from perdure.types.settings import ThinkingLevel, require_count

# The limit comes before the messages that it applies to.
_FIELDS = (
    "max_messages",
    "messages",
    "system_prompt",
    "tools",
    "is_streaming",
    "stream_message",
    "pending_tool_calls",
    "error",
)


class RuntimeState:
    """What an agent is working with. Safe across threads. `session.runtime_state` is a live, read-only one."""

    def __init__(
        self,
        system_prompt: str = "",
        tools: Iterable[Tool] = (),
        messages: Iterable[Message] = (),
        is_streaming: bool = False,
        stream_message: Message | None = None,
        pending_tool_calls: Iterable[str] = (),
        error: str | None = None,
        max_messages: int = 0,
    ) -> None:
        self.system_prompt = system_prompt
        self.tools = list(tools)
        self.internal = list(messages)  # which an edit's two states share
        self.is_streaming = is_streaming
        self.stream_message = stream_message
        self.pending_tool_calls = set(pending_tool_calls)
        self.error = error
        self._lock = threading.RLock()
        self.set_max_messages(max_messages)

    @staticmethod
    def default() -> RuntimeState:
        return RuntimeState()

    @property
    def messages(self) -> list[Message]:
        return self.internal

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self.replace_messages(messages)

    def set_system_prompt(self, prompt: str) -> None:
        self.system_prompt = prompt

    def set_tools(self, tools: Iterable[Tool]) -> None:
        self.tools = list(tools)

    def set_streaming(self, value: bool) -> None:
        self.is_streaming = value

    def add_message(self, message: Message) -> None:
        with self._lock:
            self._trim(room=1)
            self.messages.append(message)

    def replace_messages(self, messages: Iterable[Message]) -> None:
        with self._lock:
            self.messages[:] = list(messages)[-self.max_messages :]

    def clear_messages(self) -> None:
        self.replace_messages(())

    def message_count(self) -> int:
        return len(self.messages)

    def set_max_messages(self, max: int) -> None:
        """Keep only this many of the newest messages. 0 is no limit."""
        require_count("max_messages", max)
        with self._lock:
            self.max_messages = max
            self._trim()

    def get_max_messages(self) -> int:
        return self.max_messages

    def _trim(self, room: int = 0) -> None:
        if self.max_messages and (excess := len(self.messages) + room - self.max_messages) > 0:
            del self.messages[:excess]

    def reset(self) -> None:
        """Clear the messages, streaming, pending calls and the error. The prompt, the tools and the limit stay."""
        with self._lock:
            self.clear_messages()
            self.is_streaming = False
            self.stream_message = None
            self.pending_tool_calls = set()
            self.error = None

    def clone(self) -> RuntimeState:
        """An independent copy, which may be changed freely."""
        with self._lock:
            return RuntimeState(**{name: getattr(self, name) for name in _FIELDS})

    def clone_from(self, source: RuntimeState) -> None:
        """Become a copy of `source`."""
        source = source.clone()
        with self._lock:
            for name in _FIELDS:
                setattr(self, name, getattr(source, name))

    def __copy__(self) -> RuntimeState:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> RuntimeState:
        return self.clone()  # what it holds is immutable

    def __repr__(self) -> str:
        return f"<RuntimeState: {self.message_count()} messages, {len(self.tools)} tools>"


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A session at one instant."""

    state: AgentState
    model: Model | str | None  # None in a session opened without an agent
    thinking_level: ThinkingLevel | None
    system_prompt: str
    tools: tuple[Tool, ...]
    messages: tuple[Message, ...]
    is_streaming: bool
    stream_message: Message | None
    pending_tool_calls: frozenset[str]
    error: str | None
    max_messages: int
    iteration: int
    stop_reason: StopReason | None

    @classmethod
    def of(
        cls, state: AgentState, config: AgentConfig | None, runtime: RuntimeState, conversation: ConversationState
    ) -> Snapshot:
        return cls(
            state,
            config.model if config else None,
            config.thinking_level if config else None,
            runtime.system_prompt,
            tuple(runtime.tools),
            tuple(runtime.messages),
            runtime.is_streaming,
            runtime.stream_message,
            frozenset(runtime.pending_tool_calls),
            runtime.error,
            runtime.max_messages,
            conversation.iteration,
            conversation.stop_reason,
        )
