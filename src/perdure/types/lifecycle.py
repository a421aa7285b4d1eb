"""An agent's lifecycle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from perdure.types.errors import AgentError
from perdure.types.variant import Variant, read_text
from perdure.types.wire import Decoder

_TRANSITIONS: dict[str, tuple[str, ...]] = {
    "Created": ("Initializing",),
    "Initializing": ("Ready", "Error", "Failed"),
    "Ready": ("Executing", "Running", "ShuttingDown"),
    "Running": ("Paused", "Executing", "ShuttingDown", "Error", "Failed"),
    "Executing": ("Ready", "Paused", "Interrupted", "Error", "Failed"),
    "Paused": ("Ready", "Executing", "ShuttingDown"),
    "Interrupted": ("Ready", "ShuttingDown"),
    "ShuttingDown": ("Shutdown",),
    "Shutdown": (),
    "Failed": (),
    "Destroyed": (),
    "Error": (),
}


class AgentState(Variant):
    """Where an agent is in its life. `AgentState()` is Created."""

    __slots__ = ()
    _KINDS: ClassVar[Mapping[str, Decoder[Any] | None]] = {**dict.fromkeys(_TRANSITIONS), "Error": read_text}
    _DEFAULT = "Created"

    CREATED: ClassVar[AgentState]
    INITIALIZING: ClassVar[AgentState]
    READY: ClassVar[AgentState]
    RUNNING: ClassVar[AgentState]
    EXECUTING: ClassVar[AgentState]
    PAUSED: ClassVar[AgentState]
    INTERRUPTED: ClassVar[AgentState]
    SHUTTING_DOWN: ClassVar[AgentState]
    SHUTDOWN: ClassVar[AgentState]
    FAILED: ClassVar[AgentState]
    DESTROYED: ClassVar[AgentState]

    @classmethod
    def error(cls, message: str) -> AgentState:
        return cls("Error", message)

    def can_transition_to(self, target: AgentState) -> bool:
        return target.kind in _TRANSITIONS[self.kind]

    def transition_to(self, target: AgentState) -> AgentState:
        """Return `target` if the move is allowed, and raise `AgentError` if not."""
        if self.can_transition_to(target):
            return target
        allowed = _TRANSITIONS[self.kind]
        hint = f"it can go to {', '.join(allowed)}" if allowed else f"{self.kind} is final"
        raise AgentError(f"an agent cannot go from {self} to {target}; {hint}")

    def is_active(self) -> bool:
        return self.kind in ("Ready", "Running", "Executing")

    def is_terminal(self) -> bool:
        return not _TRANSITIONS[self.kind]
