"""An agent behind the Vercel AI SDK's `useChat`. A chat is a session."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from perdure.engine.sessions import requests
from perdure.journal import entries as e
from perdure.journal.codec import to_json
from perdure.server import sse
from perdure.server.access import Access, Checked
from perdure.server.errors import Refusal
from perdure.server.fronts.ai_sdk_chunks import QUESTION, Translator, ui_messages
from perdure.server.fronts.following import Follower
from perdure.server.fronts.intake import follower_of, take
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
from perdure.types.errors import ConfigError
from perdure.types.messages import Message, Part, TextPart, ToolCallPart
from perdure.types.text import require_name

router = APIRouter(prefix="/ai-sdk/{agent}", tags=["ai-sdk"])


class UIApproval(BaseModel):
    id: str
    approved: bool | None = Field(default=None, strict=True)
    reason: str | None = None


class UIPart(BaseModel):
    """The fields of a text, a file and a tool's part. Parts of other types are skipped."""

    type: str
    text: str = ""
    url: str = ""
    media_type: str = Field(default="", alias="mediaType")
    filename: str | None = None
    tool_name: str = Field(default="", alias="toolName")
    call_id: str | None = Field(default=None, alias="toolCallId")
    state: str = ""
    input: Any = None
    output: Any = None
    error_text: str | None = Field(default=None, alias="errorText")
    approval: UIApproval | None = None
    is_settled: bool | None = Field(default=None, alias="providerExecuted")

    @property
    def name(self) -> str:
        return self.tool_name or self.type.removeprefix("tool-")

    @property
    def result(self) -> Result | None:
        if self.state == "output-available":
            return Result(self.output)
        return Result(self.error_text or "The tool failed.", is_error=True) if self.state == "output-error" else None


class UIMessage(BaseModel):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart] = Field(fail_fast=True, max_length=MAX_PARTS)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.type == "text")


class UIChatRequest(BaseModel):
    """What `DefaultChatTransport` sends. Other fields are ignored."""

    id: str = Field(description="The chat's id.")
    messages: list[UIMessage] = Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = Field(default=None, alias="messageId")
    tools: dict[str, Any] = Field(
        default={}, description="Those that the client runs, by name, each with a `description` and an `inputSchema`."
    )


@router.post("", response_class=Response, responses=sse.DOCUMENTED)
async def send_to_chat(access: Checked, agent: InPath, body: UIChatRequest) -> Response:
    """Store what is new in a chat, and give a UI message stream."""
    session_id, continued = _session_id(access, agent, body.id), _continued(body)
    access.service.require_room_to_wait()
    follower = await take(access, access.service.agent(agent), session_id, _request(body))
    before = body.messages[: body.messages.index(continued)] if continued else body.messages
    prompt_id = next((message.id for message in reversed(before) if message.role == "user"), None)
    held = continued.model_dump(by_alias=True) if continued else None
    return _stream(access, follower, Translator(follower.thread, prompt_id, held))


@router.get("/{chat}")
async def read_chat(access: Checked, agent: InPath, chat: InPath) -> Response:
    """A chat's messages, for `useChat({ messages })`. One that has not begun has none."""
    follower = await _follower_if_begun(access, _session_id(access, agent, chat))
    return Response(to_json(ui_messages(follower.thread) if follower else []), media_type="application/json")


@router.get("/{chat}/stream", response_class=Response, responses={**sse.DOCUMENTED, 204: {}})
async def resume_chat(access: Checked, agent: InPath, chat: InPath) -> Response:
    """The latest reply from its start, and then as it goes on. 204 if there is nothing that a client has missed."""
    follower = await _follower_if_begun(access, _session_id(access, agent, chat))
    if follower is None or (follower.has_had_the_end and not follower.thread.queued):
        return Response(status_code=204)
    access.service.require_room_to_wait()
    thread = follower.thread
    prompt_id = next((item.id for item in reversed(thread.items) if item.is_users), None)
    if not (thread.state.run and thread.state.run.is_parked):
        for message_id, queued in thread.queued.items():
            if type(queued) is e.RunStarted:
                prompt_id, follower.run_id = message_id, queued.run_id
    return _stream(access, follower, Translator(thread, prompt_id, None))


@router.delete("/{chat}/stream", status_code=204)
async def stop_chat(access: Checked, agent: InPath, chat: InPath) -> None:
    """Interrupt the run. The SDK's own `stop()` only hangs up."""
    session = await access.open(_session_id(access, agent, chat), "changes")
    await requests.interrupt(await session.internal.here())  # a late press must not cancel background calls
    await access.service.work.carry_on(session)


