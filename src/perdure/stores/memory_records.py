"""The runs and the usage of a store in memory. They are worked out only when someone asks."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from msgspec import Struct, field

from perdure.journal.entries import Entry
from perdure.ports.operations import DAY_MS, RunInfo, RunQuery, UnknownCall, UsageQuery, UsageRow
from perdure.ports.store import SessionInfo
from perdure.stores.activity import Request, RunChange, changes_in, changes_since_creation
from perdure.stores.labels import labels, tag_key, tags
from perdure.stores.reports import STEP, run_info
from perdure.stores.sums import COLUMNS, Sum, hidden_labels, usage_rows


class _Run(Struct):
    n: int
    id: str
    started_ms: int
    agent: str = ""
    latest: RunChange = field(default_factory=RunChange)  # that has set its status
    spent: Sum = Sum()
    unknown: dict[str, UnknownCall] = field(default_factory=dict)


class Records:
    """The store calls it under its own lock."""

    def __init__(self) -> None:
        self._pending: list[tuple[SessionInfo, Mapping[str, Any], list[Entry], int | None]] = []
        self._runs: dict[str, list[_Run]] = defaultdict(list)  # by session
        self._numbers = count(1)
        self._requests: list[tuple[Request, str, dict[str, str]]] = []  # each with its agent and tags
        self._counted: set[tuple[int, int, str]] = set()

    def add(self, info: SessionInfo, metadata: Mapping[str, Any], entries: Sequence[Entry], head: int | None) -> None:
        """`metadata` is the outermost session's, and `head` is None for the entries that a session is created with."""
        last = self._pending[-1] if self._pending else None
        if last and last[3] is not None and last[1] is metadata and last[0].id == info.id:
            last[2].extend(entries)
        elif entries:
            self._pending.append((info, metadata, list(entries), head))

    def forget(self, session_ids: Iterable[str]) -> None:
        self._catch_up()
        for session_id in session_ids:
            self._runs.pop(session_id, None)

    def _catch_up(self) -> None:
        pending, self._pending = self._pending, []
        for info, metadata, entries, head in pending:
            changes = changes_since_creation(info, entries) if head is None else changes_in(info.id, entries, head)
            for change in changes:
                agent = self._apply(runs := self._runs[info.id], change, info.agent)
                for request in change.requests:
                    identity = (request.at_ms, request.digest, runs[-1].id if runs else "")
                    if head is not None or identity not in self._counted:
                        self._counted.add(identity)
                        self._requests.append((request, agent, tags(metadata)))

    def _apply(self, runs: list[_Run], change: RunChange, first_agent: str) -> str:
        agent = change.agent or (runs[-1].agent if runs else first_agent)
        if change.run_id is not None and not (runs and runs[-1].id == change.run_id):
            runs.append(_Run(next(self._numbers), change.run_id, change.started_ms))
        if runs:
            run = runs[-1]
            run.agent, run.latest = agent, change if change.status else run.latest
            run.spent = run.spent.plus((0, change.input_tokens, change.output_tokens, change.cost, change.unpriced))
            run.unknown.update({call.id: call for call in change.unknown})
        for call_id in change.settled:
            for run in runs:
                run.unknown.pop(call_id, None)
        return agent

    def runs(self, query: RunQuery, outermost: Callable[[str], SessionInfo]) -> list[RunInfo]:
        self._catch_up()
        found = sorted(self._matching(query, outermost), key=lambda one: one[0], reverse=True)[: query.limit]
        return [_info(session_id, run, top) for _, session_id, run, top in found]

    def _matching(
        self, query: RunQuery, outermost: Callable[[str], SessionInfo]
    ) -> Iterator[tuple[tuple[int, int], str, _Run, SessionInfo]]:
        wanted = set(labels(query.metadata))
        for session_id, runs in self._runs.items():
            top = outermost(session_id)
            is_listed = top.id == session_id or (query.unknown and STEP in session_id)
            for run in runs if is_listed and (not wanted or wanted <= set(labels(top.metadata))) else ():
                place = (run.latest.changed_ms, run.n)
                if (
                    query.status in (None, run.latest.status)
                    and query.agent in (None, run.agent)
                    and query.since_ms <= place[0] < query.until_ms
                    and (run.unknown or not query.unknown)
                    and (query.after is None or place < query.after)
                ):
                    yield place, session_id, run, top

    def usage(self, query: UsageQuery, sessions: Iterable[SessionInfo]) -> list[UsageRow]:
        self._catch_up()
        sums: dict[Any, Sum] = defaultdict(Sum)
        wanted, by = tags(query.metadata).items(), query.group_by
        key = None if by is None or by in COLUMNS else tag_key(by)
        for one, agent, tagged in self._requests:
            if query.since_ms <= one.at_ms < query.until_ms and wanted <= tagged.items():
                columns = {"agent": agent, "model": one.model, "day": one.at_ms // DAY_MS}
                group = tagged.get(key) if key else columns.get(by or "")
                sums[group] = sums[group].plus(
                    (1, one.input_tokens, one.output_tokens, one.cost or 0, one.cost is None)
                )
        named = sessions if hidden_labels(query, sums) else ()
        metadata = {label: info.metadata for info in named for label in labels(info.metadata)}
        return copy.deepcopy(usage_rows(query, sums, metadata))


def _info(session_id: str, run: _Run, top: SessionInfo) -> RunInfo:
    latest = run.latest
    facts = (run.n, session_id, run.id, run.agent, latest.status, run.started_ms, latest.changed_ms, latest.error)
    return run_info((*facts, latest.limit, *run.spent[1:]), run.unknown.values(), copy.deepcopy(top.metadata))
