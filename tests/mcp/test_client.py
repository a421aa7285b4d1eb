import asyncio
import gc
import os
import signal
import subprocess
import sys

import pytest
from aiohttp import web

from perdure.context import AgentContext
from perdure.mcp import MCPServer
from perdure.types.errors import ConfigError, ToolError, UnknownOutcomeError
from tests.mcp.conftest import PEER, call, listening, tools_of
from tests.workspace.processes import eventually, long_sleep, running


async def test_options_and_errors(peer):
    async with peer(name="shop", prefix="shop_", exclude=["wait"], approval=["charge"], timeout=5) as server:
        tools = await tools_of(server)
        assert "shop_wait" not in tools
        assert not any(tool.repeatable for tool in tools.values())  # though the server hints that echo is
        assert (tools["shop_echo"].description, tools["shop_echo"].timeout) == (
            "Say it back.\n\n(From the shop server.)",
            5,
        )
        assert [name for name, tool in tools.items() if await tool.needs_approval(None, {})] == ["shop_charge"]
        assert "out of stock" in (await call(tools["shop_refuse"])).message


async def test_a_misspelt_approval_is_refused(peer):
    async with peer(approval=["chrage"]) as server:
        with pytest.raises(ConfigError, match=r"approval names chrage.*Its tools: echo"):
            await server.list_tools()


async def test_many_tasks_share_one_process_and_any_may_close_it(peer, tmp_path):
    server, seconds = peer(), long_sleep()
    listings = await asyncio.gather(*(tools_of(server) for _ in range(5)))
    pids = await asyncio.gather(*(call(tools["pid"]) for tools in listings))
    assert len({pid.content for pid in pids}) == 1
    await call(listings[0]["spawn"], seconds=seconds)
    await asyncio.create_task(server.close())
    assert not running(str(tmp_path)) + running(seconds)
    async with server:
        assert await call(listings[0]["pid"]) != pids[0]


async def test_a_call_that_may_have_run_is_not_repeated(peer, tmp_path):
    async with peer() as server:
        tools = await tools_of(server)
        with pytest.raises(UnknownOutcomeError, match="may have run the call"):
            await call(tools["charge"])
        assert (await call(tools["echo"], message="back")).content == "peer: back"
    assert (tmp_path / "effects").read_text() == "charged\n"


async def test_a_repeatable_call_is(peer, tmp_path):
    async with peer(repeatable=["charge"]) as server:
        assert (await call((await tools_of(server))["charge"])).content == "charged"
    assert (tmp_path / "effects").read_text() == "charged\n" * 2


async def test_a_server_that_died_between_calls_is_started_again(peer, tmp_path):
    async with peer() as server:
        tools = await tools_of(server)
        os.kill(first := int((await call(tools["pid"])).content), signal.SIGKILL)
        await eventually(lambda: not running(str(tmp_path)))
        await asyncio.sleep(0.05)
        assert int((await call(tools["pid"])).content) != first


async def test_progress_is_streamed_and_a_stop_reaches_the_server(peer, tmp_path):
    async with peer() as server:
        tools, ctx = await tools_of(server), AgentContext("run")
        events = ctx.subscribe("tool_output")
        work = asyncio.create_task(tools["wait"].run(ctx, {}))
        assert (await events.recv()).data.text == "waiting\n"
        work.cancel()
        await eventually((tmp_path / "effects").exists)
        assert (await call(tools["echo"], message="on")).content == "peer: on"


async def test_closing_fails_a_waiting_call(peer):
    server, ctx = peer(), AgentContext("run")
    events = ctx.subscribe("tool_output")
    work = asyncio.create_task((await tools_of(server))["wait"].run(ctx, {}))
    await events.recv()
    await server.close()
    with pytest.raises(UnknownOutcomeError):
        await work


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-program"], "no-such-program: No such file or directory"),
        (["sh", "-c", "echo bad key $KEY >&2; exit 1"], r"closed the connection\. It said: bad key \*\*\*"),
    ],
)
async def test_a_server_that_cannot_start_says_why(command, said):
    with pytest.raises(ToolError, match=said):
        await MCPServer(*command, env={"KEY": "dummy-secret"}).list_tools()


