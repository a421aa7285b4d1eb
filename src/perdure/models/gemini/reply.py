"""Reading a reply."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from perdure.models.failures import classify, refusal
from perdure.models.reader import Json, Reader, count, parse_leniently
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ModelError, ModelErrorKind
from perdure.types.messages import OpaquePart, Part, ReasoningPart, StopReason, TextPart, Usage
from perdure.types.text import clean_json

_STOPS = {"STOP": StopReason.STOP, "MAX_TOKENS": StopReason.LENGTH, "CONTINUATION": StopReason.LENGTH}
# Every reason that is in neither table is one filter or another.
_FAILURES: dict[str, ModelErrorKind] = {
    "MALFORMED_FUNCTION_CALL": "protocol",
    "MALFORMED_RESPONSE": "protocol",
    "UNEXPECTED_TOOL_CALL": "protocol",
    "TOO_MANY_TOOL_CALLS": "protocol",
    "MISSING_THOUGHT_SIGNATURE": "request",
    "OTHER": "server",
}


class Content(Struct, gc=False):
    parts: list[Json] | None = None


class Candidate(Struct, rename="camel", gc=False):
    content: Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    continuation_token: str | None = None


class Chunk(Struct, rename="camel", gc=False):
    candidates: list[Candidate] | None = None
    usage_metadata: Any = None
    prompt_feedback: Json | None = None
    error: Any = None


class Passage(Struct):
    """Text or thought that came in pieces. A signature closes it."""

    is_thought: bool
    pieces: list[str]
    native: Json | None = None


class GeminiReader(Reader):
    decoder = msgspec.json.Decoder(Chunk)

    def __init__(self, origin: str, tool_names: Mapping[str, str]) -> None:
        super().__init__(origin, tool_names)
        self._parts: list[Passage | Part] = []
        self._usage: Json = {}
        self._token: str | None = None

    def read(self, chunk: Chunk) -> None:
        if chunk.error:
            raise classify(chunk.error)
        if (feedback := chunk.prompt_feedback) and feedback.get("blockReason"):
            raise refusal(
                f"{feedback.get('blockReasonMessage') or 'the prompt was blocked'} ({feedback['blockReason']})"
            )
        if isinstance(chunk.usage_metadata, dict):
            self._usage |= chunk.usage_metadata
        if chunk.candidates:
            candidate = chunk.candidates[0]
            for part in (candidate.content and candidate.content.parts) or ():
                self._read_part(part)
            self._token = candidate.continuation_token or self._token
            if (reason := candidate.finish_reason) and reason != "FINISH_REASON_UNSPECIFIED":
                self._finish(reason, candidate.finish_message)

    def read_other(self, data: bytes) -> None:
        if data.startswith(b"["):  # without SSE, the chunks come as one array
            for chunk in msgspec.convert(parse_leniently(data), list[Chunk]) if data != b"[DONE]" else ():
                self.read(chunk)

    def _read_part(self, part: Json) -> None:
        signature = part.get("thoughtSignature")
        native = {"thoughtSignature": clean_json(signature)} if signature else None
        if (call := part.get("functionCall")) is not None:
            self._parts.append(self.call(call.get("id"), call.get("name"), call.get("args"), native))
            self.progress += 1
        elif "text" not in part and part.keys() - {"thought", "thoughtSignature"}:
            self._parts.append(OpaquePart(clean_json(part)))
            self.progress += 1
        elif (text := part.get("text") or "") or native:
            is_thought = bool(part.get("thought"))
            last = self._parts[-1] if self._parts else None
            if type(last) is not Passage or last.native or last.is_thought != is_thought:
                self._parts.append(last := Passage(is_thought, []))
            last.pieces.append(text)
            last.native = native
            self.emit(ReasoningDelta if is_thought else TextDelta, text)

    def _finish(self, reason: str, message: str | None) -> None:
        if reason in _FAILURES:
            raise ModelError(f"the model failed to reply ({reason}). {message or ''}".strip(), _FAILURES[reason])
        if reason not in _STOPS:
            raise refusal(f"{message or 'a content filter stopped it'} ({reason})")
        self.paused_at = self._token if reason == "CONTINUATION" else None
        self.finish(_STOPS[reason])

    def parts(self) -> list[Part]:
        return [
            (ReasoningPart if part.is_thought else TextPart)("".join(part.pieces), part.native)
            if isinstance(part, Passage)
            else part
            for part in self._parts
        ]

    def usage(self) -> Usage:
        usage = self._usage
        sent = count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount")
        thoughts = count(usage, "thoughtsTokenCount")
        written = count(usage, "candidatesTokenCount") + thoughts
        return Usage(sent, written, count(usage, "cachedContentTokenCount"), 0, thoughts, self.origin)
