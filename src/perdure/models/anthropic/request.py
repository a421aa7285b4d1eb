"""The model, and its requests."""

import re
from collections import deque
from collections.abc import Sequence
from hashlib import sha256
from typing import Unpack
from urllib.parse import quote

import msgspec

from perdure.models.anthropic.reply import AnthropicReader
from perdure.models.concessions import Refused
from perdure.models.hosted import HostedModel
from perdure.models.media import IMAGES, PDF, base64_of, type_of
from perdure.models.options import Options
from perdure.models.presets import Service
from perdure.models.reader import Json
from perdure.models.schemas import anthropic_output
from perdure.models.thinking import claude_thinking
from perdure.models.writer import (
    Result,
    Writer,
    arguments_of,
    declare,
    encode,
    present,
    spell_choice,
    with_schema_in_words,
)
from perdure.ports.model import ModelReply, ModelRequest
from perdure.types.messages import MediaPart, OpaquePart, Part, ReasoningPart, TextPart, ToolCallPart

_CACHE = {"cache_control": {"type": "ephemeral"}}
_CACHE_FIELD = b"," + encode(_CACHE)[1:-1]
_THINKING = ("thinking", "redacted_thinking")
# The protocol demands an output limit. These are the most that every model of each name allows.
_OUTPUT_LIMITS = ((r"claude-3-5", 8192), (r"claude-3-(?!7)", 4096), (r"claude", 32_000), (r"", 8192))
_THINKS_AT_LENGTH = r"claude-[a-z]+-(4-[5-9]|[5-9])"  # and allows twice as much, which the highest efforts need
_MEDIA = (*IMAGES, PDF)
_PRESETS = {
    "anthropic": Service(
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL",),
        ("ANTHROPIC_API_KEY",),
        media=_MEDIA,
        media_urls=_MEDIA,
        key_header="x-api-key",
        token_variables=("ANTHROPIC_AUTH_TOKEN",),
    ),
    "bedrock": Service(
        "",
        ("ANTHROPIC_BEDROCK_MANTLE_BASE_URL",),
        ("AWS_BEARER_TOKEN_BEDROCK",),
        media=_MEDIA,
        media_urls=(),
        default_path="/anthropic",
        cloud="bedrock",
    ),
    "vertex": Service(
        "", ("ANTHROPIC_VERTEX_BASE_URL",), (), media=_MEDIA, media_urls=(), default_path="/v1", cloud="vertex"
    ),
}


class Anthropic(HostedModel):
    """A model on Anthropic's Messages API, or on any server like it."""

    provider = "anthropic"
    presets = _PRESETS
    protocol_media = _MEDIA
    native_output_models = r"claude-[a-z]+-(4-[5-9]|[5-9])"

    def __init__(self, name: str, *, preset: str = "anthropic", **options: Unpack[Options]) -> None:
        super().__init__(name, preset=preset, **options)

    def route(self) -> tuple[str, dict[str, str]]:
        path = "/v1/messages"
        if self.service.cloud == "vertex":
            path = f"/publishers/anthropic/models/{quote(self.name, safe='@')}:streamRawPredict"
        return path, {"anthropic-version": "2023-06-01"}

    def writer(self, request: ModelRequest, refused: Refused) -> "AnthropicWriter":
        return AnthropicWriter(self, request, refused)


