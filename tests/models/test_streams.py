"""Replies that are framed oddly, cut off, silent or endless, on every protocol."""

import asyncio
import gzip
import itertools
import json

import pytest
from aiohttp import web

from perdure import Agent, Message, Runtime
from perdure.models import ModelRequest, reader, sse
from tests.models.common import ANSWER, SUMS, add, calls_run, error_of, failure_of, reply_of, sending, text_shown
from tests.support.strict import Say, error, frame


def spread_over_lines(exchange, say):
    texts = (event if isinstance(event, str) else json.dumps(event, indent=1) for event in exchange.events(say))
    return ["".join(f"data: {line}\n" for line in text.split("\n")).encode() + b"\n" for text in texts]


def each(change):
    return lambda exchange, say: [change(one) for one in exchange.frames(say)]


FRAMINGS = {
    "clean": each(bytes),
    "crlf": each(lambda one: one.replace(b"\n", b"\r\n")),
    "cr": each(lambda one: one.replace(b"\n", b"\r")),
    "no space": each(lambda one: one.replace(b"data: ", b"data:")),
    "comments": each(lambda one: b": working\n\n:\n" + one),
    "other fields": each(lambda one: b"id: 7\nretry: 100\nodd\n" + one),
    "empty events": each(lambda one: b"data:\n\ndata\n\nevent: ping\ndata: {}\n\ndata: ping\n\n\n" + one),
    "several lines": spread_over_lines,
    "bom": lambda exchange, say: [b"\xef", b"\xbb\xbf", *exchange.frames(say)],
    "no last blank line": lambda exchange, say: [b"".join(exchange.frames(say)).rstrip()],
    "byte by byte": lambda exchange, say: [bytes([n]) for n in b"".join(exchange.frames(say)).replace(b"\n", b"\r\n")],
    "json after blanks": lambda exchange, say: [b"\n", b" \n", exchange.whole(say).body],
}


async def run_job(server, protocol, *steps, **options):
    """The events and the session of a run in which the model asks for two sums, and then answers."""
    server.script(*steps)
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(protocol, **options), tools=[add]))
        run = await session.send("Add.")
        events = [event async for event in run]
        output = await run.output()
        assert (output.to_text(), text_shown(events), calls_run(output)) == (ANSWER, ANSWER, [(0, 1), (1, 2)])
        roles = [message.role for message in session.conversation.messages]
        assert roles == ["user", "assistant", "tool", "tool", "assistant"]  # one attempt of each is stored
    return [event.data for event in events if event.event_type == "model_retry"]


@pytest.mark.parametrize("framing", FRAMINGS)
async def test_any_framing(server, protocol, framing):
    steps = [sending(lambda exchange, say=say: FRAMINGS[framing](exchange, say)) for say in (SUMS, Say(ANSWER))]
    assert await run_job(server, protocol, *steps) == []


async def test_a_server_that_ignores_stream_and_one_that_compresses(server, protocol):
    async def whole(exchange):
        return exchange.whole(SUMS)

    async def compressed(exchange):
        body = gzip.compress(b"".join(exchange.frames(Say(ANSWER))))
        return web.Response(body=body, headers={"Content-Encoding": "gzip"})

    assert await run_job(server, protocol, whole, compressed) == []


async def test_reasoning_and_usage_in_one_convention(server, protocol):
    server.script(Say("Yes.", thought="Let me see.", tokens=(1000, 70), cached=600))
    events = [event async for event in Agent(server.model(protocol)).stream("Hi")]
    assert "".join(event.data.text for event in events if event.event_type == "reasoning_delta") == "Let me see."
    [usage] = [event.data.usage for event in events if event.event_type == "model_replied"]
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (1000, 600, 70)


async def test_usage_of_zero_is_unknown(server, protocol):
    server.script(Say(calls=[("add", {})], tokens=(0, 0)))
    assert (await reply_of(server.model(protocol))).usage is None


@pytest.mark.parametrize("then", ["end", "reset"])
async def test_a_stream_cut_anywhere_before_its_finish_is_no_reply(server, protocol, then):
    model, say = server.model(protocol), Say(ANSWER, SUMS.calls, "Hm.")
    await reply_of(model)
    server.is_strict = False
    frames = server.last.frames(say)
    finish = len(frames) - {"chat": 3, "anthropic": 2}.get(protocol, 1)
    ends = list(itertools.accumulate(map(len, frames[: finish + 1]), initial=0))
    for cut in sorted({*ends[:-1], *range(0, ends[-1] - 3, 61), ends[-1] - 3}):
        server.script(sending([b"".join(frames)[:cut]], then=then))
        assert (await error_of(model)).retryable, cut


WRONG = Say("A wrong start.", [("add", {"a": 9, "b": 9})])
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded", "code": 503}}


def most_of_wrong(exchange):
    return exchange.frames(WRONG)[: -{"chat": 3, "anthropic": 2}.get(exchange.protocol, 1)]


