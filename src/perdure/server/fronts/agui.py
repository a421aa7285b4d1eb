"""An agent behind the AG-UI protocol. A thread is a session, and an approval or a question is an interrupt."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from ag_ui import core as ui
from fastapi import APIRouter, Response
from pydantic import Field, ValidationError, field_validator

from perdure.engine.core.inbox import EXPIRED
from perdure.journal import entries as e
from perdure.journal.codec import to_json
from perdure.server import sse
from perdure.server.access import Checked
from perdure.server.errors import Refusal
from perdure.server.fronts.agui_events import Decision, Translator
from perdure.server.fronts.following import Follower
from perdure.server.fronts.intake import take
from perdure.server.fronts.request import (
    MAX_MESSAGES,
    SESSION_HEADER,
    FrontRequest,
    Json,
    OtherMessage,
    Result,
    UserMessage,
    client_tools,
)
from perdure.server.schemas import MAX_PARTS, InPath
from perdure.server.thread import Thread
from perdure.types.errors import ConfigError, NotFoundError, SessionError
from perdure.types.messages import Message, Part, TextPart, ToolCallPart
from perdure.types.text import clean, require_name

router = APIRouter(tags=["ag-ui"])


class RunAgentInput(ui.RunAgentInput):
    """The protocol's own, except that checking stops at the first fault in a list."""

    messages: list[ui.Message] = Field(fail_fast=True, max_length=MAX_MESSAGES)
    tools: list[ui.Tool] | None = Field(default=None, fail_fast=True)
    context: list[ui.Context] | None = Field(default=None, fail_fast=True)
    resume: list[ui.ResumeEntry] | None = Field(default=None, fail_fast=True, max_length=1_000)

    @field_validator("messages", mode="before")
    @classmethod
    def _with_few_parts(cls, messages: object) -> object:
        """The protocol's types would list every fault in a message's parts."""
        for message in messages if isinstance(messages, list) else ():
            lists = message.values() if isinstance(message, dict) else ()
            if any(isinstance(one, list) and len(one) > MAX_PARTS for one in lists):
                raise ValueError(f"a message may have {MAX_PARTS:,} parts or calls")
        return messages


@router.post("/ag-ui/{agent}", response_class=Response, responses=sse.DOCUMENTED)
async def run_ag_ui(access: Checked, agent: InPath, body: RunAgentInput) -> Response:
    """Store what is new in a thread, and stream AG-UI events. With no messages, it gives the thread's history."""
    service, served = access.service, access.service.agent(agent)
    session_id = access.id_for(("thread", served.name), require_name(body.thread_id, "threadId"))
    service.require_room_to_wait()
    request = _request(body)
    if body.resume:
        async with service.threads.briefly(await access.info(session_id, "approves")) as thread:
            _read_resume(thread, body.resume, request)
    if not request.messages and await service.store.info(session_id) is None:
        return sse.EventStream(service, _frames_of_no_thread(body), _error_frame)
    follower = await take(access, served, session_id, request)
    return sse.EventStream(service, _frames(body, follower), _error_frame, {SESSION_HEADER: session_id})


def _request(body: RunAgentInput) -> FrontRequest:
    tools = client_tools((tool.name, tool.description, tool.parameters) for tool in body.tools or ())
    request = FrontRequest([], e.Client(tools, request_id=clean(body.run_id[:256])))
    request.wants_new_reply = "if_it_has_had_one"
    notes = [f"{one.description}:\n{one.value}" for one in body.context or ()]
    for message in body.messages:
        match message:
            case ui.SystemMessage() | ui.DeveloperMessage():
                notes.append(message.content)
            case ui.UserMessage():
                request.messages.append(UserMessage(message.id, _content(message.content)))
            case ui.AssistantMessage() | ui.ToolMessage():
                request.messages.append(OtherMessage(message.id, partial(_history, message)))
        if isinstance(message, ui.ToolMessage):
            request.results[message.tool_call_id] = Result(message.error or _text(message), bool(message.error))
    if body.state not in (None, {}):  # which is what a client has after a reload
        request.state = body.state
        notes.append(f"Its state:\n{to_json(body.state).decode()}")
    request.context = "\n\n".join(notes)
    return request


