"""Conversations to and from the list of messages that OpenAI's Chat Completions API takes."""

import binascii
import mimetypes
from base64 import b64decode
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

from perdure.journal.history import valid_history
from perdure.models.chat.request import user_content
from perdure.models.media import PDF, as_text, is_text
from perdure.models.reader import Json, arguments_text
from perdure.types.errors import DecodeError
from perdure.types.messages import MediaPart, Message, Part, ReasoningPart, TextPart, ToolCallPart, ToolResultPart

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_JSON_NAMES: dict[type, str] = {str: "a string", dict: "an object", list: "a list"}


def from_openai(messages: Sequence[Json]) -> tuple[str, list[Message]]:
    """The text of the system and developer messages, and the conversation. Raises `DecodeError`."""
    instructions: list[str] = []
    history: list[Message] = []
    calls = _Calls()
    for number, raw in enumerate(_expect(list(messages) if type(messages) is tuple else messages, list, "messages")):
        path = f"messages[{number}]"
        message = _expect(raw.model_dump() if hasattr(raw, "model_dump") else raw, dict, path)  # as the SDK returns it
        if (role := message.get("role")) not in _ROLES:
            raise DecodeError(f"{path}.role", f"must be one of {', '.join(_ROLES)}, not {role!r}")
        if role != "assistant" and role != "function" and message.get("content") is None:
            raise DecodeError(f"{path}.content", "is missing")
        content = _content(message.get("content"), f"{path}.content")
        text = "\n".join(part.text for part in content if isinstance(part, TextPart))
        if role in ("system", "developer"):
            instructions.append(text)
        elif role in ("tool", "function"):
            media = tuple(part for part in content if isinstance(part, MediaPart))
            history.append(Message("tool", (ToolResultPart(calls.answered(message, path), text, media=media),)))
        elif parts := [*content] if role == "user" else _assistant(message, content, calls, path):
            history.append(Message(role, tuple(parts)))
    return "\n\n".join(filter(None, instructions)), history


def to_openai(messages: Iterable[Message], instructions: str | None = "") -> list[Json]:
    """The conversation in a form that OpenAI accepts: every call has a result, and reasoning is left out."""
    exported: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    shown: list[TextPart | MediaPart] = []  # media from tools, which have to follow the last result of their batch
    edge = Message.user("edge")  # unlike a request, an export may start and end with anyone
    for message in valid_history([edge, *messages, edge])[1:-1]:
        if shown and message.role != "tool":
            exported.append(_user(shown))
            shown = []
        if message.role == "user":
            exported.append(_user([part for part in message.parts if isinstance(part, TextPart | MediaPart)]))
        elif message.role == "tool":
            for result in message.tool_results:
                exported.append({"role": "tool", "tool_call_id": result.tool_call_id, "content": result.content})
                shown += result.media
        elif calls := message.tool_calls:
            exported.append({"role": "assistant", "content": message.text or None, "tool_calls": [*map(_call, calls)]})
        elif message.text:
            exported.append({"role": "assistant", "content": message.text})
    return [*exported, _user(shown)] if shown else exported


def _user(parts: list[TextPart | MediaPart]) -> Json:
    plain = [as_text(part) if isinstance(part, MediaPart) and is_text(part) else part for part in parts]
    return {"role": "user", "content": user_content(plain)}


