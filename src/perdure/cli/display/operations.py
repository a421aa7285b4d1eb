"""What `perdure runs`, `usage` and `purge` print."""

from collections.abc import Sequence

import msgspec

from perdure import QueueInfo, RunInfo, UsageRow
from perdure.cli.display import figures
from perdure.cli.display.tables import STATUS_STYLES, show_table
from perdure.cli.hints import Hints
from perdure.cli.streams import out, tell, write_json
from perdure.types.terminal import printable
from perdure.types.time import time_ms


def show_runs(runs: Sequence[RunInfo], store: str | None, *, has_more: bool, as_json: bool) -> None:
    if as_json:
        for run in runs:
            write_json(msgspec.to_builtins(run))
    elif runs:
        heads = ("SESSION", "STATUS", "WHEN", "TOOK", "TOKENS", "COST", "AGENT", "PROBLEM")
        show_table(heads, [_run_cells(run) for run in runs])
        if unsettled := next((run for run in runs if run.unknown), None):
            tell(f"\n{Hints(unsettled.session_id, store).to_settle(unsettled.unknown[0].id)}")
    else:
        tell("No run matches.")
    if has_more:
        tell(f"These are the latest {len(runs)}. `--limit 0` lists them all.")


def show_unserved(queues: Sequence[QueueInfo]) -> None:
    for queue in queues:
        if not queue.workers:
            held_up = _sessions(queue.due)
            tell(f"No worker has {queue.agent!r}, which holds up {held_up}. Start one with `perdure worker`.")


def _sessions(count: int) -> str:
    return f"{count:,} session{'s' * (count != 1)}"


def _run_cells(run: RunInfo) -> list[tuple[str, str]]:
    unknown = ", ".join(f"{call.name} ({call.id})" for call in run.unknown)
    problems = [unknown and f"outcome unknown: {unknown}", (run.error or "").partition("\n")[0]]
    return [
        (run.session_id, ""),
        (run.status, STATUS_STYLES.get(run.status, "")),
        (figures.ago(time_ms("changed_at", run.changed_at)), "dim"),
        ("" if run.duration is None else _took(run.duration), "dim"),
        (figures.tokens(run.input_tokens + run.output_tokens), "dim"),
        ("unknown" if run.cost is None else figures.dollars(run.cost), "dim"),
        (run.agent, ""),
        ("; ".join(filter(None, problems)), "yellow" if unknown else "red"),
    ]


def _took(seconds: float) -> str:
    units = (("d", 86_400), ("h", 3_600))
    return next((f"{seconds / size:.1f} {unit}" for unit, size in units if seconds >= size), figures.duration(seconds))


def show_usage(rows: Sequence[UsageRow], group_by: str | None, *, as_json: bool) -> None:
    if as_json:
        for row in rows:
            write_json(msgspec.to_builtins(row))
    elif any(row.requests for row in rows):
        heads = ((group_by or "").upper(), "REQUESTS", "INPUT", "OUTPUT", "COST")
        cells = [[(cell, "") for cell in _usage_cells(row)] for row in rows]
        first = 0 if group_by else 1
        show_table(heads[first:], [row[first:] for row in cells])
    else:
        tell("Nothing has been spent that matches.")


def _usage_cells(row: UsageRow) -> tuple[str, ...]:
    cost = figures.dollars(row.known_cost)
    if row.cost is None:
        cost = f"unknown, and at least {cost}" if row.known_cost else "unknown"
    group = "(none)" if row.group is None else str(row.group)
    return group, f"{row.requests:,}", f"{row.input_tokens:,}", f"{row.output_tokens:,}", cost


def show_purged(session_ids: Sequence[str], *, dry_run: bool) -> None:
    count = _sessions(len(session_ids))
    for session_id in session_ids if dry_run else ():
        out.write(f"{printable(session_id)}\n")
    tell(f"This would delete {count}." if dry_run else f"Deleted {count}.")
