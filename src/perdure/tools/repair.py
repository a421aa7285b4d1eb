"""Mending the slips that models make in JSON, where its schema leaves them only one meaning.

A list or an object may come as a string of JSON, and null may stand for something that is simply left out.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from perdure.types.text import clean_json

Schema = dict[str, Any]

_KINDS: dict[type, str] = {dict: "object", list: "array", str: "string", type(None): "null"}
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})
_MAX_DEPTH = 64
_MAX_ENCODINGS = 3  # one inside another


def repaired(value: Any, schema: Schema) -> Any:
    """`value` is left as it is. So is whatever the schema allows, and whatever it does not clearly describe."""
    try:
        return _repaired(value, schema, schema, _MAX_DEPTH)
    except (AttributeError, TypeError, LookupError, RecursionError):  # a stranger's schema may be no schema
        return value


def _repaired(value: Any, schema: object, root: Schema, depth: int) -> Any:
    if type(value) not in (str, list, dict) or not depth:
        return value
    options = list(_options(schema, root))
    if isinstance(value, str):
        value = value if _taking(value, options) else _decoded(value, options)
    fitting = _taking(value, options)
    if isinstance(value, dict) and len(fitting) > 1:
        fitting = [option for option in fitting if _could_be(value, option)]
    if len(fitting) != 1:
        return value
    [schema] = fitting
    if isinstance(value, list):
        first = schema.get("prefixItems", ())
        schemas = (first[index] if index < len(first) else schema.get("items") for index in range(len(value)))
        return [_repaired(item, inner, root, depth - 1) for item, inner in zip(value, schemas, strict=True)]
    if not isinstance(value, dict):
        return value
    properties, required = schema.get("properties", {}), schema.get("required", ())
    mended = {}
    for name, item in value.items():
        inner = properties.get(name, schema.get("additionalProperties"))
        may_be_left_out = item is None and name in properties and name not in required
        if not may_be_left_out or _taking(None, list(_options(inner, root))):
            mended[name] = _repaired(item, inner, root, depth - 1)
    return mended


def _options(schema: Any, root: Schema) -> Iterator[Schema]:
    """The plain schemas of which a value must fit one. `{}` takes anything."""
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            yield {}
        elif (pointer := schema.get("$ref")) is not None:
            if pointer not in seen:
                seen.add(pointer)
                pending.append(_pointed_at(pointer, root))
        elif "type" in schema:
            yield schema
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            pending += members
        elif len(parts := schema.get("allOf", ())) == 1:
            pending += parts
        else:
            yield schema


def _pointed_at(pointer: str, root: Schema) -> object:
    start, *path = pointer.split("/")
    found: Any = root if start == "#" else None
    for name in path:
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _taking(value: object, options: list[Schema]) -> list[Schema]:
    """Those that take a value of this kind."""
    return [option for option in options if _takes(value, option)]


def _takes(value: object, schema: Schema) -> bool:
    if value is None and schema.get("nullable"):
        return True
    values = schema.get("enum", [schema["const"]] if "const" in schema else None)
    if isinstance(value, str) and values is not None:
        return value in values
    if kinds := schema.get("type"):
        return _KINDS.get(type(value)) in (kinds if isinstance(kinds, list) else [kinds])
    return values is None or type(value) in map(type, values)


def _could_be(value: dict[str, Any], schema: Schema) -> bool:
    tags = {
        name: one["const"] for name, one in schema.get("properties", {}).items() if one is not True and "const" in one
    }
    return value.keys() >= set(schema.get("required", ())) and all(value.get(n, tag) == tag for n, tag in tags.items())


def _decoded(text: str, options: list[Schema]) -> Any:
    value: Any = text
    for _ in range(_MAX_ENCODINGS):
        try:
            value = msgspec.json.decode(re.sub(_STRING, _with_controls_escaped, value))
        except (ValueError, RecursionError):
            break
        if not isinstance(value, str):
            return clean_json(value) if type(value) in _KINDS and _taking(value, options) else text
    return text


def _with_controls_escaped(string: re.Match[str]) -> str:
    """A model that encodes twice often escapes a line break only once."""
    return string[0].translate(_ESCAPES)
