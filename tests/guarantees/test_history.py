"""Histories that providers are known to refuse. The server refuses them too, which fails the test."""

import asyncio
import json
import threading

import pytest

from perdure import Agent, Compaction, Limits, ReasoningPart, RunError, Runtime, StopReason, tool
from perdure.events import Compacted, ModelReplied
from tests.guarantees.helpers import entries, forever, outcomes, said, until
from tests.support.chat_server import Call, Reply, call


def add(a: int, b: int) -> int:
    return a + b


def stalling():
    async def stall() -> str:
        started.set()
        return await forever()

    return stall, (started := asyncio.Event())


async def answer(session, prompt):
    return (await (await session.send(prompt)).output()).value


@pytest.mark.parametrize("how", ["interrupt", "crash", "failure"])
async def test_every_open_call_gets_a_result_before_a_new_prompt(serve, sqlite_url, how):
    server = serve(lambda body: "Fine" if said(body, "tool") else [call("stall"), call("add", a=1, b=2)])
    stall, started = stalling()
    limits = Limits(max_tool_calls=0) if how == "failure" else Limits(max_parallel_calls=1)
    agent = Agent(server.model(), tools=[stall, add], limits=limits)
    async with Runtime(sqlite_url, grace=0) as runtime:
        session = await runtime.session(agent, "s")
        run = await session.send("Go")
        if how == "failure":
            with pytest.raises(RunError):
                await run.output()
        else:
            await started.wait()
        if how == "interrupt":
            await session.interrupt()
    async with Runtime(sqlite_url) as runtime:
        session = await runtime.session(agent, "s")
        assert await answer(session, "Next") == "Fine"
        expected = {"interrupt": ["unknown", "rejected"], "crash": ["unknown", "ok"], "failure": ["rejected"] * 2}[how]
        assert [outcome for _, outcome in await outcomes(session)] == expected

    assert [message["role"] for message in server.requests[-1]["messages"][:4]] == ["user", "assistant", "tool", "tool"]


@pytest.mark.parametrize("kept", range(1, 7))
async def test_a_trim_inside_a_group_of_calls_sends_whole_groups_only(serve, kept):
    server = serve([call("add", a=1, b=1), call("add", a=2, b=2)], "Done", "Fine")
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(), tools=[add]))
        await answer(session, "Go")
        async with session.edit() as draft:
            draft.runtime_state.set_max_messages(kept)
        assert await answer(session, "Next") == "Fine"

    assert said(server.requests[-1], "tool") == (["2", "4"] if kept >= 5 else [])


async def test_a_summary_never_parts_a_call_from_its_result(serve):
    def model(body):
        if not body.get("tools"):
            return "They read a lot."
        replies.append(None)
        return ["Reading. " * 60, call("read"), call("read"), call("read")] if len(replies) < 15 else "Done"

    server, replies = serve(model), []
    agent = Agent(server.model(context_window=2_500), tools=[tool(lambda: "word " * 100, name="read")])
    async with Runtime() as runtime:
        session = await runtime.session(agent)
        assert await answer(session, "Go") == "Done"
        assert "summarise" in {entry.strategy for entry in await entries(session, Compacted)}

    results = [said(request, "tool") for request in server.requests if request.get("tools")]
    assert all(len(texts) % 3 == 0 and all(text.startswith("word") for text in texts) for texts in results)


async def test_a_call_that_awaits_approval_stays_through_a_compaction(serve, any_store_url):
    script = ["Long ago. " * 200, "Later. " * 200, [call("add", a=1, b=2), call("pay", amount=5)], "Done"]
    server = serve(lambda body: script.pop(0) if body.get("tools") else "Much was said.")
    pay = tool(lambda amount: f"paid {amount}", name="pay", approval=True)
    async with Runtime(any_store_url) as runtime:
        session = await runtime.session(Agent(server.model(), tools=[add, pay], compaction=Compaction(keep_turns=1)))
        for prompt in ("One", "Two", "Pay"):
            await (await session.send(prompt)).output()
        await session.compact()
        assert len(await entries(session, Compacted)) == 1
        await session.approve(session.pending[0].id)

        assert (await (await session.resume()).output()).value == "Done"
    assert said(server.requests[-1], "tool") == ["3", "paid 5"]
    assert "Long ago" not in json.dumps(server.requests[-1])


@pytest.mark.parametrize(
    "start",
    [{"reasoning": "Let me think"}, {"calls": [Call("add", '{"a": 1, "b')]}, {}],
    ids=["reasoning", "half a call", "nothing"],
)
async def test_what_cannot_be_sent_of_a_stopped_reply_is_left_out(serve, any_store_url, start):
    server = serve(Reply(**start, hold=threading.Event()), "Fine")
    async with Runtime(any_store_url) as runtime:
        session = await runtime.session(Agent(server.model(), tools=[add]))
        await session.send("Go")
        await until(
            lambda: server.requests and ("reasoning" not in start or session.runtime_state.stream_message.parts)
        )
        await asyncio.sleep(0.02)
        await session.interrupt()
        stored = await entries(session, ModelReplied)

        assert await answer(session, "Next") == "Fine"
    assert not said(server.requests[-1], "assistant")
    if "reasoning" in start:
        assert [(one.message.parts, one.stop_reason) for one in stored] == [
            ((ReasoningPart("Let me think"),), StopReason.ABORTED)
        ]


async def test_the_text_and_the_finished_calls_of_a_stopped_run_are_seen_next_turn(serve, any_store_url):
    server = serve(["Working on it", call("stall"), call("add", a=1, b=2)], "Fine")
    async with Runtime(any_store_url) as runtime:
        session = await runtime.session(Agent(server.model(), tools=[stalling()[0], add]))
        await session.send("Go")
        await until(lambda: outcomes(session))
        await session.interrupt()
        await answer(session, "Next")

    unknown, three = said(server.requests[-1], "tool")
    assert (said(server.requests[-1], "assistant"), three) == (["Working on it"], "3")
    assert unknown.startswith("Outcome unknown")


@pytest.mark.parametrize("bad", ["\ud83d", "\udcff", "\0"], ids=["half an emoji", "an undecodable byte", "NUL"])
async def test_text_that_cannot_be_encoded_is_cleaned_wherever_it_enters(serve, any_store_url, bad):
    text = f"a{bad}z"

    def fail() -> str:
        raise FileNotFoundError(text)

    tools = [
        tool(lambda: text, name="text"),
        tool(lambda: {text: [text]}, name="files"),
        tool(lambda path: path, name="echo", approval=True),
        fail,
    ]
    calls = [call("text"), call("files"), call("fail"), call("echo", path="one"), call("echo", path=text), call(text)]
    server = serve([text, *calls], Reply(text, reasoning=text), "Fine")
    agent = Agent(server.model(), instructions=text, tools=tools)
    async with Runtime(any_store_url) as runtime:
        session = await runtime.session(agent, "s")
        await (await session.send(text)).output()
        await session.steer(text)
        for pending in session.pending:
            await session.deny(pending.id, text, by=text)
        await (await session.resume()).output()
        async with session.edit() as draft:
            draft.conversation.add_user_message(text)
        assert await answer(session, "Next") == "Fine"
        copy = await runtime.import_session(await session.export(), id="copy")
        assert copy.conversation.messages == session.conversation.messages

    for message in server.requests[-1]["messages"]:
        assert bad not in (message["content"] or "")
    assert said(server.requests[-1], "user")[0] in ("az", "a\ufffdz")