def _session_id(access: Access, agent: str, chat: str) -> str:
    return access.id_for(("ai-sdk", access.service.agent(agent).name), require_name(chat, "A chat's id"))


async def _follower_if_begun(access: Access, session_id: str) -> Follower | None:
    return await follower_of(access, session_id) if await access.service.store.info(session_id) else None


def _continued(body: UIChatRequest) -> UIMessage | None:
    """The message to which the client will add what it is sent, unless it starts a new one."""
    named = next((message for message in body.messages if message.id == body.message_id), body.messages[-1])
    return named if named.role == "assistant" and body.trigger == "submit-message" else None


def _request(body: UIChatRequest) -> FrontRequest:
    if not all(isinstance(tool, dict) for tool in body.tools.values()):
        raise ConfigError('tools must be an object such as {"locate": {"description": "…", "inputSchema": {…}}}')
    declared = (
        (name, tool.get("description"), tool.get("inputSchema") or tool.get("parameters"))
        for name, tool in body.tools.items()
    )
    request = FrontRequest([], e.Client(client_tools(declared)))
    request.context = "\n\n".join(message.text for message in body.messages if message.role == "system")
    if body.trigger == "regenerate-message" or body.message_id == body.messages[-1].id:
        request.wants_new_reply = "yes"
    for message in body.messages:
        if message.role == "user":
            request.messages.append(UserMessage(message.id, _content(message)))
        elif message.role == "assistant":
            request.messages.append(OtherMessage(message.id, partial(_history, message)))
    latest = next((message for message in reversed(body.messages) if message.role == "assistant"), None)
    answered = _continued(body) or latest
    for part in answered.parts if answered else ():
        _read_answer(part, request)
    return request


def _read_answer(part: UIPart, request: FrontRequest) -> None:
    if part.state == "approval-responded" and part.approval and part.approval.approved is not None:
        approval = part.approval
        request.decisions.append(e.ApprovalDecided(approval.id, bool(approval.approved), reason=approval.reason or ""))
    elif part.call_id is None or part.is_settled or (result := part.result) is None:
        return
    elif (part.type, part.name) != ("dynamic-tool", QUESTION):
        request.results[part.call_id] = result
    elif result.is_error:
        request.declined.add(part.call_id)
    else:
        request.answers[part.call_id] = result.value


def _content(message: UIMessage) -> list[Json]:
    content: list[Json] = []
    for part in message.parts:
        if part.type == "text":
            content.append({"type": "text", "text": part.text})
        elif part.type == "file":
            kind = "image_url" if part.media_type.startswith("image/") else "file"
            content.append({"type": kind, "url": part.url, "filename": part.filename})
    return content


def _history(message: UIMessage) -> list[Message]:
    """Each step is a reply, followed by its results."""
    steps: list[tuple[list[Part], list[Message]]] = [([], [])]
    for part in message.parts:
        reply, results = steps[-1]
        if part.type == "step-start":
            steps.append(([], []))
        elif part.type == "text":
            reply.append(TextPart(part.text))
        elif part.call_id is not None:
            reply.append(ToolCallPart(part.call_id, part.name, to_json(part.input or {}).decode()))
            if result := part.result:
                text = result.value if isinstance(result.value, str) else to_json(result.value).decode()
                results.append(Message.tool_result(part.call_id, text, result.is_error))
    return [one for reply, results in steps if reply for one in (Message("assistant", tuple(reply)), *results)]


def _stream(access: Access, follower: Follower, translator: Translator) -> Response:
    headers = {"x-vercel-ai-ui-message-stream": "v1", SESSION_HEADER: follower.session.id}
    return sse.EventStream(access.service, _frames(follower, translator), _error_frame, headers)


async def _frames(follower: Follower, translator: Translator) -> AsyncGenerator[bytes, None]:
    for chunk in translator.opening():
        yield sse.frame(chunk)
    async with aclosing(follower.updates()) as updates:
        async for update in updates:
            for chunk in translator.translate(update):
                yield sse.frame(chunk)
    if tasks := follower.background:
        yield sse.frame({"type": "data-background", "data": {"tasks": tasks}, "transient": True})
    for chunk in translator.closing():
        yield sse.frame(chunk)
    yield sse.DONE


def _error_frame(refusal: Refusal) -> bytes:
    return sse.frame({"type": "error", "errorText": str(refusal)}) + sse.DONE
