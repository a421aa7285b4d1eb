"""Live events on their way from a worker to whoever follows the session. They go through the store, never Temporal.

Each is one line of JSON with its own number, which shows a gap, and the journal's length when it was emitted, which
puts it in its place among the stored events.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from perdure.context.bus import BUFFER, Listener
from perdure.engine.core.live import Live
from perdure.engine.core.log import Log
from perdure.engine.sessions.owner import SessionOwner
from perdure.engine.sessions.workers import Relay
from perdure.journal import codec
from perdure.journal import entries as e
from perdure.journal.events import CompactionStarted, ModelStarted, StateChanged, SubagentEvent, ToolOutput
from perdure.stores.postgres.store import PostgresStore
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.event import AgentEvent
from perdure.types.jsonable import jsonable
from perdure.types.lifecycle import AgentState

MAX_EVENT_BYTES = 1_000_000  # a larger one stays on its worker
_PLAIN = {
    one.__name__: one for one in (TextDelta, ReasoningDelta, ModelRetry, ModelStarted, ToolOutput, CompactionStarted)
}


def _pack(event: AgentEvent) -> list[Any]:
    data, kind = event.data, type(event.data).__name__
    if _PLAIN.get(kind) is type(data):
        data = msgspec.structs.astuple(data)
    elif type(data) is SubagentEvent:
        data = [data.call_id, data.session_id, _pack(data.event)]
    elif type(data) is StateChanged:
        data = [data.previous.to_dict(), data.state.to_dict()]
    elif isinstance(data, e.Entry):
        kind, data = "Entry", codec.to_json(data).decode()
    else:
        kind, data = "", jsonable(data)
    return [kind, event.event_type, data, event.timestamp_ms, event.source, event.seq]


def _unpack(packed: list[Any]) -> AgentEvent:
    kind, event_type, data, *rest = packed
    if kind in _PLAIN:
        data = _PLAIN[kind](*data)
    elif kind == SubagentEvent.__name__:
        data = SubagentEvent(data[0], data[1], _unpack(data[2]))
    elif kind == StateChanged.__name__:
        data = StateChanged(*map(AgentState.from_dict, data))
    elif kind == "Entry":
        data = codec.decode(data)
    return AgentEvent(event_type, data, *rest)


def transmit(owner: SessionOwner, store: PostgresStore) -> Listener:
    """Broadcast the session's live events for as long as the result is held."""
    numbers, log = count(), owner.log

    def deliver(event: AgentEvent) -> None:
        if event.seq is not None or type(event.data) is StateChanged:  # a follower has those from the journal
            return
        number = next(numbers)
        with suppress(Exception):  # a tool may emit anything, and must not fail for it here
            if len(line := json.dumps([number, log.stored, _pack(event)], separators=(",", ":"))) <= MAX_EVENT_BYTES:
                store.broadcast(log.session_id, f"\n{line}\n")

    owner.live.bus.add(listener := Listener(deliver))
    return listener


class Receiver(Relay):
    """Passes a reply's deltas on only while it has had them all. The rest of the text comes with the stored reply."""

    def __init__(self, store: PostgresStore, log: Log, live: Live) -> None:
        self._store, self._log, self._live = store, log, live
        self._listeners = 0
        self._stop_listening: Callable[[], None] = lambda: None
        self._partial = ""
        self._early: deque[tuple[int, int, AgentEvent]] = deque(maxlen=BUFFER)
        self._number = -1
        self._has_all_deltas = False

    def listen(self) -> Callable[[], None]:
        def stop() -> None:
            self._listeners -= 1
            if not self._listeners:
                self._stop_listening()

        if not self._listeners:
            self._stop_listening = self._store.listen(self._log.session_id, self._hear)
        self._listeners += 1
        return stop

    async def ready(self) -> None:
        await self._store.sync_listeners()

    def publish(self, entry: e.Entry, publish: Callable[[], None]) -> None:
        self._before(entry)
        publish()
        self._pass_on()

    def _hear(self, text: str) -> None:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in filter(None, lines):
            with suppress(Exception):  # cut by a lost connection, or from another version
                number, stored, packed = json.loads(line)
                self._early.append((number, stored, _unpack(packed)))
        self._pass_on()

    def _pass_on(self) -> None:
        """Emit the events that the journal has caught up with."""
        while self._early and self._early[0][1] <= self._log.stored:
            number, stored, event = self._early.popleft()
            if stored == self._log.stored:
                self._has_all_deltas &= number == self._number + 1
                self._number = number
                self._emit(event)

    def _emit(self, event: AgentEvent) -> None:
        live = self._live
        match event.data:
            case TextDelta(text) | ReasoningDelta(text):
                if not self._has_all_deltas:
                    return
                (live.text if type(event.data) is TextDelta else live.reasoning).append(text)
            case ModelStarted() | ModelRetry():
                if type(event.data) is ModelStarted:
                    self._take_back()
                live.start_reply()
                self._has_all_deltas = True
        live.send(event)

    def _before(self, entry: e.Entry) -> None:
        is_reply = type(entry) is e.ModelReplied
        if type(entry) is e.RunResumed or (
            isinstance(entry, e.ModelReplied) and not entry.message.text.startswith("".join(self._live.text))
        ):
            self._take_back()
        if is_reply or isinstance(entry, e.RunResumed | e.Ending):
            self._has_all_deltas = self._live.is_streaming = False

    def _take_back(self) -> None:
        if self._live.text or self._live.reasoning:
            self._live.start_reply()
            self._live.emit(ModelRetry("The reply was cut off on its worker"))
