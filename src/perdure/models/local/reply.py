"""Taking a streamed reply apart into text, reasoning and tool calls."""

import json
import re

from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.messages import ToolCallPart

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')


class ReplyParser:
    """Is fed pieces of text, and gives back the deltas that are safe to show. A tag may span pieces."""

    def __init__(self, *, tools: bool, thinking: bool = False) -> None:
        self._tools = tools
        self._thinking = thinking  # some templates open the reasoning block themselves
        self._began = False  # reasoning counts only before any text
        self._held = ""
        self._calls: list[str] | None = None  # everything from the first call onwards

    def feed(self, piece: str) -> list[TextDelta | ReasoningDelta]:
        if self._calls is not None:
            self._calls.append(piece)
            return []
        text, self._held = self._held + piece, ""
        if self._thinking:
            reasoning, closed, rest = self._until(THINK_CLOSE, text)
            self._thinking = not closed
            return [*([ReasoningDelta(reasoning)] if reasoning else []), *(self.feed(rest) if closed else [])]
        if not self._began:
            text = text.lstrip()
            if text.startswith(THINK_OPEN):
                self._thinking = True
                return self.feed(text.removeprefix(THINK_OPEN))
            if THINK_OPEN.startswith(text):
                self._held = text
                return []
            self._began = True
        if self._tools:
            text, opened, rest = self._until(CALL_OPEN, text)
            if opened:
                self._calls = [rest]
        return [TextDelta(text)] if text else []

    def _until(self, tag: str, text: str) -> tuple[str, str, str]:
        """Like `partition`, but holds back an ending that may be the start of the tag."""
        if tag not in text and (start := text.rfind("<")) >= 0 and tag.startswith(text[start:]):
            text, self._held = text[:start], text[start:]
        return text.partition(tag)

    def finish(self) -> list[TextDelta | ReasoningDelta]:
        held, self._held = self._held, ""
        return [ReasoningDelta(held) if self._thinking else TextDelta(held)] if held else []

    def calls(self) -> list[ToolCallPart]:
        """The calls in the reply. One that cannot be read is kept as it was written, so that the model is told."""
        text, calls = "".join(self._calls or ()), []
        while text := text.lstrip():
            try:
                value, end = json.JSONDecoder(strict=False).raw_decode(text)
            except (ValueError, RecursionError):
                broken = text.partition(CALL_OPEN)[0].partition(CALL_CLOSE)[0]
                calls.append(ToolCallPart("", found[1] if (found := _NAME.search(broken)) else "unknown", broken))
                end = len(broken)
            else:
                calls += [_call(item) for item in (value if isinstance(value, list) else [value])]
            text = text[end:].partition(CALL_OPEN)[2]
        return calls


def _call(value: object) -> ToolCallPart:
    fields = value if isinstance(value, dict) else {}
    arguments = fields.get("arguments", fields.get("parameters", {}))
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCallPart("", str(fields.get("name") or "unknown"), written)
