"""A thread as the AI SDK's message chunks and messages.

All that the client need not act on is marked `providerExecuted`. So it runs no tool twice in a replay, and the SDK's
`sendAutomaticallyWhen` helpers never send a request that has nothing to say.
"""

from base64 import b64encode
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import msgspec

from perdure.journal import entries as e
from perdure.server.fronts.following import Update
from perdure.server.fronts.request import Json
from perdure.server.thread import Ask, Call, Item, Thread
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.messages import MediaPart, TextPart

QUESTION = "question"  # the dynamic tool as which a question is shown
Chunks = Iterator[Json]
_SETTLED = {"providerExecuted": True}
_AWAITING = ("input-available", "approval-requested", "approval-responded")


class Translator:
    """Writes the assistant's message that follows the user's `prompt_id`. `held` is what the client has of it."""

    def __init__(self, thread: Thread, prompt_id: str | None, held: Json | None) -> None:
        self._thread, self._prompt_id = thread, prompt_id
        self._is_continuing = self._has_begun = self._is_in_step = held is not None
        self._parts: dict[str, Json] = {}  # the client's tool parts, by call id
        self._step: set[str] = set()  # those in its last step
        self._held_text = ""  # that it has after them, and so is not sent again
        self._open: Json | None = None  # the end of the text or reasoning that is being streamed
        self._calls: set[str] = set()  # of the replies in this message
        self._is_replying = self._has_text = False
        self._count = 0
        for part in held["parts"] if held else ():
            if part["type"] == "step-start":
                self._step = set()
            elif part["type"] == "text":
                self._held_text += part["text"]
            elif call_id := part["toolCallId"]:
                self._parts[call_id], self._held_text = part, ""
                self._step.add(call_id)

    def opening(self) -> Chunks:
        thread = self._thread
        at = thread.find(self._prompt_id) if self._prompt_id else None
        if self._is_continuing:
            yield {"type": "start"}
            at = _last_held(thread.items, self._parts) or at
            calls = [call.part.id for call in thread.items[at].calls] if at is not None else []
            self._calls.update(calls)
            for call_id in dict.fromkeys([*self._parts, *calls]):
                yield from self._call(call) if (call := thread.calls.get(call_id)) else self._own_part_ended(call_id)
        if at is not None:
            yield from self.replay(thread.items[at + 1 :], thread.items[at])

    def replay(self, replies: list[Item], after: Item) -> Chunks:
        yield from self._begin(replies[0].id if replies else self._thread.first_reply_id(after))
        for item in replies:
            if not item.is_users:
                if item.reasoning and not self._held_text:
                    yield from self._delta("reasoning", item.reasoning)
                yield from self._reply(item)
                yield from self._answer(item)

    def translate(self, update: Update) -> Chunks:
        thread = self._thread
        match update:
            case Item(is_users=True) if update.id == self._prompt_id:
                yield from self._begin(thread.next_reply_id)
            case _ if not self._has_begun:  # it belongs to an earlier message
                pass
            case TextDelta(text):
                yield from self._delta("text", text)
            case ReasoningDelta(text):
                yield from self._delta("reasoning", text)
            case ModelRetry():  # the protocol cannot take a part back, so it is marked
                yield from self._end_part({"providerMetadata": {"perdure": {"discarded": True}}})
                self._is_replying = self._has_text = False
            case Item(is_users=False):
                yield from self._reply(update)
            case e.ToolStarted() | e.ToolFinished() if call := thread.calls.get(update.call_id):
                yield from self._call(call)
            case e.ApprovalDecided(call_id=part_id) | e.WaitEnded(wait_id=part_id):
                yield from self._own_part_ended(part_id)
            case e.RunEnded() if thread.items:
                yield from self._answer(thread.items[-1])

    def closing(self) -> Chunks:
        thread, ending = self._thread, self._thread.ending
        yield from self._begin(None)
        yield from self._end_part()
        yield from self.asks()
        if thread.state.active_run and not thread.asks:
            yield {"type": "data-waiting", "data": {"waits": thread.timers_and_signals}, "transient": True}
        if self._is_in_step:
            yield {"type": "finish-step"}
        if ending and ending.status == "failed":
            yield {"type": "error", "errorText": ending.error}
        elif ending and ending.status == "interrupted":
            yield {"type": "abort", "reason": "The run was interrupted."}
        elif ending:
            is_cut = thread.report.output(None).metadata.get("perdure.truncated")
            yield {"type": "finish", "finishReason": "length" if is_cut else "stop"}
        else:
            yield {"type": "finish", "finishReason": "tool-calls" if thread.asks else "other"}

    def asks(self) -> Chunks:
        """They come last, so that the client acts only on what the run has really parked for."""
        asked = {_part_id(ask): ask for ask in self._thread.asks}
        for call_id in [call_id for call_id in self._parts if call_id not in asked]:
            if (call := self._thread.calls.get(call_id)) is None:
                yield from self._own_part_ended(call_id)
            elif call.result is None and call_id in self._step and self._parts[call_id]["state"] != "input-available":
                yield self._input(call_id, call.part.name, call.arguments, _SETTLED)  # answered, and not yet run
        new = {part_id: ask for part_id, ask in asked.items() if not _shows(self._parts.get(part_id), ask)}
        is_blocked = any(self._parts[id]["state"] in _AWAITING for id in self._step if id not in asked)
        if new and (is_blocked or not self._is_in_step):  # the SDK's helpers wait for every call of the last step
            yield from self._next_step()
        for part_id, ask in new.items():
            if isinstance(ask, e.ApprovalRequested):
                yield self._input(part_id, ask.call.name, ask.call.arguments, _SETTLED)
                yield self._approval(part_id, ask.call)
            elif ask.kind == "tool":
                yield self._input(part_id, ask.name, ask.arguments, {"providerExecuted": False})
            else:
                question = {"question": ask.name, "schema": ask.schema, "expiresAt": ask.wait.expires_at}
                yield self._input(part_id, QUESTION, question, {"providerExecuted": False, "dynamic": True})

    def _begin(self, message_id: str | None) -> Chunks:
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "start", "messageId": message_id} if message_id else {"type": "start"}

    def _next_step(self) -> Chunks:
        if self._is_in_step:
            yield {"type": "finish-step"}
        self._is_in_step, self._step = True, set()
        yield {"type": "start-step"}

    def _delta(self, kind: str, text: str) -> Chunks:
        if kind == "text" and self._held_text:
            if self._held_text.startswith(text):
                self._held_text, self._has_text = self._held_text.removeprefix(text), True
                return
            text, self._held_text = text.removeprefix(self._held_text), ""
        if not self._is_replying:
            self._is_replying = True
            yield from self._next_step()
        if self._open is None or self._open["type"] != f"{kind}-end":
            yield from self._end_part()
            self._count += 1
            self._open = {"type": f"{kind}-end", "id": str(self._count)}
            yield {"type": f"{kind}-start", "id": str(self._count)}
        yield {"type": f"{kind}-delta", "id": str(self._count), "delta": text}
        self._has_text |= kind == "text"

    def _end_part(self, marks: Json | None = None) -> Chunks:
        if self._open is not None:
            yield self._open | (marks or {})
            self._open = None

    def _reply(self, item: Item) -> Chunks:
        if item.message.text and not self._has_text:
            yield from self._delta("text", item.message.text)
        if item.calls and not self._is_replying:
            yield from self._next_step()
        yield from self._end_part()
        self._is_replying = self._has_text = False
        yield from (_file(part) for part in item.message.parts if type(part) is MediaPart)
        self._calls.update(call.part.id for call in item.calls)
        for call in item.calls:
            yield from self._call(call)

    def _answer(self, item: Item) -> Chunks:
        if item.answer is not None:
            yield {"type": "data-output", "id": item.id, "data": msgspec.json.decode(item.answer)}

    def _call(self, call: Call) -> Chunks:
        """A call is shown once it has started or ended. Until then it may still be one to ask about."""
        call_id, part, result = call.part.id, self._parts.get(call.part.id), call.result
        if _has_ended(part) or (part is None and not (call_id in self._calls and (call.has_started or result))):
            return
        is_stale = part is not None and call.has_started and part["state"] != "input-available" and not call.is_clients
        if part is None or (is_stale and call_id in self._step):
            yield self._input(call_id, call.part.name, call.arguments, _SETTLED)
        if result is None:
            return
        if result.outcome == "denied" and call.approval:
            if not (part and part.get("approval")):
                yield self._approval(call_id, call.approval)
            yield self._output(call_id, "output-denied", {})
        elif result.is_error:
            yield self._output(call_id, "output-error", {"errorText": result.text})
        else:
            yield self._output(call_id, "output-available", {"output": result.text if result.media else result.value})
            yield from map(_file, result.media)

    def _own_part_ended(self, part_id: str) -> Chunks:
        """A question, or a sub-agent's or a workflow's call, has a part of its own, which ends with its answer."""
        part = self._parts.get(part_id)
        if part is None or _has_ended(part) or part_id in self._thread.calls:
            return
        if any(_part_id(ask) == part_id for ask in self._thread.asks):
            return
        match self._thread.settled.get(part_id):
            case e.ApprovalDecided(approved=True):
                yield self._output(part_id, "output-available", {"output": "Approved."})
            case e.ApprovalDecided():
                yield self._output(part_id, "output-denied", {})
            case e.WaitEnded(outcome="answered", value=value):
                yield self._output(part_id, "output-available", {"output": value})
            case _:
                yield self._output(part_id, "output-error", {"errorText": "It is no longer waited for."})

    def _input(self, call_id: str, name: str, arguments: Any, marks: Json) -> Json:
        self._parts[call_id] = self._parts.get(call_id, {}) | {"state": "input-available", **marks}
        self._step.add(call_id)
        return {"type": "tool-input-available", "toolCallId": call_id, "toolName": name, "input": arguments, **marks}

    def _approval(self, part_id: str, call: e.PendingCall) -> Json:
        self._parts[part_id] |= {"state": "approval-requested", "approval": {"id": call.id}}
        about = {"agent": call.agent, "reason": call.reason, "isRepeat": call.is_repeat, "expiresAt": call.expires_at}
        return {
            "type": "tool-approval-request",
            "toolCallId": part_id,
            "approvalId": call.id,
            "approvalDescriptor": about,
        }

    def _output(self, call_id: str, state: str, fields: Json) -> Json:
        self._parts[call_id] |= {"state": state, **_SETTLED}
        return {"type": f"tool-{state}", "toolCallId": call_id, **fields, **(_SETTLED if fields else {})}


