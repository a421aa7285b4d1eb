"""What a migration works out from the journals of an older store."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress

from perdure.journal import codec
from perdure.journal.apply import fold
from perdure.journal.due import Due, Inbox, due_of, next_due
from perdure.journal.entries import Entry, InboxItem
from perdure.ports.store import SessionInfo
from perdure.stores.activity import RunChange, changes_since_creation
from perdure.types.errors import StoreError
from perdure.types.text import now_ms

_logger = logging.getLogger("perdure")


def readable_items(rows: Iterable[tuple[str, str]]) -> dict[str, InboxItem]:
    """The inbox, from its keys and bodies. Whoever opens the session is told of an item that cannot be read."""
    items = {}
    for key, body in rows:
        with suppress(StoreError):
            items[key] = codec.decode(body)
    return items


def work_out(
    info: SessionInfo, bodies: Iterable[str], inbox: Mapping[str, InboxItem]
) -> tuple[Due | None, list[RunChange]]:
    """A session's due and its runs, as far as its journal can be read."""
    entries: list[Entry] = []
    with suppress(StoreError, UnicodeError):
        entries.extend(map(codec.decode, bodies))
    return _due(info, entries, inbox), changes_since_creation(info, entries)


def _due(info: SessionInfo, entries: list[Entry], inbox: Mapping[str, InboxItem]) -> Due | None:
    """A session that cannot be read is due if it seems to be, so that whoever takes it up is told of the damage."""
    is_active = info.status in ("running", "paused")
    if len(entries) == info.entries:
        with suppress(LookupError, ValueError):
            return next_due(fold(entries), Inbox(inbox), now_ms()) if is_active or inbox else None
    _logger.warning("Session %r cannot be read, and is carried into the new format as it is", info.id)
    if is_active:
        return Due(info.updated_ms if info.status == "running" else None, info.agent, "")
    return next(filter(None, map(due_of, inbox.values())), None)
