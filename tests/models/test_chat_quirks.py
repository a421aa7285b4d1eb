"""The many ways in which servers of Chat Completions write the same two calls."""

import json

import pytest
from aiohttp import web

from perdure import Agent, Message, ReasoningPart
from perdure.models import ModelRequest, ToolSpec
from tests.models.common import NO_RETRIES, add, calls_run, error_of, reply_of, sending
from tests.support.strict import frame

A, B = '{"a":0,"b":1}', '{"a":1,"b":2}'


def chunk(delta, finish=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def piece(index, id, name, arguments):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def stream(*events):
    return sending([b"data: %b\n\n" % json.dumps(event).encode() for event in events] + [frame("[DONE]")])


def calling(*pieces, finish="tool_calls"):
    deltas = (chunk({"tool_calls": one if isinstance(one, list) else [piece(*one)]}) for one in pieces)
    return stream(*deltas, chunk({}, finish))


def in_halves(index, id, arguments, again=(None, None)):
    return [(index, id, "add", arguments[:6]), (index, *again, arguments[6:])]


SHAPES = {
    "interleaved": [(0, "x", "add", A[:6]), (1, "y", "add", B[:6]), (0, None, None, A[6:]), (1, None, None, B[6:])],
    "interleaved by id": [(0, "x", "add", ""), (0, "y", "add", ""), (0, "x", None, A), (0, "y", None, B)],
    "no index": [*in_halves(None, "x", A), *in_halves(None, "y", B)],
    "same index": [*in_halves(0, "x", A), *in_halves(0, "y", B)],
    "index from one": [*in_halves(1, "x", A), *in_halves(2, "y", B)],
    "index on the first piece only": [(0, "x", "add", ""), (None, None, None, A), (1, "y", "add", B)],
    "empty ids": [*in_halves(0, "", A), *in_halves(1, "", B)],
    "numeric ids": [(0, 1, "add", A), (1, 2, "add", B)],
    "repeated ids": [*in_halves(0, "x", A), *in_halves(1, "x", B)],
    "no index or id": [*in_halves(None, None, A), *in_halves(None, None, B)],
    "same index and id": [*in_halves(0, "x", A), *in_halves(0, "x", B)],
    "a new id on each piece": [*in_halves(0, "x", A, ("p", None)), *in_halves(1, "y", B, ("q", None))],
    "name on each piece": [*in_halves(0, "x", A, ("x", "add")), *in_halves(1, "y", B, ("y", "add"))],
    "empty name on later pieces": [*in_halves(0, "x", A, ("", "")), *in_halves(1, "y", B, ("", ""))],
    "name in pieces": [(0, "x", "a", ""), (0, None, "dd", ""), (0, None, None, A), (1, "y", "add", B)],
    "name last": [(0, "x", None, A), (0, None, "add", ""), (1, "y", "add", B)],
    "one chunk": [[piece(0, "", "add", A), piece(0, "", "add", B)]],
    "objects": [(0, "x", "add", json.loads(A)), (1, "y", "add", json.loads(B))],
    "encoded twice": [(0, "x", "add", json.dumps(A)), (1, "y", "add", json.dumps(B))],
    "a placeholder first": [(0, "x", "add", "{}"), (0, None, None, A), (1, "y", "add", B)],
    "a placeholder first, and the name again": [(0, "x", "add", "{}"), (0, "x", "add", A), (1, "y", "add", B)],
    "closed by its name": [(0, "x", "add", A), (0, "x", "add", ""), (1, "y", "add", B)],
    "closed by all of it": [*in_halves(0, "x", A), (0, "x", "add", A), (1, "y", "add", B)],
    "closed by its arguments": [*in_halves(0, "x", A), (0, None, None, A), (1, "y", "add", B)],
    "cumulative": [(0, "x", "add", A[:3]), (0, None, None, A[:8]), (0, None, None, A), (1, "y", "add", B)],
}


async def run(server, *steps, tools=(add,)):
    server.script(*steps)
    return await Agent(server.model("chat"), tools=tools, context_config=NO_RETRIES).run("Add.")


@pytest.mark.parametrize("shape", SHAPES)
async def test_each_call_runs_once(server, shape):
    output = await run(server, calling(*SHAPES[shape]))
    assert calls_run(output) == [(0, 1), (1, 2)] and len(output.tools_used) == 2


async def test_two_equal_calls_are_two_calls(server):
    assert calls_run(await run(server, calling((0, "x", "add", A), (1, "x", "add", A)))) == [(0, 1), (0, 1)]


async def test_nested_arguments_are_not_taken_for_restated_ones(server):
    server.script(calling((0, "x", "f", '{"a":'), (0, None, None, '{"a":1}'), (0, None, None, "}")))
    assert (await reply_of(server.model("chat"))).message.tool_calls[0].arguments == '{"a":{"a":1}}'


@pytest.mark.parametrize("finish", ["stop", "function_call", "eos", "STOP"])
async def test_complete_calls_run_whatever_the_finish_is_called(server, finish):
    assert calls_run(await run(server, calling((0, "x", "add", A), finish=finish))) == [(0, 1)]


@pytest.mark.parametrize("arguments", ["", None, "null", " "])
async def test_no_arguments(server, arguments):
    def now() -> str:
        return "noon"

    await run(server, calling((0, "x", "now", arguments)), tools=[now])
    assert server.last.history[-1]["content"] == "noon"


@pytest.mark.parametrize(
    "name, arguments, told",
    [
        ("add", '{"a": seven}', "JSON"),
        ("add", "[1, 2]", "object"),
        ("add", '{"a": "x", "b": 1}', "integer"),
        ("plus", A, "plus"),
        ("functions.add<|call|>", A, "add"),
        ("", A, "add"),
    ],
)
async def test_a_bad_call_is_not_run_and_the_history_stays_valid(server, name, arguments, told):
    assert calls_run(await run(server, calling((0, "x", name, arguments)))) == []
    assert told in server.last.history[-1]["content"]


USAGE = {"prompt_tokens": 9, "completion_tokens": 2}
HI = chunk({"content": "Hi"})
ANSWERS = {
    "empty chunks": lambda: stream({}, {"choices": None}, {"choices": [{}]}, chunk(None), HI, chunk(None, "stop")),
    "usage first": lambda: stream({"choices": [], "usage": USAGE}, HI, chunk({}, "stop")),
    "text with the finish": lambda: stream(chunk({"content": "H"}, ""), chunk({"content": "i"}, "stop")),
    "only usage to end it": lambda: stream(HI, {"choices": [], "usage": USAGE}),
    "a list of blocks": lambda: stream(chunk({"content": [{"type": "text", "text": "Hi"}]}, "stop")),
    "a summary at the end": lambda: stream(HI, {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}),
    "an empty delta beside the message": lambda: web.json_response(
        {"choices": [{"delta": {"content": ""}, "message": {"content": "Hi"}, "finish_reason": "stop"}]}
    ),
}


@pytest.mark.parametrize("shape", ANSWERS)
async def test_an_answer_is_read_to_the_end(server, shape):
    assert (await run(server, ANSWERS[shape]())).to_text() == "Hi"


@pytest.mark.parametrize(
    "events",
    [[chunk({"content": "Hi"}, "null")], [HI, chunk({}, "error")], [chunk({}, "tool_calls")], [chunk({"content": 5})]],
)
async def test_an_ending_that_is_no_finish(server, events):
    server.script(stream(*events))
    assert (await error_of(server.model("chat"))).retryable


async def test_text_that_no_store_could_hold(server):
    pieces = [chunk({"content": text}) for text in ("a\0", "\ud83c", "\udf89", "\udc00z")]
    server.script(stream(*pieces, chunk({}, "stop")))
    *deltas, reply = [event async for event in server.model("chat").stream(ModelRequest([Message.user("Hi")]))]
    assert reply.message.text == "".join(delta.text for delta in deltas) == "a\ufffd🎉\ufffdz"


async def test_the_last_running_total_wins(server):
    totals = [HI | {"usage": {"prompt_tokens": 9, "completion_tokens": n}} for n in (1, 2, 3)]
    server.script(stream(*totals, chunk({}, "stop")))
    usage = (await reply_of(server.model("chat"))).usage
    assert (usage.input_tokens, usage.output_tokens) == (9, 3)


async def test_a_refusal_gives_the_models_words(server):
    server.script(stream(chunk({"refusal": "I can't "}), chunk({"refusal": "help."}), chunk({}, "stop")))
    failure = await error_of(server.model("chat"))
    assert failure.kind == "refusal" and "I can't help" in str(failure)


async def test_reasoning_goes_back_in_the_form_it_came_in(server):
    server.is_strict = False
    detail = {"type": "reasoning.text", "index": 0}
    call = chunk({"tool_calls": [piece(0, "x", "add", A) | {"extra_content": {"google": "signed"}}]}, "tool_calls")
    details = [
        chunk({"reasoning_details": [detail | more]}) for more in ({"text": "H"}, {"text": "m"}, {"signature": "s"})
    ]
    await run(server, stream(chunk({"reasoning_content": "Hm"}), call), stream(*details, call))
    first, second = (message for message in server.last.history if message["role"] == "assistant")
    assert first["reasoning_content"] == "Hm" and first["tool_calls"][0]["extra_content"] == {"google": "signed"}
    assert second["reasoning_details"] == [detail | {"text": "Hm", "signature": "s"}]


async def test_another_models_reasoning_is_not_sent(server):
    said = Message("assistant", (ReasoningPart("Hm", {"field": "reasoning"}), *Message.assistant("Hi").parts), "x:y")
    request = ModelRequest([Message.user("Hi"), said, Message.user("And?")], tools=[ToolSpec("f", "", {})])
    await reply_of(server.model("chat"), request)
    assert server.last.history[1] == {"role": "assistant", "content": "Hi"}
