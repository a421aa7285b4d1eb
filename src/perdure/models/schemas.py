"""Fitting a JSON Schema to the subset that a provider takes. What is left out is still checked on our side."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from perdure.models.reader import Json

OPENAI_SCHEMA_MODELS = r"(ft:)?(gpt-(4o(?!-2024-05|.*audio)|4\.\d|[5-9])|o[3-9])"

_ONE = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_SHARED = {"type", "title", "description", "properties", "required", "additionalProperties", "items", "enum", "anyOf"}
_SHARED |= {"$ref", "$defs"}
_OPENAI = _SHARED | {"const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}
_ANTHROPIC = _SHARED | {"const"}
_GEMINI = _SHARED | {"format", "minimum", "maximum", "minItems", "maxItems", "prefixItems"}
_NOT_WORTH_SAYING = {"discriminator", "$schema", "$id", "$comment"}
_MAX_INLINED = 2000  # references; a schema can be written whose expansion is exponential


class _Inexpressible(Exception):
    pass


def openai_format(schema: Json) -> Json:
    """Strict, which makes the model keep to it, unless the schema says something that strict mode cannot."""
    try:
        return {"name": "output", "schema": _closed(schema, _OPENAI, require_all=True), "strict": True}
    except _Inexpressible:
        return {"name": "output", "schema": schema, "strict": False}


def anthropic_output(schema: Json) -> Json | None:
    """None where Anthropic cannot enforce the schema."""
    try:
        return _closed(_inline(schema, on_cycle=None), _ANTHROPIC, require_all=False)
    except _Inexpressible:
        return None


def gemini_schema(schema: Json) -> Json:
    """With no references, and with unions only as `anyOf`."""

    def fit(node: Json) -> Json:
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if isinstance(types := node.get("type"), list) and "anyOf" not in node:
            del node["type"]
            return {"anyOf": [fit({**node, "type": one} if one != "null" else {"type": one}) for one in types]}
        if node.get("type") == "array" and "prefixItems" not in node:
            node.setdefault("items", {})
        return _keep(node, _GEMINI)

    return _rewrite(_inline(schema, on_cycle={"type": "object"}), fit)


def plain_object(schema: Json) -> Json:
    """A tool's parameters as an object at the top, which is all that providers take there."""
    if "$ref" in schema:
        schema = {**_target(schema, schema["$ref"]), **{k: v for k, v in schema.items() if k != "$ref"}}
    combined = {key: schema[key] for key in ("anyOf", "oneOf", "allOf") if key in schema}
    properties = dict(schema.get("properties") or {})
    for options in combined.values():
        for option in options:
            if isinstance(option, dict):
                option = _target(schema, option["$ref"]) if "$ref" in option else option
                properties = {**(option.get("properties") or {}), **properties}
    return {**_keep(schema, schema.keys() - combined.keys()), "type": "object", "properties": properties}


def _closed(schema: Json, keywords: Collection[str], require_all: bool) -> Json:
    def close(node: Json) -> Json:
        if "$ref" in node:
            if not re.fullmatch(r"#(/\$defs/[^/]+)?", node["$ref"]):
                raise _Inexpressible
            return {"$ref": node["$ref"]}
        if not node.keys() & {"type", "anyOf", "oneOf", "enum", "const"} or node.keys() & {"prefixItems", "allOf"}:
            raise _Inexpressible
        if node.get("type") == "array" and not isinstance(node.get("items"), dict):
            raise _Inexpressible
        if node.get("type") == "object":
            if node.get("additionalProperties") or "properties" not in node:  # a mapping with keys of any name
                raise _Inexpressible
            node["additionalProperties"] = False
            if require_all:
                node["required"] = list(node["properties"])
        return _keep(node, keywords)

    return _rewrite(plain_object(schema) if "$ref" in schema else schema, close)


def _keep(node: Json, keywords: Collection[str]) -> Json:
    """Only these keywords. The rest move to the description, where the model still reads them."""
    if "oneOf" in node and "anyOf" in keywords and "anyOf" not in node:
        node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
    kept = {key: value for key, value in node.items() if key in keywords}
    if rest := {key: value for key, value in node.items() if key not in keywords and key not in _NOT_WORTH_SAYING}:
        kept["description"] = f"{node.get('description', '')} {json.dumps(rest, ensure_ascii=False)}".lstrip()
    return kept


def _rewrite(node: Json, change: Callable[[Json], Json]) -> Json:
    return change(_map_children(node, lambda child: _rewrite(child, change)))


def _map_children(node: Json, visit: Callable[[Json], Json]) -> Json:
    """A copy with `visit` applied to each subschema, and never to data such as a default or a property's name."""

    def visited(child: Any) -> Any:
        return visit(child) if isinstance(child, dict) else child

    copy = dict(node)
    for key, value in node.items():
        if key in _ONE:
            copy[key] = visited(value)
        elif key in _LISTS and isinstance(value, list):
            copy[key] = [visited(child) for child in value]
        elif key in _MAPS and isinstance(value, dict):
            copy[key] = {name: visited(child) for name, child in value.items()}
    return copy


def _inline(root: Json, on_cycle: Json | None) -> Json:
    """Replace each reference with its target. One that leads back to itself is followed twice."""
    budget = _MAX_INLINED

    def expand(node: Json, path: tuple[str, ...]) -> Json:
        nonlocal budget
        node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
        if len(node.get("allOf") or ()) == 1 and isinstance(node["allOf"][0], dict):
            return expand({**node.pop("allOf")[0], **node}, path)
        if not isinstance(ref := node.pop("$ref", None), str):
            return _map_children(node, lambda child: expand(child, path))
        if (budget := budget - 1) >= 0 and path.count(ref) < 2:
            return expand({**_target(root, ref), **node}, (*path, ref))
        if on_cycle is None:
            raise _Inexpressible
        return {**on_cycle, "description": f"A {ref.rpartition('/')[2]}, as above."}

    return expand(root, ())


def _target(root: Json, ref: str) -> Json:
    node: Any = root if ref.startswith("#") else None
    for key in ref.split("/")[1:]:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}