def _read_resume(thread: Thread, resume: list[ui.ResumeEntry], request: FrontRequest) -> None:
    """An interrupt may have been settled elsewhere. Then a cancellation or the same answer is no error."""
    for entry in resume:
        id, is_resolved = entry.interrupt_id, entry.status == "resolved"
        if (ask := thread.asked.get(id)) is None:
            raise NotFoundError(f"There is no interrupt {id[:80]!r} in this thread")
        first = thread.settled.get(id)
        if isinstance(ask, e.WaitStarted):
            if not is_resolved:
                request.declined.add(id)
            elif isinstance(first, e.WaitEnded) and first.outcome == "answered" and first.value != entry.payload:
                raise SessionError(f"The question {id} was already answered by {first.by}. Cancel this interrupt.")
            else:
                request.answers[id] = entry.payload
            continue
        decision = _decision(id, entry.payload if is_resolved else {"approved": False})
        if isinstance(first, e.ApprovalDecided):
            is_same = (first.approved, first.arguments) == (decision.approved, decision.arguments)
            if is_resolved and not is_same and first.reason != EXPIRED:
                verdict = f"{'approved' if first.approved else 'denied'}{first.by and f' by {first.by}'}"
                raise SessionError(f"The call {id} was already {verdict}. Cancel this interrupt to see the outcome.")
        request.decisions.append(decision)


def _decision(call_id: str, payload: Any) -> e.ApprovalDecided:
    try:
        given = Decision.model_validate(payload)
    except ValidationError:
        raise ConfigError('The payload for a call is {"approved": true} or {"approved": false}') from None
    changed = given.edited_args if given.approved else None
    return e.ApprovalDecided(call_id, given.approved, reason=given.reason, arguments=changed)


async def _frames(body: RunAgentInput, follower: Follower) -> AsyncGenerator[bytes, None]:
    translator = Translator(body, follower.thread)
    yield _frame(ui.RunStartedEvent(thread_id=body.thread_id, run_id=body.run_id))
    for event in translator.opening(has_changed=follower.has_changed):
        yield _frame(event)
    async with aclosing(follower.updates()) as updates:
        async for update in updates:
            for event in translator.translate(update):
                yield _frame(event)
    if tasks := follower.background:
        yield _frame(ui.CustomEvent(name="background", value={"tasks": tasks}))
    for event in translator.closing():
        yield _frame(event)


async def _frames_of_no_thread(body: RunAgentInput) -> AsyncGenerator[bytes, None]:
    yield _frame(ui.RunStartedEvent(thread_id=body.thread_id, run_id=body.run_id))
    yield _frame(ui.RunFinishedEvent(thread_id=body.thread_id, run_id=body.run_id))


def _history(message: ui.AssistantMessage | ui.ToolMessage) -> list[Message]:
    if isinstance(message, ui.ToolMessage):
        return [Message.tool_result(message.tool_call_id, message.error or _text(message), bool(message.error))]
    parts: list[Part] = [TextPart(message.content)] if message.content else []
    parts += [ToolCallPart(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return [Message("assistant", tuple(parts))]


def _text(result: ui.ToolMessage) -> str:
    if isinstance(result.content, str):
        return result.content
    return "\n".join(part.text if part.type == "text" else f"[{part.type}, not shown]" for part in result.content)


def _content(content: str | list[Any]) -> str | list[Json]:
    return content if isinstance(content, str) else [_part_as_openai(part) for part in content]


def _part_as_openai(part: Any) -> Json:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.source.type == "data":
        return {"type": "file", "file": {"file_data": f"data:{part.source.mime_type};base64,{part.source.value}"}}
    if part.source.type == "url" and part.type == "image":
        return {"type": "image_url", "image_url": {"url": part.source.value}}
    raise ConfigError(f"A part of type {part.type} cannot have a {part.source.type} source here; send its data")


def _frame(event: ui.BaseEvent) -> bytes:
    return sse.frame(event.model_dump(by_alias=True))


def _error_frame(refusal: Refusal) -> bytes:
    return _frame(ui.RunErrorEvent(message=str(refusal), code=refusal.code))
