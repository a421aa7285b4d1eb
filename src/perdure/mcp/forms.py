"""A question's schema as the flat form that an MCP client can show, and that form's content as the answer."""

import json
from typing import Any

from perdure.types.jsonable import compact_json

_FIELD_TYPES = ("string", "number", "integer", "boolean")


def form_for(schema: dict[str, Any]) -> dict[str, Any]:
    """What no form can hold is asked for as JSON text."""
    if _is_flat_object(schema):
        return {"type": "object", "properties": schema["properties"], "required": schema.get("required", [])}
    as_json = {"type": "string", "description": f"JSON that fits this schema: {compact_json(schema)}"}
    return {
        "type": "object",
        "properties": {"answer": schema if _is_field(schema) else as_json},
        "required": ["answer"],
    }


def answer_from(content: dict[str, Any], schema: dict[str, Any]) -> Any:
    """Raises `ValueError`."""
    if _is_flat_object(schema):
        return content
    return content.get("answer") if _is_field(schema) else json.loads(str(content.get("answer")))


def _is_field(schema: object) -> bool:
    return isinstance(schema, dict) and schema.get("type") in _FIELD_TYPES


def _is_flat_object(schema: dict[str, Any]) -> bool:
    return "properties" in schema and all(map(_is_field, schema["properties"].values()))