FAULTS = {
    "ends early": lambda: sending(most_of_wrong),
    "reset": lambda: sending(most_of_wrong, then="reset"),
    "closed by a gateway": lambda: sending(lambda exchange: [*most_of_wrong(exchange), frame("[DONE]")]),
    "error object": lambda: sending(lambda exchange: [*most_of_wrong(exchange), frame(OVERLOADED)]),
    "error event": lambda: sending(lambda exchange: [*most_of_wrong(exchange), b"event: error\ndata: it broke\n\n"]),
    "garbled event": lambda: sending(lambda exchange: [b'data: {"cho\n\n', *exchange.frames(WRONG)]),
    "cut json": lambda: sending(lambda exchange: [exchange.whole(WRONG).body[:-9]]),
    "stalls": lambda: sending(most_of_wrong, then="hang"),
    "error as the body": lambda: web.json_response(OVERLOADED),
    "empty body": web.Response,
    "gateway page": lambda: web.Response(status=502, text="<h1>Bad Gateway</h1>", content_type="text/html"),
    "overloaded": lambda: error(529, "Overloaded"),
    "rate limit": lambda: error(429, "Too many tokens this minute.", {"Retry-After": "0"}),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_failed_attempt_is_discarded_and_made_again(server, protocol, fault):
    options = {"idle_timeout": 0.3} if fault == "stalls" else {}
    retries = await run_job(server, protocol, FAULTS[fault](), SUMS, FAULTS[fault](), Say(ANSWER), **options)
    assert [retry.attempt for retry in retries] == [1, 1]
    assert server.exchanges[0].body == server.exchanges[1].body


async def test_retries_are_bounded(server, protocol):
    server.otherwise = sending(most_of_wrong)
    assert "gave up after 4 attempts" in str(await failure_of(server.model(protocol), tools=[add]))
    assert len(server.exchanges) == 4


async def test_a_whole_reply_survives_a_server_that_never_hangs_up(server, protocol):
    server.script(sending(lambda exchange: exchange.frames(Say(ANSWER)), then="hang"))
    assert (await reply_of(server.model(protocol, idle_timeout=0.2))).message.text == ANSWER


KEEP_ALIVES = [b": ping\n\n", b'data: {"type":"ping"}\n\n', b'data: {"choices":[{"delta":{"content":""}}]}\n\n']


@pytest.mark.parametrize("option", ["first_event_timeout", "idle_timeout"])
async def test_keep_alives_do_not_put_off_a_deadline(server, protocol, option):
    def writes(exchange):
        return itertools.chain(
            most_of_wrong(exchange) if option == "idle_timeout" else (), itertools.cycle(KEEP_ALIVES)
        )

    server.script(sending(writes, pause=0.005))
    failure = await error_of(server.model(protocol, **{option: 0.15}))
    assert failure.kind == "timeout" and option in str(failure)


async def test_no_status_line_is_a_timeout(server):
    server.script(lambda _: asyncio.sleep(60))
    assert (await error_of(server.model("chat", first_event_timeout=0.1))).kind == "timeout"


async def test_a_slow_consumer_is_not_a_silent_server(server):
    server.script(sending(lambda exchange: exchange.frames(Say(ANSWER)), pause=0.02))
    async for event in server.model("chat", idle_timeout=0.3).stream(ModelRequest([Message.user("Hi")])):  # noqa: B007
        await asyncio.sleep(0.35)
    assert event.message.text == ANSWER


@pytest.mark.parametrize("start, more", [(b"data: ", b"x"), (b"{", b" "), (b"", b"data: x\n"), (b"", b": ping\n")])
async def test_an_endless_body_stops_at_a_limit(server, monkeypatch, start, more):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1 << 18)
    monkeypatch.setattr("perdure.models.exchange.MAX_REPLY_BYTES", 1 << 20)
    server.script(sending(itertools.chain([start], itertools.repeat(more * 10_000))))
    assert (await error_of(server.model("chat"))).kind == "too_large"


async def test_a_runaway_reply_stops_at_a_limit(server, protocol):
    def writes(exchange):
        frames = exchange.frames(Say("again " * 20_000))
        return itertools.chain(frames[:1], itertools.repeat(next(one for one in frames if b"again" in one)))

    server.script(sending(writes))
    assert f"{reader.MAX_REPLY_CHARS:,} characters" in str(await failure_of(server.model(protocol)))
    assert len(server.exchanges) == 1


async def test_the_output_limit(server, protocol):
    server.script(Say("It was a", ending="length"))
    assert (await Agent(server.model(protocol)).run("Hi")).metadata["perdure.truncated"]
    server.script(Say(calls=[("add", {"a": 7, "b": 1})], ending="length"))
    assert calls_run(await Agent(server.model(protocol), tools=[add]).run("Add.")) == []
    assert "limit" in json.dumps(server.last.history)


async def test_a_filtered_reply_fails_at_once(server, protocol):
    server.script(Say("Well", ending="filter"))
    assert (await failure_of(server.model(protocol))).__cause__.kind == "refusal"
    assert len(server.exchanges) == 1


async def test_stopping_hangs_up_on_the_server(server, protocol):
    hung_up = asyncio.Event()

    async def endless(exchange):
        try:
            return await exchange.send(most_of_wrong(exchange), then="hang")
        finally:
            hung_up.set()

    server.script(endless)
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(protocol, max_concurrency=1), tools=[add]))
        async for event in await session.send("Hi"):
            if event.event_type == "text_delta":
                await session.interrupt()
        await asyncio.wait_for(hung_up.wait(), 10)
        assert (await (await session.send("Again")).output()).to_text() == "Done."
