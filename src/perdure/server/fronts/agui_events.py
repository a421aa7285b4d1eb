"""A thread as AG-UI's messages and events."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from ag_ui import core as ui
from pydantic import BaseModel, ConfigDict, Field

from perdure.journal import entries as e
from perdure.server.fronts.following import Update
from perdure.server.fronts.request import Json
from perdure.server.thread import STATE_KEY, Ask, Call, Item, Thread, call_of
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.jsonable import compact_json
from perdure.types.messages import MediaPart, TextPart

Events = Iterator[ui.BaseEvent]


class Decision(BaseModel):
    """The answer to an interrupt for a call."""

    model_config = ConfigDict(strict=True)

    approved: bool
    reason: str = ""
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs")


class Translator:
    def __init__(self, request: ui.RunAgentInput, thread: Thread) -> None:
        self._request, self._thread = request, thread
        self._held = {message.id: message for message in request.messages}
        self._results = {one.tool_call_id: one for one in request.messages if isinstance(one, ui.ToolMessage)}
        self._text_id: str | None = None
        self._reasoning_id: str | None = None

    def opening(self, *, has_changed: bool) -> Events:
        """Bring the client up to date. What it lacks of the latest turn is streamed, and the rest is a snapshot."""
        items, held = self._thread.items, self._request.messages
        state = self._thread.state.values.get(STATE_KEY)
        if state not in (None, self._request.state) and not (has_changed and self._request.state):
            yield ui.StateSnapshotEvent(snapshot=state)
        if has_changed:
            keeps_history = len(held) > 1
            if keeps_history and _outline(messages := self._messages(items)) != _outline(held):
                yield from self._snapshots(messages)
            return
        turn = len(items) - len(list(takewhile(lambda item: not item.is_users, reversed(items))))
        cut = turn + len(list(takewhile(self._is_held, items[turn:]))) if held else len(items)
        yield from self._snapshots(self._messages(items[:cut]))
        for item in items[cut:]:
            if item.reasoning:
                yield from self._reason(item.id, item.reasoning)
            yield from self._whole(item)
            for call in item.calls:
                yield from self._result(call)

    def translate(self, update: Update) -> Events:
        match update:
            case TextDelta(text):
                yield from self._say(self._thread.next_reply_id, text)
            case ReasoningDelta(text):
                yield from self._reason(self._thread.next_reply_id, text)
            case ModelRetry():  # a snapshot is the protocol's one way to take text back
                yield from self._end_reply()
                yield ui.MessagesSnapshotEvent(messages=self._messages(self._thread.items))
            case Item(is_users=True):
                if update.id not in self._held:
                    yield ui.MessagesSnapshotEvent(messages=self._messages(self._thread.items))
            case Item():
                yield from self._whole(update)
            case e.ToolFinished() if (call := self._thread.calls.get(update.call_id)) and not self._is_theirs(call):
                yield from self._result(call)
            case e.WaitStarted(kind="tool", via=str(via)) if self._thread.calls[via].is_rewritten:
                yield ui.MessagesSnapshotEvent(messages=self._messages(self._thread.items))
            case e.ValuesChanged(from_client=False) if STATE_KEY in (*update.values, *update.removed):
                yield ui.StateSnapshotEvent(snapshot=update.values.get(STATE_KEY, {}))

    def closing(self) -> Events:
        yield from self._end_reply()
        thread, ending = self._thread, self._thread.ending
        finished = ui.RunFinishedEvent(thread_id=self._request.thread_id, run_id=self._request.run_id)
        theirs = [ask.via for ask in thread.asks if type(ask) is e.WaitStarted and ask.kind == "tool" and ask.via]
        if interrupts := list(filter(None, map(self._interrupt, thread.asks))):
            finished.outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif thread.state.active_run:
            if not theirs:
                yield ui.CustomEvent(name="run_waiting", value={"waits": thread.timers_and_signals})
            finished.outcome = ui.RunFinishedSuccessOutcome(pending_tool_call_ids=theirs)
        elif ending and ending.status == "failed":
            yield ui.RunErrorEvent(message=ending.error or "", code="run_failed")
            return
        elif ending and ending.status == "interrupted":
            finished.outcome = ui.RunFinishedCancelledOutcome()
        elif ending:
            finished.result = thread.report.output(None).content.to_json()
        yield finished

    def _interrupt(self, ask: Ask) -> ui.Interrupt | None:
        call_id = call_of(ask) if call_of(ask) in self._thread.calls else None
        if isinstance(ask, e.ApprovalRequested):
            call = ask.call
            return ui.Interrupt(
                id=call.id,
                reason="tool_call",
                message=call.reason or f"Allow {call.name}?",
                tool_call_id=call_id,
                response_schema=Decision.model_json_schema(),
                expires_at=call.expires_at.isoformat() if call.expires_at else None,
                metadata={
                    "name": call.name,
                    "arguments": call.arguments,
                    "agent": call.agent,
                    "isRepeat": call.is_repeat,
                },
            )
        if (wait := ask.wait).kind != "question":
            return None
        return ui.Interrupt(
            id=wait.id,
            reason="input_required",
            message=wait.name,
            tool_call_id=call_id,
            response_schema=wait.schema,
            expires_at=wait.expires_at.isoformat() if wait.expires_at else None,
            metadata={"workflow": wait.workflow},
        )

    # Messages

    def _is_theirs(self, call: Call) -> bool:
        """Whether the client has run the call, and so has its result."""
        return call.is_clients and call.part.id in self._results

    def _is_held(self, item: Item) -> bool:
        theirs = [self._held.get(item.id), *(self._results.get(call.part.id) for call in item.calls)]
        return _outline(self._messages_of(item)) == _outline(list(filter(None, theirs)))

    def _messages(self, items: Sequence[Item]) -> list[ui.Message]:
        """With the client's own system messages, and the user's that are still on their way."""
        held, known = self._request.messages, {item.id for item in self._thread.items}
        queued = [Item(id, (0, 0), one.message) for id, one in self._thread.queued.items() if id not in known]
        unread = {one.id for one in takewhile(lambda one: one.id not in known, reversed(held))}
        unread -= self._thread.queued.keys()
        return [
            *(one for one in held if one.role in ("system", "developer")),
            *(message for item in (*items, *queued) for message in self._messages_of(item)),
            *(one for one in held if one.role == "user" and one.id in unread),
        ]

    def _messages_of(self, item: Item) -> list[ui.Message]:
        if item.is_users:
            return [self._held.get(item.id) or ui.UserMessage.model_validate(_user_message(item))]
        messages: list[ui.Message] = []
        if item.reasoning:
            messages.append(ui.ReasoningMessage(id=f"{item.id}-reasoning", content=item.reasoning))
        if item.message.text or item.calls:
            calls = [ui.ToolCall(id=call.part.id, function=_function(call)) for call in item.calls]
            messages.append(
                ui.AssistantMessage(id=item.id, content=item.message.text or None, tool_calls=calls or None)
            )
        for call in item.calls:
            if self._is_theirs(call) or (item.is_imported and call.part.id in self._results):
                messages.append(self._results[call.part.id])
            elif call.result is not None:
                messages.append(
                    ui.ToolMessage(id=_result_id(call), tool_call_id=call.part.id, content=call.result.text)
                )
        return messages

    def _snapshots(self, messages: list[ui.Message]) -> Events:
        """The client adds what it lacks at the end. So if that is the wrong place, it first drops what follows."""
        wanted = {message.id for message in messages}
        kept = [message.id for message in self._request.messages if message.id in wanted]
        same = len(list(takewhile(lambda pair: pair[0] == pair[1].id, zip(kept, messages, strict=False))))
        if same < len(kept):
            yield ui.MessagesSnapshotEvent(messages=messages[:same])
        yield ui.MessagesSnapshotEvent(messages=messages)

    # Events

    def _say(self, message_id: str, text: str) -> Events:
        yield from self._end_reasoning()
        if self._text_id is None:
            self._text_id = message_id
            yield ui.TextMessageStartEvent(message_id=message_id, role="assistant")
        yield ui.TextMessageContentEvent(message_id=self._text_id, delta=text)

    def _reason(self, message_id: str, text: str) -> Events:
        if self._reasoning_id is None:
            self._reasoning_id = f"{message_id}-reasoning"
            yield ui.ReasoningStartEvent(message_id=self._reasoning_id)
            yield ui.ReasoningMessageStartEvent(message_id=self._reasoning_id)
        yield ui.ReasoningMessageContentEvent(message_id=self._reasoning_id, delta=text)

    def _end_reasoning(self) -> Events:
        if self._reasoning_id is not None:
            yield ui.ReasoningMessageEndEvent(message_id=self._reasoning_id)
            yield ui.ReasoningEndEvent(message_id=self._reasoning_id)
            self._reasoning_id = None

    def _end_reply(self) -> Events:
        yield from self._end_reasoning()
        if self._text_id is not None:
            yield ui.TextMessageEndEvent(message_id=self._text_id)
            self._text_id = None

    def _whole(self, reply: Item) -> Events:
        """The reply's text, unless that has been streamed, and its calls."""
        if self._text_id is None and reply.message.text:
            yield from self._say(reply.id, reply.message.text)
        yield from self._end_reply()
        for call in reply.calls:
            call_id, function = call.part.id, _function(call)
            yield ui.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=function.name, parent_message_id=reply.id)
            yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=function.arguments)
            yield ui.ToolCallEndEvent(tool_call_id=call_id)

    def _result(self, call: Call) -> Events:
        if call.result is not None:
            yield ui.ToolCallResultEvent(
                message_id=_result_id(call), tool_call_id=call.part.id, content=call.result.text
            )


