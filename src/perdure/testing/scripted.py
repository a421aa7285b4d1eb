"""A model that says what a test tells it to."""

import inspect
import re
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ConfigError, ModelError
from perdure.types.jsonable import compact_json, is_record, jsonable
from perdure.types.messages import Message, ReasoningPart, StopReason, TextPart, ToolCallPart, Usage

_WORD = re.compile(r"\s*\S+|\s+")


def call(tool: str, /, **arguments: Any) -> ToolCallPart:
    """A reply, or a part of one, that calls the tool of this name."""
    if not isinstance(tool, str):
        raise ConfigError(f"call takes a tool's name, such as call('add', a=1), not {tool!r}")
    return ToolCallPart("", tool, compact_json(jsonable(arguments)))


class ScriptedModel(Model):
    """Gives these replies in order, one for each request, and keeps the requests.

    A reply is a string; a `call`; a list of those; a dictionary, pydantic model or dataclass, as structured output;
    a `ModelReply`; an exception to raise; or a function that takes the `ModelRequest` and returns any of these.
    """

    provider = "scripted"

    def __init__(self, *replies: Any, name: str = "model", context_window: int | None = None) -> None:
        self.name = name
        self.context_window = context_window
        self.requests: list[ModelRequest] = []
        self._replies = deque(reply if callable(reply) else _prepared(reply) for reply in replies)

    @property
    def remaining(self) -> int:
        """How many replies have not been asked for."""
        return len(self._replies)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        self.requests.append(request)
        if not self._replies:
            last = request.messages[-1]
            said = last.text or " ".join(result.content for result in last.tool_results)
            where = f"request {len(self.requests)}, which ends with the {last.role} message {said!r:.200}"
            raise ModelError(f"The script has no reply left for {where}")
        if callable(reply := self._replies.popleft()):
            made = reply(request)
            reply = _prepared(await made if inspect.isawaitable(made) else made)
        if isinstance(reply, Exception):
            raise reply
        for part in reply.message.parts:
            if isinstance(part, TextPart | ReasoningPart):
                for word in _WORD.findall(part.text):
                    yield TextDelta(word) if isinstance(part, TextPart) else ReasoningDelta(word)
        yield reply

    def __repr__(self) -> str:
        return f"<ScriptedModel: {len(self.requests)} requests, {self.remaining} replies left>"


def _prepared(reply: Any) -> ModelReply | Exception:
    if isinstance(reply, ModelReply | Exception):
        return reply
    if not isinstance(reply, Message):
        reply = Message("assistant", tuple(map(_part, reply if isinstance(reply, list | tuple) else [reply])))
    return ModelReply(reply, StopReason.TOOL_USE if reply.tool_calls else StopReason.STOP, Usage(cost=0.0))


def _part(part: Any) -> TextPart | ReasoningPart | ToolCallPart:
    if isinstance(part, TextPart | ReasoningPart | ToolCallPart):
        return part
    if isinstance(part, str):
        return TextPart(part)
    if isinstance(part, dict) or is_record(part):
        return TextPart(compact_json(jsonable(part)))
    raise ConfigError(
        f"A scripted reply is a string, a call(…), a list of those, or a dictionary; not a {type(part).__name__}. "
        "Write any other structured answer as a string of JSON."
    )
