"""A run's events as AG-UI's."""

import os
from collections.abc import Iterator, Sequence

from ag_ui import core as ui

from perdure.journal.entries import ApprovalRequested, ModelReplied, ToolFinished
from perdure.journal.transcript import ANSWER_TOOL
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.event import AgentEvent
from perdure.types.messages import Message

Events = Iterator[ui.BaseEvent]


class Translator:
    def __init__(self, messages: Sequence[ui.Message]) -> None:
        self.via: dict[str, str] = {}  # for a sub-agent's pending call, the call of ours that the client knows
        self._settled = list(messages)  # what the client holds, less the reply that is being streamed
        self._text_id: str | None = None
        self._reasoning_id: str | None = None

    def translate(self, event: AgentEvent) -> Events:
        match entry := event.data:
            case ReasoningDelta(text) if text:
                yield from self._reason(text)
            case TextDelta(text) if text:
                yield from self._end_reasoning()
                if self._text_id is None:
                    self._text_id = _new_id()
                    yield ui.TextMessageStartEvent(message_id=self._text_id, role="assistant")
                yield ui.TextMessageContentEvent(message_id=self._text_id, delta=text)
            case ModelRetry():
                has_spoken = self._text_id is not None
                yield from self.end_reply()
                if has_spoken:  # a snapshot is the protocol's one way to take text back
                    yield ui.MessagesSnapshotEvent(messages=list(self._settled))
            case ModelReplied():
                yield from self._settle(entry.message)
            case ToolFinished() if entry.name != ANSWER_TOOL:
                result = ui.ToolMessage(id=_new_id(), tool_call_id=entry.call_id, content=entry.text)
                self._settled.append(result)
                yield ui.ToolCallResultEvent(message_id=result.id, tool_call_id=entry.call_id, content=entry.text)
            case ApprovalRequested() if entry.via:
                self.via[entry.call.id] = entry.via

    def end_reply(self) -> Events:
        yield from self._end_reasoning()
        if self._text_id is not None:
            yield ui.TextMessageEndEvent(message_id=self._text_id)
            self._text_id = None

    def _reason(self, text: str) -> Events:
        if self._reasoning_id is None:
            self._reasoning_id = _new_id()
            yield ui.ReasoningStartEvent(message_id=self._reasoning_id)
            yield ui.ReasoningMessageStartEvent(message_id=self._reasoning_id)
        yield ui.ReasoningMessageContentEvent(message_id=self._reasoning_id, delta=text)

    def _end_reasoning(self) -> Events:
        if self._reasoning_id is not None:
            yield ui.ReasoningMessageEndEvent(message_id=self._reasoning_id)
            yield ui.ReasoningEndEvent(message_id=self._reasoning_id)
            self._reasoning_id = None

    def _settle(self, reply: Message) -> Events:
        message_id = self._text_id or _new_id()
        yield from self.end_reply()
        calls = [
            ui.ToolCall(id=call.id, function=ui.FunctionCall(name=call.name, arguments=call.arguments))
            for call in reply.tool_calls
            if call.name != ANSWER_TOOL
        ]
        if calls or reply.text:
            self._settled.append(ui.AssistantMessage(id=message_id, content=reply.text, tool_calls=calls or None))
        for call in calls:
            name = call.function.name
            yield ui.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=name, parent_message_id=message_id)
            yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments)
            yield ui.ToolCallEndEvent(tool_call_id=call.id)


def _new_id() -> str:
    return os.urandom(12).hex()
