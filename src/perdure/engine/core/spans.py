"""OpenTelemetry spans, after the semantic conventions for generative AI. Imported only when tracing is on."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import msgspec
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from perdure.engine.core.scope import RunScope
from perdure.engine.core.tracing import T, Tracer, error_type, on_retry, provider_of
from perdure.journal.codec import to_json
from perdure.journal.cuts import head_and_tail
from perdure.journal.entries import Ending, RunEnded, RunPaused, ToolFinished
from perdure.journal.transcript import parse_arguments
from perdure.ports.model import Model, ModelReply, ModelRequest
from perdure.tools.base import Tool
from perdure.types import messages as m
from perdure.types.deltas import ModelRetry
from perdure.types.errors import describe
from perdure.types.text import clean

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CONTENT_ON = ("true", "span_only", "span_and_event")
_STATUSES = {"interrupt": "interrupted", "limit": "failed", "abort": "unfinished"}


class Spans(Tracer):
    def __init__(self, scope: RunScope) -> None:
        self._scope = scope
        self._tracer = trace.get_tracer("perdure")
        self._has_content = os.environ.get(_CONTENT_VARIABLE, "").strip().lower() in _CONTENT_ON
        self._run: Span = trace.INVALID_SPAN

    @contextmanager
    def of_run(self) -> Iterator[Tracer]:
        scope, program = self._scope, self._scope.program
        if program.kind == "call" or not scope.run_id:
            yield self
            return
        attributes = program.span_attributes() | {"perdure.run.id": scope.run_id}
        with self._span(f"invoke_{program.kind}", program.name, SpanKind.INTERNAL, attributes) as self._run:
            try:
                yield self
            except BaseException as error:
                stop = scope.stop if isinstance(error, asyncio.CancelledError) else None
                self._run.set_attribute("perdure.run.status", _STATUSES[stop.reason] if stop else "failed")
                raise

    def ends_with(self, ending: Ending | None) -> None:
        parked = "unfinished" if ending is None else "paused" if isinstance(ending, RunPaused) else "waiting"
        self._run.set_attribute("perdure.run.status", ending.status if isinstance(ending, RunEnded) else parked)

    def of_handoff(self) -> AbstractContextManager[object]:
        program = self._scope.program
        attributes = program.span_attributes() | {"perdure.run.id": self._scope.run_id}
        return self._span("invoke_agent", program.name, SpanKind.INTERNAL, attributes)

    def note(self, name: str, facts: dict[str, Any]) -> None:
        trace.get_current_span().add_event(name, facts)

    async def model_call(self, model: Model, request: ModelRequest, work: Awaitable[ModelReply]) -> ModelReply:
        operation = "generate_content" if model.provider == "gemini" else "chat"
        kind = SpanKind.INTERNAL if model.provider == "local" else SpanKind.CLIENT
        with self._span(operation, model.name, kind, _request_attributes(model, request)) as span:
            self._show(span, lambda: _request_content(request))
            token = on_retry.set(_note_retry)
            try:
                reply = await work
            finally:
                on_retry.reset(token)
            span.set_attributes(_reply_attributes(reply))
            answer = {"finish_reason": _finish_reason(reply)}
            self._show(span, lambda: {"gen_ai.output.messages": [_message(reply.message) | answer]})
            return reply

    async def tool_call(
        self, tool: Tool, call_id: str, arguments: dict[str, Any], work: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        attributes = {
            "gen_ai.tool.name": tool.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call_id,
        }
        with self._span("execute_tool", tool.name, SpanKind.INTERNAL, attributes) as span:
            self._show(span, lambda: {"gen_ai.tool.call.arguments": arguments})
            try:
                result = await work()
            except asyncio.CancelledError:
                if tool.timeout is not None and not self._scope.ctx.is_interrupted():
                    self._fail(span, "timeout", f"It took more than {tool.timeout:g} s")
                raise
            if isinstance(result, ToolFinished):  # else its session has parked
                self._note_result(span, result)
            return result

    def _note_result(self, span: Span, result: ToolFinished) -> None:
        span.set_attribute("perdure.tool.outcome", result.outcome)
        text = head_and_tail(result.content, self._scope.program.limits.max_result_chars)
        if result.is_error:
            self._fail(span, str((result.api or {}).get("error_type") or result.outcome), text)
        else:
            self._show(span, lambda: {"gen_ai.tool.call.result": text})

    @contextmanager
    def _span(self, operation: str, subject: str, kind: SpanKind, attributes: dict[str, Any]) -> Iterator[Span]:
        scope = self._scope
        session_id = scope.conversation_id
        shared = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": session_id}
        if scope.program.kind != "call":
            shared[f"gen_ai.{scope.program.kind}.name"] = scope.program.name
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=kind,
            attributes=shared | attributes,
            record_exception=False,  # these two would copy an error's message
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except asyncio.CancelledError:
                span.set_attribute("perdure.cancelled", True)
                if (stop := scope.stop) and (limit := stop.error):
                    self._fail(span, error_type(limit), str(limit))
                raise
            except Exception as error:
                self._fail(span, error_type(error), describe(error))
                raise

    def _fail(self, span: Span, kind: str, message: str) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, clean(message) if self._has_content else None)

    def _show(self, span: Span, content: Callable[[], dict[str, Any]]) -> None:
        if self._has_content and span.is_recording():
            for name, value in content().items():
                if value:
                    span.set_attribute(name, value if isinstance(value, str) else to_json(value).decode())


def _note_retry(retry: ModelRetry, kind: str) -> None:
    facts: dict[str, Any] = {"error.type": kind, "perdure.attempt": retry.attempt, "perdure.delay": retry.delay}
    trace.get_current_span().add_event("perdure.retry", facts)


def _request_attributes(model: Model, request: ModelRequest) -> dict[str, Any]:
    attributes = {
        "gen_ai.provider.name": provider_of(model),
        "gen_ai.request.model": model.name,
        "gen_ai.request.stream": True,
        "gen_ai.request.max_tokens": request.max_output_tokens or model.max_output_tokens,
        "gen_ai.request.temperature": getattr(model, "temperature", None),
        "gen_ai.request.top_p": getattr(model, "top_p", None),
        "gen_ai.output.type": "json" if request.output_schema else None,
    }
    host, port = getattr(model, "server_address", (None, None))  # a hosted model's
    if host:
        attributes |= {"server.address": host, "server.port": port}
    return {name: value for name, value in attributes.items() if value is not None}


def _reply_attributes(reply: ModelReply) -> dict[str, Any]:
    usage = reply.usage or m.Usage()
    attributes = {
        "gen_ai.response.finish_reasons": [_finish_reason(reply)],
        "gen_ai.response.model": usage.model.partition(":")[2],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
    return {name: value for name, value in attributes.items() if value}


def _finish_reason(reply: ModelReply) -> str:
    return "tool_call" if reply.stop_reason is m.StopReason.TOOL_USE else reply.stop_reason.lower()


def _request_content(request: ModelRequest) -> dict[str, Any]:
    return {
        "gen_ai.system_instructions": request.instructions and [{"type": "text", "content": request.instructions}],
        "gen_ai.tool.definitions": [{"type": "function"} | msgspec.structs.asdict(spec) for spec in request.tools],
        "gen_ai.input.messages": [_message(message) for message in request.messages],
    }


def _message(message: m.Message) -> dict[str, Any]:
    return {"role": message.role, "parts": [part for part in map(_part, message.parts) if part]}


def _part(part: m.Part) -> dict[str, Any] | None:
    match part:
        case m.TextPart(text):
            return {"type": "text", "content": text}
        case m.ReasoningPart(text):
            return {"type": "reasoning", "content": text}
        case m.ToolCallPart():
            arguments: Any = part.arguments
            with suppress(ValueError):
                arguments = parse_arguments(arguments)
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": arguments}
        case m.ToolResultPart():
            return {"type": "tool_call_response", "id": part.tool_call_id, "response": part.content}
        case m.MediaPart():  # bytes are too large for an attribute, and a URL may be signed
            return {"type": "media", "mime_type": part.media_type}
    return None