def _part_id(ask: Ask) -> str:
    if isinstance(ask, e.ApprovalRequested):
        return ask.call.id if ask.via else ask.again_for or ask.call.id
    return ask.via if ask.kind == "tool" and ask.via else ask.wait_id


def _has_ended(part: Json | None) -> bool:
    """As the server has told it, and not only as the client has."""
    return part is not None and part["state"] not in _AWAITING and bool(part.get("providerExecuted"))


def _shows(part: Json | None, ask: Ask) -> bool:
    if part is None:
        return False
    if isinstance(ask, e.ApprovalRequested):
        return bool(part["state"] == "approval-requested" and (part["approval"] or {}).get("id") == ask.call.id)
    return part["state"] == "input-available" and not part.get("providerExecuted")


def _last_held(items: list[Item], parts: dict[str, Json]) -> int | None:
    """The last reply of which the client has a call."""
    return max((at for at, item in enumerate(items) if any(call.part.id in parts for call in item.calls)), default=None)


def _file(part: MediaPart) -> Json:
    url = part.url or f"data:{part.media_type};base64,{b64encode(part.data).decode()}"
    return {"type": "file", "mediaType": part.media_type, "url": url}


def ui_messages(thread: Thread) -> list[Json]:
    """The messages that a client has after all of the thread's streams."""
    messages: list[Json] = []
    items = thread.items
    for at, item in enumerate(items):
        if item.is_users:
            messages.append({"id": item.id, "role": "user", "parts": _users_parts(item)})
        if item.is_users or at == 0:
            first = at + item.is_users
            replies = list(takewhile(lambda one: not one.is_users, map(items.__getitem__, range(first, len(items)))))
            translator = Translator(thread, None, None)
            chunks = [
                *translator.replay(replies, item),
                *(translator.asks() if first + len(replies) == len(items) else ()),
            ]
            if parts := _parts_of(chunks, thread):
                messages.append({"id": chunks[0]["messageId"], "role": "assistant", "parts": parts})
    for message_id, queued in thread.queued.items():
        messages.append({"id": message_id, "role": "user", "parts": _users_parts(Item("", (0, 0), queued.message))})
    return messages


