"""JSON at the edges: checking what comes in, with errors that name the field."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import msgspec

from perdure.types.errors import ConfigError, DecodeError
from perdure.types.jsonable import MAX_INT_BITS, jsonable
from perdure.types.jsonable import MAX_NESTING as MAX_NESTING
from perdure.types.text import clean_json

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)]
Decoder = Callable[[Any, str], T]  # takes the data and the path at which it was found
_NAMED_FIELD = r"(?:missing required|unknown) field `(.*)`"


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
    if named := re.search(_NAMED_FIELD, problem):
        path = f"{path}.{named[1]}"
    return DecodeError(path.lstrip(".") or root, problem[0].lower() + problem[1:])


def require_json(value: Any, what: str, depth: int = 0) -> None:
    """Refuse a value that would not come back from a store as the JSON that it went in as."""
    if depth > MAX_NESTING:
        raise ConfigError(f"{what} is nested more than {MAX_NESTING} levels deep; flatten it")
    if isinstance(value, str) or (type(value) is int and value.bit_length() <= MAX_INT_BITS):
        return
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise ConfigError(f"{what} must be JSON, whose keys are strings, but has the key {jsonable(key)!r:.60}")
            require_json(item, what, depth + 1)
    elif isinstance(value, (list, tuple)):
        for item in value:
            require_json(item, what, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{what} must be JSON, which has no {value}")
    elif isinstance(value, int) and value.bit_length() > MAX_INT_BITS:
        raise ConfigError(f"{what} holds an integer too long to write as JSON; make it a string")
    elif not (value is None or isinstance(value, (int, float))):
        raise ConfigError(f"{what} must be JSON, but holds a value of type {type(value).__name__}; convert it first")


def json_object(value: Any, what: str) -> dict[str, Any]:
    """A clean copy of a JSON object, as a store would give it back."""
    if not isinstance(value, dict):
        raise ConfigError(f"{what} must be a dictionary, not {type(value).__name__}")
    require_json(value, what)
    return cast(dict[str, Any], msgspec.json.decode(msgspec.json.encode(clean_json(jsonable(value))))) if value else {}


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def read(data: Any, kind: Any, path: str) -> Any:
    """Validate `data`, which was found at `path` in a larger value, as `kind`. `Any` stands for any JSON value."""
    if kind is Any:
        try:
            require_json(data, "the value")
        except ConfigError as error:
            raise DecodeError(path, str(error)) from None
        return jsonable(data)
    try:
        return convert(data, kind, "")
    except DecodeError as error:
        inner = error.field if error.field[:1] in ("", "[") else f".{error.field}"
        raise DecodeError(path + inner, error.problem) from None


class Fields:
    """Reads a serialized struct field by field. Unknown fields are ignored, so that a newer writer can add some."""

    def __init__(self, data: Any, path: str, name: str) -> None:
        self._data: dict[str, Any] = read(data, dict, path or name)
        self._path = path

    def get(self, name: str, kind: Any, default: Any = msgspec.NODEFAULT) -> Any:
        return self.decode(name, lambda data, path: read(data, kind, path), default)

    def decode(self, name: str, decoder: Decoder[T], default: Any = msgspec.NODEFAULT) -> T:
        """Give a field and its path to `decoder`. A field whose default is None may also be null."""
        path = join_path(self._path, name)
        data = self._data.get(name, default)
        if data is msgspec.NODEFAULT:
            raise DecodeError(path, "this required field is missing")
        return cast(T, default) if data is default else decoder(data, path)

    def decode_each(self, name: str, decoder: Decoder[T]) -> list[T]:
        path = join_path(self._path, name)
        return [decoder(item, f"{path}[{index}]") for index, item in enumerate(self.get(name, list, []))]
