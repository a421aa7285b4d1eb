import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from perdure import Agent, ConfigError, Flow, Runtime, workflow
from perdure.mcp import MCPServer
from perdure.testing import ScriptedModel, call, replay
from tests.mcp.conftest import listening, reference, tools_of
from tests.workspace.processes import eventually

ASKING_PEER = str(Path(__file__).with_name("asking_peer.py"))
PAID = "A17: accept {'save': False, 'last4': '4242'}"
BOTH = pytest.mark.parametrize("protocol", ["modern", "legacy"])


@pytest.fixture
def till(tmp_path):
    return lambda **options: MCPServer(sys.executable, ASKING_PEER, tmp_path, name="till", **options)


@pytest.fixture
def effects(tmp_path):
    (file := tmp_path / "effects").touch()
    return lambda: file.read_text().splitlines()


def payer(server, tool="pay", **arguments):
    """It makes one call, and answers with the result."""

    def reply(request):
        results = request.messages[-1].tool_results
        return results[0].content if results else call(tool, **{"order": "A17"} | arguments)

    return Agent(ScriptedModel(*[reply] * 4), name="payer", tools=[server])


async def question_in(session):
    await eventually(lambda: session.waits)
    return session.waits[0]


async def answer(session, run, value):
    """In the same way whether the run has parked or not."""
    await session.answer((await question_in(session)).id, value)
    output = await run.output()
    return await (await session.resume()).output() if output.status == "paused" else output


async def test_a_modern_question_outlives_the_runtime_and_the_server(till, effects, tmp_path):
    url = f"sqlite:///{tmp_path}/agents.db"
    async with till(protocol="modern", approval=True) as server, Runtime(url) as runtime:
        session = await runtime.session(payer(server, keys=["card", "spare"]), "s", approve=lambda call: True)
        assert (await session.run("Pay")).status == "paused"
    async with Runtime(url) as runtime:
        session = await runtime.open("s")
        card, spare = session.waits
        assert (card.kind, card.name, card.workflow) == ("question", "Which card for A17?", "till")
        with pytest.raises(ConfigError, match="last4"):
            await session.answer(card.id, {"last4": 4242})
        await session.answer(card.id, {"last4": "4242"})
    async with till(protocol="modern", approval=True) as server, Runtime(url) as runtime:
        session = await runtime.session(agent := payer(server), "s")
        assert (await (await session.resume()).output()).status == "paused"
        await session.answer(spare.id, None)
        output = await (await session.resume()).output()
        assert (output.value, len(output.tools_used), effects()) == (PAID, 1, ["paid A17"])
        assert (await replay(agent, session))[0].value == PAID


async def test_a_legacy_question_holds_the_call_open_and_its_time_is_not_the_calls(till, tmp_path):
    url = f"sqlite:///{tmp_path}/agents.db"
    async with till() as server, Runtime(url) as runtime, Runtime(url) as elsewhere:
        session = await runtime.session(agent := payer(server), "s")
        run = await session.send("Pay")
        question = await question_in(session)
        assert session.status == "running"
        await (await elsewhere.open("s")).answer(question.id, {"last4": "4242", "unasked": {"a": 1}})
        assert (await run.output()).value == PAID
        assert (await replay(agent, session))[0].value == PAID

        server.timeout = 0.5
        assert ((await session.run("Pay")).value, session.waits) == ("A17: cancel", [])


@BOTH
@pytest.mark.parametrize("inside", ["sub-agent", "workflow"])
async def test_a_nested_question_is_answered_at_the_outermost_session(till, protocol, inside):
    async with till(protocol=protocol) as server, Runtime() as runtime:

        @workflow
        async def settle(flow: Flow, order: str) -> str:
            return (await flow.call(pay, order=order)).content

        pay = (await tools_of(server))["pay"]
        outer = payer(settle, "settle") if inside == "workflow" else payer(payer(server).as_tool(), "payer", task="Pay")
        session = await runtime.session(outer)
        assert (await answer(session, await session.send("Pay"), {"last4": "4242"})).value == PAID
        assert (await answer(session, await session.send("Pay"), None)).value == "A17: decline"


async def test_legacy_questions_of_one_session_outlast_each_others_calls(till, effects):
    model = ScriptedModel([call("pay", order=order) for order in "ABC"], "Paid.")
    async with till() as server, Runtime() as runtime:
        run = await (session := await runtime.session(Agent(model, tools=[server]))).send("Pay")
        await eventually(lambda: len(session.waits) == 3)
        for left, wait in zip((2, 1, 0), session.waits, strict=True):
            await session.answer(wait.id, {"last4": "4242"})
            await eventually(lambda left=left: len(session.internal.owner.log.state.calls) == left)
        assert (await run.output()).value == "Paid." and sorted(effects()) == ["paid A", "paid B", "paid C"]


