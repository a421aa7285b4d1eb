"""The SQL that lists runs and sums usage, for both databases.

Each model request is a row of `requests`. Every few hundred are also added to `usage_days`, once for each metadata key
and once under the empty key. A sum reads whole days from there, and only the rest from `requests`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from perdure.journal.entries import BACKGROUND_RUN
from perdure.ports.operations import DAY_MS, Purge, Purged, RunInfo, RunQuery, UnknownCall, UsageQuery
from perdure.stores.labels import labels, tag_key, tags
from perdure.stores.sums import COLUMNS, Sum
from perdure.types.time import to_datetime

STEP = "/step:"  # in the id of a session that `session.call` has made
PURGE_BATCH = 50
_PURGE_ENTRIES = 5_000  # a batch ends once it has so many
_NO_GROUP = "CAST(NULL AS text)"
_JOINED_LABELS = 3  # a planner's work grows steeply with the number of joins, so further labels are only checked


class Dialect(NamedTuple):
    """What the two databases write differently. Statements have a ? for each value."""

    schema: str
    tag: str  # the value of the tag whose key is given
    has_tag: str  # takes a key and a value
    is_unsummed: str  # of a request that is not yet in `usage_days`
    unknown_calls: str  # JSON, for the run `r`
    is_step: str  # of the session `s`
    matching: str  # joins the entries of the sessions in `family` that are like a pattern, in any case


class Statement(NamedTuple):
    sql: str
    values: Sequence[Any] = ()


def _all(conditions: Iterable[Statement]) -> Statement:
    parts = list(conditions)
    return Statement(" AND ".join(part.sql for part in parts) or "true", [one for part in parts for one in part.values])


def _given(pairs: Mapping[str, Any]) -> list[Statement]:
    return [Statement(sql, [value]) for sql, value in pairs.items() if value is not None]


def has_labels(dialect: Dialect, session: str, wanted: Sequence[str], joined: int = _JOINED_LABELS) -> Statement:
    table = f"{dialect.schema}labels"
    parts = [Statement(f"{session} IN (SELECT session FROM {table} WHERE label = ?)", [one]) for one in wanted[:joined]]
    if rest := wanted[joined:]:
        marks = ", ".join("?" * len(rest))
        count = f"SELECT count(*) FROM {table} l WHERE l.session = {session} AND label IN ({marks})"
        parts.append(Statement(f"({count}) = {len(rest)}", rest))
    return _all(parts)


def runs(dialect: Dialect, query: RunQuery, joined: int = _JOINED_LABELS) -> Statement:
    schema = dialect.schema
    conditions = _given({"r.status = ?": query.status, "r.agent = ?": query.agent})
    conditions.append(Statement("changed_ms >= ? AND changed_ms < ?", [query.since_ms, query.until_ms]))
    if query.after:
        conditions.append(Statement("(changed_ms, r.n) < (?, ?)", query.after))
    if query.unknown:
        listed = f"r.n IN (SELECT run FROM {schema}unknown_calls) AND (is_outermost OR {dialect.is_step})"
        conditions += [Statement(listed), has_labels(dialect, "top.n", labels(query.metadata), 0)]
    else:
        conditions += [Statement("is_outermost"), has_labels(dialect, "r.session", labels(query.metadata), joined)]
    where = _all(conditions)
    sql = f"""
    SELECT r.n, s.id, run_id, r.agent, r.status, started_ms, changed_ms, error, limit_name, input_tokens, output_tokens,
        cost, unpriced, {dialect.unknown_calls}, top.metadata
    FROM {schema}runs r CROSS JOIN {schema}sessions s CROSS JOIN {schema}sessions top
    WHERE s.n = r.session AND top.n = coalesce(s.root, s.n) AND {where.sql}
    ORDER BY changed_ms DESC, r.n DESC LIMIT ?"""
    return Statement(sql, [*where.values, query.limit])


def read_run(row: Sequence[Any]) -> RunInfo:
    *facts, unknown, metadata = row
    calls = [UnknownCall(*call) for call in msgspec.json.decode(unknown or "[]")]
    return run_info(facts, calls, msgspec.json.decode(metadata))


def run_info(facts: Sequence[Any], unknown: Iterable[UnknownCall], metadata: dict[str, Any]) -> RunInfo:
    n, session_id, run_id, agent, status, started, changed, error, limit, tokens_in, tokens_out, cost, unpriced = facts
    duration = None if status in ("running", "paused", "waiting") else max(changed - started, 0) / 1000
    return RunInfo(
        *(session_id, run_id, agent, status, to_datetime(started), to_datetime(changed), duration, error, limit),
        *(tokens_in, tokens_out, None if unpriced else round(cost, 10)),
        *(tuple(sorted(unknown, key=lambda call: call.seq)), metadata, f"{changed}.{n}"),
    )


def usage(dialect: Dialect, query: UsageQuery) -> Statement:
    """One statement, so that it sees each request once even while they are being summed."""
    wanted, by = tags(query.metadata), query.group_by
    key = None if by is None or by in COLUMNS else tag_key(by)
    first, end = -(-query.since_ms // DAY_MS), query.until_ms // DAY_MS  # the whole days
    if first >= end or len({*wanted, key} - {None}) > 1:
        parts = [_from_requests(dialect, query, query.since_ms, query.until_ms)]
    else:
        filtered, value = next(iter(wanted.items()), (key or "", None))
        days = _given({"key = ?": filtered, "value = ?": value, "day >= ?": first, "day < ?": end})
        parts = [
            _from_requests(dialect, query, query.since_ms, first * DAY_MS),
            _from_requests(dialect, query, end * DAY_MS, query.until_ms),
            _from_requests(dialect, query, first * DAY_MS, end * DAY_MS, only_unsummed=True),
            _from_days(dialect, "value" if key else by or _NO_GROUP, days, is_part_of_total=bool(key and not wanted)),
        ]
        if key and not wanted:
            parts.append(_from_days(dialect, _NO_GROUP, _given({"key = ?": "", "day >= ?": first, "day < ?": end})))
    return Statement(" UNION ALL ".join(part.sql for part in parts), [one for part in parts for one in part.values])


def _from_requests(
    dialect: Dialect, query: UsageQuery, since: int, until: int, only_unsummed: bool = False
) -> Statement:
    by = query.group_by
    if by is None or by in COLUMNS:
        group = Statement(f"at_ms / {DAY_MS}" if by == "day" else by or _NO_GROUP)
    else:
        group = Statement(dialect.tag, [tag_key(by)])
    time = "at_ms + 0" if only_unsummed else "at_ms"  # which keeps its index from being chosen
    conditions = [Statement(f"{time} >= ? AND {time} < ?", [since, until])]
    conditions += [Statement(dialect.is_unsummed)] * only_unsummed
    where = _all([*conditions, *(Statement(dialect.has_tag, pair) for pair in tags(query.metadata).items())])
    sums = "count(*), sum(input_tokens), sum(output_tokens), coalesce(sum(cost), 0), count(*) - count(cost)"
    sql = f"SELECT {group.sql}, {sums}, false FROM {dialect.schema}requests WHERE {where.sql} GROUP BY 1"
    return Statement(sql, [*group.values, *where.values])


def _from_days(dialect: Dialect, group: str, conditions: list[Statement], is_part_of_total: bool = False) -> Statement:
    sums, where = ", ".join(f"sum({name})" for name in Sum._fields), _all(conditions)
    sql = f"SELECT {group}, {sums}, {is_part_of_total} FROM {dialect.schema}usage_days WHERE {where.sql} GROUP BY 1"
    return Statement(sql, where.values)


def read_sums(rows: Iterable[Sequence[Any]]) -> dict[Any, Sum]:
    """What has no value for a key is in the total of all, less the groups that are marked as part of that total."""
    sums: dict[Any, Sum] = defaultdict(Sum)
    for group, requests, tokens_in, tokens_out, cost, unpriced, is_part_of_total in rows:
        found = (int(requests), int(tokens_in), int(tokens_out), cost, int(unpriced))
        sums[group] = sums[group].plus(found)
        if is_part_of_total:
            sums[None] = sums[None].plus(found, -1)
    return sums


def mentions(dialect: Dialect, session_ids: Sequence[str], text: str) -> Statement:
    schema, marks = dialect.schema, ", ".join("?" * len(session_ids)) or "NULL"
    sql = f"""
    WITH top AS (SELECT n, id FROM {schema}sessions WHERE id IN ({marks})), family AS (
        SELECT id AS outermost, id, n FROM top
        UNION ALL SELECT top.id, s.id, s.n FROM top CROSS JOIN {schema}sessions s WHERE s.root = top.n
    )
    SELECT outermost, id, seq FROM family CROSS JOIN {dialect.matching}"""
    return Statement(sql, [*session_ids, "%" + re.sub("([%_!])", r"!\1", text) + "%"])


_GOES_ON = f"status IN ('paused', 'waiting') OR due_run = '{BACKGROUND_RUN}'"  # of a session's descendant


def idle_sessions(dialect: Dialect, purge: Purge) -> Statement:
    """The condition, on the session `s`, for all of a purge but the leases."""
    schema, before = dialect.schema, purge.before_ms
    is_parked, is_steering = ("false", "false") if purge.unfinished else (_GOES_ON, "true")
    sql = f"""parent IS NULL AND n > ? AND updated_ms < ? AND ({purge.unfinished} OR due_program IS NULL)
    AND NOT EXISTS (SELECT 1 FROM {schema}sessions WHERE root = s.n AND (updated_ms >= ? OR {is_parked}))
    AND NOT EXISTS (
        SELECT 1 FROM {schema}inbox
        WHERE session = s.n AND (due_program IS NULL AND due_ms >= ? OR {is_steering} AND type = 'steered')
    )"""
    own = Statement(sql, [purge.after, before, before, before])
    return _all([own, has_labels(dialect, "s.n", labels(purge.metadata), 0)])


def purge_batch(rows: Iterable[Sequence[Any]]) -> list[tuple[int, str]]:
    """From the numbers, ids and lengths of idle sessions, as many as can be deleted without keeping others waiting."""
    batch, entries = [], 0
    for n, session_id, head in rows:
        batch.append((n, session_id))
        if len(batch) == PURGE_BATCH or (entries := entries + head) >= _PURGE_ENTRIES:
            break
    return batch


def purged(purge: Purge, batch: list[tuple[int, str]]) -> Purged:
    return Purged([session_id for _, session_id in batch], batch[-1][0] if batch else purge.after)
