"""What a failure is taken for, what it says, and what it never says."""

import json
import socket
import time
import traceback
from email.utils import formatdate

import pytest
from aiohttp import web

from perdure import Agent, ConfigError, Runtime
from perdure.models import Anthropic, Fallback, OpenAIChat, OpenAIResponses
from tests.models.common import NO_RETRIES, SUMS, add, error_of, events_of, failure_of, sending, text_shown
from tests.support.strict import KEY, Say, StrictServer, error, frame

OVERFLOWS = {
    "context_length_exceeded": None,
    "Your input exceeds the context window of this model.": None,
    "prompt is too long: 210000 tokens > 200000 maximum": 200_000,
    "Input is too long for requested model.": None,
    "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens.": 8192,
    "This model's maximum prompt length is 131072 but the request contains 200000 tokens.": 131_072,
    "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).": 1_048_576,
    "Please reduce the length of the messages or completion.": None,
    "Prompt contains 40000 tokens, too large for model with 32768 maximum context length": 32_768,
    "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000": 200_000,
    "The number of tokens to keep from the initial prompt is greater than the context length": None,
}
KINDS = [
    (401, "Who are you?", "auth"),
    (400, "API key not valid. Please pass a valid API key.", "auth"),
    (402, "Insufficient Balance", "quota"),
    (429, "You exceeded your current quota, please check your plan and billing details.", "quota"),
    (400, "Your credit balance is too low to access the API.", "quota"),
    (429, "You exceeded your current quota. Please retry in 0.01s.", "rate_limit"),
    (429, "Too many tokens: reduce the length of the prompt, or the maximum context length.", "rate_limit"),
    (413, "Request Entity Too Large", "overflow"),
    (400, "The response was filtered due to the content management policy.", "refusal"),
    (400, "temperature must be at most 2", "request"),
    (400, "tool_use_failed: the model wrote that the prompt is too long", "protocol"),
    (404, "No such model", "request"),
    (408, "Too slow", "timeout"),
    (500, "Oops", "server"),
]


@pytest.mark.parametrize("status, message, kind", KINDS)
async def test_an_error_is_of_one_kind_as_a_status_and_inside_http_200(server, status, message, kind):
    server.script(error(status, message), sending([frame({"error": {"message": message, "code": status}})]))
    for _ in range(2):
        failure = await error_of(server.model("chat"))
        assert (failure.kind, failure.status) == (kind, status)
        assert str(failure).startswith(f"openai-chat:gpt-5: {message.rstrip('.')}")


@pytest.mark.parametrize("message", OVERFLOWS)
async def test_signs_of_overflow(server, message):
    server.script(error(400, message))
    failure = await error_of(server.model("chat"))
    assert (failure.kind, failure.context_window) == ("overflow", OVERFLOWS[message])


@pytest.mark.parametrize(
    "protocol, event, kind",
    [
        ("anthropic", {"type": "error", "error": {"type": "rate_limit_error", "message": "Slow"}}, "rate_limit"),
        ("responses", {"type": "error", "code": "insufficient_quota", "message": "Pay"}, "quota"),
        ("responses", {"type": "response.failed", "response": {"error": {"code": "server_error"}}}, "server"),
        ("gemini", {"error": {"status": "RESOURCE_EXHAUSTED", "message": "Slow"}}, "rate_limit"),
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}, "refusal"),
        ("gemini", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "protocol"),
        ("chat", {"object": "error", "message": "Bad", "code": 400}, "request"),
        ("chat", {"error": "out of memory"}, "server"),
    ],
)
async def test_each_protocols_own_error_events(server, protocol, event, kind):
    server.script(sending([frame(event)]))
    assert (await error_of(server.model(protocol))).kind == kind


@pytest.mark.parametrize(
    "headers, seconds",
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": formatdate(1030, usegmt=True), "Date": formatdate(1000, usegmt=True)}, 30),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "-1"}, None),
    ],
)
async def test_retry_after(server, headers, seconds):
    server.script(error(429, "Slow down", headers))
    assert (await error_of(server.model("chat"))).retry_after == seconds


async def test_the_wait_is_kept_and_shown(server):
    server.script(error(503, "Busy", {"Retry-After": "0.2"}))
    began = time.monotonic()
    events = await events_of(Agent(server.model("chat")))
    assert [event.data.delay for event in events if event.event_type == "model_retry"] == [0.2]
    assert time.monotonic() - began >= 0.2


@pytest.mark.parametrize(
    "status, headers, remedy",
    [(429, {"Retry-After": "259200"}, "259,200 seconds"), (402, {}, "credit"), (401, {}, "_API_KEY")],
)
async def test_what_no_retry_can_cure_fails_at_once_with_its_remedy(server, protocol, status, headers, remedy):
    server.script(error(status, "No", headers))
    assert remedy in str(await failure_of(server.model(protocol)))
    assert len(server.exchanges) == 1


