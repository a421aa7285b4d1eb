"""The calls of the functions in functions.sql. One that carries a request id takes effect once, however often sent."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from psycopg import Rollback

from perdure.journal import codec
from perdure.journal.entries import Entry, InboxItem, RunStarted, key_of
from perdure.ports.store import Commit, Lease, NewSession, room_for
from perdure.stores.labels import labels
from perdure.stores.postgres.database import Connection, rows
from perdure.types.text import now_ms

T = TypeVar("T")


class Call(NamedTuple):
    sql: str
    values: Sequence[Any]


def _call(function: str, *values: Any) -> Call:
    return Call(f"SELECT perdure.{function}({', '.join(['%b'] * len(values))})", values)


def _request() -> str:
    return f"{now_ms():x}{os.urandom(8).hex()}"  # ascending, so the index of receipts grows at one end


def _array(items: Iterable[T]) -> list[T] | None:
    """An empty list has no type to send."""
    return list(items) or None


def _bodies(items: Iterable[Entry | InboxItem], media: dict[str, bytes]) -> list[str] | None:
    return _array(codec.encode(item, media).decode() for item in items)


def _agent_of(item: Entry | InboxItem) -> str | None:
    return item.agent if type(item) is RunStarted else None


def _journal(entries: Sequence[Entry], media: dict[str, bytes]) -> tuple[Any, ...]:
    keys = [key_of(entry) for entry in entries]
    run_agent = next(filter(None, map(_agent_of, reversed(entries))), None)
    return run_agent, keys if any(keys) else None, _bodies(entries, media)


def _files(media: dict[str, bytes]) -> tuple[Any, ...]:
    return _array(media), _array(media.values())


def create(new: NewSession) -> Call:
    info, items, media = new.info, new.inbox.values(), dict[str, bytes]()
    agents = [_agent_of(item) for item in items]
    return _call(
        "create_session",
        _request(),
        *(info.id, info.agent, info.status, codec.to_json(info.metadata).decode(), info.parent),
        *(min(info.total_tokens, 2**63 - 1), info.created_ms, info.updated_ms, _array(labels(info.metadata))),
        *_journal(new.entries, media),
        *(_array(new.inbox), _array(item.event_type for item in items), agents if any(agents) else None),
        _bodies(items, media),
        *_files(media),
    )


def set_metadata(session_id: str, metadata: dict[str, Any]) -> Call:
    return _call("set_metadata", session_id, codec.to_json(metadata).decode(), _array(labels(metadata)))


def delete(session_id: str) -> Call:
    return _call("delete_session", _request(), session_id)


def post(session_id: str, key: str, item: InboxItem) -> Call:
    media: dict[str, bytes] = {}
    row = (key, item.event_type, _agent_of(item), codec.encode(item, media).decode())
    return _call("post", _request(), session_id, *row, room_for(item), *_files(media))


def withdraw(session_id: str, key: str) -> Call:
    return _call("withdraw", _request(), session_id, key)


def append(lease: Lease, commit: Commit) -> Call:
    media: dict[str, bytes] = {}
    return _call(
        "append",
        _request(),
        *(lease.session_id, lease.epoch, commit.head, _array(commit.taken)),
        *(commit.status, min(commit.total_tokens, 2**63 - 1), now_ms(), commit.snapshot),
        *_journal(commit.entries, media),
        *_files(media),
    )


async def one(db: Connection, call: Call) -> Any:
    return (await rows(db, *call))[0][0]


async def all_or_none(db: Connection, calls: Sequence[Call]) -> bool:
    if len(calls) == 1:
        return bool(await one(db, calls[0]))
    async with db.transaction():
        for call in calls:
            if not await one(db, call):
                raise Rollback
        return True
    return False
