"""Any Python value as JSON. Nothing here raises: what JSON cannot hold is described in a string."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Set, ValuesView
from contextlib import suppress
from enum import Enum
from typing import Any

import msgspec

from perdure.types.text import clean_json

MAX_NESTING = 100
MAX_INT_BITS = 14_000  # Python refuses to write an integer of more than 4,300 digits


def jsonable(value: object) -> Any:
    """A copy of `value` made only of dicts, lists, strings, finite numbers, booleans and None."""
    return _Walk().visit(value, 0)


def compact_json(data: Any) -> str:
    """The shortest text of a value that is already JSON."""
    try:
        return msgspec.json.encode(data).decode()
    except UnicodeEncodeError:
        return msgspec.json.encode(clean_json(data)).decode()


def with_defaults(written: Any, validated: Any) -> Any:
    """JSON as it was written, and what validation has filled in."""
    if isinstance(written, dict) and isinstance(validated, dict):
        return validated | {key: with_defaults(value, validated.get(key)) for key, value in written.items()}
    if isinstance(written, list) and isinstance(validated, list) and len(written) == len(validated):
        return list(map(with_defaults, written, validated))
    return written


def is_record(value: object) -> bool:
    """Whether `value` is an instance of a dataclass, a pydantic model or a msgspec struct."""
    if isinstance(value, type):
        return False
    return dataclasses.is_dataclass(value) or isinstance(value, msgspec.Struct) or _is_pydantic(value)


def _is_pydantic(value: object) -> bool:
    return hasattr(type(value), "__pydantic_serializer__") and hasattr(type(value), "model_dump")


class _Walk:
    def __init__(self) -> None:
        self._entered: dict[int, object] = {}  # holds each object, so that its id is not reused
        self._cyclic = False

    def visit(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            return value if value.bit_length() <= MAX_INT_BITS else hex(value)
        if kind is float:
            return value if math.isfinite(value) else str(value)
        if depth > MAX_NESTING:
            return "<nested too deeply>"
        if id(value) in self._entered:
            self._cyclic = True
            return "<circular reference>"
        self._entered[id(value)] = value
        try:
            return self._expand(value, depth)
        except Exception:  # the value's own code failed
            return f"<{kind.__name__}>"
        finally:
            # In a graph with cycles each container is shown once: following every path takes factorial time.
            if not (self._cyclic and (isinstance(value, dict | list) or is_record(value))):
                del self._entered[id(value)]

    def _expand(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict | Mapping):
            return {self._key(key, depth): self.visit(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | deque | ValuesView):
            return [self.visit(item, depth + 1) for item in value]
        if isinstance(value, Set):  # sorted, so that the same set always gives the same text
            items = [self.visit(item, depth + 1) for item in value]
            with suppress(TypeError):
                return sorted(items)
            return sorted(items, key=compact_json)
        return self.visit(_simplify(value), depth)

    def _key(self, key: object, depth: int) -> str:
        data = self.visit(key, depth + 1)
        return data if isinstance(data, str) else compact_json(data)


def _simplify(value: Any) -> Any:
    """One step from an object towards the types that JSON has."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if _is_pydantic(value):
        with suppress(Exception):
            return value.model_dump(mode="json", warnings=False)
        return {name: item for name, item in value if not getattr(type(value).model_fields.get(name), "exclude", False)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if is_record(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "__array__") and hasattr(type(value), "tolist"):
        return value.tolist()
    with suppress(TypeError):
        return msgspec.to_builtins(value)  # dates, times, Decimal, UUID, and bytes as base64
    return str(value)
