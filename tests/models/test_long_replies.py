"""Replies that think unseen, that their provider pauses, or that fill the window."""

import itertools
import json

import pytest

from perdure import Agent, Message, Runtime
from perdure.models import ModelRequest, StopReason
from tests.models.common import SUMS, add, calls_run, error_of, reply_of, sending, text_shown
from tests.support.strict import Say, frame

PINGS = {"anthropic": frame({"type": "ping"}), "responses": frame({"type": "keepalive", "sequence_number": 3})}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "sums"}}


def thinking_unseen(pings):
    def writes(exchange):
        frames = exchange.frames(Say("Done.", thought="Hm."))
        return itertools.chain(frames[:2], pings, frames[2:])

    return sending(writes, pause=0.02)


@pytest.mark.parametrize("protocol", PINGS)
@pytest.mark.parametrize("as_comment", [False, True])
async def test_keep_alives_count_while_the_model_thinks(server, protocol, as_comment):
    server.script(thinking_unseen([b": ping\n\n" if as_comment else PINGS[protocol]] * 40))
    assert (await reply_of(server.model(protocol, idle_timeout=0.4))).message.text == "Done."


@pytest.mark.parametrize("protocol", PINGS)
async def test_but_not_for_ever(server, protocol, monkeypatch):
    monkeypatch.setattr("perdure.models.exchange.MAX_UNSEEN_SECONDS", 0.1)
    server.script(thinking_unseen(itertools.repeat(PINGS[protocol])))
    assert (await error_of(server.model(protocol, idle_timeout=0.1))).kind == "timeout"


def ending_in(reason, say, token="dG9rZW4="):
    def writes(exchange):
        events = exchange.events(say)
        if exchange.protocol == "gemini":
            events[-1]["candidates"][0] |= {"finishReason": reason, "continuationToken": token}
        elif exchange.protocol == "chat":
            events[-3]["choices"][0]["finish_reason"] = reason
        else:
            events[-2]["delta"]["stop_reason"] = reason
            if reason == "pause_turn":
                events.insert(-2, {"type": "content_block_start", "index": 9, "content_block": SEARCH})
        return map(frame, events)

    return sending(writes)


@pytest.mark.parametrize("protocol, reason", [("anthropic", "pause_turn"), ("gemini", "CONTINUATION")])
async def test_a_paused_reply_is_continued_and_stored_as_one(server, protocol, reason):
    server.script(ending_in(reason, Say("Let me ", thought="Hm.")), Say("add.", SUMS.calls, tokens=(130, 5)))
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(protocol), tools=[add]))
        run = await session.send("Add.")
        events, output = [event async for event in run], await run.output()
        assert session.conversation.messages[1].text == "Let me add."
    assert text_shown(events) == "Let me add.Done." and calls_run(output) == [(0, 1), (1, 2)]
    usage = output.usage[0]
    assert (usage.input_tokens, usage.reread_tokens, usage.output_tokens) == (230, 130, 25)
    first, sequel, _ = server.exchanges
    if protocol == "gemini":
        assert sequel.body == first.body | {"continuationToken": "dG9rZW4="}
    else:
        assert sequel.history[:-1] == first.history and sequel.history[-1]["content"][-1] == SEARCH
        assert '"signature"' in json.dumps(server.last.history)


@pytest.mark.parametrize(
    "protocol, step, requests",
    [
        ("anthropic", ending_in("pause_turn", Say("More. ")), 21),
        ("gemini", ending_in("CONTINUATION", Say("More. ")), 2),
        ("gemini", ending_in("CONTINUATION", Say("More. "), token=None), 1),
    ],
)
async def test_a_reply_that_cannot_be_finished_is_cut_short(server, protocol, step, requests):
    server.otherwise = step
    assert (await reply_of(server.model(protocol))).stop_reason is StopReason.LENGTH
    assert len(server.exchanges) == requests


FULL = [("anthropic", "model_context_window_exceeded"), ("chat", "model_length")]


@pytest.mark.parametrize("protocol, reason", FULL)
async def test_a_reply_that_fills_the_window_is_made_again_after_a_compaction(server, protocol, reason):
    history = [message for n in range(6) for message in (Message.user("word " * 900), Message.assistant(f"Noted {n}."))]
    server.script(ending_in(reason, Say("It was a", tokens=(7900, 100))))
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(protocol)), history=history)
        run = await session.send("Go on.")
        events, output = [event async for event in run], await run.output()
    assert output.to_text() == text_shown(events) == "Done." and "perdure.truncated" not in output.metadata
    assert len(json.dumps(server.last.history)) < len(json.dumps(server.exchanges[0].history)) / 2


@pytest.mark.parametrize("protocol, reason", FULL)
async def test_with_nothing_to_compact_it_is_kept_as_cut_short(server, protocol, reason):
    server.script(ending_in(reason, Say("It was a")))
    reply = await reply_of(server.model(protocol), ModelRequest([Message.user("Write a saga.")]))
    assert (reply.message.text, reply.stop_reason) == ("It was a", StopReason.LENGTH)
