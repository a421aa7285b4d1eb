"""A loopback server of all four protocols that refuses what the real providers refuse.

    async with StrictServer() as server:
        server.script(Say(calls=[("add", {"a": 1, "b": 2})]), Say("3"))
        await Agent(server.model("anthropic"), tools=[add]).run("1 + 2?")

A step of the script is a `Say`, an aiohttp response, or an async function of an `Exchange` that returns either.
"""

import asyncio
import json
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

from perdure.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from tests.support.strict_replies import REPLIES, Say, frame
from tests.support.strict_rules import RULES
from tests.support.strict_types import Refused, check_types, require

KEY = "dummy-key-0123456789"
MODELS = {
    "chat": (OpenAIChat, "gpt-5", "/v1"),
    "responses": (OpenAIResponses, "gpt-5", "/v1"),
    "anthropic": (Anthropic, "claude-sonnet-4-5", ""),
    "gemini": (Gemini, "gemini-3-flash-preview", ""),
}
PROTOCOLS = list(MODELS)
ROUTES = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/{name}:streamGenerateContent",
}
_PUBLISHERS = "/projects/{project}/locations/{region}/publishers"
CLOUD_ROUTES = {
    "/openai/v1/chat/completions": "chat",
    "/openai/v1/responses": "responses",
    "/anthropic/v1/messages": "anthropic",
    f"/v1{_PUBLISHERS}/anthropic/models/{{name}}:streamRawPredict": "anthropic",
    f"/v1beta1{_PUBLISHERS}/google/models/{{name}}:streamGenerateContent": "gemini",
}
HISTORY = {"chat": "messages", "responses": "input", "anthropic": "messages", "gemini": "contents"}


@dataclass
class Exchange:
    protocol: str
    http: web.Request
    body: dict
    serial: int

    @property
    def history(self):
        return self.body[HISTORY[self.protocol]]

    def events(self, say):
        return REPLIES[self.protocol](say, self.body, self.serial)[0]

    def frames(self, say):
        return [frame(event) for event in self.events(say)]

    def whole(self, say):
        return web.json_response(REPLIES[self.protocol](say, self.body, self.serial)[1])

    async def send(self, writes, *, pause=0, then="end"):
        """Write each piece by itself. `then` is "end", "reset" or "hang"."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.http)
        with suppress(ConnectionError):
            for data in writes:
                await response.write(data)
                await asyncio.sleep(pause)
        if then == "hang":
            await asyncio.Future()
        if then == "reset" and self.http.transport:
            self.http.transport.abort()
        return response


def error(status, message, headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


class StrictServer:
    def __init__(self, tls=None):
        self._tls = tls
        self.exchanges = []
        self.refusals = []
        self.peers = set()
        self.is_strict = True
        self.otherwise = Say("Done.")  # when the script has run out
        self._steps = deque()

    def script(self, *steps):
        self._steps.extend(steps)

    def model(self, protocol, name=None, **options):
        kind, usual_name, path = MODELS[protocol]
        usual = {"base_url": self.url + path, "api_key": KEY, "context_window": 200_000}
        return kind(name or usual_name, **usual | options)

    @property
    def last(self):
        return self.exchanges[-1]

    async def __aenter__(self):
        app = web.Application(client_max_size=64 << 20)
        for protocol, route in ROUTES.items():
            app.router.add_post(route, self._answer, name=protocol)
        for number, route in enumerate(CLOUD_ROUTES):
            app.router.add_post(route, self._answer, name=f"{CLOUD_ROUTES[route]}.cloud{number}")
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096, ssl_context=self._tls).start()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _answer(self, http):
        self.peers.add(http.transport.get_extra_info("peername"))
        exchange = Exchange(http.match_info.route.name.partition(".")[0], http, await http.json(), len(self.exchanges))
        self.exchanges.append(exchange)
        if self.is_strict:
            try:
                check_types(exchange.protocol, _standard(exchange))
                RULES[exchange.protocol](exchange.body)
            except (Refused, json.JSONDecodeError) as refusal:
                self.refusals.append(f"{exchange.protocol}: {refusal}")
                return error(400, str(refusal), type="invalid_request_error")
        step = self._steps.popleft() if self._steps else self.otherwise
        if callable(step):
            step = await step(exchange)
        if isinstance(step, Say):
            return web.Response(body=b"".join(exchange.frames(step)), content_type="text/event-stream")
        return step


def _standard(exchange):
    """The body as the vendor's SDK would type it. OpenAI does not know `reasoning_content`, which others want back."""
    if exchange.http.path.endswith(":streamRawPredict"):  # where the model is in the address, and the version here
        body = dict(exchange.body)
        require(body.pop("anthropic_version", None) and "model" not in body, "Vertex wants a version and no model")
        return body | {"model": exchange.http.match_info["name"]}
    if exchange.protocol != "chat":
        return exchange.body
    messages = [{key: one[key] for key in one if key != "reasoning_content"} for one in exchange.history]
    return exchange.body | {"messages": messages}
