"""A session's `ConversationState` and `RuntimeState`: two readings of its one transcript, and its draft in an edit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from perdure.engine.definition import Definition
from perdure.engine.driver import Driver
from perdure.types.collections import ReadOnlyList, ReadOnlySet, refuse_change
from perdure.types.conversation import ConversationState, ToolResult
from perdure.types.counters import Counters
from perdure.types.messages import Message
from perdure.types.runtime_state import RuntimeState

if TYPE_CHECKING:
    from perdure.session import Session


def _system_prompt(driver: Driver, agent: Definition | None) -> str:
    state = driver.log.state
    is_due = state.overrides.system_prompt is None and not (state.active_run and state.instructions)
    return agent.instructions if agent and is_due and isinstance(agent.instructions, str) else state.system_prompt


def _stream_message(driver: Driver, _: Definition | None) -> Message | None:
    return driver.live.partial_reply() if driver.live.is_streaming else None


def _tool_results(driver: Driver, _: Definition | None) -> list[ToolResult]:
    parts = (part for slot in driver.log.state.window.slots for part in slot.message.tool_results)
    return ReadOnlyList(ToolResult(part.tool_call_id, part.content, part.is_error) for part in parts)


_READERS: dict[str, Callable[[Driver, Definition | None], Any]] = {
    "_messages": lambda driver, _: ReadOnlyList(driver.log.state.window.messages),
    "_counters": lambda driver, _: driver.log.state.counters,
    "_lock": lambda driver, _: driver.log.lock,
    "tool_results": _tool_results,
    "system_prompt": _system_prompt,
    "tools": lambda driver, agent: ReadOnlyList(
        driver.workbench.chosen_tools(agent, driver.log.state.overrides) if agent else ()
    ),
    "is_streaming": lambda driver, _: driver.live.is_streaming,
    "stream_message": _stream_message,
    "pending_tool_calls": lambda driver, _: ReadOnlySet(driver.log.state.calls),
    "error": lambda driver, _: driver.log.state.error,
    "max_messages": lambda driver, _: driver.log.state.overrides.max_messages,
}


class _View:
    """Has no fields of its own, so each that a base class's method touches comes through here."""

    _session: Session[Any, Any]
    _PART: str

    def __init__(self, session: Session[Any, Any]) -> None:
        vars(self)["_session"] = session

    @property
    def _draft(self) -> Any:
        draft = self._session._draft
        return draft and getattr(draft, self._PART)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_session":
            raise AttributeError(name)
        if (draft := self._draft) is not None:
            return getattr(draft, name)
        if name not in _READERS:
            raise AttributeError(f"{type(self).__bases__[-1].__name__!r} object has no attribute {name!r}")
        driver = self._session._driver
        with driver.log.lock:
            return _READERS[name](driver, self._session.agent)

    def __setattr__(self, name: str, value: object) -> None:
        if (draft := self._draft) is None:
            refuse_change()
        setattr(draft, name, value)


class ConversationView(_View, ConversationState):
    _PART = "conversation"

    def _counters_to_change(self) -> Counters:
        return self._counters if self._draft is not None else refuse_change()

    def estimate_tokens(self) -> int:
        return (
            super().estimate_tokens() if self._draft is not None else self._session._driver.log.state.window.size // 4
        )

    def clone(self) -> ConversationState:
        with self._session._driver.log.lock:
            return super().clone()


class RuntimeView(_View, RuntimeState):
    _PART = "runtime_state"
