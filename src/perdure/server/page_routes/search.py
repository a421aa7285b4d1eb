"""Finding a phrase in every session that a caller sees.

The store narrows a batch of sessions down to the entries whose JSON has a part of the phrase, and those are then read.
Batches are small, so live runs get the store in between, and an answer comes within a second with where to go on.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query
from pydantic import BaseModel

from perdure.engine.core.log import PAGE
from perdure.journal.codec import to_json
from perdure.journal.entries import Entry, InstructionsChanged, SessionStatus
from perdure.ports.operations import Mention
from perdure.ports.store import SessionInfo, Store
from perdure.server.access import Checked
from perdure.server.describe import summary_of
from perdure.server.schemas import SessionSummary
from perdure.types.errors import NotFoundError

router = APIRouter()
SECONDS = 0.5
_SESSIONS, _ENTRIES = 500, 5_000  # in one batch
_BEFORE, _AFTER = 24, 80  # characters around a match
_WRITTEN = frozenset({"text", "content", "uncut", "name", "arguments", "answer", "error", "reason", "value", "result"})


class Match(BaseModel):
    session: str  # perhaps a sub-agent's
    seq: int
    around: tuple[str, str, str]


class Hit(SessionSummary):
    match: Match | None  # None if the phrase is in its id, agent or metadata


class Hits(BaseModel):
    sessions: list[Hit] = []
    next: str | None = None  # the last session that was looked at, if there are more


@router.get("/search")
async def search(
    access: Checked,
    text: Annotated[str, Query(min_length=1, max_length=200)],
    status: SessionStatus | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Hits:
    phrase, store = re.compile(re.escape(text), re.IGNORECASE), access.service.store
    hits, deadline = Hits(next=after), time.monotonic() + SECONDS
    while page := await access.page(status, None, {}, None, hits.next, _SESSIONS):
        for batch in _batches(page):
            found = sorted(await store.mentions([info.id for info in batch], _literal_part(text)))
            mentions = {id: list(group) for id, group in groupby(found, lambda one: one.outermost)}
            for info in batch:
                with suppress(NotFoundError):  # deleted a moment ago
                    match = await _first_match(store, mentions.get(info.id, ()), phrase)
                    if match or any(map(phrase.search, (info.id, info.agent, to_json(info.metadata).decode()))):
                        hits.sessions.append(Hit(**dict(await summary_of(access.service, info)), match=match))
                    hits.next = info.id
                if len(hits.sessions) == limit:
                    return hits
            if time.monotonic() > deadline:
                return hits
    return Hits(sessions=hits.sessions)


def _batches(page: list[SessionInfo]) -> Iterator[list[SessionInfo]]:
    batch, entries = [], 0
    for info in page:
        batch.append(info)
        if (entries := entries + info.entries) >= _ENTRIES or info is page[-1]:
            yield batch
            batch, entries = [], 0


def _literal_part(text: str) -> str:
    """The longest stretch that stored JSON has as it is, but for the case of ASCII letters."""
    kept = (one if one.isprintable() and (one.isascii() or one.lower() == one.upper()) else '"' for one in text)
    return max(re.split(r'["\\]', "".join(kept)), key=len)


async def _first_match(store: Store, mentions: Sequence[Mention], phrase: re.Pattern[str]) -> Match | None:
    for session_id, group in groupby(mentions, lambda one: one.session_id):
        seqs = [one.seq for one in group]
        for start in range(0, len(seqs), PAGE):
            page = seqs[start : start + PAGE]
            for seq, entry in zip(page, await store.read(session_id, page), strict=False):
                if around := _around(entry, phrase):
                    return Match(session=session_id, seq=seq, around=around)
    return None


def _around(entry: Entry, phrase: re.Pattern[str]) -> tuple[str, str, str] | None:
    if type(entry) is InstructionsChanged:  # every session of the agent has them
        return None
    for words in _words_in(msgspec.to_builtins(entry, builtin_types=(bytes,))):
        if found := phrase.search(words):
            start, end = found.span()
            before = "…" * (start > _BEFORE) + words[max(0, start - _BEFORE) : start]
            return before, found[0], words[end : end + _AFTER]
    return None


def _words_in(value: Any) -> Iterator[str]:
    """What people, models and tools have written in an entry, without the names of its fields."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if key in _WRITTEN:
                yield inner if isinstance(inner, str) else to_json(inner).decode()
            elif key not in ("native", "schema"):
                yield from _words_in(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _words_in(inner)
