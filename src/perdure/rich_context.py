"""`RichAgentContext`: a context that also keeps outputs and metrics."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from perdure.context.bus import Listener
from perdure.context.context import AgentContext, Deps
from perdure.journal.entries import (
    Compacted,
    ModelReplied,
    RunEnded,
    RunPaused,
    RunResumed,
    RunStarted,
    RunWaiting,
    ToolFinished,
    usage_of,
)
from perdure.journal.events import SubagentEvent
from perdure.journal.transcript import ANSWER_TOOL
from perdure.types.event import AgentEvent
from perdure.types.text import now_ms


@dataclass(frozen=True, slots=True)
class ComponentOutput:
    component: str
    output: Any
    timestamp_ms: int


@dataclass(frozen=True, slots=True)
class ExecutionMetrics:
    """Sub-agents are included, once."""

    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    duration_ms: int = 0  # of the runs that have ended or paused

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class _Recorder:
    def __init__(self) -> None:
        self.outputs: list[ComponentOutput] = []
        self.metrics = ExecutionMetrics()
        self._started: dict[str, int] = {}

    def take(self, event: AgentEvent) -> None:
        """Called under the bus's lock."""
        match event.data:
            case RunStarted(run_id=run_id, at=at) | RunResumed(run_id=run_id, at=at):
                self._started[run_id] = at
            case RunEnded(run_id=run_id, at=at) | RunPaused(run_id=run_id, at=at) | RunWaiting(run_id=run_id, at=at):
                self._add(duration_ms=max(0, at - self._started.pop(run_id, at)))
        while type(event.data) is SubagentEvent:
            event = event.data.event
        match entry := event.data:
            case ModelReplied() | Compacted():
                for usage in usage_of(entry):
                    self._add(model_calls=1, input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
                if type(entry) is ModelReplied and entry.message.text and event.source:
                    self.outputs.append(ComponentOutput(event.source, entry.message.text, entry.at))
            case ToolFinished() if entry.name != ANSWER_TOOL:
                self._add(tool_calls=1)
                self.outputs.append(ComponentOutput(entry.name, entry.value, entry.at))

    def _add(self, **amounts: int) -> None:
        self.metrics = replace(self.metrics, **{name: getattr(self.metrics, name) + n for name, n in amounts.items()})


class RichAgentContext(AgentContext[Deps]):
    """Gathers from its bus what each tool returned and each agent said. Make one by id, or around another context."""

    def __init__(
        self, execution_id: str | AgentContext[Deps], session_id: str | None = None, *, deps: Deps | None = None
    ) -> None:
        if isinstance(execution_id, AgentContext):
            vars(self).update(vars(execution_id))
        else:
            super().__init__(execution_id, session_id, deps=deps)
        self._recorder = _Recorder()
        self._listener = Listener(self._recorder.take)
        self.internal.bus.shared.add(self._listener)

    @property
    def metrics(self) -> ExecutionMetrics:
        return self._recorder.metrics

    def record_output(self, component: str, output: Any) -> None:
        self._recorder.outputs.append(ComponentOutput(component, output, now_ms()))

    def get_outputs(self, component: str | None = None) -> list[ComponentOutput]:
        """Oldest first."""
        return [one for one in list(self._recorder.outputs) if component in (None, one.component)]
