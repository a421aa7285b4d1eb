"""Tools as a model sees them in a script: Python functions, with their types and docstrings."""

import keyword
import re
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from perdure.engine.calls.children import ProgramTool
from perdure.tools.base import Tool
from perdure.tools.function import FunctionTool
from perdure.tools.stored import stored_type
from perdure.types.errors import ConfigError

_SIMPLE = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 5  # of a type, below which it is Any


def function_names(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Each tool under a name that Python allows. One whose own name will do keeps it."""
    tools, found = list(tools), dict[str, Tool]()
    taken = {tool.name for tool in tools}
    for tool in tools:
        name = re.sub(r"\W|^(?=\d)", "_", tool.name, flags=re.ASCII)
        while keyword.iskeyword(name) or name in found or (name != tool.name and name in taken):
            name += "_"
        found[name] = tool
    return found


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def parameter_names(tool: Tool) -> list[str]:
    """In the order in which a script may give them: those that are required come first."""
    schema = tool.spec.parameters
    return sorted(_properties(schema), key=lambda name: name not in schema.get("required", ()))


def stub_of(name: str, tool: Tool) -> str:
    schema, parameters, notes = tool.spec.parameters, [], []
    for parameter in parameter_names(tool):
        own = one if isinstance(one := _properties(schema)[parameter], dict) else {}
        default = repr(own["default"]) if "default" in own else "..."
        is_required = parameter in schema.get("required", ())
        parameters.append(f"{parameter}: {_type_of(own, schema)}" + ("" if is_required else f" = {default}"))
        if not parameter.isidentifier() or keyword.iskeyword(parameter):
            notes.append(f"{parameter}: give it as **{{{parameter!r}: …}}")
        if description := own.get("description"):
            notes.append(f"{parameter}: {description}")
    docstring = "\n".join([tool.spec.description, *notes]).strip()
    body = textwrap.indent(f'"""{docstring}"""' if docstring else "...", "    ")
    return f"async def {name}({', '.join(parameters)}) -> {_result_of(tool)}:\n{body}"


def _result_of(tool: Tool) -> str:
    """An output model reaches a script as the text that a model would have read."""
    from perdure.outputs import ToolOutputModel

    if not isinstance(tool, FunctionTool):
        return "Any" if isinstance(tool, ProgramTool) and tool.internal.parse_answer else "str"
    hint = tool.signature.return_type()
    if isinstance(hint, type) and issubclass(hint, ToolOutputModel):
        return "str"
    with suppress(ConfigError):
        if hint is not Any and (schema := stored_type(hint).schema) is not None:
            return _type_of(schema, schema)
    return "Any"


def _type_of(schema: Any, whole: dict[str, Any], within: tuple[object, ...] = ()) -> str:
    """An object is written as a dictionary of its fields' types, with `?` after a field that may be absent."""
    if not isinstance(schema, dict) or len([one for one in within if one is None]) > _DEEPEST:
        return "Any"
    if isinstance(reference := schema.get("$ref"), str):
        definitions = whole.get("$defs") or whole.get("definitions") or {}
        target = None if reference in within else definitions.get(reference.rpartition("/")[2])
        return _type_of(target, whole, (*within, reference))
    inner = (*within, None)
    if "const" in schema or isinstance(schema.get("enum"), list):
        return f"Literal[{', '.join(map(repr, schema.get('enum') or [schema.get('const')]))}]"
    if isinstance(kinds := schema.get("type"), list):
        return " | ".join(_type_of(schema | {"type": kind}, whole, inner) for kind in kinds)
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        return " | ".join(dict.fromkeys(_type_of(one, whole, inner) for one in choices))
    if kinds == "array":
        return f"list[{_type_of(schema.get('items'), whole, inner)}]"
    if fields := _properties(schema):
        marks = {name: "" if name in schema.get("required", ()) else "?" for name in fields}
        return "{" + ", ".join(f"{n!r}{marks[n]}: {_type_of(one, whole, inner)}" for n, one in fields.items()) + "}"
    if kinds == "object":
        return f"dict[str, {_type_of(schema.get('additionalProperties'), whole, inner)}]"
    return _SIMPLE.get(str(kinds), "Any")