class AnthropicWriter(Writer[Anthropic]):
    call_id = re.compile(r"[a-zA-Z0-9_-]{1,64}")

    def __init__(self, model: Anthropic, request: ModelRequest, refused: Refused) -> None:
        super().__init__(model, request, refused)
        # A thinking block is valid only after exactly what it first followed, so each records a hash of that.
        self._prefix = sha256(encode([self.fields.get("system"), self.fields.get("tools")]))
        self._marks: deque[int] = deque(maxlen=2)  # where this request ends, and where the last one did
        self._in_tool_loop = False
        self._loop_began_thinking = False
        self._opening_in_a_thoughtless_loop = self.opening
        if self.fields.get("thinking", {}).get("type") == "enabled":
            # With a budget, a tool loop must think from its start: not so if another model began it.
            self._opening_in_a_thoughtless_loop = self.open_with({**self.fields, "thinking": {"type": "disabled"}})

    def settings(self, request: ModelRequest) -> Json:
        model = self.model
        most = next(most for pattern, most in _OUTPUT_LIMITS if re.search(pattern, model.name))
        if request.thinking_level in ("xhigh", "max") and re.search(_THINKS_AT_LENGTH, model.name):
            most *= 2
        if model.context_window:
            most = min(most, model.context_window // 4)
        limit = request.max_output_tokens or model.max_output_tokens or most
        chosen = self.choose_thinking(claude_thinking(model.name, request.thinking_level, limit))
        thinking, effort = (chosen.fields, chosen.effort) if chosen else (None, None)
        if thinking and thinking["type"] == "enabled" and request.tool_choice not in ("auto", "none"):
            thinking = {"type": "disabled"}  # a call cannot be forced on a model that thinks to a budget
        may_sample = not thinking or thinking["type"] == "disabled"
        naming = (
            {"anthropic_version": "vertex-2023-10-16"} if model.service.cloud == "vertex" else {"model": model.name}
        )

        instructions, output_format = request.instructions, None
        if request.output_schema and (schema := anthropic_output(request.output_schema)):
            output_format = {"type": "json_schema", "schema": schema}
        elif request.output_schema:
            instructions = with_schema_in_words(request).instructions
        system: list[Json] = [{"type": "text", "text": instructions}] if instructions.strip() else []
        tools = [declare(tool, "input_schema") for tool in request.tools]
        if model.cache and (fixed := system or tools):
            fixed[-1] |= _CACHE  # which all of an agent's sessions share
        return present(
            **naming,
            stream=True,
            max_tokens=limit,
            **(self.sampling() if may_sample else {}),
            stop_sequences=model.stop,
            thinking=thinking,
            output_config=present(effort=effort, format=output_format),
            system=system,
            tools=tools,
            tool_choice=spell_choice(
                request,
                none={"type": "none"},
                required={"type": "any"},
                named=lambda name: {"type": "tool", "name": name},
            ),
        )

    def user(self, parts: list[TextPart | MediaPart]) -> list[Json]:
        return [{"role": "user", "content": _blocks(parts) or [{"type": "text", "text": "(empty)"}]}]

    def assistant(self, parts: list[Part]) -> list[Json]:
        if not (blocks := self._own_blocks(parts)):
            return []
        if not self._in_tool_loop:
            self._loop_began_thinking = blocks[0].get("type") in _THINKING
        self._in_tool_loop = ToolCallPart in map(type, parts)
        return [{"role": "assistant", "content": blocks}]

    def sequel(self, reply: ModelReply, paused_at: str) -> bytes | None:
        """The model goes on from its own unfinished message."""
        if reply.message.tool_calls or not (blocks := self._own_blocks(reply.message.parts)):
            return None
        if blocks[-1].get("type") == "text":
            blocks[-1]["text"] = blocks[-1]["text"].rstrip()  # a last message may not end in a blank
        return b"%b,%b]}" % (self.body()[:-2], encode({"role": "assistant", "content": blocks}))

    def _own_blocks(self, parts: Sequence[Part]) -> list[Json]:
        blocks: list[Json] = []
        for part in parts:
            if type(part) is TextPart and part.text.strip():
                blocks.append({"type": "text", "text": part.text, **(part.native or {})})
            elif type(part) is ToolCallPart:
                id, name = self.name_call(part)
                arguments = msgspec.Raw(arguments_of(part))
                blocks.append({"type": "tool_use", "id": id, "name": name, "input": arguments, **(part.native or {})})
            elif type(part) is OpaquePart:
                blocks.append(part.native)
            elif type(part) is ReasoningPart and part.native and part.native.get("prefix") == self._prefix_hash():
                if "data" in part.native:
                    blocks.append({"type": "redacted_thinking", "data": part.native["data"]})
                else:
                    blocks.append({"type": "thinking", "thinking": part.text, "signature": part.native["signature"]})
        while blocks and blocks[-1].get("type") in _THINKING:  # a message may not end in thought
            blocks.pop()
        return blocks

    def results(self, results: list[Result]) -> list[Json]:
        blocks = []
        for result in results:
            block: Json = {"type": "tool_result", "tool_use_id": result.id}
            if result.media:
                block["content"] = _blocks([TextPart(result.text), *result.media])
            elif result.text.strip() or result.is_error:
                block["content"] = result.text if result.text.strip() else "The call failed."
            if result.is_error:
                block["is_error"] = True
            blocks.append(block)
        return [{"role": "user", "content": blocks}]

    def add(self, items: list[Json]) -> None:
        start = len(self.history)
        super().add(items)
        self._prefix.update(self.history[start:])
        if items and items[-1]["role"] == "user" and self.model.cache:
            self._marks.append(len(self.history) - len(b"}]}"))  # just inside the message's last block

    def body(self) -> bytes:
        thoughtless = self._in_tool_loop and not self._loop_began_thinking
        history, start = memoryview(self.history), 0
        pieces: list[bytes | memoryview] = [self._opening_in_a_thoughtless_loop if thoughtless else self.opening]
        for mark in self._marks:
            pieces += history[start:mark], _CACHE_FIELD
            start = mark
        return b"".join((*pieces, history[start:], b"]}"))

    def reader(self) -> AnthropicReader:
        return AnthropicReader(self.model.id, self.tool_names, self._prefix_hash())

    def _prefix_hash(self) -> str:
        return self._prefix.hexdigest()[:16]


def _blocks(parts: list[TextPart | MediaPart]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, MediaPart):
            kind = type_of(part)
            source = present(url=part.url) or {"media_type": kind, "data": base64_of(part)}
            source["type"] = "url" if part.url else "base64"
            blocks.append({"type": "image" if kind.startswith("image/") else "document", "source": source})
        elif part.text.strip():  # a blank block is refused
            blocks.append({"type": "text", "text": part.text})
    return blocks
