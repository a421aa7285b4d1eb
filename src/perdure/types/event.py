"""The envelope of every event."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from perdure.types.text import now_ms


class AgentEvent(Struct, frozen=True):
    """Something that happened. For a built-in type, `data` is one of the payloads in `perdure.events`."""

    event_type: str
    data: Any = None
    timestamp_ms: int = field(default_factory=now_ms)
    source: str | None = None
    seq: int | None = None  # its place in the journal; None for a live event

    def with_source(self, source: str) -> AgentEvent:
        return replace(self, source=source)
