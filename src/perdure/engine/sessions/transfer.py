"""Forking a session, and moving one with its descendants as JSON Lines.

An export's last line counts the others, so a cut-off file is refused.
"""

import base64
import codecs
import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.engine.core.abandon import abandoned_result
from perdure.engine.core.log import Log, entries_of
from perdure.engine.sessions.host import new_session
from perdure.journal import codec
from perdure.journal.apply import fold
from perdure.journal.background import cut_off
from perdure.journal.entries import FORMAT, Entry, InboxItem, Interrupt, RunEnded, WaitEnded, key_of
from perdure.journal.fork import through_turn
from perdure.ports.store import NewSession, Query, SessionInfo, Store, no_such_session
from perdure.types.errors import ConfigError, DecodeError, SessionError, StoreError
from perdure.types.text import require_name
from perdure.types.wire import require_json


class _Line(Struct, omit_defaults=True):
    """One of these fields, or `inbox` with `entry`. Entries belong to the `session` above them."""

    perdure_export: int | None = None  # the format
    session: SessionInfo | None = None
    inbox: str | None = None
    entry: Raw = Raw()
    media: str | None = None  # base64; entries refer to it by its SHA-256
    lines: int | None = None


async def fork_entries(log: Log, turn: int | None) -> list[Entry]:
    """What a fork starts with. No call stays open, or both sessions would run it."""
    kept = through_turn([entry async for _, entry in entries_of(log.store, log.session_id, 1, log.stored)], turn)
    state = fold(kept)
    if (run := state.active_run) and run.is_workflow:
        raise SessionError(
            f"The workflow in session {log.session_id!r} is under way, and a fork would take its steps a second "
            "time. Wait for its end, or interrupt it."
        )
    kept += [WaitEnded(wait_id, "cancelled") for wait_id in state.waits]
    kept += [
        await abandoned_result(log, call, "the session was forked", only_reads=True) for call in state.calls.values()
    ]
    kept += [cut_off(call.start, "the session was forked") for call in state.background.values()]
    return [*kept, RunEnded(run.id, "interrupted", cause="fork")] if run else kept


async def export(store: Store, session_id: str) -> str:
    if (root := await store.info(session_id)) is None:
        raise no_such_session(session_id)
    lines, family = [_Line(perdure_export=FORMAT)], [root]
    media: dict[str, bytes] = {}
    for info in family:
        tail = await store.tail(info.id, 0)
        lines.append(_Line(session=info))
        lines += [_Line(entry=Raw(codec.encode(entry, media))) for entry in tail.entries]
        lines += [_Line(entry=Raw(line)) for line in (tail.staged or "").encode().splitlines()]  # of a crashed step
        lines += [_Line(inbox=key, entry=Raw(codec.encode(item, media))) for key, item in tail.inbox.items()]
        family += reversed(await store.sessions(Query(parent=info.id, limit=2**31 - 1)))
    lines += [_Line(media=base64.b64encode(data).decode()) for data in media.values()]
    lines.append(_Line(lines=len(lines)))
    return msgspec.json.Encoder().encode_lines(lines).decode()


def parse_export(data: str | bytes, new_id: str | None) -> list[NewSession]:
    """The sessions in an export, the root first, checked as a store would need them."""
    lines = dict(_lines(data))
    media = {}
    for number, line in lines.items():
        if line.media is not None:
            try:
                content = base64.b64decode(line.media, validate=True)
            except ValueError:
                raise DecodeError(f"line {number}", "its media are not base64") from None
            media[hashlib.sha256(content).hexdigest()] = content

    found: list[tuple[SessionInfo, list[Entry], dict[str, InboxItem]]] = []
    for number, line in lines.items():
        if line.session is not None:
            found.append((line.session, [], {}))
        elif line.entry:
            item = _item(number, line, media)
            if not found:
                raise DecodeError(f"line {number}", "an entry comes before its session")
            if line.inbox is None:
                found[-1][1].append(item)
            else:
                found[-1][2][line.inbox] = item
    if not found:
        raise DecodeError("export", "it holds no session")
    names: dict[str | None, str] = {}
    return [_checked(_renamed(info, new_id, names), entries, inbox) for info, entries, inbox in found]


def _lines(data: str | bytes) -> Iterator[tuple[int, _Line]]:
    if isinstance(data, bytes):
        data = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8", "surrogateescape"
        )
    count, line = 0, _Line()
    for number, text in enumerate(data.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise DecodeError(f"line {number}", f"not a line of a perdure export ({error})") from None
        if not count and line.perdure_export is None:
            raise DecodeError(f"line {number}", "this is not a perdure export; make one with `perdure export`")
        if (line.perdure_export or 0) > FORMAT:
            raise DecodeError(f"line {number}", f"the format {line.perdure_export} is newer than this perdure; upgrade")
        count += 1
        yield number, line
    if line.lines != count - 1:
        raise DecodeError("export", "it is empty or cut off, or lines have been added or lost; export it again")


def _item(number: int, line: _Line, media: dict[str, bytes]) -> Any:
    try:
        item = codec.decode(bytes(line.entry).decode(), media.__getitem__)
    except StoreError as error:
        raise DecodeError(f"line {number}", f"not an entry ({error.__context__})") from None
    except KeyError:
        raise DecodeError(f"line {number}", "the media that it refers to are missing or damaged") from None
    if isinstance(item, Interrupt) if line.inbox is None else not isinstance(item, InboxItem):
        raise DecodeError(f"line {number}", f"a {item.event_type} does not belong here")
    return item


def _renamed(info: SessionInfo, new_id: str | None, names: dict[str | None, str]) -> SessionInfo:
    """A descendant's id starts with its parent's, which is how the parent finds it."""
    if not names:
        names[info.id] = info.id if new_id is None else new_id
        return replace(info, id=names[info.id], parent=None)
    if info.id in names or info.parent not in names or not info.id.startswith(f"{info.parent}/"):
        raise DecodeError(f"session {info.id!r}", "it is not a descendant of the first session")
    names[info.id] = names[info.parent] + info.id.removeprefix(info.parent or "")
    return replace(info, id=names[info.id], parent=names[info.parent])


def _checked(info: SessionInfo, entries: list[Entry], inbox: dict[str, InboxItem]) -> NewSession:
    keys = [*filter(None, map(key_of, entries))]
    late = {
        key for key in keys if key in inbox and key.startswith(("wait:", "decision:"))
    }  # for a step that was dropped
    keys += (inbox := {key: item for key, item in inbox.items() if key not in late})
    try:
        for name in (info.id, info.agent, *keys):
            require_name(name, "An id or a key", 4_000)
        require_json(info.metadata, "Its metadata")
        if len(set(keys)) < len(keys):
            raise ConfigError("a run or a decision appears twice")
        if not all(0 <= number < 2**63 for number in (info.created_ms, info.updated_ms)):
            raise ConfigError("its times are out of range")
        return new_session(replace(info, status="new", entries=0, total_tokens=0), entries, inbox)
    except (LookupError, ValueError) as error:
        problem = str(error) if isinstance(error, ConfigError) else "its entries contradict each other"
        raise DecodeError(f"session {info.id!r}", problem) from None
