"""Making outside text safe to encode and store."""

import re
import time
from typing import Any

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def clean(text: str) -> str:
    """Replace NUL and lone surrogates, which JSON encoders and databases refuse, with U+FFFD."""
    if (text.isascii() and "\0" not in text) or not _UNSTORABLE.search(text):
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
