import json
import threading

import openai
import pytest
from pydantic import BaseModel

from perdure import Agent, Allow, Deny, Hooks, Limits, background, tool
from tests.server.clients import LOCATE, read, remind
from tests.server.conftest import TOKEN, add, cause, eventually, refund
from tests.support.chat_server import Failure, Reply, call

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "locate", **LOCATE}}]
PNG = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def sdk(client):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=TOKEN)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_the_official_client_completes_a_run_with_a_tool_call(serve, start):
    model = serve(*[Reply("Let me see.", [call("add", a=1, b=2)], usage=(10, 2)), Reply("It is 3.", usage=(20, 3))] * 2)
    with sdk(start(Agent(model.model(), name="sums", instructions="Be exact.", tools=[add]))) as api:
        assert [one.id for one in api.models.list()] == [api.models.retrieve("sums").id] == ["sums"]
        last = [{"type": "text", "text": "1 + 2?"}, {"type": "image_url", "image_url": {"url": PNG}}]
        messages = [
            {"role": "system", "content": "Use digits."},
            *HI,
            {"role": "assistant", "content": "Hello."},
            {"role": "user", "content": last},
        ]
        reply = api.chat.completions.create(model="sums", messages=messages, temperature=0)
        assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("It is 3.", 35)
        system, *sent = model.requests[1]["messages"]
        assert system["content"] == "Be exact."
        assert all(words in str(sent) for words in ("Use digits.", "Hello.", "1 + 2?", PNG))
        assert sent[-1]["content"] == "3"

        with api.chat.completions.stream(model="sums", messages=HI, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("Let me see.\n\nIt is 3.", "stop")
        assert reply.usage.total_tokens == 35


@pytest.mark.parametrize("stream", [False, True])
def test_a_pause_or_a_failure_names_the_session_and_is_not_repeated_by_the_client(serve, start, stream):
    model = serve(call("refund", order="A1"), Failure(400, "Not today"))
    client = start(Agent(model.model(), tools=[refund]))
    with sdk(client) as api:
        for status in ("paused", "failed"):
            with pytest.raises(openai.APIError) as raised:
                list(api.chat.completions.create(model="agent", messages=HI, stream=stream))
            session = raised.value.body["session"]
            assert raised.value.code == f"run_{status}" and session in raised.value.message
            assert client.ok("GET", f"/v1/sessions/{session}")["status"] == status
    assert len(model.requests) == 2


def test_a_retry_ends_the_reply_only_if_text_was_sent(serve, start):
    client = start(Agent(serve(Failure(500), "Whole.", Reply("Half of", cut=True), "All of it.").model()))
    with sdk(client) as api:
        assert text_of(api.chat.completions.create(model="agent", messages=HI, stream=True)) == "Whole."
        with pytest.raises(openai.APIError, match="already sent") as raised:
            list(api.chat.completions.create(model="agent", messages=HI, stream=True))
    run = f"/v1/sessions/{raised.value.body['session']}/runs/chat"
    assert eventually(lambda: client.ok("GET", run)["output"]) == "All of it."


def test_structured_output_is_json_and_a_key_runs_once(serve, start):
    class Answer(BaseModel):
        total: int

    model = serve(lambda body: ["Adding.", call("final_answer", total=3)] if body.get("tools") else '{"total": 3}')
    with sdk(start(Agent(model.model(), output=Answer))) as api:
        request = {"model": "agent", "messages": HI, "extra_headers": {"Idempotency-Key": "k"}}
        assert text_of(api.chat.completions.create(**request, stream=True)) == '{"total":3}'
        assert api.chat.completions.create(**request).choices[0].message.content == '{"total":3}'
    assert len(model.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("later", ["It was found.", call("refund", order="A1"), Failure(400, "Not today")])
def test_a_repeated_request_is_not_answered_by_a_run_that_a_background_call_has_woken(serve, start, stream, later):
    done = threading.Event()
    research = tool(lambda: done.wait(20), name="research", description="Take a long time.")
    model = serve(call("research"), Reply("Started.", usage=(10, 2)), later)
    with sdk(client := start(Agent(model.model(), tools=[background(research), refund]))) as api:
        request = {"messages": HI, "extra_headers": {"Idempotency-Key": "k"}}
        first = complete(api, False, **request)
        done.set()
        eventually(lambda: len(model.requests) == 3 and not client.ok("GET", "/v1/runs", status="running")["runs"])
        again = complete(api, stream, **request)
    assert again.choices[0].message.content == "Started." and (stream or again.usage == first.usage)


def test_a_bad_request_leaves_no_session(serve, start):
    client = start(Agent(serve().model()))
    for change, status in [
        ({"model": "gpt"}, 404),
        ({"n": 2}, 400),
        ({"messages": []}, 400),
        ({"tools": TOOLS * 2}, 400),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, 400),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, 400),
        ({"response_format": {"type": "json_object"}}, 400),
        ({"messages": [{"role": "system", "content": "Hi"}]}, 400),
        ({"messages": [*HI, {"role": "assistant", "content": "Hi"}]}, 400),
        ({"messages": [{"role": "tool", "tool_call_id": "x", "content": "1"}, *HI]}, 400),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, 400),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "file:///a.png"}]}, *HI]}, 400),
    ]:
        assert cause(client.post("/v1/chat/completions", json={"model": "agent", "messages": HI} | change))[0] == status
    assert client.ok("GET", "/v1/sessions")["sessions"] == []


def complete(api, stream, **request):
    if not stream:
        return api.chat.completions.create(model="agent", **request)
    with api.chat.completions.stream(model="agent", stream_options={"include_usage": True}, **request) as chunks:
        return chunks.get_final_completion()


