"""`ConversationState`: messages and token accounting."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, overload

import msgspec

from perdure.types.collections import MessageList
from perdure.types.counters import Counters
from perdure.types.errors import ConfigError, DecodeError
from perdure.types.messages import Message, StopReason
from perdure.types.settings import require_count
from perdure.types.text import clean, clean_json
from perdure.types.wire import convert, read

T = TypeVar("T")


class ToolResult(msgspec.Struct, frozen=True):
    tool_call_id: str
    content: str
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class TokenSource:
    """A context size, and where the figure comes from."""

    kind: Literal["real", "heuristic", "none"]
    tokens: int | None = None

    @classmethod
    def real(cls, tokens: int) -> TokenSource:
        return cls("real", tokens)

    @classmethod
    def heuristic(cls, tokens: int) -> TokenSource:
        return cls("heuristic", tokens)

    @classmethod
    def none(cls) -> TokenSource:
        return cls("none")


class _Wire(Counters, kw_only=True, omit_defaults=False):
    messages: list[Message]
    tool_results: list[ToolResult] = []  # noqa: RUF012 - msgspec copies it

    def check(self) -> None:
        super().check()
        for m, message in enumerate(self.messages):
            for p, part in enumerate(message.parts):
                if native := getattr(part, "native", None):
                    read(native, Any, f"messages[{m}].parts[{p}].native")


class _Counter(Generic[T]):
    """A field of the state's `Counters`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, state: None, owner: type) -> _Counter[T]: ...
    @overload
    def __get__(self, state: ConversationState, owner: type) -> T: ...
    def __get__(self, state: ConversationState | None, owner: type) -> Any:
        return self if state is None else getattr(state.internal, self._name)

    def __set__(self, state: ConversationState, value: T) -> None:
        setattr(state.internal, self._name, value)


class ConversationState:
    """A conversation's messages and what they have cost. `session.conversation` is a live, read-only one."""

    iteration = _Counter[int]()
    stop_reason = _Counter[StopReason | None]()
    total_tokens = _Counter[int]()
    input_tokens = _Counter[int]()
    output_tokens = _Counter[int]()
    last_input_tokens = _Counter[int | None]()
    last_estimate_at_report = _Counter[int | None]()
    last_estimate_divergence = _Counter[float | None]()

    def __init__(
        self, messages: Iterable[Message] = (), *, tool_results: Iterable[ToolResult] = (), **counters: Any
    ) -> None:
        self._messages = MessageList(messages)
        self.tool_results = list(tool_results)
        self.internal = Counters(**counters)
        self._warned = False

    @staticmethod
    def default() -> ConversationState:
        return ConversationState()

    def _counters_to_change(self) -> Counters:
        return self.internal

    @property
    def messages(self) -> list[Message]:
        return self._messages

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self._messages[:] = list(messages)

    def add_user_message(self, content: str) -> None:
        self._messages.append(Message.user(content))

    def add_assistant_message(self, content: str) -> None:
        self._messages.append(Message.assistant(content))

    def add_tool_result(self, tool_call_id: str, content: str) -> None:
        self._messages.append(Message.tool_result(tool_call_id, content))
        self.tool_results.append(ToolResult(clean(tool_call_id), clean(content)))

    def replace_messages(self, messages: Iterable[Message]) -> None:
        self.messages = messages

    def increment_iteration(self) -> None:
        self.iteration += 1

    def set_stop_reason(self, reason: StopReason) -> None:
        if reason not in list(StopReason):
            raise ConfigError(f"The reason must be a StopReason, such as StopReason.TOOL_USE, not {reason!r}")
        self.stop_reason = StopReason(reason)

    def record_usage(self, input: int, output: int) -> None:
        """Add one model call to the totals, and keep its input count as the latest report."""
        require_count("input", input)
        require_count("output", output)
        self._counters_to_change().add(input, output)
        self.record_provider_turn(input, self.estimate_tokens())

    def record_provider_turn(self, input_tokens: int, estimate_at_report: int) -> None:
        require_count("input_tokens", input_tokens)
        require_count("estimate_at_report", estimate_at_report)
        self._counters_to_change().report(input_tokens, estimate_at_report)
        if self.internal.has_drifted and not self._warned:
            self._warned = True
            self.internal.warn_of_drift()

    def current_token_source(self) -> TokenSource:
        if (reported := self.last_input_tokens) is not None:
            return TokenSource.real(reported)
        return TokenSource.heuristic(self.estimate_tokens()) if self._messages else TokenSource.none()

    def estimate_tokens(self) -> int:
        """The messages' serialized bytes divided by 4."""
        return self._messages.size // 4

    def is_complete(self) -> bool:
        return self.stop_reason is not None

    def clear(self) -> None:
        self._messages.clear()
        self.tool_results = []
        self.internal = Counters()
        self._warned = False

    def clone(self) -> ConversationState:
        """An independent copy, which may be changed freely."""
        clone = ConversationState(self._messages, tool_results=self.tool_results)
        clone.internal = copy.copy(self.internal)
        return clone

    def clone_from(self, source: ConversationState) -> None:
        """Become a copy of `source`."""
        source = source.clone()
        self.messages, self.tool_results, self.internal = source.messages, source.tool_results, source.internal

    def __copy__(self) -> ConversationState:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return ConversationState.from_dict, (self.to_dict(),)

    def to_dict(self) -> dict[str, Any]:
        state = self.clone()
        wire = _Wire(messages=list(state.messages), tool_results=state.tool_results, **_fields(state.internal))
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(wire))
        return result

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ConversationState:
        try:
            data = clean_json(data)
        except RecursionError:
            raise DecodeError("ConversationState", "is nested too deeply") from None
        wire = convert(data, _Wire, "ConversationState")
        wire.check()
        return ConversationState(**_fields(wire))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ConversationState):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in _Wire.__struct_fields__)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<ConversationState: {len(self._messages)} messages, {self.total_tokens} tokens>"


_fields = msgspec.structs.asdict


@dataclass(frozen=True, slots=True)
class Projection:
    """The expected size of the next request."""

    tokens: int
    source: Literal["real", "heuristic"]  # real: a reported count, plus an estimate of what has changed since
    scale: float  # real tokens for each estimated one, as this session has shown
    context_window: int | None
    compact_at: int | None
