"""What the engine tells an operator: log lines always, and spans on request. Only a traceback holds content."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from perdure.journal import entries as e
from perdure.ports.model import Model, ModelReply, ModelRequest, model_id
from perdure.tools.base import Tool
from perdure.types.deltas import ModelRetry
from perdure.types.errors import AgentError, LimitError, ModelError
from perdure.types.terminal import printable
from perdure.types.text import clean

T = TypeVar("T")
on_retry: ContextVar[Callable[[ModelRetry, str], None] | None] = ContextVar("perdure_on_retry", default=None)
# Where OpenTelemetry's conventions have another name for a provider.
_PROVIDERS = {"openai-chat": "openai", "azure": "azure.ai.openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
_logger = logging.getLogger("perdure")


def _with_printable_traceback(record: logging.LogRecord) -> bool:
    """An exception's message may quote a model or a tool."""
    if record.exc_info and record.exc_info[1] is not None:
        record.exc_text = printable(clean(logging.Formatter().formatException(record.exc_info)))
    return True


_logger.addFilter(_with_printable_traceback)


class Tracer:
    """This one is off: it hands all work back untouched."""

    def model_call(self, model: Model, request: ModelRequest, work: Awaitable[ModelReply]) -> Awaitable[ModelReply]:
        return work

    def tool_call(
        self, tool: Tool, call_id: str, arguments: dict[str, Any], work: Callable[[], Coroutine[Any, Any, T]]
    ) -> Coroutine[Any, Any, T]:
        return work()

    def ends_with(self, ending: e.Ending | None) -> None:
        pass

    def of_handoff(self) -> AbstractContextManager[object]:
        """Around the work of an agent that the run has been handed to."""
        return nullcontext()

    def note(self, name: str, facts: dict[str, Any]) -> None:
        pass


OFF = Tracer()


def provider_of(model: Model) -> str:
    return _PROVIDERS.get(model.provider, model.provider)


def error_type(error: BaseException) -> str:
    """The class of a failure. Its message may quote a prompt or a result, and so counts as content."""
    if isinstance(error, ModelError):
        return error.kind
    return error.limit if isinstance(error, LimitError) and error.limit else type(error).__name__


def retrying(model: Model, retry: ModelRetry, error: ModelError | None = None) -> None:
    """With no `error`, the model has made the new attempt by itself."""
    why = "a fallback" if error is None else f"{error.kind}, HTTP {error.status}" if error.status else error.kind
    _logger.warning(
        "Attempt %d at %s failed (%s); the next is in %.1f s", retry.attempt, model_id(model), why, retry.delay
    )
    if note := on_retry.get():
        note(retry, error.kind if error else "fallback")


def log_failure(session_id: str, run_id: str, error: BaseException) -> None:
    if isinstance(error, AgentError):
        _log(logging.WARNING, session_id, "run %s failed (%s)", run_id, error_type(error))
    else:  # a bug, in a hook or here, which cannot be found without its traceback
        _log(logging.ERROR, session_id, "run %s failed", run_id, error=error)


def log_tool_error(session_id: str, call_id: str, name: str, error: BaseException) -> None:
    """The model is told only the message, and a bug cannot be found without its traceback."""
    if not isinstance(error, AgentError):
        _log(logging.WARNING, session_id, "%s to %.66r raised an exception", call_id, name, error=error)


def log_entries(session_id: str, entries: list[e.Entry]) -> None:
    """The names of tools are quoted and cut, since a model may have made one up."""
    is_verbose = _logger.isEnabledFor(logging.INFO)
    for entry in entries:
        if type(entry) is e.ToolFinished and entry.outcome == "unknown":
            _log(logging.WARNING, session_id, "the outcome of %s to %.66r is unknown", entry.call_id, entry.name)
        elif is_verbose and (line := _line_for(entry)):
            _log(line[0], session_id, *line[1:])


def _line_for(entry: e.Entry) -> tuple[Any, ...]:
    match entry:
        case e.RunStarted():
            return logging.INFO, "run %s of %s started", entry.run_id, entry.agent
        case e.RunResumed():
            return logging.INFO, "run %s resumed", entry.run_id
        case e.RunPaused():
            return logging.INFO, "run %s paused", entry.run_id
        case e.RunWaiting():
            return logging.INFO, "run %s waits", entry.run_id
        case e.RunEnded(status="finished" | "interrupted"):
            return logging.INFO, "run %s %s", entry.run_id, entry.status
        case e.ApprovalRequested(call):
            return logging.INFO, "%s to %.66r waits for approval", call.id, call.name
        case e.ApprovalDecided():
            return logging.INFO, "%s was %s", entry.call_id, "approved" if entry.approved else "denied"
        case e.HandedOff() if entry.call_id:
            return logging.INFO, "%s handed the run to %s", entry.source, entry.target
        case e.InputDenied() | e.AnswerDenied():
            return logging.INFO, "%s denied an %s", entry.guard, "input" if type(entry) is e.InputDenied else "answer"
        case e.ContextOverflowed():
            return logging.INFO, "%s refused about %d tokens as too long", entry.model, entry.projected_tokens
        case e.Compacted():
            return logging.INFO, "compacted from %d to %d tokens", entry.tokens_before, entry.tokens_after
        case e.ModelReplied(usage=usage):
            counts = entry.duration_ms, usage.input_tokens, usage.output_tokens
            return logging.DEBUG, "%s replied in %d ms, with %d tokens in and %d out", usage.model, *counts
        case e.ToolStarted():
            return logging.DEBUG, "%s to %.66r started", entry.call_id, entry.name
        case e.ToolFinished():
            facts = entry.call_id, entry.name, entry.duration_ms, entry.outcome
            return logging.DEBUG, "%s to %.66r ended in %d ms: %s", *facts
    return ()


def _log(level: int, session_id: str, text: str, *values: object, error: BaseException | None = None) -> None:
    _logger.log(
        level, f"Session %s: {text}", session_id, *values, exc_info=error, extra={"perdure_session": session_id}
    )
