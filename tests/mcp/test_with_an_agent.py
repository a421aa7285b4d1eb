"""Servers as a real agent uses them, on a scripted model."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from perdure import Agent, RunError, Runtime
from perdure.mcp import MCPServer
from perdure.toolsets import CodeMode
from tests.mcp.conftest import PEER, reference
from tests.support.chat_server import call
from tests.workspace.processes import eventually, long_sleep, running
from tests.workspace.test_with_an_agent import results


async def test_clashing_names_and_an_image(serve, peer):
    def echo(message: str) -> str:
        return f"own: {message}"

    calls = [call(name, message="hi") for name in ("echo", "echo_2", "echo_3")]
    model = serve([*calls, call("get-tiny-image")], "Done.")
    async with peer(name="shop") as shop, MCPServer(reference("everything")) as everything:
        await Agent(model.model(), tools=[shop, everything, echo]).run("Echo")
    assert results(model.requests[-1])[:3] == ["own: hi", "peer: hi", "Echo: hi"]
    assert "data:image/png;base64," in json.dumps(model.requests[-1])


async def test_an_interrupt_reaches_the_server_and_a_lost_call_is_unknown(serve, peer, tmp_path):
    model = serve(call("charge"), call("wait"))
    async with peer() as server, Runtime() as runtime:
        session = await runtime.session(Agent(model.model(), tools=[server]))
        async for event in (run := await session.send("Charge")):
            if event.event_type == "tool_output":
                await session.interrupt()
        assert (await run.output()).status == "interrupted"
        await eventually(lambda: (tmp_path / "effects").read_text() == "charged\ncancelled\n")
    [lost] = results(model.requests[-1])
    assert lost.startswith("Outcome unknown") and "gave no result" in lost


async def test_a_server_that_cannot_start_fails_the_run_before_the_model_is_called(serve):
    model, slow = serve(), MCPServer("sleep", seconds := long_sleep(), start_timeout=100)
    with pytest.raises(RunError, match=r"'no-such-program' is not available.*No such file"):
        await Agent(model.model(), tools=[slow, MCPServer("no-such-program")]).run("Hi")  # they start side by side
    assert not model.requests
    await eventually(lambda: not running(seconds))


async def test_a_server_that_is_still_starting_does_not_outlive_an_interrupt(serve):
    server = MCPServer("sleep", seconds := long_sleep(), start_timeout=100)
    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve().model(), tools=[server]))
        run = await session.send("Hi")
        await eventually(lambda: running(seconds, "sleep"))
        await session.interrupt()
        assert (await asyncio.wait_for(run.output(), 30)).status == "interrupted"
        await eventually(lambda: not running(seconds))


@pytest.mark.parametrize("ending", ["exit", "kill"])
async def test_no_server_outlives_a_sync_program(serve, tmp_path, ending):
    model = serve(call("spawn", seconds=(seconds := long_sleep())), "Spawned.")
    script = """
import sys
from perdure import Agent
from perdure.mcp import MCPServer
agent = Agent("openai-chat:test-model", tools=[MCPServer(sys.executable, *sys.argv[1:])])
print(agent.run_sync("Spawn").value, flush=True)
sys.stdin.read()
"""
    command, pipe = [sys.executable, "-c", script, PEER, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | model.environment, stdin=pipe, stdout=pipe, stderr=pipe) as parent:
        try:
            assert parent.stdout.readline() == b"Spawned.\n"
            assert running(seconds, "sleep")
            if ending == "exit":
                assert parent.communicate(timeout=30) == (b"", b"")
        finally:
            parent.kill()
    await eventually(lambda: not running(seconds) + running(str(tmp_path)))


async def test_a_script_calls_a_servers_tools(serve, peer):
    model = serve(call("run_code", code="print(await echo('hi'))\nawait refuse()"), "Done.")
    async with peer(approval=False) as server:
        output = await Agent(model.model(), tools=[CodeMode([server])]).run("Go")
    assert "async def echo(message: str) -> str:" in model.requests[0]["tools"][0]["function"]["description"]
    assert '- echo(message="hi") returned "peer: hi"' in (error := output.tools_used[0].error)
    assert "out of stock" in error
