"""Making outside text safe to encode and store."""

import os
import re
import time
from collections.abc import Iterable
from typing import Any

from perdure.types.errors import ConfigError

# A pattern that most runs never need is left for `re` to compile, since that is much of the time of an import.
_NOT_IN_A_NAME = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]"
_UNSTORABLE = "[\0\ud800-\udfff]"


def is_plain(text: str) -> bool:
    """A quick test, which most text passes, that there is nothing to clean."""
    return text.isascii() and "\0" not in text


def clean(text: str) -> str:
    """Replace NUL and lone surrogates, which JSON encoders and databases refuse, with U+FFFD."""
    if is_plain(text) or not re.search(_UNSTORABLE, text):
        return text
    # The round trip joins surrogates that do form a pair.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "\ufffd")


def clean_json(value: Any) -> Any:
    """`clean` every string inside a JSON value."""
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, dict):
        return {clean_json(key): clean_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [clean_json(item) for item in value]
    return value


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def new_id(prefix: str = "") -> str:
    """Random, and longer with a prefix, since such an id may be handed to other systems as an idempotency key."""
    return f"{prefix}_{os.urandom(12).hex()}" if prefix else os.urandom(8).hex()


def require_name(value: object, what: str, longest: int = 256) -> str:
    """An id or a key, which is refused and not cleaned, since two that differ must stay apart."""
    if not isinstance(value, str):
        raise ConfigError(f"{what} must be a string, not {type(value).__name__}")
    if not 0 < len(value) <= longest or (not value.isprintable() and re.search(_NOT_IN_A_NAME, value)):
        raise ConfigError(f"{what} must be 1 to {longest} characters with no control characters, not {value[:80]!r}")
    return value


def id_or_new(id: str | None) -> str:
    return new_id() if id is None else require_name(id, "A session's id")


def require_names(values: Iterable[str], what: str) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ConfigError(f"{what} must be a list of names, such as [{values!r}]")
    return tuple(require_name(value, f"Each of {what}") for value in values)