def _outline(messages: Sequence[ui.Message]) -> list[tuple[Any, ...]]:
    """Enough to tell whether two copies of a conversation differ. Results may come in any order."""
    said = [(one.id, one.content or "") for one in messages if one.role in ("user", "assistant")]
    calls = [(call.id,) for one in messages if isinstance(one, ui.AssistantMessage) for call in one.tool_calls or ()]
    return [*said, *calls, *sorted((one.id,) for one in messages if one.role == "tool")]


def _function(call: Call) -> ui.FunctionCall:
    arguments = compact_json(call.arguments) if call.is_rewritten else call.part.arguments
    return ui.FunctionCall(name=call.part.name, arguments=arguments or "{}")


def _result_id(call: Call) -> str:
    return f"{call.part.id}-result"


def _user_message(item: Item) -> Json:
    parts = [part for part in item.message.parts if isinstance(part, TextPart | MediaPart)]
    is_plain = len(parts) == 1 and isinstance(parts[0], TextPart)
    return {"id": item.id, "role": "user", "content": item.message.text if is_plain else list(map(_part, parts))}


def _part(part: TextPart | MediaPart) -> Json:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    kind = part.media_type.partition("/")[0]
    data = {"type": "data", "value": b64encode(part.data).decode(), "mimeType": part.media_type}
    source = {"type": "url", "value": part.url} if part.url else data
    return {"type": kind if kind in ("image", "audio", "video") else "document", "source": source}
