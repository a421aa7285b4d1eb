"""Teaching tools to a model whose template has no place for them."""

import json
from collections.abc import Sequence
from typing import Any

from perdure.models.local.reply import CALL_CLOSE, CALL_OPEN
from perdure.ports.model import ToolSpec
from perdure.types.messages import Message, ToolCallPart

EXAMPLE = ()


def describe_tools(tools: Sequence[ToolSpec]) -> str:
    listing = "\n".join(
        f"- {tool.name}({', '.join(tool.parameters.get('required', ()))}): {tool.description}" for tool in tools
    )
    return (
        f"You have access to the following tools:\n<tools>\n{listing}\n</tools>\n\n"
        "To call a tool, reply in this format:\n"
        f'{CALL_OPEN}[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]{CALL_CLOSE}'
    )


def after_results(question: str, *, failed: bool) -> str:
    return f"Using this result, answer my question: {question}"
