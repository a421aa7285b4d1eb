"""How both SQL stores keep a session's listing and its due work in columns."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from perdure.journal.due import Due, due_of, may_wake
from perdure.journal.entries import BACKGROUND_RUN, InboxItem
from perdure.ports.scheduling import Plan, Ticks
from perdure.ports.store import Claim, SessionInfo
from perdure.stores.labels import labels, tags

INFO = "id, agent, status, metadata, parent, head, total_tokens, created_ms, updated_ms, forked_from"
DUE = "due_ms, due_program, due_run"
_IN_BACKGROUND = f"(parent IS NOT NULL AND due_run = '{BACKGROUND_RUN}')"  # as `sessions_in_background` has it
SCHEDULED = f"(parent IS NULL OR due_run = '{BACKGROUND_RUN}')"  # as the index `sessions_by_due` has it
DueColumns = tuple[int | None, str | None, str | None]


def needing_people(table: str) -> str:
    """Selects the numbers of the outermost sessions that are paused, or have a background call that is."""
    paused = f"FROM {table} WHERE status = 'paused' AND"
    return f"SELECT n {paused} parent IS NULL UNION SELECT root {paused} {_IN_BACKGROUND}"


def read_info(row: Sequence[Any]) -> SessionInfo:
    session_id, agent, status, metadata, *rest = row
    return SessionInfo(session_id, agent, status, msgspec.json.decode(metadata), *rest)


def read_due(row: Sequence[Any]) -> Due | None:
    return None if row[1] is None else Due(*row)


def due_columns(due: Due | None) -> DueColumns:
    return (None, None, None) if due is None else (due.at_ms, due.program, due.run_id)


def item_columns(item: InboxItem) -> DueColumns:
    """The run that an inbox item asks for. One that may wake a parked run has only a time."""
    return (item.at, None, None) if may_wake(item) else due_columns(due_of(item))


def tags_column(info: SessionInfo) -> str:
    """Usage is recorded under the outermost session's, so the others need none."""
    return "{}" if info.parent else msgspec.json.encode(tags(info.metadata)).decode()


def ticks_columns(ticks: Ticks) -> tuple[str, int, int | None]:
    return msgspec.json.encode(ticks.plan).decode(), ticks.through_ms, ticks.fired_ms


def read_ticks(rows: Iterable[Sequence[Any]]) -> dict[str, Ticks]:
    return {name: Ticks(msgspec.json.decode(plan, type=Plan), *times) for name, plan, *times in rows}


def skipped_labels(claim: Claim) -> list[str]:
    return [label for key, value in claim.skipping for label in labels({key: value})]
