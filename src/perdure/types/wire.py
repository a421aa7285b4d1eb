"""JSON at the edges: checking what comes in, with errors that name the field."""

import math
import re
from typing import Any, TypeVar

import msgspec

from perdure.types.errors import ConfigError, DecodeError

T = TypeVar("T")
MAX_NESTING = 100
_NAMED_FIELD = re.compile(r"(?:missing required|unknown) field `(.*)`")


def convert(data: Any, kind: type[T], root: str) -> T:
    """Validate `data` as `kind`. `root` names the value in the error when the fault is the whole of it."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise decode_error(error, root) from None
    except (RecursionError, UnicodeError) as error:
        raise DecodeError(root, f"cannot be read: {type(error).__name__}") from None


def decode_error(error: msgspec.DecodeError, root: str) -> DecodeError:
    problem, _, where = str(error).partition(" - at ")
    path = where.rpartition("`$")[2].rstrip("`")
    if named := _NAMED_FIELD.search(problem):
        path = f"{path}.{named[1]}"
    return DecodeError(path.lstrip(".") or root, problem[0].lower() + problem[1:])


def require_json(value: Any, what: str, depth: int = 0) -> None:
    """Refuse a value that would not come back from a store as the JSON that it went in as."""
    if depth > MAX_NESTING:
        raise ConfigError(f"{what} is nested more than {MAX_NESTING} levels deep; flatten it")
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise ConfigError(f"{what} must be JSON, whose keys are strings, but has the key {key!r}")
            require_json(item, what, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            require_json(item, what, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{what} must be JSON, which has no {value}")
    elif not (value is None or isinstance(value, str | int | float)):
        raise ConfigError(f"{what} must be JSON, but holds a value of type {type(value).__name__}; convert it first")
