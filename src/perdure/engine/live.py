"""The part of a session that is never stored: its lifecycle state, the reply being streamed, and its events."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable
from typing import Any

from perdure.context import AgentContext
from perdure.context.bus import EventBus
from perdure.journal import entries as e
from perdure.journal.events import StateChanged, stored_event, unseen_text
from perdure.types.deltas import TextDelta
from perdure.types.event import AgentEvent
from perdure.types.lifecycle import AgentState
from perdure.types.messages import Message, Part, ReasoningPart, TextPart

_S = AgentState
# Where the table has no direct move, the state that lies on the way.
_VIA = {
    ("Created", "Ready"): _S.INITIALIZING,
    ("Ready", "Paused"): _S.EXECUTING,
    ("Ready", "Shutdown"): _S.SHUTTING_DOWN,
    ("Paused", "Shutdown"): _S.SHUTTING_DOWN,
}


class Live:
    def __init__(self, context: AgentContext[Any], source: str, lock: threading.RLock) -> None:
        self.state = _S.CREATED
        self.source = source
        self.is_streaming = False
        self.text: list[str] = []  # kept until the reply is published, for a reader who joins in between
        self.reasoning: list[str] = []
        self.lock = lock
        self.owns_context = True  # False under a caller's or a parent's
        self._bus = EventBus()
        self.use(context)

    def use(self, context: AgentContext[Any], send: Callable[[AgentEvent], None] | None = None) -> None:
        """Events go to the context's bus, or else to `send`."""
        self._bus.upstream = context._bus.shared
        self.context = context if send else context._derive(_bus=self._bus)
        self.send = send or self._bus.emit

    def set_context_aside(self) -> Callable[[], None]:
        """Returns what brings the present context back, with the values as they are by then."""
        aside = self.context, self._bus.upstream, self.owns_context

        def bring_back() -> None:
            values = self.context._values.copy()
            self.context, self._bus.upstream, self.owns_context = aside
            self.context._values.clear()
            self.context._values.update(values)

        return bring_back

    def emit(self, payload: Any) -> None:
        self.send(AgentEvent(payload.event_type, payload, time.time_ns() // 1_000_000, self.source))

    def move_to(self, target: AgentState) -> None:
        if self.state is target or self.state is _S.SHUTDOWN:
            return
        if via := _VIA.get((self.state.kind, target.kind)):
            self.move_to(via)
        with self.lock:
            previous, self.state = self.state, self.state.transition_to(target)
        self.emit(StateChanged(previous, target))

    def start_reply(self) -> None:
        with self.lock:
            self.is_streaming, self.text, self.reasoning = True, [], []

    def partial_reply(self) -> Message:
        parts: list[Part] = [ReasoningPart("".join(self.reasoning))] if self.reasoning else []
        return Message("assistant", (*parts, TextPart("".join(self.text))) if self.text else tuple(parts))

    def text_so_far(self) -> list[AgentEvent]:
        """For a reader who joins in the middle of a reply."""
        return (
            [AgentEvent(TextDelta.event_type, TextDelta("".join(self.text)), source=self.source)] if self.text else []
        )

    def publish(self, seq: int, entry: e.Entry, is_ours: bool) -> None:
        """Tell everyone of a stored entry, after the change of state that it brings."""
        match entry:
            case e.ModelReplied():
                if not (is_ours and self.text) and (delta := unseen_text(entry, self.source, "".join(self.text))):
                    self.send(delta)
                self.text, self.reasoning = [], []
            case e.RunStarted() | e.RunResumed():
                self.text, self.reasoning = [], []
                self.move_to(_S.EXECUTING)
            case e.RunPaused():
                self.move_to(_S.PAUSED)
            case e.RunEnded():
                self.text, self.reasoning = [], []
                if entry.status == "interrupted" and self.state == _S.EXECUTING:
                    self.move_to(_S.INTERRUPTED)
                self.move_to(_S.READY)
            case e.ValuesChanged() if not is_ours:
                self.context._values.update(copy.deepcopy(entry.values))
                for key in entry.removed:
                    self.context.remove(key)
        self.send(stored_event(seq, entry, self.source))
