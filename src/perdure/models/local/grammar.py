"""Grammars, in llguidance's dialect of Lark, that leave a model no way to write an invalid call."""

import json
from collections.abc import Sequence
from typing import Any

from perdure.models.local.reply import CALL_CLOSE, CALL_OPEN
from perdure.ports.model import ToolSpec

_MAX_CALLS = 8  # in one reply
# Fixed spacing stops a model from writing blanks for ever. `lenient` skips keywords that a grammar cannot express;
# the engine validates arguments in any case.
_LAYOUT = {"lenient": True, "whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def reply_grammar(tools: Sequence[ToolSpec], output_schema: dict[str, Any] | None, *, must_call: bool = False) -> str:
    """A reply is calls to `tools`, or else an answer: JSON that fits `output_schema`, or text with no call in it."""
    rules = [
        "start: calls" if must_call else "start: answer | calls" if tools else "start: answer",
        f"answer: {_json(output_schema) if output_schema else 'TEXT'}",
        # A reply that begins with a tag must be a call, since small models make up others, such as <tool_error>.
        rf"TEXT: /[^<](?s:.*)/ & ~/(?s:.*){CALL_OPEN}(?s:.*)/",
    ]
    if tools:
        rules += [
            f'calls: opening "[" call (", " call){{0,{_MAX_CALLS - 1}}} "]{CALL_CLOSE}"',
            f'opening: "{CALL_OPEN}"' if output_schema or must_call else f"opening[lazy]: /([^<](?s:.*))?{CALL_OPEN}/",
            "call: " + " | ".join(f"call_{number}" for number in range(len(tools))),
        ]
    for number, tool in enumerate(tools):
        head = f'{{"name": {json.dumps(tool.name)}, "arguments": '
        rules.append(f'call_{number}: {json.dumps(head)} arguments_{number} "}}"')
        rules.append(f"arguments_{number}: {_json({'type': 'object', **tool.parameters})}")
    return "\n".join(rules)


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**_closed(schema), 'x-guidance': _LAYOUT})}"


def _closed(schema: Any) -> Any:
    """Allow only the listed properties, unless the schema says otherwise: small models invent more."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {key: item if key in ("const", "enum") else _closed(item) for key, item in schema.items()}
    if closed.get("type") == "object" and "properties" in closed:
        closed.setdefault("additionalProperties", False)
    return closed
