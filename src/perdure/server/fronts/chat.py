"""An agent behind OpenAI's Chat Completions API. A request is a session of its own, unless it brings tools' results."""

import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import takewhile
from typing import Any

from fastapi import APIRouter, Response

from perdure.engine.core.scope import Runnable
from perdure.journal import entries as e
from perdure.journal.codec import to_json
from perdure.models import from_openai
from perdure.server import sse
from perdure.server.access import Access, Checked
from perdure.server.body import require_few_values
from perdure.server.errors import Refusal
from perdure.server.fronts.chat_request import ChatRequest, check_response_format, client_of, split_conversation
from perdure.server.fronts.following import Follower
from perdure.server.fronts.intake import follower_of, take
from perdure.server.fronts.request import SESSION_HEADER, FrontRequest, Json, Result, UserMessage
from perdure.server.schemas import IdempotencyKey, InPath
from perdure.server.service import Service
from perdure.server.thread import Ended, Thread
from perdure.types.deltas import ModelRetry, TextDelta
from perdure.types.errors import AgentError, ConfigError
from perdure.types.jsonable import compact_json
from perdure.types.trace import TokenUsage

router = APIRouter(tags=["openai"])
# A call's id names its session, which is how the results find it. OpenAI's own ids have at most 40 characters too.
_CALL_ID = re.compile(r"call_([0-9a-f]{24})_([0-9a-f]{10})")


@router.get("/models")
async def list_models(access: Checked) -> Json:
    """The agents that are served."""
    return {"object": "list", "data": [_model(name) for name in access.service.agents]}


@router.get("/models/{agent}")
async def read_model(access: Checked, agent: InPath) -> Json:
    return _model(access.service.agent(agent).name)


@router.post("/chat/completions", responses=sse.DOCUMENTED)
async def complete_chat(access: Checked, body: ChatRequest, key: IdempotencyKey = None) -> Response:
    """Run an agent on a conversation. Its own tools run on the server, and the request's are handed back as calls."""
    service, agent = access.service, access.service.agent(body.model)
    check_response_format(body, agent)
    service.require_room_to_wait()
    follower, first = await _carry_on(access, agent, body) or await _begin(access, agent, body, key)
    completion = _Completion(service, follower, first, streams_text=agent.internal.parse_answer is None)
    head = {"id": f"chatcmpl-{follower.session.id}", "created": int(time.time()), "model": agent.name}
    headers = {SESSION_HEADER: follower.session.id}
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        chunks = _chunks(completion, head | {"object": "chat.completion.chunk"}, with_usage)
        return sse.EventStream(service, chunks, lambda refusal: sse.frame(refusal.body), headers)
    async for _ in completion.text(can_take_back=True):
        pass
    message, finish_reason = completion.message()
    choice = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}
    reply = {**head, "object": "chat.completion", "choices": [choice], "usage": completion.usage()}
    return Response(to_json(reply), headers=headers, media_type="application/json")


async def _begin(access: Access, agent: Runnable[Any, Any], body: ChatRequest, key: str | None) -> tuple[Follower, int]:
    history, prompt = split_conversation(body.messages)
    client, work = client_of(body), access.service.work
    work.check(agent.internal, prompt)
    require_few_values((call.arguments for one in history for call in one.tool_calls), access.service.limits)
    with work.admitting(session_id := access.id_for(("chat", agent.name), key)):
        session = await access.create(agent, session_id, history=history)
        follower = await follower_of(access, session_id)
        follower.run_id = (await work.send(session, prompt, "chat", client)).id
    return follower, sum(item.is_imported for item in follower.thread.items)


async def _carry_on(access: Access, agent: Runnable[Any, Any], body: ChatRequest) -> tuple[Follower, int] | None:
    """If the request answers calls that a session has handed out: that session, and the first item that is news."""
    last = list(takewhile(lambda message: message.get("role") != "assistant", reversed(body.messages)))[::-1]
    given = [(_CALL_ID.fullmatch(str(one.get("tool_call_id"))), one) for one in last if one.get("role") == "tool"]
    if not (given and (found := given[0][0])) or (info := await access.info_if_seen(found[1])) is None:
        return None
    if info.agent not in agent.internal.names:
        return None
    _, history = from_openai(body.messages[-len(last) - 1 :])
    async with access.service.threads.briefly(info) as thread:
        theirs = {_call_id(thread, call.part.id): call for call in thread.calls.values() if call.is_clients}
    request = FrontRequest([], client_of(body))
    for result in (result for message in history for result in message.tool_results):
        if (call := theirs.get(result.tool_call_id)) is None:
            raise ConfigError(f"The tool_call_id {result.tool_call_id[:80]!r} is not a call of this conversation")
        if call.given is not None and call.given.value != result.content:
            raise ConfigError(
                f"The call {result.tool_call_id} has had another result, and the agent has gone on from it"
            )
        request.results[call.part.id] = Result(result.content)
    for at, message in enumerate(last):
        if message["role"] == "user":
            request.messages.append(UserMessage(f"{found[0]}.{at}", message["content"]))
    follower = await take(access, agent, info.id, request)
    calls = ((at, call.part.id) for at, item in enumerate(follower.thread.items) for call in item.calls)
    return follower, 1 + max((at for at, call_id in calls if call_id in request.results), default=-1)


