"""Reasoning that a server leaves in the text, between tags, because it has no parser for it."""

import re

from msgspec.structs import replace

from perdure.ports.model import ModelReply, ModelRequest
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.messages import Part, ReasoningPart, TextPart

Delta = TextDelta | ReasoningDelta

THINK = "<think>"
CLOSINGS = {
    THINK: "</think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<seed:think>": "</seed:think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
}
_ALSO_ASKED_FOR = ("<thinking>", "<thought>", "<reasoning>")  # by programs, which then expect them in the answer
_OPENING = re.compile("|".join(map(re.escape, CLOSINGS)))
_MOST_BLANKS = 100  # before a tag
# Where the template opened the block, the reply has only its end. In prose, a blank or a quote comes before the tag.
_UNOPENED = r"(?<![ `'\"])</think>(?=\n)|(?<=\n)</think>"


class ThoughtSplitter:
    """Is fed a reply's text in pieces, which may split a tag. Only blocks before the answer are reasoning."""

    __slots__ = ("_held", "_is_open", "_request", "is_in_answer", "opening")

    def __init__(self, request: ModelRequest | None = None, *, is_open: bool = False) -> None:
        self._request = request
        self._is_open = is_open
        self._held = ""
        self.opening = THINK if is_open else ""  # of the latest block
        self.is_in_answer = False  # from then on, all is text

    def sort(self, deltas: list[Delta]) -> list[Delta]:
        done: list[Delta] = []
        for index, delta in enumerate(deltas):
            if self.is_in_answer:
                return done + deltas[index:]
            done += self.feed(delta.text) if type(delta) is TextDelta else [delta]
        return done

    def feed(self, piece: str) -> list[Delta]:
        text, self._held = self._held + piece, ""
        deltas: list[Delta] = []
        while text and not self.is_in_answer:
            text = self._read_thought(text, deltas) if self._is_open else self._read_start(text)
        return [*deltas, TextDelta(text)] if text else deltas

    def finish(self) -> list[Delta]:
        held, self._held = self._held, ""
        return [ReasoningDelta(held) if self._is_open else TextDelta(held)] if held else []

    def _read_start(self, text: str) -> str:
        start = text.lstrip()
        text = start if self.opening else text  # blanks after a block belong to neither side
        if len(text) - len(start) <= _MOST_BLANKS:
            if (tag := _OPENING.match(start)) and not self._was_asked_for(tag[0]):
                self._is_open, self.opening = True, tag[0]
                return start[tag.end() :]
            if not tag and start[:1] in "<[◁" and any(opening.startswith(start) for opening in CLOSINGS):
                self._held = text
                return ""
        self.is_in_answer = True
        return text

    def _read_thought(self, text: str, deltas: list[Delta]) -> str:
        closing = CLOSINGS[self.opening]
        thought, closed, rest = text.partition(closing)
        if closed:
            self._is_open = False
        elif (start := thought.rfind(closing[0])) >= 0 and closing.startswith(thought[start:]):
            thought, self._held = thought[:start], thought[start:]
        if thought:
            deltas.append(ReasoningDelta(thought))
        return rest

    def _was_asked_for(self, tag: str) -> bool:
        return tag in _ALSO_ASKED_FOR and (self._request is None or _mentions(self._request, f"{tag}|XML"))


def with_thoughts_apart(reply: ModelReply, request: ModelRequest) -> ModelReply:
    parts = reply.message.parts
    if TextPart not in map(type, parts):
        return reply
    place = next((index for index, part in enumerate(parts) if type(part) is TextPart and part.text), None)
    if place is None or not isinstance(first := parts[place], TextPart):
        return reply
    text = first.text
    if "</think>" in text and (end := re.search(_UNOPENED, text)):
        is_quoted = THINK in text[: end.start()] or text.count("```", 0, end.start()) % 2
        if not (is_quoted or ReasoningPart in map(type, parts) or _mentions(request, "</think>")):
            text = THINK + text
    if not _OPENING.search(text, 0, 2 * _MOST_BLANKS):
        return reply
    splitter = ThoughtSplitter(request)
    deltas = splitter.feed(text) + splitter.finish()
    if not splitter.opening:
        return reply
    thought, answer = ("".join(one.text for one in deltas if type(one) is kind) for kind in (ReasoningDelta, TextDelta))
    apart: list[Part] = [ReasoningPart(thought, {"tag": splitter.opening})] if thought.strip() else []
    apart += [replace(first, text=answer)] if answer else []
    return replace(reply, message=replace(reply.message, parts=(*parts[:place], *apart, *parts[place + 1 :])))


def _mentions(request: ModelRequest, pattern: str) -> bool:
    texts = (request.instructions, *(message.text for message in request.messages if message.role == "user"))
    return any(re.search(pattern, text, re.I) for text in texts)