@BOTH
async def test_an_interrupt_ends_the_question(till, effects, protocol):
    async with till(protocol=protocol) as server, Runtime() as runtime:
        session = await runtime.session(payer(server))
        await session.send("Pay")
        await question_in(session)
        await session.interrupt()
        await eventually(lambda: session.status == "interrupted")
        told = session.conversation.messages[-1].tool_results[0].content
        assert told.startswith("Did not finish" if protocol == "modern" else "Outcome unknown")
        assert not session.waits
        await eventually(lambda: effects() == ["cancelled A17"] * (protocol == "legacy"))


@BOTH
async def test_with_nobody_to_ask_the_server_is_told_at_once(till, protocol):
    async with till(protocol=protocol) as server, Runtime() as runtime:
        assert (await payer(server).run("Pay")).value == "A17: cancel"
        session = await runtime.session(payer(server))
        result = await session.call((await tools_of(server))["pay"], {"order": "A17"}, key="once")
        assert result.content == "A17: cancel"


@BOTH
async def test_a_kill_after_the_answer_never_pays_twice(till, effects, tmp_path, protocol):
    script = """
import asyncio, sys
from tests.mcp.test_elicitation import *
async def main(folder, protocol):
    server = MCPServer(sys.executable, ASKING_PEER, folder, protocol=protocol)
    session = await Runtime(f"sqlite:///{folder}/agents.db").session(payer(server, hang=True), "s")
    await answer(session, await session.send("Pay"), {"last4": "4242"})
asyncio.run(main(*sys.argv[1:]))
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path, protocol], cwd=Path(__file__).parents[2]) as process:
        try:
            await eventually(effects)
        finally:
            process.kill()
    async with till(protocol=protocol) as server, Runtime(f"sqlite:///{tmp_path}/agents.db") as runtime:
        session = await runtime.session(payer(server), "s")
        assert (await (await session.resume()).output()).value.startswith("Outcome unknown")
    assert effects() == ["paid A17"]


async def start_two(runtime, first, second, effects):
    sessions = [await runtime.session(agent) for agent in (first, second)]
    runs = [await session.send("Go") for session in sessions]
    await eventually(lambda: effects() == ["waiting"] * 2)
    return sessions, runs


async def test_over_http_each_session_gets_its_own_legacy_question(effects, tmp_path, port):
    server = MCPServer(url=f"http://127.0.0.1:{port}/mcp", protocol="legacy")
    async with listening([sys.executable, ASKING_PEER, tmp_path, str(port)], port), server, Runtime() as runtime:
        sessions, runs = await start_two(runtime, *(payer(server, order=one, gated="go") for one in "AB"), effects)
        (tmp_path / "go").touch()
        assert [(await question_in(session)).name for session in sessions] == ["Which card for A?", "Which card for B?"]
        for session, run, order in zip(sessions, runs, "AB", strict=True):
            assert (await answer(session, run, {"last4": order})).value.endswith(f"'last4': '{order}'}}")


async def test_a_question_that_names_no_call_waits_until_it_can_be_only_one_sessions(till, effects, tmp_path):
    async with till() as server, Runtime() as runtime:
        agents = payer(server, "wait", gated="later"), payer(server, gated="go")
        (bystander, asked), (_, run) = await start_two(runtime, *agents, effects)
        (tmp_path / "go").touch()
        await asyncio.sleep(0.3)
        assert bystander.waits == asked.waits == []
        (tmp_path / "later").touch()
        assert (await answer(asked, run, {"last4": "4242"})).value == PAID


async def test_of_two_such_questions_one_is_cancelled_and_neither_goes_astray(till, effects, tmp_path, caplog):
    async with till() as server, Runtime() as runtime:
        sessions, runs = await start_two(runtime, *(payer(server, order=one, gated="go") for one in "AB"), effects)
        (tmp_path / "go").touch()
        await eventually(lambda: any(session.waits for session in sessions))
        [asked] = [place for place, session in enumerate(sessions) if session.waits]
        assert sessions[asked].waits[0].name == f"Which card for {'AB'[asked]}?"
        assert (await runs[1 - asked].output()).value == f"{'BA'[asked]}: cancel"
        await answer(sessions[asked], runs[asked], None)
    assert "tenant=lambda ctx: ctx.session_id" in caplog.text


async def test_the_question_of_a_stopped_call_does_not_pass_to_a_bystander(till, effects, tmp_path):
    async with till() as server, Runtime() as runtime:
        agents = payer(server, "wait", gated="later"), payer(server, gated="go")
        (bystander, asked), (run, _) = await start_two(runtime, *agents, effects)
        (tmp_path / "go").touch()
        await asyncio.sleep(0.3)
        await asked.interrupt()
        await asyncio.sleep(0.1)
        (tmp_path / "later").touch()
        assert "wait_started" not in [event.event_type async for event in run]
        assert not bystander.waits


async def test_the_reference_server_asks_unless_it_may_not():
    name = "trigger-elicitation-request"
    async with MCPServer(reference("everything")) as server, Runtime() as runtime:
        session = await runtime.session(payer(server, name))
        told = (await answer(session, await session.send("Ask"), {"name": "Ann"})).value
        assert "Name: Ann" in told and "Favorite Integer: 42" in told
    async with MCPServer(reference("everything"), elicitation=False) as server:
        assert name not in await tools_of(server)