def _users_parts(item: Item) -> list[Json]:
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else _file(part) | ({"filename": part.filename} if part.filename else {})
        for part in item.message.parts
        if isinstance(part, TextPart | MediaPart)
    ]


def _parts_of(chunks: list[Json], thread: Thread) -> list[Json]:
    """As the client folds a replay, in which each text is one delta."""
    parts: list[Json] = []
    tools: dict[str, Json] = {}
    for chunk in chunks:
        match kind := chunk["type"]:
            case "start-step":
                parts.append({"type": "step-start"})
            case "text-delta" | "reasoning-delta":
                parts.append({"type": kind.removesuffix("-delta"), "text": chunk["delta"], "state": "done"})
            case "file" | "data-output":
                parts.append(chunk)
            case "tool-input-available":
                part = {name: chunk[name] for name in ("toolCallId", "input", "providerExecuted")}
                named = {"type": "dynamic-tool", "toolName": QUESTION} if "dynamic" in chunk else {}
                parts.append({"type": f"tool-{chunk['toolName']}", **named, "state": "input-available", **part})
                tools[chunk["toolCallId"]] = parts[-1]
            case "tool-approval-request":
                approval = {"id": chunk["approvalId"], "descriptor": chunk["approvalDescriptor"]}
                if type(decision := thread.settled.get(chunk["approvalId"])) is e.ApprovalDecided:
                    approval |= {"approved": decision.approved, "reason": decision.reason}
                tools[chunk["toolCallId"]] |= {"state": "approval-requested", "approval": approval}
            case "tool-output-available" | "tool-output-error" | "tool-output-denied":
                part = tools[chunk["toolCallId"]]
                part |= chunk | {"type": part["type"], "state": kind.removeprefix("tool-")}
    return parts
