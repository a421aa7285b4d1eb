"""The calls of the functions in functions/. One that carries a request id takes effect once, however often sent."""

import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from psycopg import Rollback

from perdure.journal import codec
from perdure.journal.due import Due
from perdure.journal.entries import FORMAT, Entry, InboxItem, key_of
from perdure.ports.scheduling import Ticks
from perdure.ports.store import Claim, Claimed, Commit, Lease, NewSession, Reservation, room_for
from perdure.stores.activity import RunChange, changes_in, changes_since_creation
from perdure.stores.columns import (
    DUE,
    INFO,
    due_columns,
    item_columns,
    read_info,
    skipped_labels,
    tags_column,
    ticks_columns,
)
from perdure.stores.holds import Hold, ended_runs
from perdure.stores.labels import labels, tags
from perdure.stores.postgres.connection import Connection, rows, transaction
from perdure.types.text import now_ms

T = TypeVar("T")


class Owner(NamedTuple):
    """A process, whose holds all last for a term after it has last been heard from."""

    name: str
    term: timedelta


class Call(NamedTuple):
    sql: str
    values: Sequence[Any]


def _call(function: str, *values: Any) -> Call:
    return Call(f"SELECT perdure.{function}({FORMAT}{', %b' * len(values)})", values)


def _request() -> str:
    return f"{now_ms():x}{os.urandom(8).hex()}"  # ascending, so the index of receipts grows at one end


def _array(items: Iterable[T]) -> list[T] | None:
    """A list with no value in it has no type to send. `unnest` fills a missing column with nulls."""
    values = list(items)
    return values if any(value is not None for value in values) else None


def _bodies(items: Iterable[Entry | InboxItem], media: dict[str, bytes]) -> list[str] | None:
    return _array(codec.encode(item, media).decode() for item in items)


def _journal(entries: Sequence[Entry], media: dict[str, bytes]) -> tuple[Any, ...]:
    return _array(map(key_of, entries)), _bodies(entries, media)


def _changes(changes: list[RunChange]) -> str | None:
    return codec.to_json(changes).decode() if changes else None


def _files(media: dict[str, bytes]) -> tuple[Any, ...]:
    return _array(media), _array(media.values())


def create(new: NewSession) -> Call:
    info, items, media = new.info, new.inbox.values(), dict[str, bytes]()
    asked = [item_columns(item) for item in items]
    return _call(
        "create_session",
        _request(),
        *(info.id, info.agent, info.status, codec.to_json(info.metadata).decode(), info.parent, info.forked_from),
        *(min(info.total_tokens, 2**63 - 1), info.created_ms, info.updated_ms, _array(labels(info.metadata))),
        *(tags_column(info), _changes(changes_since_creation(info, new.entries)), *due_columns(new.due)),
        *_journal(new.entries, media),
        *(_array(new.inbox), _array(item.event_type for item in items), _bodies(items, media)),
        *(_array(row[column] for row in asked) for column in range(3)),
        *_files(media),
    )


def set_metadata(session_id: str, metadata: dict[str, Any]) -> Call:
    texts = (codec.to_json(value).decode() for value in (metadata, tags(metadata)))
    return _call("set_metadata", session_id, *texts, _array(labels(metadata)))


def delete(session_ids: list[str]) -> Call:
    return _call("delete_sessions", _request(), session_ids)


def post(session_id: str, key: str, item: InboxItem, reservation: Reservation | None, owner: Owner) -> Call:
    media: dict[str, bytes] = {}
    row = (key, item.event_type, codec.encode(item, media).decode(), *item_columns(item))
    reserved = (reservation.run_id, reservation.token) if reservation else (None, None)
    return _call("post", _request(), session_id, *row, room_for(item), *reserved, *owner, *_files(media))


def withdraw(session_id: str, key: str) -> Call:
    return _call("withdraw", _request(), session_id, key)


def save_staged(lease: Lease, head: int, staged: str) -> Call:
    return _call("save_staged", lease.session_id, lease.epoch, head, staged)


def append(lease: Lease, commit: Commit) -> Call:
    media: dict[str, bytes] = {}
    return _call(
        "append",
        _request(),
        *(lease.session_id, lease.epoch, commit.head, _array(commit.taken)),
        *(commit.status, min(commit.total_tokens, 2**63 - 1), now_ms(), commit.snapshot),
        *(*due_columns(commit.due), commit.inbox_version, _array(ended_runs(commit.entries))),
        _changes(changes_in(lease.session_id, commit.entries, commit.head)),
        *_journal(commit.entries, media),
        *_files(media),
    )


def acquire(hold: Hold, owner: Owner) -> Call:
    return _call("acquire", hold.session_id, hold.token, owner.term)


def reserve(reservation: Reservation, owner: Owner) -> Call:
    return _call("reserve", reservation.session_id, reservation.run_id, reservation.token, *owner)


def offer(token: str, programs: Sequence[str], owner: Owner) -> Call:
    return _call("offer", token, list(programs), *owner)


def renew(owner: Owner) -> Call:
    return _call("renew", *owner)


def end(hold: Hold, was_let_go: bool) -> Call:
    return _call("end_hold", *hold, was_let_go)


def postpone(session_id: str, until_ms: int) -> Call:
    return _call("postpone", session_id, until_ms)


def tick(schedule: str, before_ms: int | None, after: Ticks) -> Call:
    return _call("tick", _request(), schedule, before_ms, *ticks_columns(after))


async def claim(db: Connection, claim: Claim) -> Claimed:
    programs = _array(set(claim.programs))
    sql = f"""
    SELECT next_ms, {DUE}, {INFO} FROM perdure.next_due_ms(%b, %b) AS next_ms
    LEFT JOIN perdure.claim({FORMAT}, %b, %b, %b, %b, %b, %b) ON true ORDER BY due_ms, n"""
    times = (claim.from_ms, claim.now_ms, claim.until_ms)
    asked = (programs, *times, min(claim.limit, 2**31 - 1), _array(skipped_labels(claim)))
    found = await rows(db, sql, (programs, claim.now_ms, *asked))
    return Claimed([(read_info(row[4:]), Due(*row[1:4])) for row in found if row[4] is not None], found[0][0])


async def one(db: Connection, call: Call) -> Any:
    return (await rows(db, *call))[0][0]


async def all_or_none(db: Connection, calls: Sequence[Call]) -> bool:
    async with transaction(db):
        for call in calls:
            if not await one(db, call):
                raise Rollback
        return True
    return False
