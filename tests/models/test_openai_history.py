import base64
import json

import pytest

from perdure import Agent, DecodeError, Runtime
from perdure.models import from_openai, to_openai
from tests.models.common import PDF, PNG, SUMS, add
from tests.support.strict_rules import check_chat
from tests.support.strict_types import check_types


def call(id, a=1):
    return {"id": id, "type": "function", "function": {"name": "add", "arguments": f'{{"a": {a}, "b": 1}}'}}


def data_url(kind, data):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


CHAT = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Add these."},
            {"type": "image_url", "image_url": {"url": data_url("image/png", PNG)}},
            {"type": "file", "file": {"filename": "sums.pdf", "file_data": data_url("application/pdf", PDF)}},
        ],
    },
    {"role": "assistant", "content": None, "tool_calls": [call("x"), call("y", 2)]},
    {"role": "tool", "tool_call_id": "x", "content": "2"},
    {"role": "tool", "tool_call_id": "y", "content": "3"},
    {"role": "assistant", "content": "2 and 3."},
]


async def test_a_history_starts_a_session_on_any_provider_and_is_exported_again(server, protocol):
    instructions, history = from_openai(CHAT)
    server.script(SUMS)
    async with Runtime() as runtime:
        agent = Agent(server.model(protocol), instructions=instructions, tools=[add])
        session = await runtime.session(agent, history=history)
        await (await session.send("More.")).output()
        exported = to_openai(session.conversation.messages, instructions)
    assert "2 and 3." in json.dumps(server.last.history)
    assert exported[: len(CHAT)] == CHAT and exported[-1] == {"role": "assistant", "content": "Done."}
    check_types("chat", {"model": "m", "stream": True, "messages": exported})
    check_chat({"messages": exported})


async def test_an_imported_call_with_no_result_never_runs(server, protocol):
    ran = []

    def add(a: int, b: int) -> None:
        ran.append(a)

    _, history = from_openai(CHAT[:4])
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(protocol), tools=[add]), history=history)
        assert (await (await session.send("Well?")).output()).to_text() == "Done."
        check_chat({"messages": to_openai(session.conversation.messages)})
    assert ran == []


async def test_a_history_with_no_system_message_and_repeated_ids(server, protocol):
    turn = [{"role": "assistant", "tool_calls": [call("x")]}, {"role": "tool", "tool_call_id": "x", "content": "2"}]
    legacy = [{"role": "assistant", "function_call": call("")["function"]}, {"role": "function", "content": "2"}]
    instructions, history = from_openai([*turn, *turn, *legacy])
    await Agent(server.model(protocol), instructions=instructions).run("Well?", history=history)
    assert len({message.tool_calls[0].id for message in history[::2]}) == 3


@pytest.mark.parametrize(
    "messages, field",
    [
        ("Hi", "messages"),
        (["Hi"], "messages[0]"),
        ([{"role": "robot"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "video"}]}], "messages[0].content[0].type"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "data:x;base64,!"}]}], "image_url.url"),
        ([{"role": "assistant", "tool_calls": [{"id": "x"}]}], "messages[0].tool_calls[0].function"),
        ([{"role": "tool", "tool_call_id": "x", "content": ""}], "messages[0].tool_call_id"),
    ],
)
def test_a_malformed_history_names_the_field(messages, field):
    with pytest.raises(DecodeError) as caught:
        from_openai(messages)
    assert caught.value.field.endswith(field)
