"""The SQL that records runs and usage, inside the transaction of the entries that they come from."""

import zlib
from collections.abc import Sequence
from sqlite3 import Connection

from msgspec.structs import astuple

from perdure.ports.operations import DAY_MS
from perdure.stores.activity import Request, RunChange

SUMMED_TOGETHER = 256  # no request is ever deleted, so those up to the last multiple of this are in `usage_days`
ROOT_OF = "(SELECT coalesce(root, n) FROM sessions parents WHERE parents.id = ?)"  # takes the id of a parent

_LATEST = """
SELECT r.n, run_id, coalesce(r.agent, s.agent), s.parent IS NULL, top.tags
FROM sessions s JOIN sessions top ON top.n = coalesce(s.root, s.n)
LEFT JOIN runs r ON r.n = (SELECT max(n) FROM runs WHERE session = s.n) WHERE s.n = ?
"""
_ADD_SPENT = """input_tokens = input_tokens + ?, output_tokens = output_tokens + ?, cost = cost + ?,
    unpriced = unpriced + ?"""
_SET_STATUS = "agent = ?, status = ?, changed_ms = ?, error = ?, limit_name = ?"
_SUM = f"""
INSERT INTO usage_days
SELECT tag.key, tag.value, at_ms / {DAY_MS}, agent, model, count(*), sum(input_tokens), sum(output_tokens), total(cost),
    count(*) - count(cost)
FROM requests, json_each(json_patch(tags, '{{"": ""}}')) tag WHERE n > ? GROUP BY 1, 2, 3, 4, 5
ON CONFLICT (key, value, day, agent, model) DO UPDATE SET requests = requests + excluded.requests,
    input_tokens = input_tokens + excluded.input_tokens, output_tokens = output_tokens + excluded.output_tokens,
    cost = cost + excluded.cost, unpriced = unpriced + excluded.unpriced
"""


def record(db: Connection, session: int, changes: Sequence[RunChange], is_imported: bool = False) -> None:
    if not changes:
        return
    run, run_id, agent, is_outermost, tags = db.execute(_LATEST, (session,)).fetchone()
    for change in changes:
        agent = change.agent or agent
        spent = (change.input_tokens, change.output_tokens, change.cost, change.unpriced)
        outcome = (change.changed_ms, change.error, change.limit)
        if change.run_id not in (None, run_id):
            run_id = change.run_id
            row = (session, run_id, is_outermost, agent, change.status, change.started_ms, *outcome, *spent)
            run = db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
        elif change.status:
            values = (*spent, agent, change.status, *outcome, run)
            db.execute(f"UPDATE runs SET {_ADD_SPENT}, {_SET_STATUS} WHERE n = ?", values)
        else:
            db.execute(f"UPDATE runs SET {_ADD_SPENT}, agent = ? WHERE n = ?", (*spent, agent, run))
        for call in change.unknown if run else ():
            db.execute("REPLACE INTO unknown_calls VALUES (?, ?, ?, ?, ?)", (session, *astuple(call), run))
        for call_id in change.settled:
            db.execute("DELETE FROM unknown_calls WHERE session = ? AND call_id = ?", (session, call_id))
        for request in change.requests:
            request.digest ^= zlib.crc32((run_id or "").encode())
            if not (is_imported and _is_counted(db, request)):
                _count(db, request, agent, tags)


def _is_counted(db: Connection, request: Request) -> bool:
    sql = "SELECT 1 FROM requests WHERE at_ms = ? AND digest = ?"
    return db.execute(sql, (request.at_ms, request.digest)).fetchone() is not None


def _count(db: Connection, request: Request, agent: str, tags: str) -> None:
    row = (*astuple(request), agent, tags)
    n = db.execute("INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
    if n and n % SUMMED_TOGETHER == 0:
        db.execute(_SUM, (n - SUMMED_TOGETHER,))
