"""The limits on a session's metadata, and on filters by it. What is already stored is not held to them."""

from typing import Any

import msgspec

from perdure.types.errors import ConfigError
from perdure.types.wire import json_object

MAX_METADATA_KEYS = 1_000
MAX_FILTER_KEYS = 100
MAX_METADATA_BYTES = 1_000_000


def checked_metadata(value: Any, what: str = "metadata") -> dict[str, Any]:
    return _checked(value, what, MAX_METADATA_KEYS, "Keep data elsewhere, and only its id here")


def checked_filter(value: Any) -> dict[str, Any]:
    return _checked({} if value is None else value, "metadata", MAX_FILTER_KEYS, "Filter by less")


def _checked(value: Any, what: str, most_keys: int, remedy: str) -> dict[str, Any]:
    """The size is measured first, since that is many times quicker than checking each value."""
    if isinstance(value, dict) and len(value) > most_keys:
        raise ConfigError(f"{what} has {len(value):,} keys, and may have {most_keys:,}. {remedy}.")
    try:
        size = len(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError, OverflowError):  # json_object says what is wrong, or mends it
        size = len(msgspec.json.encode(json_object(value, what)))
    if size > MAX_METADATA_BYTES:
        raise ConfigError(f"{what} takes {size:,} bytes as JSON, and may take {MAX_METADATA_BYTES:,}. {remedy}.")
    return json_object(value, what)
