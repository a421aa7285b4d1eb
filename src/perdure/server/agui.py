"""An agent behind the AG-UI protocol. A thread is a session, and an approval is an interrupt."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from ag_ui import core as ui
from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from perdure.journal.entries import PendingCall, run_key
from perdure.run import Run
from perdure.server import sse
from perdure.server.access import Access, Checked
from perdure.server.agui_events import Translator
from perdure.server.chat import SESSION_HEADER, Json, split_conversation
from perdure.server.errors import Refusal
from perdure.server.schemas import InPath
from perdure.server.work import AnySession
from perdure.types.errors import ConfigError, SessionError
from perdure.types.output import RunError
from perdure.types.text import require_name

router = APIRouter(tags=["ag-ui"])


class Decision(BaseModel):
    """The answer to an interrupt."""

    model_config = ConfigDict(strict=True)

    approved: bool
    reason: str = ""
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs")


@router.post("/ag-ui/{agent}", response_class=Response, responses=sse.DOCUMENTED)
async def run_ag_ui(access: Checked, agent: InPath, body: ui.RunAgentInput) -> Response:
    """Send a thread's newest message, or answer its interrupts. The reply is a stream of AG-UI events."""
    service, served = access.service, access.service.agent(agent)
    session_id = access.id_for(("thread", served.name), require_name(body.thread_id, "threadId"))
    service.require_room_to_wait()
    if body.resume:
        seen = (await access.info(session_id, "approves")).entries
        session = await _decide(access, session_id, body.resume)
        run = await service.work.resume(session)
    else:
        messages = [message for message in body.messages if message.role not in ("activity", "reasoning")]
        if await service.store.info(session_id):  # from then on the journal is the history, not the client's copy
            del messages[:-1]
        history, prompt = split_conversation([_as_openai(message) for message in messages])
        key = next(message.id for message in reversed(messages) if message.role == "user")
        with service.work.admitting(session_id):
            session, seen = await access.create(served, session_id, history=history), 0
            if session.status == "paused" and not await service.store.find(session_id, run_key(key)):
                raise SessionError("This thread is waiting for approval. Answer its interrupts in `resume` first.")
            run = await service.work.send(session, prompt, key)
    return sse.EventStream(service, _frames(body, session, run, seen), _error_frame, {SESSION_HEADER: session_id})


async def _decide(access: Access, session_id: str, answers: Sequence[ui.ResumeEntry]) -> AnySession:
    try:
        decisions = [
            Decision.model_validate(answer.payload if answer.status == "resolved" else {"approved": False})
            for answer in answers
        ]
    except ValidationError:
        raise ConfigError('The payload of a resolved interrupt is {"approved": true} or {"approved": false}') from None
    session, by = await access.open(session_id, "approves"), access.caller.name
    try:
        for answer, decision in zip(answers, decisions, strict=True):
            if decision.approved:
                await session.approve(answer.interrupt_id, arguments=decision.edited_args, by=by)
            else:
                await session.deny(answer.interrupt_id, decision.reason, by=by)
    except SessionError:
        await access.service.work.carry_on(session)  # for the decisions that were taken
        raise
    return session


async def _frames(body: ui.RunAgentInput, session: AnySession, run: Run[Any], seen: int) -> AsyncGenerator[bytes, None]:
    """The run's events after the stored one numbered `seen`."""
    yield _frame(ui.RunStartedEvent(thread_id=body.thread_id, run_id=body.run_id))
    translator, is_in_the_past = Translator(body.messages), False
    try:
        async with aclosing(aiter(run)) as events:
            async for event in events:
                is_in_the_past = is_in_the_past if event.seq is None else event.seq < seen
                if not (is_in_the_past or event.seq == seen):
                    for translated in translator.translate(event):
                        yield _frame(translated)
        output = await run.output()
    except RunError as error:
        raise Refusal(424, "run_failed", str(error)) from None
    for translated in translator.end_reply():
        yield _frame(translated)
    finished = ui.RunFinishedEvent(thread_id=body.thread_id, run_id=body.run_id)
    if output.status == "finished":
        finished.result = output.content.to_json()
    elif output.status == "paused" and session.pending:
        interrupts = [_interrupt(call, translator) for call in session.pending]
        finished.outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
    elif output.status == "paused":
        raise Refusal(424, "run_paused", "The run paused, and someone else has decided. It goes on in its session.")
    else:
        finished.outcome = ui.RunFinishedCancelledOutcome()
    yield _frame(finished)


def _interrupt(call: PendingCall, translator: Translator) -> ui.Interrupt:
    return ui.Interrupt(
        id=call.id,
        reason="tool_call",
        message=call.reason or f"Allow {call.name}?",
        tool_call_id=translator.via.get(call.id, call.id),
        response_schema=Decision.model_json_schema(),
        metadata={"name": call.name, "arguments": call.arguments, "agent": call.agent, "isRepeat": call.is_repeat},
    )


def _as_openai(message: ui.Message) -> Json:
    converted = message.model_dump(include={"role", "content", "tool_calls", "tool_call_id"})
    if isinstance(message.content, list):
        converted["content"] = [_part_as_openai(part) for part in message.content]
    return converted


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
