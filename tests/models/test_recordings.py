"""Replies that real providers gave, which are kept outside the repository."""

import json
import random
from itertools import pairwise

import pytest
from aiohttp import web

from perdure import Agent, Limits, Message, ModelError, OpaquePart, RunError, StopReason
from perdure.models import ModelRequest, TextDelta
from tests.models.common import NO_RETRIES, error_of, reply_of, sending
from tests.support.needs import ROOT
from tests.support.strict_types import Refused, check_types

FOLDER = ROOT.parent / "shared" / "recordings"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the recordings are not beside this checkout")


@pytest.fixture
def rows(protocol, server):
    server.is_strict = False
    with open(FOLDER / f"{protocol}.jsonl", "rb") as lines:
        return [json.loads(line) for line in lines]


def whole(row):
    kind = "text/event-stream" if row["streamed"] else "application/json"
    return web.Response(text=row["body"], status=row["status"], content_type=kind)


def in_pieces(data, chance):
    cuts = sorted(chance.sample(range(1, len(data)), min(len(data) - 1, 200 if b"data:" in data[:200] else 6)))
    return sending([data[start:end] for start, end in pairwise([0, *cuts, len(data)])])


def assert_as_expected(row, message, shown, input_tokens):
    expected = row["expected"]
    assert shown == message.text, row["source"]
    assert "".join(shown.split()) == "".join(expected["text"].split()), row["source"]
    assert [[call.name, json.loads(call.arguments)] for call in message.tool_calls] == expected["calls"], row["source"]
    assert expected["input_tokens"] in (None, input_tokens), row["source"]


async def test_an_agent_reads_every_recording(server, protocol, rows):
    agent = Agent(server.model(protocol), limits=Limits(max_turns=1), context_config=NO_RETRIES)
    for row in filter(lambda row: row["expected"], rows):
        server.script(whole(row))
        events = []
        try:
            async for event in agent.stream("Hi"):
                events.append(event)
        except RunError as error:
            assert "max_turns" in str(error)
        [reply] = [event.data for event in events if event.event_type == "model_replied"]
        shown = "".join(event.data.text for event in events if event.event_type == "text_delta")
        assert_as_expected(row, reply.message, shown, reply.usage.input_tokens)


async def test_recordings_read_the_same_when_split_anywhere(server, protocol, rows):
    model, chance = server.model(protocol), random.Random(5)
    for row in filter(lambda row: row["expected"], rows):
        server.script(in_pieces(row["body"].encode(), chance))
        *deltas, reply = [event async for event in model.stream(ModelRequest([Message.user("Hi")]))]
        shown = "".join(delta.text for delta in deltas if type(delta) is TextDelta)
        assert_as_expected(row, reply.message, shown, reply.usage.input_tokens if reply.usage else 0)


async def test_recorded_errors_are_classified(server, protocol, rows):
    for row in filter(lambda row: row["status"] != 200, rows):
        server.script(whole(row))
        error = await error_of(server.model(protocol))
        kind = "protocol" if "tool_use_failed" in row["body"] else {429: "rate_limit"}.get(row["status"], "request")
        assert (error.kind, error.status) == (kind, row["status"])
        assert json.loads(row["body"])["error"]["message"].split()[0] in str(error)


async def test_unusual_endings_are_never_taken_for_plain_answers(server, protocol, rows):
    signs = {
        '"length"': StopReason.LENGTH,
        "MAX_TOKENS": StopReason.LENGTH,
        "SAFETY": "refusal",
        "blockReason": "refusal",
        "UNEXPECTED_TOOL_CALL": "protocol",
        '"queued"': "protocol",
        "tool_use_failed": "protocol",
        "Token limit reached": "request",
    }
    for row in filter(lambda row: row["status"] == 200 and not row["expected"], rows):
        server.script(whole(row))
        try:
            outcome = (await reply_of(server.model(protocol))).stop_reason
        except ModelError as error:
            outcome = error.kind
        allowed = [ending for sign, ending in signs.items() if sign in row["body"]][-1:]
        assert outcome in (allowed or [StopReason.STOP, StopReason.TOOL_USE]), row["source"]


async def test_every_recorded_reply_can_be_sent_back(server, protocol, rows):
    model, prompt, unknown_blocks = server.model(protocol), Message.user("Hi"), 0
    for row in filter(lambda row: row["expected"], rows):
        server.script(whole(row))
        message = (await reply_of(model)).message
        after = [Message.tool_result(call.id, "ok") for call in message.tool_calls] or [prompt]
        await reply_of(model, ModelRequest([prompt, message, *after]))
        if opaque := [part.native for part in message.parts if type(part) is OpaquePart]:
            unknown_blocks += len(opaque)
            sent = json.dumps(server.last.history, sort_keys=True)
            assert all(json.dumps(block, sort_keys=True) in sent for block in opaque), row["source"]
        elif protocol != "chat":  # whose many vendors each want fields of their own back
            check_types(protocol, server.last.body)
    assert unknown_blocks or protocol == "chat"


def test_the_type_check_agrees_with_the_real_provider(protocol, rows):
    """Many recorded requests use beta features or another vendor's fields, which the SDK's types lack."""
    bodies = [row["request"] | ({} if protocol == "gemini" else {"stream": True}) for row in rows if row["request"]]
    bodies = json.loads(json.dumps(bodies).replace("parameters_json_schema", "parametersJsonSchema"))
    passed = 0
    for body in bodies[::4]:
        try:
            check_types(protocol, {key: value for key, value in body.items() if key != "toolConfig"})
            passed += 1
        except Refused:
            pass
    assert passed > len(bodies[::4]) / 2


@pytest.mark.parametrize("protocol, stem", [("chat", "chat"), ("responses", "responses"), ("anthropic", "messages")])
async def test_llama_cpp_runs_a_tool_loop(server, protocol, stem):
    def read_file(path: str) -> str:
        return f"the text of {path}"

    server.is_strict = False
    chance = random.Random(5)
    for kind in ("tool_call", "text"):
        server.script(in_pieces((FOLDER / "llama.cpp" / f"{stem}_{kind}.sse").read_bytes(), chance))
    output = await Agent(server.model(protocol, "smollm2"), tools=[read_file], context_config=NO_RETRIES).run("Hi")
    assert [(use.input, use.success) for use in output.tools_used] == [({"path": "notes.txt"}, True)]
    assert "the text of notes.txt" in json.dumps(server.last.history)
    assert output.to_text().strip() and output.usage[0].input_tokens == 277


async def test_llama_cpp_overflow_names_its_window(server):
    server.script(web.Response(body=(FOLDER / "llama.cpp" / "chat_overflow.json").read_bytes(), status=400))
    error = await error_of(server.model("chat"))
    assert (error.kind, error.context_window) == ("overflow", 2048)
