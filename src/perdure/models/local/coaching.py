"""Teaching tools to a model whose template has no place for them.

The default model is sensitive to every word here. Run benchmarks/local_questions.py after changing one.
"""

import json
from collections.abc import Sequence
from typing import Any

from perdure.models.local.reply import CALL_CLOSE, CALL_OPEN
from perdure.ports.model import ToolSpec
from perdure.types.messages import Message, ToolCallPart, ToolResultPart

CALL_FORMAT = (
    f'To call a tool, reply: {CALL_OPEN}[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]{CALL_CLOSE}'
)
_LONGEST_REMINDER = 400  # characters


def _chat(question: str, answer: str) -> list[Message]:
    return [Message.user(question), Message.assistant(answer)]


def _reading(question: str, path: str, content: str, answer: str) -> list[Message]:
    call = ToolCallPart("example", "read_file", json.dumps({"path": path}))
    result = ToolResultPart("example", content)
    return [
        Message.user(question),
        Message("assistant", (call,)),
        Message("tool", (result,)),
        Message.assistant(answer),
    ]


# A small model copies what it has seen rather than follow what it is told, and most of all the last thing. So these
# come before the conversation, and end with a call. The grammar keeps it to the tools that it really has.
EXAMPLES = (
    *_chat("Hi! Name a big ocean.", "Hi! The Pacific."),
    *_reading("Which gems does the Gemfile list?", "Gemfile", 'gem "rake"\ngem "puma"', "It lists rake and puma."),
    *_reading("Tell me which command .ci/go.sh runs", ".ci/go.sh", "make all", "It runs make all."),
    *_chat("What is 5 times 3?", "It is 15."),
    *_reading("How do I pay? Find it in home/lease.txt", "home/lease.txt", "Pay by cheque.", "You pay by cheque."),
    *_reading("Which agent is used in the Jenkinsfile?", "Jenkinsfile", "agent any", "It uses any agent."),
)


def describe_tools(tools: Sequence[ToolSpec]) -> str:
    listing = "\n".join(map(_describe_tool, tools))
    return (
        f"You have access to the following tools:\n<tools>\n{listing}\n</tools>\n\n"
        "Call a tool only when it is needed. Copy argument values exactly as the user wrote them."
    )


def _describe_tool(tool: ToolSpec) -> str:
    """Optional parameters stay out of the signature, or the model would make up a value for each."""
    properties, required = tool.parameters.get("properties", {}), tool.parameters.get("required", ())
    signature = ", ".join(_describe_parameter(name, properties.get(name)) for name in required)
    optional = ", ".join(name for name in properties if name not in required)
    description = " ".join(tool.description.split())
    return f"- {tool.name}({signature}): {description}" + (f" Rarely needed: {optional}." if optional else "")


def _describe_parameter(name: str, schema: Any) -> str:
    if not isinstance(schema, dict):
        return name
    kind = " or ".join(json.dumps(value, ensure_ascii=False) for value in schema.get("enum", ())) or schema.get("type")
    typed = f"{name}: {kind}" if kind and kind != "string" else name
    return f"{typed} ({schema['description']})" if schema.get("description") else typed


def after_results(question: str, *, failed: bool) -> str:
    """By the end of a result, a small model has forgotten what it was asked."""
    if failed:  # reminded of the question now, it would make up an answer
        return "That failed. Correct the call if you can, or else tell me what went wrong."
    if len(question) > _LONGEST_REMINDER:
        return "Using this result, answer my question above."
    return f"Using this result, answer my question: {question}"
