"""Reading a reply, from any of the many servers that get the protocol almost right."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from perdure.models.failures import classify, refusal
from perdure.models.reader import Json, Reader, arguments_text, count, dollars, parse_leniently
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ModelError
from perdure.types.messages import OpaquePart, Part, ReasoningPart, StopReason, TextPart, Usage
from perdure.types.text import clean_json

_WINDOW_FULL = ("model_length", "model_context_window_exceeded")
_CUT_SHORT = ("length", "max_tokens", *_WINDOW_FULL)
_FILTERED = ("content_filter", "refusal", "safety", "sensitive")
_NOT_YET = (None, "", "null")
_FAILED = ("error", "abort", "network_error", "insufficient_system_resource")


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class Fragment(Struct, gc=False):
    index: int | str | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Json | None = None  # Gemini's signature


class Delta(Struct, gc=False):
    content: str | list[Json] | None = None
    tool_calls: list[Fragment] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[Json] | None = None
    refusal: str | None = None
    audio: Json | None = None


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Any = None
    x_groq: Json | None = None
    error: Any = None
    message: Any = None  # this and the next two: an error with no wrapper
    detail: Any = None
    code: Any = None


class Call(Struct):
    index: int | str | None
    id: str | int | None
    name: str
    pieces: list[str]
    native: Json | None = None
    repeats: "Call | None" = None  # the call before it, if nothing but its arguments can tell the two apart

    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and _parses("".join(self.pieces))

    def is_echo(self) -> bool:
        """Some servers close a call by sending its name again, or all of it. It must not run twice."""
        if self.repeats is None:
            return False
        return not self.pieces or (bool(self.id) and self.arguments() == self.repeats.arguments())

    def arguments(self) -> str:
        joined = "".join(self.pieces)
        if len(self.pieces) > 1 and (last := self.pieces[-1]).startswith(self.pieces[0]) and not _parses(joined):
            # Each piece held all that came before it, or else the last one did.
            restated = joined == last * 2 or all(map(last.startswith, self.pieces))
            return last if restated else joined
        return joined


def _parses(text: str) -> bool:
    try:
        parse_leniently(text)
    except (ValueError, RecursionError):
        return False
    return True


class ChatReader(Reader):
    decoder = msgspec.json.Decoder(Chunk)

    def __init__(self, origin: str, tool_names: Mapping[str, str]) -> None:
        super().__init__(origin, tool_names)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._details: list[Json] = []
        self._unknown: list[Json] = []
        self._refusal: list[str] = []
        self._calls: list[Call] = []
        self._latest: dict[object, Call] = {}  # by index, and by index and id
        self._promised_calls = False
        self._usage: Any = None
        self._totalled_at = -1  # the progress when a chunk held nothing but usage

    def read(self, chunk: Chunk) -> None:
        if chunk.error:
            raise classify(chunk.error)
        if chunk.choices:
            for choice in chunk.choices:
                if choice.index and len(chunk.choices) > 1:
                    continue
                if choice.delta:
                    self._read_delta(choice.delta)
                if choice.finish_reason not in _NOT_YET or choice.error or (choice.message and not choice.delta):
                    self._finish(choice)
        elif chunk.usage:
            self._totalled_at = self.progress
        elif chunk.detail or (chunk.message and chunk.code):
            raise classify({"message": chunk.message or chunk.detail, "code": chunk.code})
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.get("usage")):
            self._usage = usage

    def read_other(self, data: bytes) -> None:
        if data.strip() == b"[DONE]":
            # Some servers never give a finish reason. A gateway adds [DONE] to a broken stream too, but not its usage.
            if self.stop is None and self._totalled_at == self.progress and count(self._usage, "completion_tokens"):
                self.stop = StopReason.STOP
            self.close()

    def _read_delta(self, delta: Delta) -> None:
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._think(reasoning, "reasoning_content" if delta.reasoning_content else "reasoning")
        if content := delta.content or (delta.audio and delta.audio.get("transcript")):
            if type(content) is str:
                self._text.append(content)
                self.emit(TextDelta, content)
            else:
                self._read_blocks(content)
        if delta.tool_calls:
            for position, fragment in enumerate(delta.tool_calls):
                self._read_fragment(fragment, position)
        if delta.reasoning_details:
            self._read_details(delta.reasoning_details)
        if delta.refusal:
            self._refusal.append(delta.refusal)
            self.progress += len(delta.refusal)

    def _think(self, text: object, field: str) -> None:
        if isinstance(text, str):
            self._reasoning_field = field
            self._reasoning.append(text)
            self.emit(ReasoningDelta, text)

    def _read_blocks(self, blocks: Any) -> None:
        for block in blocks:
            if block.get("type") == "text":
                self._read_delta(Delta(block.get("text")))
            elif block.get("type") == "thinking":
                thought = block.get("thinking")
                if isinstance(thought, list):
                    thought = "".join(piece.get("text", "") for piece in thought)
                self._think(thought, "content")
            else:
                self._unknown.append(block)
                self.progress += 1

    def _read_details(self, details: list[Json]) -> None:
        """OpenRouter streams each block of reasoning in pieces, and wants it back whole."""
        for detail in details:
            self.progress += 1
            last = self._details[-1] if self._details else {}
            same_block = all(last.get(key) == detail.get(key) for key in ("type", "index"))
            if not last or not same_block or "data" in detail or last.get("signature"):
                self._details.append(detail)
                continue
            for key, value in detail.items():
                if value:
                    last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value

    def _read_fragment(self, fragment: Fragment, position: int) -> None:
        function = fragment.function or Function()
        index, id, name, piece = fragment.index, fragment.id, function.name or "", arguments_text(function.arguments)
        if not (id or name or piece or fragment.extra_content):
            return
        call = (self._latest.get((index, id)) if id else None) or self._latest.get(index)
        if call is None and not name and self._calls and None in (index, self._calls[-1].index):
            call = self._calls[-1]  # an index on some of its fragments only
        if call is None or (name and call.name and self._starts_another(call, id, name, piece)):
            echo = call is not None and not position and name == call.name and (not id or id == call.id)
            call = Call(index, id, name, [], repeats=call if echo else None)
            self._calls.append(call)
            self.progress += 1
        elif name != call.name:
            call.name += name
        call.id = call.id or id
        self._latest[index] = self._latest[index, call.id] = call
        if fragment.extra_content:
            call.native = {"extra_content": fragment.extra_content}
        if piece:
            if call.pieces == ["{}"] and piece.startswith("{"):  # a placeholder, and now the real arguments
                call.pieces.clear()
            call.pieces.append(piece)
            self.progress += len(piece)

    def _starts_another(self, call: Call, id: object, name: str, piece: str) -> bool:
        """Whether a named fragment is a new call, given that neither index nor id can be relied on to change."""
        if id and call.id and id != call.id:
            return True
        if name != call.name:  # unless it is the name that comes in pieces
            return bool(call.pieces) or not any(known.startswith(call.name + name) for known in self.tool_names)
        if id and call.pieces == ["{}"]:  # only a placeholder so far
            return False
        return piece.lstrip()[:1] in ("", "{") and call.is_whole()

    def _finish(self, choice: Choice) -> None:
        reason = (choice.finish_reason or "").lower()
        if choice.error:
            raise classify(choice.error)
        if choice.message and not self.progress:  # a whole reply, and not a summary of what was streamed
            self._read_delta(choice.message)
        if reason in _FAILED:
            raise ModelError(f"the server gave up on the reply ({reason})", "server")
        if reason in _FILTERED:  # raised by `parts`, once the usage that follows has been read
            self._refusal = self._refusal or [f"a content filter stopped it ({reason})"]
        self.filled_window |= reason in _WINDOW_FULL
        self._promised_calls = reason == "tool_calls"
        self.finish(StopReason.LENGTH if reason in _CUT_SHORT else StopReason.STOP)

    def parts(self) -> list[Part]:
        if self._refusal:
            raise refusal("".join(self._refusal))
        if self._promised_calls and not (self._calls or self._text):
            raise ModelError("the reply ended in tool calls that it did not contain", "protocol")
        parts: list[Part] = []
        if self._reasoning or self._details:
            native = {"details": clean_json(self._details)} if self._details else {"field": self._reasoning_field}
            parts.append(ReasoningPart("".join(self._reasoning), native))
        if self._unknown:
            parts += [OpaquePart(clean_json(block)) for block in self._unknown]
        if self._text:
            parts.append(TextPart("".join(self._text)))
        for call in self._calls:
            if not call.is_echo():
                parts.append(self.call(call.id, call.name, call.arguments(), call.native))
        return parts

    def usage(self) -> Usage:
        usage = self._usage if isinstance(self._usage, dict) else {}
        sent, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        read = count(usage, "prompt_tokens_details", "cached_tokens") or count(
            usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens") or usage.get("cached_tokens")
        )
        reasoning = count(usage, "completion_tokens_details", "reasoning_tokens")
        if reasoning and count(usage, "total_tokens") == sent + written + reasoning:
            written += reasoning  # this server counts it apart
        cache_write = count(usage, "prompt_tokens_details", "cache_write_tokens")
        return Usage(sent, written, read, cache_write, reasoning, self.origin, dollars(usage))
