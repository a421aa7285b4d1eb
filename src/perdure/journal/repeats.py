"""Telling whether a call is the same as one whose outcome is unknown."""

import hashlib
from collections.abc import Iterator, Set
from typing import Any

import msgspec

_Leaves = tuple[str, dict[str, str], list[str]]  # the tool, a digest of the value at each path, and the written paths


def fingerprints(name: str, written: dict[str, Any], validated: dict[str, Any]) -> set[str]:
    """What a transcript remembers of such a call: digests of its whole arguments, and one of each value in them."""
    forms = (validated, written, _without_defaults(validated, written))
    wholes = {_digest((name, form)) for form in forms}
    return {*wholes, msgspec.json.encode(_leaves(name, written, validated)).decode()}


def repeated(unknown: Set[str], name: str, written: dict[str, Any], validated: dict[str, Any]) -> set[str]:
    """Those of the fingerprints that this call matches.

    Validation may fill in a fresh default, such as the time. So two calls are the same if they agree on every value
    that either of them wrote.
    """
    if not unknown:
        return set()
    _, values, paths = _leaves(name, written, validated)
    found = fingerprints(name, written, validated) & unknown
    for one in (one for one in unknown if one.startswith("[")):
        other_name, other_values, other_paths = msgspec.json.decode(one, type=_Leaves)
        if other_name == name and all(values.get(path) == other_values.get(path) for path in (*paths, *other_paths)):
            found.add(one)
    return found


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def _leaves(name: str, written: dict[str, Any], validated: dict[str, Any]) -> _Leaves:
    values = {path: _digest(value) for path, value in _walk(validated, "")}
    return name, values, [path for path, _ in _walk(_without_defaults(validated, written), "")]


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, f"{path}/{key!r}")
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield path, len(value)
        for index, item in enumerate(value):
            yield from _walk(item, f"{path}/{index}")
    else:
        yield path, value


def _without_defaults(validated: Any, written: Any) -> Any:
    if isinstance(validated, dict) and isinstance(written, dict):
        return {key: _without_defaults(validated.get(key, value), value) for key, value in written.items()}
    if isinstance(validated, list) and isinstance(written, list) and len(validated) == len(written):
        return list(map(_without_defaults, validated, written))
    return validated
