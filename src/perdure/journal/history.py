"""Making any list of messages into a history that every provider accepts."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from perdure.journal.transcript import parse_arguments
from perdure.journal.window import Window
from perdure.types.messages import MediaPart, Message, Part, TextPart, ToolCallPart, ToolResultPart

_OPENING = Message.user("(Earlier messages have been removed.)")
_CONTINUE = Message.user("Continue.")
_NO_RESULT = "No result was recorded for this call."


class History:
    """The valid form of a window. While the window only grows so does this, at the cost of what is new."""

    def __init__(self) -> None:
        self._source: tuple[Window, int] | None = None
        self._read = 0
        self._messages: list[Message] = []
        self._call_ids: set[str] = set()

    def of(self, window: Window) -> list[Message]:
        """Call it only while no call is open: one that has no result now is taken never to get one."""
        if self._source != (window, window.generation):
            self._source, self._read, self._messages, self._call_ids = (window, window.generation), 0, [], set()
        self.extend([slot.message for slot in window.slots[self._read :]])
        self._read = len(window.slots)
        return self.close()

    def extend(self, messages: Sequence[Message]) -> None:
        results: dict[str, list[Message]] = {}  # by call id, the earliest last
        for message in reversed(messages):
            is_plain = message.role == "tool" and len(message.parts) == 1
            for part in reversed(message.parts):
                if type(part) is ToolResultPart:
                    results.setdefault(part.tool_call_id, []).append(message if is_plain else Message("tool", (part,)))
        for message in messages:
            if message.role == "user":
                self._add(message, [part for part in message.parts if type(part) is MediaPart or _is_text(part)])
            elif message.role == "assistant":
                self._add_reply(message, results)

    def close(self) -> list[Message]:
        if not self._messages or self._messages[0].role != "user":
            self._messages.insert(0, _OPENING)
        if self._messages[-1].role == "assistant":
            self._messages.append(_CONTINUE)
        return self._messages.copy()

    def _add(self, message: Message, parts: list[Part]) -> None:
        if parts:
            self._messages.append(message if tuple(parts) == message.parts else replace(message, parts=tuple(parts)))

    def _add_reply(self, message: Message, results: dict[str, list[Message]]) -> None:
        parts: list[Part] = []
        answers: list[Message] = []
        for part in message.parts:
            if type(part) is ToolCallPart:
                waiting = results.get(part.id)
                answer = waiting.pop() if waiting else Message.tool_result(part.id, _NO_RESULT, is_error=True)
                call = self._sendable(part)
                if call.id != part.id:
                    answer = Message("tool", (replace(answer.tool_results[0], tool_call_id=call.id),))
                parts.append(call)
                answers.append(answer)
            elif type(part) is TextPart:
                if part.native or _is_text(part):
                    parts.append(part)
            elif not isinstance(part, ToolResultPart | MediaPart):
                parts.append(part)
        if answers or any(map(_is_text, parts)):  # reasoning alone cannot be sent
            self._add(message, parts)
            self._messages += answers

    def _sendable(self, call: ToolCallPart) -> ToolCallPart:
        while not call.id or call.id in self._call_ids:  # only in imported or edited history
            call = replace(call, id=f"{call.id or 'call'}_{len(self._call_ids)}")
        self._call_ids.add(call.id)
        try:
            arguments = parse_arguments(call.arguments)
        except ValueError:  # its result quotes what the model wrote
            return replace(call, arguments="{}")
        if call.arguments.lstrip().startswith("{"):
            return call
        return replace(call, arguments=msgspec.json.encode(arguments).decode())


def _is_text(part: Part) -> bool:
    return type(part) is TextPart and bool(part.text) and not part.text.isspace()


def valid_history(messages: Sequence[Message]) -> list[Message]:
    history = History()
    history.extend(messages)
    return history.close()