async def test_a_server_that_never_answers_is_ended():
    seconds = long_sleep()
    with pytest.raises(ToolError, match=r"did not answer in 0\.5 s"):
        await MCPServer("sh", "-c", f"echo not json; trap '' TERM; sleep {seconds}", start_timeout=0.5).list_tools()
    assert not running(seconds)


async def test_closing_a_server_that_is_still_starting():
    server = MCPServer("sleep", seconds := long_sleep())
    listing = asyncio.create_task(server.list_tools())
    await eventually(lambda: running(seconds, "sleep"))
    await server.close()
    assert not running(seconds)
    with pytest.raises(ToolError, match="it was closed"):
        await listing


def test_it_closes_with_each_loop(peer, tmp_path):
    server = peer()
    for _ in range(2):
        assert "echo" in asyncio.run(tools_of(server))
        assert not running(str(tmp_path))


async def test_it_closes_when_dropped(peer, tmp_path):
    await peer().list_tools()
    gc.collect()
    await eventually(lambda: not running(str(tmp_path)))


async def test_no_server_outlives_a_killed_client():
    seconds = long_sleep()
    script = "import asyncio, perdure.mcp as m; asyncio.run(m.MCPServer('sleep', input()).list_tools())"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, text=True) as parent:
        try:
            print(seconds, file=parent.stdin, flush=True)
            await eventually(lambda: running(seconds, "sleep"))
        finally:
            parent.kill()
    await eventually(lambda: not running(seconds))


def http_peer(folder, port, *options):
    return listening([sys.executable, PEER, folder, str(port), *options], port)


@pytest.mark.parametrize("mode", ["auto", "legacy"], ids=["stateless", "with sessions"])
async def test_http_through_a_crash_an_outage_and_a_restart(tmp_path, port, mode, monkeypatch):
    monkeypatch.setattr("perdure.mcp.endpoints.Address.modes", (mode,))
    async with MCPServer(url=f"http://127.0.0.1:{port}/mcp", headers={"X-Team": "blue"}) as server:
        async with http_peer(tmp_path, port):
            tools = await tools_of(server)
            assert (await call(tools["header"], name="x-team")).content == "blue"
            with pytest.raises(UnknownOutcomeError):
                await call(tools["charge"])
        with pytest.raises(ToolError, match="did not run"):
            await call(tools["charge"])
        async with http_peer(tmp_path, port):
            assert (await call(tools["charge"])).content == "charged"
    assert (tmp_path / "effects").read_text() == "charged\n" * 2


async def test_the_older_sse_transport(tmp_path, port):
    async with (
        http_peer(tmp_path, port, "sse"),
        MCPServer(url=f"http://127.0.0.1:{port}/sse", transport="sse") as server,
    ):
        assert (await call((await tools_of(server))["echo"], message="hi")).content == "peer: hi"


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_refused_key_is_named_and_not_shown(port, transport):
    async def refuse(request):
        return web.Response(status=401)

    runner = web.ServerRunner(web.Server(refuse))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    url = f"http://127.0.0.1:{port}/mcp?key=dummy-secret"
    try:
        with pytest.raises(ToolError, match="401 Unauthorized") as raised:
            await MCPServer(url=url, headers={"Authorization": "Bearer dummy-secret"}, transport=transport).list_tools()
    finally:
        await runner.cleanup()
    assert "dummy-secret" not in str(raised.value)


def test_the_sdk_is_imported_late_and_named_when_missing():
    script = """
import sys
from perdure.mcp import MCPServer
MCPServer("anything")
assert "mcp" not in sys.modules
sys.modules["mcp"] = None
MCPServer("anything")
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert stderr.endswith("MCP needs the 'mcp' extra: pip install 'perdure[mcp]'\n")
