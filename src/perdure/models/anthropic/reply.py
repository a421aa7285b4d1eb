"""Reading a reply."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from perdure.models.failures import classify, refusal
from perdure.models.reader import Json, Reader, arguments_text, count, parse_leniently
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ModelError
from perdure.types.messages import OpaquePart, Part, ReasoningPart, StopReason, TextPart, Usage
from perdure.types.text import clean_json

_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "pause_turn")
_OWN_CALLS = ("server_tool_use", "mcp_tool_use")
_CALL_FIELDS = ("type", "id", "name", "input")


class Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: Any = None
    signature: str | None = None
    citation: Json | None = None
    content: Any = None
    stop_reason: str | None = None
    stop_details: Any = None


class Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: Delta | None = None
    content_block: Json | None = None
    message: Any = None
    usage: Any = None
    error: Any = None
    content: list[Json] | None = None  # this and the next two: a whole reply
    stop_reason: str | None = None
    stop_details: Any = None


class Block(Struct):
    fields: Json
    pieces: list[str]  # of its text, its thinking or its input


class AnthropicReader(Reader):
    decoder = msgspec.json.Decoder(Event)

    def __init__(self, origin: str, tool_names: Mapping[str, str], prefix_hash: str = "") -> None:
        super().__init__(origin, tool_names)
        self._prefix_hash = prefix_hash
        self._blocks: list[Block] = []
        self._by_index: dict[int | None, Block] = {}
        self._usage: Json = {}

    def read(self, event: Event) -> None:
        kind = event.type
        if kind == "content_block_delta" and event.delta:
            self._extend(event.index, event.delta)
        elif kind == "content_block_start" and event.content_block:
            self._start(event.index, event.content_block)
            self.is_working_unseen = event.content_block.get("type") not in ("text", "tool_use")
        elif kind == "content_block_stop":  # after which a tool that the server runs has yet to give its result
            self.is_working_unseen = bool(self._blocks) and self._blocks[-1].fields.get("type") in _OWN_CALLS
        elif kind == "error" or event.error:
            raise classify(event.error or event.message)
        elif kind == "message_start" and event.message:
            if self._blocks:
                raise ModelError("the reply started again in the middle", "protocol")
            self._count(event.message.get("usage"))
        elif kind == "message_delta":
            self._count(event.usage)
            if event.delta and event.delta.stop_reason:
                self._finish(event.delta.stop_reason, event.delta.stop_details)
        elif kind == "message_stop":
            self.close()
        elif kind in ("message", "") and event.content is not None:
            for index, fields in enumerate(event.content):
                self._start(index, fields)
            self._count(event.usage)
            self._finish(event.stop_reason, event.stop_details)

    def _start(self, index: int | None, fields: Json) -> Block:
        block = self._by_index[index] = self._by_index[None] = Block(fields, [])
        self._blocks.append(block)
        self.progress += 1
        if (kind := fields.get("type")) in ("text", "thinking") and (text := fields.get(kind)):
            block.pieces.append(text)
            self.emit(TextDelta if kind == "text" else ReasoningDelta, text)
        return block

    def _extend(self, index: int | None, delta: Delta) -> None:
        block = self._by_index.get(index)
        if text := delta.text or delta.thinking:
            kind = "text" if delta.text else "thinking"
            if block is None or block.fields.get("type") != kind:  # its start was never sent
                block = self._start(index, {"type": kind})
            block.pieces.append(text)
            self.emit(TextDelta if delta.text else ReasoningDelta, text)
        elif piece := arguments_text(delta.partial_json) or arguments_text(delta.content):
            if block is None:
                raise ModelError("the reply continues a block that it never started", "protocol")
            if delta.content:
                block.fields["content"] = (block.fields.get("content") or "") + piece
            else:
                block.pieces.append(piece)
            self.progress += len(piece)
        elif block and delta.signature:
            block.fields["signature"] = (block.fields.get("signature") or "") + delta.signature
            self.progress += 1
        elif block and delta.citation:
            block.fields["citations"] = block.fields.get("citations") or []
            block.fields["citations"].append(delta.citation)
            self.progress += 1

    def _count(self, usage: object) -> None:
        if isinstance(usage, dict):  # running totals, each of which may be left out or zeroed later
            self._usage |= {name: value for name, value in usage.items() if value}

    def _finish(self, reason: str | None, details: object) -> None:
        if reason == "refusal":
            explanation = details.get("explanation") if isinstance(details, dict) else None
            raise refusal(str(explanation or "the model declined"))
        if reason == "schema_enforcement_failed":
            raise ModelError("the model did not keep to the schema", "protocol")
        self.filled_window = reason == "model_context_window_exceeded"
        if reason == "pause_turn":
            self.paused_at = ""
            if any(block.fields.get("type") == "tool_use" for block in self._blocks):
                reason = "tool_use"  # they are whole, and the model goes on after their results
        self.finish(StopReason.LENGTH if reason in _CUT_SHORT else StopReason.STOP)

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for block in self._blocks:
            fields, text = clean_json(block.fields), "".join(block.pieces)
            match fields.get("type"):
                case "text":
                    if text:
                        citations = fields.get("citations")
                        parts.append(TextPart(text, {"citations": citations} if citations else None))
                case "thinking":
                    signed = {"signature": fields.get("signature") or "", "prefix": self._prefix_hash}
                    parts.append(ReasoningPart(text, signed if signed["signature"] else None))
                case "redacted_thinking":
                    parts.append(ReasoningPart("", {"data": fields.get("data"), "prefix": self._prefix_hash}))
                case "tool_use":
                    rest = {name: value for name, value in fields.items() if name not in _CALL_FIELDS and value}
                    arguments = text or fields.get("input")
                    parts.append(self.call(fields.get("id"), fields.get("name"), arguments, rest or None))
                case _:
                    try:
                        if text:
                            fields["input"] = clean_json(parse_leniently(text))
                        parts.append(OpaquePart(fields))
                    except ValueError:
                        if self.stop is not StopReason.LENGTH:
                            raise
        return parts

    def usage(self) -> Usage:
        usage = self._usage
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        sent = count(usage, "input_tokens") + read + written  # Anthropic counts the three apart
        thinking = count(usage, "output_tokens_details", "thinking_tokens")
        return Usage(sent, count(usage, "output_tokens"), read, written, thinking, self.origin)
