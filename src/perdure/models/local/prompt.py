"""From a request to the text that a model continues."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure.models.local.coaching import CALL_FORMAT, EXAMPLES, after_results, describe_tools
from perdure.models.local.grammar import reply_grammar
from perdure.models.local.reply import CALL_CLOSE, CALL_OPEN
from perdure.ports.model import ModelRequest
from perdure.types.errors import ModelError
from perdure.types.messages import MediaPart, Message, TextPart, ToolCallPart, ToolResultPart

if TYPE_CHECKING:
    from perdure.models.local.template import Chat, ChatTemplate


class Prompt(NamedTuple):
    text: str
    grammar: str | None
    native_tools: list[dict[str, Any]]  # those that the model calls in its own syntax


def build_prompt(request: ModelRequest, template: "ChatTemplate", *, must_answer: bool = False) -> Prompt:
    """With `must_answer`, the model still sees its tools, so that the prompt's beginning stays cached."""
    schema, choice = request.output_schema, request.tool_choice
    must_answer, must_call = must_answer or choice == "none", choice not in ("auto", "none")
    # Only one grammar can be in force, and it must know the syntax of a call to offer the choice of an answer.
    native = template.takes_tools and not (schema or must_call)
    coached = bool(request.tools) and not native
    tools = [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in (request.tools if native else ())
    ]

    system = [request.instructions, describe_tools(request.tools) if coached else ""]
    if schema:  # the examples answer in prose, so they are left out
        system.append(CALL_FORMAT if coached else "")
        system.append(f"Give your final answer as JSON that fits this schema: {json.dumps(schema)}")
    chat: Chat = []
    if instructions := "\n\n".join(filter(None, system)):
        chat.append({"role": "system" if template.takes_system else "user", "content": instructions})
    messages = [*(EXAMPLES if coached and not schema else ()), *request.messages]
    for entry in _native_chat(messages, template) if native else _plain_chat(messages):
        _append(chat, entry)

    constrained = schema or coached or (must_answer and tools)
    thinking = request.thinking_level not in (None, "off") and not constrained
    allowed = [] if must_answer else [tool for tool in request.tools if choice in ("auto", "required", tool.name)]
    return Prompt(
        template.render(chat, tools, thinking=thinking),
        reply_grammar(allowed, schema, must_call=must_call) if constrained else None,
        [] if must_answer else tools,
    )


def refuse_media(request: ModelRequest, model: str) -> None:
    """Media that the user has just sent must not be dropped in silence. Older media must not break the session."""
    if (newest := request.messages[-1]).role == "user":
        for part in newest.parts:
            if isinstance(part, MediaPart):
                raise ModelError(f"{model} reads only text, so it cannot take {_label(part)}.", "unsupported")


def _append(chat: "Chat", entry: dict[str, Any]) -> None:
    """Many templates insist that roles alternate."""
    if chat and chat[-1]["role"] == entry["role"] != "tool":
        before = chat.pop()["content"]
        entry = {**entry, "content": "\n\n".join(filter(None, [before, entry["content"]]))}
    chat.append(entry)


def _native_chat(messages: list[Message], template: "ChatTemplate") -> "Chat":
    """Calls and results in the template's own form, where it has one."""
    chat: Chat = []
    numbered: dict[str, dict[str, str]] = {}
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": _text(message)}
        for call in message.tool_calls:
            # Mistral's templates want ids of nine letters or digits.
            numbered[call.id] = {"tool_call_id": (number := f"{len(chat):05}{len(numbered):04}"), "name": call.name}
            if template.takes_calls:
                entry.setdefault("tool_calls", []).append({"id": number, "type": "function", "function": _call(call)})
            else:
                entry["content"] = f"{entry['content']}\n{CALL_OPEN}\n{_dump(_call(call))}\n{CALL_CLOSE}".lstrip()
        if message.role != "tool":
            chat.append(entry)
        for result in message.tool_results:
            role = "tool" if template.takes_results else "user"
            chat.append({"role": role, "content": _result(result), **numbered[result.tool_call_id]})
    return chat


def _plain_chat(messages: list[Message]) -> "Chat":
    """Calls and results as ordinary text, for a template that knows nothing of tools."""
    chat: Chat = []
    question = ""
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        role, text = message.role, _text(message)
        if role == "user":
            question = text
        elif calls := message.tool_calls:
            text += f"{CALL_OPEN}{_dump([_call(call) for call in calls])}{CALL_CLOSE}"
        elif role == "tool":
            role, results = "user", message.tool_results
            text = "\n".join(f"Result:\n{_result(result).rstrip()}" for result in results)
            if following is None or following.role == "assistant":
                text += f"\n\n{after_results(question, failed=results[-1].is_error)}"
        chat.append({"role": role, "content": text})
    return chat


def _text(message: Message) -> str:
    texts = (
        part.text if isinstance(part, TextPart) else _placeholder(part)
        for part in message.parts
        if isinstance(part, TextPart | MediaPart)
    )
    return ("\n" if message.role == "user" else "").join(texts)


def _result(result: ToolResultPart) -> str:
    content = f"Error: {result.content}" if result.is_error else result.content
    return "\n".join([content, *map(_placeholder, result.media)])


def _call(call: ToolCallPart) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        arguments = None
    return {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else {}}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _label(media: MediaPart) -> str:
    return f"{media.filename} ({media.media_type})" if media.filename else media.media_type


def _placeholder(media: MediaPart) -> str:
    return f"[{_label(media)} is left out: this model reads only text]"