async def test_secrets_reach_no_error_log_or_journal(server, protocol, caplog):
    complaint = f"Incorrect API key provided: {KEY}, through gateway-secret-1\x1b[2J"
    server.script(error(500, complaint), error(401, complaint))
    model = server.model(protocol, headers={"X-Gateway-Token": "Bearer gateway-secret-1"})
    async with Runtime() as runtime:
        session = await runtime.session(Agent(model))
        events = []
        with pytest.raises(Exception, match="Incorrect API key") as caught:
            async for event in await session.send("Hi"):
                events.append(event)
        seen = [*traceback.format_exception(caught.value), await session.export(), repr([events, model]), caplog.text]
    assert not [secret for secret in (KEY, "gateway-secret-1", "\x1b") if secret in "".join(seen)]


async def test_a_missing_key_is_named_before_any_request(monkeypatch):
    from perdure.models import access

    monkeypatch.setattr(access, "Endpoint", lambda *_: pytest.fail("a request was about to be made"))
    assert "Set ANTHROPIC_API_KEY" in str(await failure_of("anthropic:claude-sonnet-4-5"))
    assert "Set AZURE_OPENAI_ENDPOINT" in str(await failure_of("azure:deployment"))


async def test_a_server_that_is_not_running():
    with socket.socket() as held:  # bound, so that it is ours, and not listening
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        failure = await error_of(OpenAIChat("m", base_url=url.replace("//", "//me:hunter2@")))
    assert failure.kind == "connection" and f"cannot connect to {url}" in str(failure)
    assert "hunter2" not in str(failure)


async def test_a_wrong_address_says_so(server):
    assert "base_url" in str(await error_of(server.model("chat", base_url=server.url)))
    server.script(web.Response(text="<html>Welcome</html>", content_type="text/html"))
    assert "web page" in str(await error_of(server.model("chat")))


async def test_a_redirect_is_followed_only_within_the_server(server):
    server.script(web.Response(status=307, headers={"Location": "/v1/chat/completions?moved"}))
    assert (await Agent(server.model("chat")).run("Hi")).to_text() == "Done."
    async with StrictServer() as other:
        server.script(web.Response(status=307, headers={"Location": f"{other.url}/v1/chat/completions"}))
        assert "redirects" in str(await error_of(server.model("chat")))
        assert not other.exchanges


@pytest.mark.parametrize(
    "make, says",
    [
        (lambda: OpenAIChat(""), "needs a name"),
        (lambda: OpenAIChat("m", seed=1), "extra_body"),
        (lambda: OpenAIChat("m", base_url="example"), "http://"),
        (lambda: OpenAIChat("m", preset="nobody"), "choose from"),
        (lambda: OpenAIChat("m", max_concurrency=0), "max_concurrency"),
        (lambda: OpenAIChat("m", max_concurrency=0.5), "max_concurrency"),
        (lambda: OpenAIChat("m", max_output_tokens=1e3), "max_output_tokens"),
        (lambda: OpenAIChat("m", headers={"a": "b\r\nc: d"}), "one line"),
        (lambda: OpenAIChat("m", extra_body={"a": object()}), "JSON"),
        (lambda: OpenAIChat("m", media="image/*"), "media"),
        (lambda: OpenAIChat("m", base_url=8080), "base_url"),
        (lambda: OpenAIChat("m", headers=["a"]), "headers"),
        (lambda: OpenAIResponses("m", stop=["x"]), "stop sequences"),
        (lambda: Agent("gpt-5"), "PROVIDER:NAME"),
        (lambda: Agent("anthropic:"), "no name"),
        (lambda: Agent(Anthropic), "instance"),
        (Fallback, "at least one"),
    ],
)
def test_a_wrong_setting_is_refused_when_it_is_made(make, says):
    with pytest.raises(ConfigError, match=says):
        make()


async def test_a_fallback_discards_the_failed_models_text_and_credits_the_other(server):
    server.script(sending(lambda exchange: exchange.frames(Say("Wrong"))[:3]), Say("Right"))
    events = await events_of(Agent(Fallback(server.model("chat"), server.model("gemini")), context_config=NO_RETRIES))
    assert text_shown(events) == "Right"
    [reply] = [event.data for event in events if event.event_type == "model_replied"]
    assert reply.usage.model == "gemini:gemini-3-flash-preview"


async def test_a_fallback_reports_every_failure_and_is_retried_if_any_may_pass(server):
    model = Fallback(server.model("chat"), server.model("anthropic"))
    server.script(error(401, "Bad key"), error(402, "No credit"))
    failure = str(await failure_of(model))
    assert "Bad key" in failure and "No credit" in failure
    server.script(error(401, "Bad key"), error(503, "Busy"), error(401, "Bad key"))
    assert (await Agent(model).run("Hi")).to_text() == "Done."


async def test_a_fallback_passes_over_a_model_that_is_cooling_down(server):
    server.script(error(429, "Slow down", {"Retry-After": "60"}), SUMS)
    await Agent(Fallback(server.model("chat"), server.model("anthropic")), tools=[add]).run("Add.")
    assert [exchange.protocol for exchange in server.exchanges] == ["chat", "anthropic", "anthropic"]


async def test_a_fallback_leaves_an_overflow_to_compaction(server):
    model = Fallback(server.model("chat"), server.model("gemini", context_window=8000))
    server.script(web.Response(status=400, text=json.dumps({"error": {"code": "context_length_exceeded"}})))
    assert (await error_of(model)).kind == "overflow"
    assert model.context_window == 8000