def _call(call: ToolCallPart) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class _Calls:
    """Gives each call an id of its own, and each result the id of the call that it answers."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._open: dict[str, list[str]] = {}  # by the id in the source, in order

    def new_batch(self) -> None:
        self._open.clear()

    def made(self, id: object, function: object, path: str) -> ToolCallPart:
        given = _expect(id or "", str, f"{path}.id")
        fields = _expect(function, dict, f"{path}.function")
        name = _expect(fields.get("name"), str, f"{path}.function.name")
        unique = given
        while not unique or unique in self._taken:
            unique = f"{unique or 'call'}_{len(self._taken)}"
        self._taken.add(unique)
        self._open.setdefault(given, []).append(unique)
        try:
            return ToolCallPart(unique, name, arguments_text(fields.get("arguments")) or "{}")
        except (TypeError, ValueError):
            raise DecodeError(f"{path}.function.arguments", "must be a string of JSON") from None

    def answered(self, result: Json, path: str) -> str:
        id = _expect(result.get("tool_call_id") or "", str, f"{path}.tool_call_id")
        if not self._open.get(id):
            raise DecodeError(f"{path}.tool_call_id", f"{id!r} is not an unanswered call of the latest batch")
        return self._open[id].pop(0)


def _assistant(message: Json, content: list[TextPart | MediaPart], calls: _Calls, path: str) -> list[Part]:
    parts: list[Part] = []
    if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str) and reasoning:
        parts.append(ReasoningPart(reasoning))
    parts += content or _content(message.get("refusal"), f"{path}.refusal")
    if message.get("tool_calls") or message.get("function_call"):
        calls.new_batch()
    for number, raw in enumerate(_expect(message.get("tool_calls") or [], list, f"{path}.tool_calls")):
        call = _expect(raw, dict, where := f"{path}.tool_calls[{number}]")
        parts.append(calls.made(call.get("id"), call.get("function"), where))
    if message.get("function_call"):  # the form from before there were ids
        parts.append(calls.made("", message["function_call"], f"{path}.function_call"))
    return parts


def _content(content: object, path: str) -> list[TextPart | MediaPart]:
    if content is None or isinstance(content, str):
        return [TextPart(content)] if content else []
    if not isinstance(content, list):
        raise DecodeError(path, f"must be a string or a list, not {type(content).__name__}")
    parts = (_part(_expect(block, dict, f"{path}[{n}]"), f"{path}[{n}]") for n, block in enumerate(content))
    return [part for part in parts if isinstance(part, MediaPart) or part.text]


def _part(block: Json, path: str) -> TextPart | MediaPart:
    kind = block.get("type")
    if kind not in ("text", "refusal", "image_url", "input_audio", "file"):
        raise DecodeError(f"{path}.type", f"must be text, refusal, image_url, input_audio or file, not {kind!r}")
    value, path = block.get(kind), f"{path}.{kind}"
    if kind in ("text", "refusal"):
        return TextPart(_expect(value, str, path))
    fields = _expect({"url": value} if kind == "image_url" and isinstance(value, str) else value, dict, path)
    if kind == "input_audio":
        subtype = _expect(fields.get("format"), str, f"{path}.format").replace("mp3", "mpeg")
        return _inline(fields.get("data"), f"audio/{subtype}", None, f"{path}.data")
    if kind == "file":
        if not fields.get("file_data"):
            raise DecodeError(f"{path}.file_data", "is missing; a file_id means something only to OpenAI")
        filename = _expect(fields.get("filename") or "", str, f"{path}.filename")
        guess = mimetypes.guess_type(filename)[0] or PDF
        return _inline(fields["file_data"], guess, filename or None, f"{path}.file_data")
    if (url := _expect(fields.get("url"), str, f"{path}.url")).startswith("data:"):
        return _inline(url, "image/png", None, f"{path}.url")
    return MediaPart("image/*", url=url)


def _inline(value: object, media_type: str, filename: str | None, path: str) -> MediaPart:
    """From a data URL, or from bare base64."""
    data = _expect(value, str, path)
    try:
        if data.startswith("data:"):
            header, _, data = data.removeprefix("data:").partition(",")
            media_type = header.partition(";")[0] or media_type
            if not header.endswith(";base64"):
                return MediaPart(media_type, unquote_to_bytes(data), filename=filename)
        return MediaPart(media_type, b64decode("".join(data.split()), validate=True), filename=filename)
    except (binascii.Error, ValueError):
        raise DecodeError(path, "is not valid base64") from None


def _expect(value: object, kind: type, path: str) -> Any:
    if not isinstance(value, kind):
        problem = "is missing" if value is None else f"must be {_JSON_NAMES[kind]}, not {type(value).__name__}"
        raise DecodeError(path, problem)
    return value
