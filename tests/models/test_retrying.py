"""What is tried again, what is not, and what costs no retry."""

import asyncio
from typing import get_args
from urllib.parse import quote

import pytest
from aiohttp import web

from perdure import Agent, RunError, Runtime
from perdure.models import Fallback, OpenAIChat
from tests.models.common import NO_RETRIES, error_of, failure_of, reply_of, sending
from tests.models.test_transport import BODY, OK
from tests.support.strict import error, frame

TOO_LARGE = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 45000. Please try again in 1s."


def failed(code):
    return sending([frame({"type": "response.failed", "response": {"error": {"code": code, "message": "Stopped"}}})])


async def test_of_the_sdks_codes_for_a_failed_response_only_three_are_retried(server):
    from openai.types.responses import ResponseError

    failures = {}
    for code in get_args(ResponseError.model_fields["code"].annotation):
        server.script(failed(code))
        failures[code] = await error_of(server.model("responses"))
    retried = {code for code, failure in failures.items() if failure.retryable}
    assert retried == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}
    refusals = {code for code, failure in failures.items() if failure.kind == "refusal"}
    assert refusals == {
        "invalid_prompt",
        "bio_policy",
        "misalignment_policy_violation",
        "image_content_policy_violation",
    }


@pytest.mark.parametrize("status", [200, 400, 403, 429, 500])
async def test_a_safety_stop_is_neither_retried_nor_passed_on(server, status):
    code = "misalignment_policy_violation"
    server.script(failed(code) if status == 200 else error(status, "Stopped", {"x-should-retry": "true"}, code=code))
    failure = await failure_of(Fallback(server.model("responses"), server.model("anthropic")))
    assert failure.__cause__.kind == "refusal" and len(server.exchanges) == 1


@pytest.mark.parametrize("status, verdict, requests", [(500, "false", 1), (429, "false", 1), (400, "true", 4)])
@pytest.mark.parametrize("wrap", [lambda model: model, Fallback])
async def test_the_servers_word_on_retrying_is_obeyed(server, wrap, status, verdict, requests):
    server.script(*(error(status, "No", {"x-should-retry": verdict}) for _ in range(4)))
    await failure_of(wrap(server.model("anthropic")))
    assert len(server.exchanges) == requests


@pytest.mark.parametrize("status", [429, 413])
async def test_a_request_that_can_never_fit_fails_at_once_and_holds_up_no_other(server, status):
    server.script(error(status, TOO_LARGE, code="rate_limit_exceeded"))
    model = server.model("chat")
    assert "No wait can help" in str(await failure_of(model))
    assert (len(server.exchanges), model.throttle.cool_down) == (1, 0)


async def test_a_request_that_will_fit_later_is_retried(server):
    server.script(error(429, "Rate limit reached: Limit 30000, Used 29000, Requested 4000. Please try again in 1ms."))
    assert (await Agent(server.model("chat")).run("Hi")).to_text() == "Done."


class Forgetful:
    """A server behind a gateway that drops its idle connections, and lets the client find out when it next writes."""

    def __init__(self):
        self.generation = self.lost = 0
        self.is_silent = self.is_down = False
        self._tasks = []

    async def _serve(self, reader, writer):
        self._tasks.append(asyncio.current_task())
        born = self.generation
        try:
            while await reader.readuntil(b"]}"):
                if born != self.generation or self.is_down:
                    self.lost += 1
                    await (reader.read() if self.is_silent else asyncio.sleep(0))
                    break
                await asyncio.sleep(0.02)
                writer.write(OK + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY))
        except (asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        writer.transport.abort()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        self.model = OpenAIChat("m", base_url=url, first_event_timeout=1)
        await asyncio.gather(*(reply_of(self.model) for _ in range(8)))
        self.generation += 1
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks)


@pytest.mark.parametrize("runs", [1, 3])
async def test_pooled_connections_that_died_unseen_cost_no_retry(runs):
    async with Forgetful() as server:
        agent = Agent(server.model, context_config=NO_RETRIES)
        outputs = await asyncio.gather(*(agent.run("Hi") for _ in range(runs)))
        assert {output.to_text() for output in outputs} == {"Done."} and 1 <= server.lost <= runs


async def test_pooled_connections_that_fell_silent_cost_one_retry_between_them():
    async with Forgetful() as server:
        server.is_silent = True
        assert (await Agent(server.model).run("Hi")).to_text() == "Done." and server.lost == 1


async def test_a_server_that_drops_every_request_gets_only_one_more():
    async with Forgetful() as server:
        server.is_down = True
        assert (await error_of(server.model)).kind == "connection" and server.lost == 2


SECRET = "s3cr3t/k+y=0123"
ADDRESSES = [
    f"http://HOST/v1?key={quote(SECRET, safe='')}&api-version=2026-01-01",
    f"http://HOST/v1?x={SECRET}",
    f"http://{quote(SECRET, safe='')}@HOST/v1",
    f"http://me:{quote(SECRET, safe='')}@HOST/v1",
]


async def quoting(exchange):
    http = exchange.http
    login = http.headers.get("authorization")
    return error(500, f"No route for {http.raw_path} {dict(http.query)} {quote(http.raw_path)} as {login} or {SECRET}")


async def redirecting(exchange):
    return web.Response(status=301, headers={"Location": f"/elsewhere?{exchange.http.rel_url.raw_query_string}"})


@pytest.mark.parametrize("address", ADDRESSES)
async def test_a_key_in_the_address_reaches_no_error_log_or_journal(server, caplog, address):
    caplog.set_level("DEBUG", "perdure")
    server.script(quoting, redirecting)
    model = OpenAIChat("m", base_url=address.replace("HOST", server.url.removeprefix("http://")))
    async with Runtime() as runtime:
        session, events = await runtime.session(Agent(model)), []
        with pytest.raises(RunError, match="redirects") as caught:
            async for event in await session.send("Hi"):
                events.append(event)
        seen = f"{caught.value} {events} {await session.export()} {caplog.text}"
    login = server.last.http.headers.get("authorization", "").removeprefix("Basic ")
    assert "No route" in seen and "s3cr3t" not in seen and not (login and login in seen)
    assert ("2026-01-01" in seen) == ("api-version" in address)
