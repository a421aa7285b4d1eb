"""OpenTelemetry metrics. They are recorded only in a program that has imported OpenTelemetry's metrics itself."""

import asyncio
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

from perdure.journal import entries as e
from perdure.journal.transcript import RunState
from perdure.ports.operations import Backlog
from perdure.ports.store import Store
from perdure.types.errors import AgentError
from perdure.types.text import now_ms

_METRICS = "opentelemetry.metrics"
_READ_SECONDS = 3  # that a collection waits for a store
_REUSE_SECONDS = 0.05  # so that the gauges of one collection share one reading
_stores: weakref.WeakSet[Store] = weakref.WeakSet()


def observe(store: Store) -> None:
    """Report what waits in this store, until `stop_observing`."""
    _stores.add(store)
    if _METRICS in sys.modules:
        _made_once()


def stop_observing(store: Store) -> None:
    _stores.discard(store)


def count_entries(run: RunState | None, entries: Iterable[e.Entry]) -> None:
    """For each commit that this process has made."""
    if _METRICS in sys.modules:
        for entry in entries:
            if not (type(entry) is e.RunEnded and run and run.is_background):  # which is a call, and no agent's run
                _count(_made_once(), run.agent if run else "", entry)


def _count(instruments: "_Instruments", agent: str, entry: e.Entry) -> None:
    """What a sub-agent, a workflow or a background call has done is counted in its own session, and not again here."""
    labels = {"gen_ai.agent.name": agent}
    if type(entry) is e.RunEnded:
        limit = {"perdure.limit": entry.limit} if entry.limit else {}
        instruments.runs.add(1, {**labels, "perdure.status": entry.status, **limit})
    elif type(entry) is e.ToolFinished:
        if entry.outcome == "unknown" and not entry.unknown:
            instruments.unknown.add(1, {**labels, "gen_ai.tool.name": entry.name})
    elif type(entry) is not e.BackgroundFinished:
        for usage in e.usage_of(entry):
            for kind, tokens in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                instruments.tokens.add(
                    tokens, {**labels, "gen_ai.request.model": usage.model, "gen_ai.token.type": kind}
                )


class _Instruments:
    def __init__(self) -> None:
        from opentelemetry.metrics import get_meter

        meter = get_meter("perdure")
        self.runs = meter.create_counter("perdure.runs.ended", "{run}", "Runs that have ended, by status")
        self.unknown = meter.create_counter("perdure.outcomes.unknown", "{call}", "Calls left with an unknown outcome")
        self.tokens = meter.create_counter("perdure.tokens", "{token}", "Tokens that models have read and written")
        self._readings: tuple[float, dict[str, Backlog]] = (0, {})
        for name, unit, description, read in _GAUGES:
            meter.create_observable_gauge(name, [partial(self._observations, read)], unit, description)

    def _observations(self, read: Callable[[Backlog], dict[str, float]], _options: object) -> Iterable[Any]:
        from opentelemetry.metrics import Observation

        if time.monotonic() - self._readings[0] > _REUSE_SECONDS:
            backlogs = _read_stores()
            self._readings = (time.monotonic(), backlogs)
        for store, backlog in self._readings[1].items():
            for status, value in read(backlog).items():
                yield Observation(value, {"perdure.store": store} | ({"perdure.status": status} if status else {}))


def _age(backlog: Backlog) -> dict[str, float]:
    return {"": 0 if backlog.oldest_due_ms is None else max(0, now_ms() - backlog.oldest_due_ms) / 1000}


def _parked(backlog: Backlog) -> dict[str, float]:
    return {"paused": backlog.paused, "waiting": backlog.waiting}


_GAUGES: list[tuple[str, str, str, Callable[[Backlog], dict[str, float]]]] = [
    ("perdure.due.age", "s", "How long the oldest due work has had nobody working on it", _age),
    ("perdure.sessions.parked", "{session}", "Sessions that wait for a person, or for a timer or a signal", _parked),
    ("perdure.outcomes.unsettled", "{call}", "Unknown outcomes that nobody has settled", lambda one: {"": one.unknown}),
]
_made_once = cache(_Instruments)


def _read_stores() -> dict[str, Backlog]:
    """In a thread of its own, since the collector's may be running an event loop. None can be started at exit."""
    with suppress(RuntimeError), ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(_backlogs())).result()
    return {}


async def _backlogs() -> dict[str, Backlog]:
    """A store that does not answer is left out, which a monitor can alert on."""
    found = {}
    for name, store in {str(store): store for store in list(_stores)}.items():
        with suppress(AgentError, TimeoutError):
            found[name] = await asyncio.wait_for(store.backlog(now_ms()), _READ_SECONDS)
    return found
