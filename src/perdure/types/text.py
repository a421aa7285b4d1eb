"""Making outside text safe to encode and store."""

import re
import time
from typing import Any

from perdure.types.errors import ConfigError

_NOT_IN_A_NAME = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def is_plain(text: str) -> bool:
    """A quick test, which most text passes, that there is nothing to clean."""
    return text.isascii() and "\0" not in text


def clean(text: str) -> str:
    """Replace NUL and lone surrogates, which JSON encoders and databases refuse, with U+FFFD."""
    if is_plain(text) or not _UNSTORABLE.search(text):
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


def require_name(value: object, what: str, longest: int = 256) -> str:
    """An id or a key, which is refused and not cleaned, since two that differ must stay apart."""
    if not isinstance(value, str):
        raise ConfigError(f"{what} must be a string, not {type(value).__name__}")
    if not 0 < len(value) <= longest or _NOT_IN_A_NAME.search(value):
        raise ConfigError(f"{what} must be 1 to {longest} characters with no control characters, not {value[:80]!r}")
    return value
