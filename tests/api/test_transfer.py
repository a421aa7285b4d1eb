import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import Agent, AgentError, AgentInput, ConfigError, DecodeError, Runtime, SessionError, tool
from tests.api.common import add, results, said
from tests.support.chat_server import ChatServer, call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


async def test_a_fork_keeps_whole_turns_and_goes_its_own_way(serve, runtime):
    server = serve(call("add", a=1, b=2), "three", "hello", "other", "again")
    session = await runtime.session(Agent(server.model(), tools=[add]), "s", metadata={"team": "a"})
    for prompt in ("sum", "hi"):
        await (await session.send(prompt)).output()
    forks = [await session.fork(turn) for turn in (0, 1, 2, 3, None)]
    assert [len(fork.conversation.messages) for fork in forks] == [1, 3, 4, 6, 6]
    assert (await (await forks[1].resume()).output()).value == "other"
    assert server.requests[3] == server.requests[1]
    await (await forks[2].send("new")).output()
    assert said(server.requests[4])[-2:] == [("assistant", "three"), ("user", "new")]
    assert (forks[0].metadata, len(session.conversation.messages)) == ({"team": "a"}, 6)
    with pytest.raises(ConfigError, match="from 0 to 3"):
        await session.fork(4)
    with pytest.raises(SessionError, match="already a session"):
        await session.fork(id="s")


async def test_a_fork_never_inherits_an_open_call(serve, runtime):
    server = serve(call("add", a=1, b=2), "done")
    session = await runtime.session(Agent(server.model(), tools=[tool(add, approval=True)]))
    await (await session.send("go")).output()
    fork = await session.fork()
    assert (len(session.pending), fork.pending) == (1, [])
    await (await fork.resume()).output()
    assert results(server.requests[1]) == ["Not run: the session was forked."]


def team(server):
    clerk = Agent(server.model(), name="clerk", tools=[tool(add, approval=True)])
    return Agent(server.model(), tools=[clerk.as_tool()])


@pytest.fixture(scope="module")
def exported():
    async def make(server):
        session = await Runtime().session(team(server), "s", metadata={"é": "\u2028"})
        await (await session.send(AgentInput.binary(PNG))).output()
        await session.call(add, {"a": 2, "b": 2}, key="step")
        await session.steer("waiting")
        return await session.export()

    with ChatServer([call("clerk", task="add"), call("add", a=1, b=2)]) as server:
        return Runtime().run_sync(make(server))


async def test_an_export_moves_a_paused_session_whole(serve, runtime, exported):
    copy = await runtime.import_session(exported)
    assert await copy.export() == exported
    await runtime.import_session(exported, id="moved")
    server = serve("inner", "outer")
    session = await runtime.session(team(server), "moved")
    await session.approve(session.pending[0].id)
    assert (await (await session.resume()).output()).value == "outer"
    assert results(server.requests[0]) == ["3"]
    assert said(server.requests[1])[-1] == ("user", "waiting")
    assert session.conversation.messages[0].parts[0].data == PNG
    assert await session.call(add, {"a": 0, "b": 0}, key="step") == 4
    with pytest.raises(SessionError, match="already a session"):
        await runtime.import_session(exported)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: "\n" + text.replace("\n", " \n\n").rstrip(),
        lambda text: "\n".join(json.dumps(json.loads(line), sort_keys=True) for line in text.split("\n") if line),
    ],
)
async def test_an_export_reads_however_it_was_saved(exported, save):
    assert await (await Runtime().import_session(save(exported))).export() == exported


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda text: "", "empty"),
        (lambda text: text.rsplit("\n", 3)[0], "cut off"),
        (lambda text: text[:-5], "line "),
        (lambda text: '{"role": "user"}', "not a perdure export"),
        (lambda text: text.replace('"perdure_export":2', '"perdure_export":3'), "upgrade"),
        (lambda text: text.replace('"media":"iV', '"media":"jV'), "missing or damaged"),
        (lambda text: text.replace('"call_id":"call_', '"call_id":"x', 1), "contradict"),
        (lambda text: text.replace('"id":"s/step', '"id":"other/step'), "descendant"),
    ],
)
async def test_a_damaged_export_is_refused_and_stores_nothing(runtime, exported, damage, problem):
    with pytest.raises(DecodeError, match=problem):
        await runtime.import_session(damage(exported))
    assert await runtime.sessions() == []


@given(st.data())
async def test_a_shuffled_export_raises_only_our_errors(exported, data):
    first, *middle, last = exported.rstrip("\n").split("\n")
    lines = [first, *data.draw(st.permutations(middle)), last]
    try:
        session = await Runtime().import_session("\n".join(lines))
    except AgentError:
        return
    assert await session.export()
