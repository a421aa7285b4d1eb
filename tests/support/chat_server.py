"""A scripted server of Chat Completions, and of plain Responses. It refuses a history that a real provider would.

    with ChatServer([call("add", a=1, b=2), "It is 3."]) as server:
        agent = Agent(server.model(), tools=[add])

The script is a list of replies, or a function from a request's body to a reply. A reply is a string, a `Reply`,
a `Failure`, or a list of strings and `call`s. The server has a thread of its own, so sync code and other processes
can use it.
"""

import asyncio
import inspect
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web

from perdure.models import OpenAIChat
from tests.support import strict_replies


@dataclass
class Call:
    name: str
    arguments: str


def call(name, /, **arguments):
    return Call(name, json.dumps(arguments))


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""
    delay: float = 0  # before each word
    hold: threading.Event | None = None  # the reply stops short of its end until this is set
    finish: str | None = None
    usage: tuple | None = None  # input and output tokens
    cut: bool = False  # close with no finish event


@dataclass
class Failure:
    status: int = 500
    message: str = "The server is unwell"
    code: str | None = None
    retry_after: float = 0


def history_problem(messages):
    """Why a provider would refuse these messages, or None."""
    talk = [message for message in messages if message["role"] not in ("system", "developer")]
    if not talk or talk[0]["role"] != "user" or talk[-1]["role"] == "assistant":
        return "the conversation must start with the user and must not end with the assistant"
    waiting, seen = [], set()
    for message in talk:
        if message["role"] == "tool":
            if not waiting or waiting.pop(0) != message["tool_call_id"]:
                return f"the result {message['tool_call_id']} answers no call, or is out of order"
            continue
        if waiting:
            return f"the calls {waiting} have no result"
        if not (message.get("content") or message.get("tool_calls")):
            return "a message is empty"
        for one in message.get("tool_calls") or []:
            if one["id"] in seen or not isinstance(json.loads(one["function"]["arguments"]), dict):
                return f"the call {one['id']} is repeated or malformed"
            seen.add(one["id"])
            waiting.append(one["id"])
    return f"the calls {waiting} have no result" if waiting else None


class ChatServer:
    def __init__(self, script=(), *, count=lambda body: len(json.dumps(body)) // 4, window=None):
        """`count` gives a request's tokens, and one above `window` is refused."""
        self.script = script if callable(script) else list(script)
        self.requests = []  # the bodies
        self.invalid = []  # why some were refused
        self.overflows = 0
        self.abandoned = 0  # replies that the client hung up on
        self.count, self.window = count, window

    def model(self, name="test-model", **settings):
        return OpenAIChat(name, base_url=self.url, api_key="dummy-key", **settings)

    @property
    def environment(self):
        """For another process, which then names the model as openai-chat:NAME."""
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "dummy-key"}

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)), daemon=True)
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, failure, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        assert failure or not self.invalid, self.invalid

    async def _serve(self, started):
        app = web.Application(client_max_size=2**30)
        app.router.add_post("/v1/chat/completions", self._answer)
        app.router.add_post("/v1/responses", self._respond)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        started.set()
        await self._stop.wait()
        await runner.cleanup()

    async def _next_reply(self, body, tokens):
        if problem := history_problem(body["messages"]):
            self.invalid.append(problem)
            return Failure(400, problem)
        if self.window and tokens > self.window:
            self.overflows += 1
            return Failure(400, "Your input exceeds the context window of this model.", "context_length_exceeded")
        if not callable(self.script):
            reply = self.script.pop(0) if self.script else Failure(400, "The script has run out")
        elif inspect.isawaitable(reply := self.script(body)):
            reply = await reply
        if isinstance(reply, Reply | Failure):
            return reply
        parts = reply if isinstance(reply, list) else [reply]
        return Reply("".join(one for one in parts if type(one) is str), [one for one in parts if type(one) is Call])

    async def _answer(self, request):
        self.requests.append(body := await request.json())
        reply = await self._next_reply(body, tokens := self.count(body))
        if isinstance(reply, Failure):
            return _refusal(reply)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        try:
            await response.prepare(request)
            async for chunk in _chunks(reply, tokens):
                await response.write(f"data: {chunk if chunk == '[DONE]' else json.dumps(chunk)}\n\n".encode())
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned += 1
        return response

    async def _respond(self, request):
        """The script and `requests` see the request as Chat Completions would have it."""
        self.requests.append(body := _as_chat(await request.json()))
        reply = await self._next_reply(body, tokens := self.count(body))
        if isinstance(reply, Failure):
            return _refusal(reply)
        calls = [(one.name, json.loads(one.arguments)) for one in reply.calls]
        say = strict_replies.Say(reply.text, calls, tokens=reply.usage or (tokens, len(reply.text.split()) + 1))
        events, _ = strict_replies.responses(say, {}, len(self.requests))
        return web.Response(body=b"".join(map(strict_replies.frame, events)), content_type="text/event-stream")


def _refusal(failure):
    error = {"error": {"message": failure.message, "code": failure.code}}
    return web.json_response(error, status=failure.status, headers={"retry-after": str(failure.retry_after)})


def _as_chat(body):
    messages = [{"role": "system", "content": body["instructions"]}] if "instructions" in body else []
    for item in body["input"]:
        if item.get("type") == "function_call":
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": item})
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        else:
            messages.append({"role": item["role"], "content": item["content"]})
    chat = {"model": body["model"], "messages": messages, "tools": [{"function": one} for one in body.get("tools", ())]}
    return chat | ({"response_format": {"json_schema": body["text"]["format"]}} if "text" in body else {})


async def _chunks(reply, input_tokens):
    def chunk(finish=None, **delta):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    if reply.reasoning:
        yield chunk(reasoning_content=reply.reasoning)
    for index, word in enumerate(reply.text.split(" ") if reply.text else ()):
        if reply.delay:
            await asyncio.sleep(reply.delay)
        yield chunk(content=" " * bool(index) + word)
    for index, one in enumerate(reply.calls):
        function = {"name": one.name, "arguments": one.arguments}
        yield chunk(tool_calls=[{"index": index, "id": f"call_{index}", "type": "function", "function": function}])
    while reply.hold and not reply.hold.is_set():
        await asyncio.sleep(0.005)
    if not reply.cut:
        yield chunk(reply.finish or ("tool_calls" if reply.calls else "stop"))
        used = reply.usage or (input_tokens, len(reply.text.split()) + 10 * len(reply.calls))
        yield {"choices": [], "usage": {"prompt_tokens": used[0], "completion_tokens": used[1]}}
        yield "[DONE]"
