import openai
import pytest
from pydantic import BaseModel

from perdure import Agent
from tests.server.conftest import TOKEN, add, cause, eventually, refund
from tests.support.chat_server import Failure, Reply, call

HI = [{"role": "user", "content": "Hi"}]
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


def test_a_bad_request_leaves_no_session(serve, start):
    client = start(Agent(serve().model()))
    for change, status in [
        ({"model": "gpt"}, 404),
        ({"n": 2}, 400),
        ({"messages": []}, 400),
        ({"messages": [{"role": "system", "content": "Hi"}]}, 400),
        ({"messages": [*HI, {"role": "assistant", "content": "Hi"}]}, 400),
        ({"messages": [{"role": "tool", "tool_call_id": "x", "content": "1"}, *HI]}, 400),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, 400),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "file:///a.png"}]}, *HI]}, 400),
    ]:
        assert cause(client.post("/v1/chat/completions", json={"model": "agent", "messages": HI} | change))[0] == status
    assert client.ok("GET", "/v1/sessions")["sessions"] == []