def answered(messages, reply, *results):
    message = reply.choices[0].message
    calls = zip(message.tool_calls, results, strict=True)
    return [*messages, message, *({"role": "tool", "tool_call_id": one.id, "content": text} for one, text in calls)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_results_carry_the_same_run_on(serve, start, stream):
    first = Reply("Looking.", [call("add", a=1, b=2), call("locate"), call("locate", exact=True)], usage=(10, 1))
    model = serve(first, call("locate"), Reply("In Oslo.", usage=(30, 3)), "Bye.")
    client = start(Agent(model.model(), tools=[add]))
    with sdk(client) as api:
        reply = complete(api, stream, messages=HI, tools=TOOLS, tool_choice="required")
        [choice] = reply.choices
        assert (choice.finish_reason, choice.message.content, reply.usage.total_tokens) == (
            "tool_calls",
            "Looking.",
            11,
        )
        assert [one.function.arguments for one in choice.message.tool_calls] == ["{}", '{"exact":true}']
        messages = answered(HI, reply, "Norway", "Oslo")
        reply = complete(api, stream, messages=messages, tools=TOOLS)
        assert read(model)[-3:] == ["3", "Norway", "Oslo"]
        assert [one.get("tool_choice") for one in model.requests] == ["required", None]
        last = [*answered(messages, reply, "Still Oslo"), {"role": "user", "content": "Be brief"}]
        for _ in range(2):
            done = complete(api, stream, messages=last, tools=TOOLS)
            assert (done.choices[0].message.content, done.usage.total_tokens) == ("In Oslo.", 33)
        assert read(model)[-2:] == ["Still Oslo", "Be brief"] and len(client.ok("GET", "/v1/sessions")["sessions"]) == 1
        with pytest.raises(openai.BadRequestError, match="another result"):
            complete(api, stream, messages=answered(messages, reply, "Bergen"), tools=TOOLS)
        later = complete(api, stream, messages=[*last, done.choices[0].message, *HI], tools=TOOLS, tool_choice="none")
        assert later.choices[0].message.content == "Bye." and "locate" not in str(model.requests[-1]["tools"])


def test_results_for_anothers_calls_are_only_history(serve, start):
    model = serve(call("locate"), "Bob is in Bern.")
    client = start(Agent(model.model()), authenticate=lambda request: request.headers["authorization"])
    with sdk(client) as ann, sdk(client).with_options(api_key="bob") as bob:
        messages = answered(HI, complete(ann, False, messages=HI, tools=TOOLS), "Bern")
        assert complete(bob, False, messages=messages, tools=TOOLS).choices[0].message.content == "Bob is in Bern."
    assert "Bern" in read(model) and client.ok("GET", "/v1/sessions")["sessions"][0]["status"] == "paused"


def test_hooks_and_limits_hold_for_a_clients_tools(serve, start):
    hooks = Hooks(
        before_tool=lambda ctx, call: Deny("Too exact") if call.arguments else None,
        after_tool=lambda ctx, call, result: "Somewhere",
    )
    model = serve(call("locate", exact=True), call("locate"), call("locate"))
    with sdk(start(Agent(model.model(), hooks=hooks, limits=Limits(max_tool_calls=1)))) as api:
        messages = answered(HI, complete(api, False, messages=HI, tools=TOOLS), "Oslo")
        with pytest.raises(openai.APIError, match="max_tool_calls"):
            complete(api, False, messages=messages, tools=TOOLS)
    assert "Too exact" in read(model)[2] and read(model)[-1] == "Somewhere"


def test_a_response_format_must_be_the_agents_own(serve, start):
    class Line(BaseModel):
        item: str

    class Answer(BaseModel):
        lines: list[Line]
        note: str | None = None

    answer = {"lines": [{"item": "tea"}]}
    model = serve(lambda body: call("final_answer", **answer) if body.get("tools") else json.dumps(answer))
    with sdk(start(Agent(model.model(), output=Answer))) as api:
        parsed = api.chat.completions.parse(model="agent", messages=HI, response_format=Answer)
        assert parsed.choices[0].message.parsed == Answer(**answer)
        reply = complete(api, True, messages=HI, response_format={"type": "json_object"})
        assert json.loads(reply.choices[0].message.content) == answer
        with pytest.raises(openai.BadRequestError, match="not the schema"):
            api.chat.completions.parse(model="agent", messages=HI, response_format=Line)


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_that_waits_for_a_timer_ends_the_reply(serve, start, stream):
    agent = Agent(
        serve(call("remind", seconds=3600)).model(), tools=[remind], hooks=Hooks(before_tool=lambda *_: Allow())
    )
    with sdk(start(agent)) as api, pytest.raises(openai.APIError) as raised:
        complete(api, stream, messages=HI)
    assert raised.value.code == "run_waiting"


def test_a_guard_checks_the_history_that_a_client_sends_and_a_tools_answer_is_streamed(serve, start):
    model, bye = serve(call("bye")), tool(lambda: "Goodbye.", name="bye", ends_run=True)
    hooks = Hooks(on_input=lambda ctx, text: Deny("no") if "SECRET" in text else None)
    with sdk(start(Agent(model.model(), tools=[bye], hooks=hooks))) as api:
        denied = [{"role": "user", "content": "SECRET"}]
        with pytest.raises(openai.APIStatusError, match="denied the input"):
            api.chat.completions.create(model="agent", messages=denied)
        assert text_of(api.chat.completions.create(model="agent", messages=denied + HI, stream=True)) == "Goodbye."
    assert "SECRET" not in str(model.requests)
