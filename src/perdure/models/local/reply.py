"""Taking a streamed reply apart into text, reasoning and tool calls."""

import json
import re

from perdure.models.thoughts import Delta, ThoughtSplitter
from perdure.types.deltas import TextDelta
from perdure.types.messages import ToolCallPart

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')


class ReplyParser:
    """Is fed pieces of text, and gives back the deltas that are safe to show. A tag may span pieces."""

    def __init__(self, *, tools: bool, thinking: bool = False) -> None:
        self._tools = tools
        self._splitter = ThoughtSplitter(is_open=thinking)  # some templates open the reasoning block themselves
        self._began = False
        self._held = ""  # what may be the start of a call's tag
        self._calls: list[str] | None = None  # everything from the first call onwards

    def feed(self, piece: str) -> list[Delta]:
        return self._without_calls(self._splitter.feed(piece))

    def finish(self) -> list[Delta]:
        deltas = self._without_calls(self._splitter.finish())
        held, self._held = self._held, ""
        return [*deltas, TextDelta(held)] if held else deltas

    def _without_calls(self, deltas: list[Delta]) -> list[Delta]:
        shown = (TextDelta(self._before_calls(one.text)) if isinstance(one, TextDelta) else one for one in deltas)
        return [delta for delta in shown if delta.text]

    def _before_calls(self, piece: str) -> str:
        if self._calls is not None:
            self._calls.append(piece)
            return ""
        text, self._held = self._held + (piece if self._began else piece.lstrip()), ""
        self._began = self._began or bool(text)
        if not self._tools:
            return text
        text, opened, rest = text.partition(CALL_OPEN)
        if opened:
            self._calls = [rest]
        elif (start := text.rfind("<")) >= 0 and CALL_OPEN.startswith(text[start:]):
            text, self._held = text[:start], text[start:]
        return text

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
