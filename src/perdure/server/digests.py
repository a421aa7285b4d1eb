"""A session's title and cost, which only its journal can tell. Each entry is read once."""

from collections import OrderedDict
from typing import Any

from msgspec import Struct

from perdure.engine.core.background import start_in
from perdure.engine.core.log import entries_of
from perdure.journal.entries import RunStarted, usage_of
from perdure.journal.transcript import parse_arguments
from perdure.ports.store import SessionInfo, Store
from perdure.types.jsonable import compact_json
from perdure.types.pricing import cost_of

_KEPT = 10_000
_TITLE_LENGTH = 120


class Digest(Struct, frozen=True):
    entries: int = 0
    title: str = ""  # the start of its first prompt
    cost: float | None = 0.0


class Digests:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: OrderedDict[tuple[str, int], Digest] = OrderedDict()

    async def of(self, info: SessionInfo) -> Digest:
        key = (info.id, info.created_ms)
        digest = self._known.get(key) or Digest()
        if digest.entries < info.entries and (digest.cost is not None or not digest.title):
            digest = await self._read_on(info, digest)
        self._known[key] = digest
        self._known.move_to_end(key)
        if len(self._known) > _KEPT:
            self._known.popitem(last=False)
        return digest

    async def _read_on(self, info: SessionInfo, known: Digest) -> Digest:
        title, cost = known.title, known.cost
        async for _, entry in entries_of(self._store, info.id, known.entries + 1, info.entries):
            if not title and type(entry) is RunStarted:
                title = title_of(entry)
            if cost is not None and (usage := usage_of(entry)):
                cost = None if (more := cost_of(usage)) is None else cost + more
            if title and cost is None:  # nothing that follows can change either
                break
        return Digest(info.entries, title, cost)


def title_of(run: RunStarted) -> str:
    """The start of its prompt, or the name of a workflow or a background call with its arguments."""
    text = run.message.text
    if run.is_background:
        start = start_in(run.message)
        text = _named(start.name, start.arguments)
    elif run.is_workflow:
        text = _named(run.agent, parse_arguments(text))
    return " ".join(text.split(maxsplit=_TITLE_LENGTH))[:_TITLE_LENGTH]


def _named(name: str, arguments: dict[str, Any]) -> str:
    values = [one for one in arguments.values() if one and one is not True]
    return " · ".join([name, *(one if isinstance(one, str) else compact_json(one) for one in values)])
