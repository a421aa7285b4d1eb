"""What the readers of all protocols share. A reader is fed the data of events, and does no I/O."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from perdure.models.failures import classify
from perdure.models.sse import ErrorData
from perdure.models.thoughts import Delta
from perdure.ports.model import ModelReply
from perdure.types.errors import ModelError
from perdure.types.messages import Message, Part, StopReason, ToolCallPart, Usage
from perdure.types.text import clean, clean_json

Json = dict[str, Any]

MAX_REPLY_CHARS = 4_000_000  # of text, reasoning and arguments: about eight times the longest reply of any model

# What reading JSON of the wrong shape raises.
_MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)


class Reader(ABC):
    decoder: ClassVar[msgspec.json.Decoder[Any]]

    def __init__(self, origin: str, tool_names: Mapping[str, str]) -> None:
        self.origin = origin
        self.tool_names = tool_names  # from the name on the wire to the tool's own
        self.deltas: list[Delta] = []  # for the caller to take
        self.progress = 0  # grows with the reply, and not with keep-alives in any disguise
        self.stop: StopReason | None = None  # set once the reply is whole
        self.closed = False  # not even usage can follow
        self.is_working_unseen = False  # thinking, or running a tool of its own, and so keep-alives are all there is
        self.paused_at: str | None = None  # set if the reply is to be continued: the provider's token, if it has one
        self.filled_window = False  # it was cut short because the context window was full
        self._mended = False
        self._half_pair = ""

    @abstractmethod
    def read(self, event: Any) -> None:
        """Take in one event, or a whole reply, as `decoder` made it."""

    @abstractmethod
    def parts(self) -> list[Part]: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    def read_other(self, data: bytes) -> None:
        """Take in data that is not a JSON object: as a rule, a keep-alive."""
        return

    def feed(self, events: list[bytes]) -> None:
        try:
            for data in events:
                if self.closed:
                    break
                if type(data) is ErrorData:
                    raise classify(data)
                if data[:1] == b"{" or data.lstrip()[:1] == b"{":
                    self.read(self.decode(data))
                else:
                    self.read_other(data)
        except _MISSHAPEN as error:
            raise _unreadable(error) from None
        if self.progress > MAX_REPLY_CHARS:
            remedy = "Set max_output_tokens on the model."
            raise ModelError(f"the reply is over the limit of {MAX_REPLY_CHARS:,} characters. {remedy}", "too_large")

    def decode(self, data: bytes) -> Any:
        try:
            return self.decoder.decode(data)
        except ValueError:  # msgspec refuses invalid UTF-8, lone surrogates and raw control characters
            self._mended = True
            return msgspec.convert(parse_leniently(data), self.decoder.type)

    def reply(self) -> ModelReply:
        try:
            parts, usage = self.parts(), self.usage()
        except _MISSHAPEN as error:
            raise _unreadable(error) from None
        if self.stop is None:
            raise ModelError("the reply ended before it was finished", "protocol")
        calls = self.stop is StopReason.STOP and ToolCallPart in map(type, parts)
        return ModelReply(
            Message("assistant", tuple(parts), self.origin),
            StopReason.TOOL_USE if calls else self.stop,
            usage if usage.input_tokens or usage.output_tokens else None,
        )

    def usage_so_far(self) -> Usage | None:
        """What the provider has counted, if anything, for a reply that may never be whole."""
        try:
            usage = self.usage()
        except _MISSHAPEN:
            return None
        return usage if usage.input_tokens or usage.output_tokens else None

    def finish(self, stop: StopReason) -> None:
        self.progress += self.stop is None
        if self.stop is not StopReason.LENGTH:  # some servers follow it with a plain stop
            self.stop = stop

    def close(self) -> None:
        if self.stop is None:
            self.reply()  # which says what is wrong
        self.closed = True
        self.progress += 1

    def emit(self, kind: type[Delta], text: str) -> None:
        if type(text) is not str:
            raise TypeError(f"expected text, got {type(text).__name__}")
        self.progress += len(text)
        if self._mended or "\0" in text:
            # A server that counts in UTF-16 may end a chunk in the middle of a character.
            text, self._half_pair = self._half_pair + text, ""
            if "\ud800" <= text[-1:] <= "\udbff":
                text, self._half_pair = text[:-1], text[-1]
            text = clean(text)
        if text:
            self.deltas.append(kind(text))

    def call(self, id: object, name: object, arguments: object, native: Json | None = None) -> ToolCallPart:
        name = str(name or "")
        text = arguments_text(arguments)
        text = "{}" if text.strip() in ("", "null") else text
        return ToolCallPart(str(id or ""), self.tool_names.get(name, name), text, native=native and clean_json(native))


def parse_leniently(data: bytes | str) -> Any:
    text = data if isinstance(data, str) else data.decode("utf-8", "replace")
    return json.loads(text, strict=False, parse_constant=lambda _: None, parse_float=_finite)


def _finite(number: str) -> float | None:
    return value if math.isfinite(value := float(number)) else None


def arguments_text(arguments: object) -> str:
    """Some servers send an object, or null, where a string of JSON belongs."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))


def count(usage: object, *path: str) -> int:
    """A token count, or 0. A reply is too dear to throw away over its accounting."""
    for key in path:
        if not isinstance(usage, dict):
            return 0
        usage = usage.get(key)
    return int(usage) if usage and isinstance(usage, (int, float)) and 0 < usage < 1e12 else 0


def dollars(usage: object) -> float | None:
    """What a router says that it charged. With the user's own upstream key that is only its fee."""
    cost = usage.get("cost") if isinstance(usage, dict) and not usage.get("is_byok") else None
    return float(cost) if isinstance(cost, (int, float)) and 0 <= cost < 1e12 else None


def _unreadable(error: Exception) -> ModelError:
    return ModelError(f"the reply cannot be read: {error}", "protocol")
