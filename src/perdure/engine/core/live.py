"""The part of a session that is never stored: its lifecycle state, the reply being streamed, and its events."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable
from typing import Any

from perdure.context import AgentContext
from perdure.journal import entries as e
from perdure.journal.events import StateChanged, stored_event, unseen_text
from perdure.types.deltas import ReasoningDelta, TextDelta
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
    def __init__(self, session_id: str, source: str, lock: threading.RLock) -> None:
        self.state = _S.CREATED
        self.source = source
        self.is_streaming = False
        self.text: list[str] = []  # kept until the reply is published, for a reader who joins in between
        self.reasoning: list[str] = []
        self.lock = lock
        self.context: AgentContext[Any] = AgentContext(session_id, session_id)
        self.bus = self.context.internal.bus
        self.send: Callable[[AgentEvent], None] = self.bus.emit  # a nested session's events go to its parent
        self.kept: dict[Any, Any] = {}  # what programs keep from one stretch to the next, each under a key of its own
        # By the id of a question or a pending call, what checks its answer or its arguments with the real type.
        self.checks: dict[str, Callable[[Any], object]] = {}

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

    def text_so_far(self, *, with_reasoning: bool = False) -> list[AgentEvent]:
        """For a reader who joins in the middle of a reply."""
        deltas = ReasoningDelta("".join(self.reasoning) if with_reasoning else ""), TextDelta("".join(self.text))
        return [AgentEvent(delta.event_type, delta, source=self.source) for delta in deltas if delta.text]

    def publish(self, seq: int, entry: e.Entry, context: AgentContext[Any] | None) -> None:
        """Tell everyone of a stored entry, after the change of state that it brings.

        `context` is that of the run, if it is running here.
        """
        match entry:
            case e.ToolStarted() | e.ToolFinished():  # the commonest, which change nothing here
                pass
            case e.ModelReplied():
                if not (context and self.text) and (delta := unseen_text(entry, self.source, "".join(self.text))):
                    self.send(delta)
                self.text, self.reasoning = [], []
            case e.RunStarted() | e.RunResumed():
                self.text, self.reasoning = [], []
                self.move_to(_S.EXECUTING)
            case e.RunPaused() | e.RunWaiting():
                self.move_to(_S.PAUSED)
            case e.HandedOff():
                self.source = entry.target
            case e.RunEnded():
                self.checks.clear()
                if delta := unseen_text(entry, self.source):
                    self.send(delta)
                self.text, self.reasoning = [], []
                if entry.status == "interrupted" and self.state == _S.EXECUTING:
                    self.move_to(_S.INTERRUPTED)
                self.move_to(_S.READY)
            case e.ValuesChanged() if context is None or context.internal.values is not self.context.internal.values:
                self.context.internal.values.update(copy.deepcopy(entry.values))
                for key in entry.removed:
                    self.context.remove(key)
        self.send(stored_event(seq, entry, self.source))