def _call_id(thread: Thread, call_id: str) -> str:
    return f"call_{thread.session_id}_{call_id[-10:]}"


class _Completion:
    """What the thread says from its item `first` on."""

    def __init__(self, service: Service, follower: Follower, first: int, *, streams_text: bool) -> None:
        self._service, self._follower, self._thread = service, follower, follower.thread
        self._first, self.streams_text = first, streams_text
        self._run_id = follower.run_id

    @property
    def _ended(self) -> Ended | None:
        """The request's run, if a background call has since woken another, which is no part of the completion."""
        ended = self._thread.last_prompted
        return ended if ended and self._run_id in (None, ended.ending.run_id) else None

    async def text(self, *, can_take_back: bool) -> AsyncGenerator[str, None]:
        """All that the agent says, between its calls too."""
        items = self._thread.items[self._first : self._ended.items if self._ended else None]
        if past := "\n\n".join(filter(None, (item.message.text for item in items if not item.is_users))):
            yield past
        if self._ended:
            return
        gap, is_mid_reply = "\n\n" if past else "", False
        try:
            async with aclosing(self._follower.updates()) as updates:
                async for update in updates:
                    match update:
                        case e.RunStarted() if self._ended:
                            return
                        case TextDelta(text):
                            yield gap + text
                            gap, is_mid_reply = "", True
                        case e.ModelReplied() if is_mid_reply:
                            gap, is_mid_reply = "\n\n", False
                        case ModelRetry(error) if not can_take_back:
                            why = f"is retrying a reply whose start was already sent ({error}). Read its answer there"
                            raise self._unfinished("reply_retried", why)
        except AgentError as error:
            if isinstance(error, Refusal) and error.status == 424:
                raise
            cause, is_stopping = self._service.explain(error), self._service.is_stopping
            why = "goes on when the server, which is stopping, is back" if is_stopping else f"is held up: {cause}"
            raise self._unfinished(cause.code, why) from None

    def message(self) -> tuple[Json, str]:
        """With its finish reason. Call it when the text has ended."""
        thread, run = self._thread, self._ended or self._thread
        asks, ending = [] if self._ended else thread.asks, run.ending
        message: Json = {"role": "assistant", "refusal": None}
        if theirs := [ask for ask in asks if type(ask) is e.WaitStarted and ask.kind == "tool"]:
            calls = [
                {
                    "id": _call_id(thread, wait.via or ""),
                    "type": "function",
                    "function": {"name": wait.name, "arguments": compact_json(wait.arguments)},
                }
                for wait in theirs
            ]
            return message | {"content": thread.items[-1].message.text or None, "tool_calls": calls}, "tool_calls"
        if asks:
            why = "is waiting for approval or an answer. Give it in the inspector, or by the REST routes"
            raise self._unfinished("run_paused", why)
        if ending is None:
            raise self._unfinished("run_waiting", "is waiting for a signal or a timer, and will go on by itself")
        if ending.status == "failed":
            raise self._unfinished("run_failed", f"failed: {ending.error}")
        if ending.status == "interrupted":
            raise self._unfinished("run_interrupted", "was interrupted")
        output = run.report.output(None)
        return message | {"content": output.to_text()}, "length" if output.metadata.get("perdure.truncated") else "stop"

    def usage(self) -> Json:
        """Less what the completion that handed out the calls has reported."""
        report = (self._ended or self._thread).report
        used = report.usage[self._thread.items[self._first - 1].model_calls if self._first else 0 :]
        return TokenUsage(sum(one.input_tokens for one in used), sum(one.output_tokens for one in used)).to_dict()

    def _unfinished(self, code: str, why: str) -> Refusal:
        """424, since clients repeat a request on 409 or 5xx, and that would run the agent's tools again."""
        session_id = self._thread.session_id
        headers = {"x-should-retry": "false", SESSION_HEADER: session_id}
        return Refusal(424, code, f"Session {session_id} {why.removesuffix('.')}.", session_id, headers)


async def _chunks(completion: _Completion, head: Json, with_usage: bool) -> AsyncGenerator[bytes, None]:
    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        return sse.frame({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    async with aclosing(completion.text(can_take_back=not completion.streams_text)) as pieces:
        async for text in pieces:
            if completion.streams_text:
                yield chunk({"content": text})
    message, finish_reason = completion.message()
    if calls := message.get("tool_calls"):
        yield chunk({"tool_calls": [{"index": index, **call} for index, call in enumerate(calls)]})
    elif not completion.streams_text:
        yield chunk({"content": message["content"]})
    yield chunk({}, finish_reason)
    if with_usage:
        yield sse.frame({**head, "choices": [], "usage": completion.usage()})
    yield sse.DONE


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "perdure"}
