"""`AgentContext`: one execution."""

from __future__ import annotations

from typing import Any, Generic, Self

from msgspec import Struct, field
from msgspec.structs import replace
from typing_extensions import TypeVar

from perdure.context.bus import BUFFER, EventBus, Subscription
from perdure.context.questions import Questions
from perdure.context.signal import Signal
from perdure.types.errors import ConfigError
from perdure.types.event import AgentEvent
from perdure.types.settings import ContextConfig, require_number
from perdure.types.wire import require_json

Deps = TypeVar("Deps", default=Any)
C = TypeVar("C", bound="AgentContext[Any]")
_ABSENT = object()


class Shared(Struct, frozen=True):
    """The parts of a context that its clones share, and that the engine replaces for a run or a call."""

    values: dict[str, Any] = field(default_factory=dict)
    signal: Signal = field(default_factory=Signal)
    bus: EventBus = field(default_factory=EventBus)
    config: ContextConfig = field(default_factory=ContextConfig)
    is_configured: bool = False  # by its user, which outranks an agent's settings
    json_only: bool = False
    parent: AgentContext[Any] | None = None
    questions: Questions | None = None


def derive(context: C, **changes: Any) -> C:
    """A clone with some of its `Shared` parts replaced."""
    derived = object.__new__(type(context))
    derived.__dict__ = context.__dict__.copy()
    if changes:
        derived.internal = replace(context.internal, **changes)
    return derived


class AgentContext(Generic[Deps]):
    """Values, an interrupt signal, an event bus and settings. Every method is safe to call from any thread.

    A tool gets one by taking a parameter of this type.
    """

    def __init__(self, execution_id: str, session_id: str | None = None, *, deps: Deps | None = None) -> None:
        self.execution_id = execution_id
        self.session_id = session_id
        self.deps: Deps = deps  # type: ignore[assignment]
        self.idempotency_key = ""  # in a tool, the call's id: unique, and the same after a crash
        self.internal = Shared()

    @classmethod
    def with_session(cls, execution_id: str, session_id: str) -> Self:
        return cls(execution_id, session_id)

    def child(self, execution_id: str) -> Self:
        """A context with values of its own, which shares this one's interrupt signal and event bus."""
        child = derive(self, parent=self, values={}, json_only=False)
        child.execution_id = execution_id
        return child

    def with_config(self, config: ContextConfig) -> Self:
        """The same context, values included, under other settings."""
        if not isinstance(config, ContextConfig):
            raise ConfigError(f"with_config takes a ContextConfig(…), not a {type(config).__name__}")
        return derive(self, config=config, is_configured=True)

    def clone(self) -> Self:
        """Another handle on the same values, interrupt signal and event bus."""
        return derive(self)

    @property
    def config(self) -> ContextConfig:
        return self.internal.config

    @property
    def parent(self) -> AgentContext[Any] | None:
        return self.internal.parent

    def get(self, key: str, default: Any = None) -> Any:
        return self.internal.values.get(key, default)

    def set(self, key: str, value: Any) -> None:
        """Keep a value. In a stored session it must be JSON, since it is journaled."""
        if self.internal.json_only:
            require_json({key: value}, f"The context value {key!r} of a stored session")
        self.internal.values[key] = value

    def remove(self, key: str) -> Any:
        """Drop a value and return it, or None."""
        return self.internal.values.pop(key, None)

    def contains(self, key: str) -> bool:
        return key in self.internal.values

    def keys(self) -> list[str]:
        return list(self.internal.values)

    def find(self, key: str, default: Any = None) -> Any:
        """The value in this context or else in its nearest ancestor that has it."""
        context: AgentContext[Any] | None = self
        while context is not None:
            if (value := context.internal.values.get(key, _ABSENT)) is not _ABSENT:
                return value
            context = context.parent
        return default

    def is_interrupted(self) -> bool:
        return self.internal.signal.is_set

    def trigger_interrupt(self) -> None:
        self.internal.signal.set()

    def clear_interrupt(self) -> None:
        self.internal.signal.clear()

    async def wait_for_interrupt(self) -> None:
        await self.internal.signal.wait()

    def emit_event(self, event: AgentEvent) -> None:
        if not isinstance(event, AgentEvent):
            raise ConfigError(f"emit_event takes an AgentEvent(event_type, data), not a {type(event).__name__}")
        self.internal.bus.emit(event)

    def subscribe(self, event_type: str = "*", *, buffer: int = BUFFER) -> Subscription:
        """Receive the events of one type, or all of them, from now on."""
        if not isinstance(event_type, str):
            raise ConfigError(f"subscribe takes an event's name, such as 'text_delta', not {event_type!r}")
        require_number("buffer", buffer)
        bus = self.internal.bus.shared
        bus.add(subscription := Subscription(bus, event_type, buffer))
        return subscription

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.execution_id!r}, session_id={self.session_id!r})"
