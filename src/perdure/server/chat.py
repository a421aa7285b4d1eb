"""An agent behind OpenAI's Chat Completions API. Each request is a session of its own."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from perdure.journal.codec import to_json
from perdure.journal.entries import ModelReplied
from perdure.models import from_openai
from perdure.run import Run
from perdure.server import sse
from perdure.server.access import Checked
from perdure.server.errors import Refusal
from perdure.server.schemas import IdempotencyKey, InPath
from perdure.server.service import Service
from perdure.types.deltas import ModelRetry, TextDelta
from perdure.types.errors import AgentError, ConfigError
from perdure.types.input import AgentInput
from perdure.types.messages import MediaPart, Message
from perdure.types.output import AgentOutput, RunError
from perdure.types.trace import TokenUsage

router = APIRouter(tags=["openai"])
SESSION_HEADER = "perdure-session"
Json = dict[str, Any]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Other fields, such as `temperature` and `tools`, are ignored: the agent has its own."""

    model: str = Field(description="The agent's name.")
    messages: list[Json] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None


@router.get("/models")
async def list_models(access: Checked) -> Json:
    """The agents that are served."""
    return {"object": "list", "data": [_model(name) for name in access.service.agents]}


@router.get("/models/{agent}")
async def read_model(access: Checked, agent: InPath) -> Json:
    return _model(access.service.agent(agent).name)


@router.post("/chat/completions", responses=sse.DOCUMENTED)
async def complete_chat(access: Checked, body: ChatRequest, key: IdempotencyKey = None) -> Response:
    """Run an agent on a conversation. Its tools run on the server, and the reply is its text."""
    service, agent = access.service, access.service.agent(body.model)
    history, prompt = split_conversation(body.messages)
    service.require_room_to_wait()
    with service.work.admitting(session_id := access.id_for(("chat", agent.name), key)):
        run = await service.work.send(await access.create(agent, session_id, history=history), prompt, "chat")
    head = {"id": f"chatcmpl-{session_id}", "created": int(time.time()), "model": agent.name}
    headers = {SESSION_HEADER: session_id}
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        chunks = _chunks(service, run, head, streams_text=agent.internal.parse_answer is None, with_usage=with_usage)
        return sse.EventStream(service, chunks, lambda refusal: sse.frame(refusal.body), headers)
    output = await _answer(service, run)
    message = {"role": "assistant", "content": output.to_text(), "refusal": None}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(output), "logprobs": None}
    reply = {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(output)}
    return Response(to_json(reply), headers=headers, media_type="application/json")


def split_conversation(messages: list[Json]) -> tuple[list[Message], AgentInput]:
    """The history and the prompt. System messages become the user's: a client may not replace the instructions."""
    instructions, _ = from_openai(messages)
    *earlier, last = [one for one in messages if one["role"] not in ("system", "developer")] or [{"role": None}]
    if last["role"] != "user" or not last["content"]:
        raise ConfigError("The last message must be the user's, and not empty. An agent runs its own tools.")
    content = last["content"]
    prompt = AgentInput.text(content) if isinstance(content, str) else AgentInput.multimodal(content)
    prompt.to_message()  # refused now, before there is a session
    _, history = from_openai(earlier)
    _require_web_addresses(history)
    return [Message.user(instructions), *history] if instructions else history, prompt


def _require_web_addresses(history: list[Message]) -> None:
    """As for a prompt. A model's server might take any other address for one of its own files."""
    for message in history:
        for part in (*message.parts, *(one for result in message.tool_results for one in result.media)):
            if isinstance(part, MediaPart) and not (part.url or "http://").lower().startswith(("http://", "https://")):
                raise ConfigError("An image's url must start with https://, http:// or data:")


async def _chunks(
    service: Service, run: Run[Any], head: Json, streams_text: bool, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    head = {**head, "object": "chat.completion.chunk"}

    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        return sse.frame({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    gap, is_mid_reply = "", False
    try:
        async with aclosing(aiter(run)) as events:
            async for event in events:
                match event.data:
                    case TextDelta(text) if streams_text:
                        yield chunk({"content": gap + text})
                        gap, is_mid_reply = "", True
                    case ModelReplied() if is_mid_reply:
                        gap, is_mid_reply = "\n\n", False
                    case ModelRetry(error) if is_mid_reply:
                        why = f"is retrying a reply whose start was already sent ({error}). Read its answer there"
                        raise _unfinished(run, "reply_retried", why)
    except AgentError as error:
        raise _explain(service, run, error) from None
    output = await _answer(service, run)
    if not streams_text:
        yield chunk({"content": output.to_text()})
    yield chunk({}, _finish_reason(output))
    if with_usage:
        yield sse.frame({**head, "choices": [], "usage": _usage(output)})
    yield b"data: [DONE]\n\n"


async def _answer(service: Service, run: Run[Any]) -> AgentOutput[Any]:
    try:
        output = await run.output()
    except AgentError as error:
        raise _explain(service, run, error) from None
    if output.status == "paused":
        raise _unfinished(run, "run_paused", "is waiting for approval. Decide in the inspector, or by the REST routes")
    if output.status != "finished":
        raise _unfinished(run, "run_interrupted", "was interrupted")
    return output


def _explain(service: Service, run: Run[Any], error: AgentError) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RunError):
        return _unfinished(run, "run_failed", f"failed: {error}")
    cause = service.explain(error)
    why = "goes on when the server, which is stopping, is back" if service.is_stopping else f"is held up: {cause}"
    return _unfinished(run, cause.code, why)


def _unfinished(run: Run[Any], code: str, why: str) -> Refusal:
    """424, since clients repeat a request on 409 or 5xx, and that would run the agent's tools again."""
    headers = {"x-should-retry": "false", SESSION_HEADER: run.session_id}
    return Refusal(424, code, f"Session {run.session_id} {why.removesuffix('.')}.", run.session_id, headers)


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "perdure"}


def _finish_reason(output: AgentOutput[Any]) -> str:
    return "length" if output.metadata.get("perdure.truncated") else "stop"


def _usage(output: AgentOutput[Any]) -> Json:
    return (output.token_usage or TokenUsage()).to_dict()
