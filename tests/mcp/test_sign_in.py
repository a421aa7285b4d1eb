import asyncio
import json
import stat
import sys
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from mcp.client.oauth import BrowserAuth, ClientCredentialsAuth, FileOAuthStore, InMemoryOAuthStore, OAuthApp

from perdure import Agent, AgentContext, ConfigError, RunError, Runtime, ToolError
from perdure.mcp import MCPServer, load_servers
from perdure.testing import ScriptedModel
from perdure.testing import call as scripted_call
from tests.cli.conftest import perdure  # noqa: F401
from tests.mcp.conftest import call, tools_of
from tests.mcp.wire_server import WireServer
from tests.support import chat_server
from tests.workspace.processes import eventually, running


@pytest.fixture
async def wire():
    async with WireServer(protected=True).running() as server:
        yield server


async def browse(url):
    async with aiohttp.ClientSession() as browser, browser.get(url):
        pass


async def whoami(server):
    return (await call((await tools_of(server))["whoami"])).content


async def sign_in_on_the_web(app, wire, tenant):
    wire.at_browser = tenant
    request = await app.auth(wire.url, user_id=tenant).start_authorization(session_id="cookie")
    async with aiohttp.ClientSession() as browser, browser.get(request.url, allow_redirects=False) as redirect:
        await app.finish_authorization(redirect.headers["Location"], user_id=tenant, session_id="cookie")


def web_app():
    return OAuthApp("shop", store=InMemoryOAuthStore(), redirect_uri="http://127.0.0.1:1/{issuer_hash}/callback")


async def test_a_person_may_take_longer_than_the_server_and_signs_in_once(wire, tmp_path):
    async def slowly(url):
        await asyncio.sleep(1.2)
        await browse(url)

    for _ in range(2):
        auth = BrowserAuth("shop", store=FileOAuthStore(tmp_path, encryption_key=None), open_url=slowly)
        async with MCPServer(url=wire.url, auth=auth, start_timeout=1) as server:
            assert await whoami(server) == "ann"
            wire.tokens.clear()  # they expire, and are refreshed
            assert await whoami(server) == "ann"
    assert wire.sign_ins == 1


async def test_client_credentials(wire):
    def server(secret):
        auth = ClientCredentialsAuth(wire.url, issuer=wire.origin, client_id="robot", client_secret=secret, scopes=[])
        return MCPServer(url=wire.url, auth=auth)

    async with server("dummy-secret") as right, server("wrong-secret") as wrong:
        assert await whoami(right) == "robot"
        with pytest.raises(ToolError, match="invalid_grant") as raised:
            await wrong.list_tools()
    assert "wrong-secret" not in str(raised.value)


async def test_a_call_is_made_as_its_own_tenant_whoever_listed_the_tool(wire):
    app = web_app()
    for tenant in ("ann", "bob"):
        await sign_in_on_the_web(app, wire, tenant)
    ann, bob, eve = (AgentContext("run", deps=name) for name in ("ann", "bob", "eve"))
    async with MCPServer(url=wire.url, auth=app, tenant=lambda ctx: ctx.deps) as server:
        [tool] = await server.list_tools(ann)
        outputs = await asyncio.gather(*(tool.run(ctx, {}) for ctx in [ann, bob] * 5))
        assert [output.content for output in outputs] == ["ann", "bob"] * 5
        with pytest.raises(ToolError, match=r"user_id='eve'\)\.start_authorization"):
            await tool.run(eve, {})
        await app.auth(wire.url, user_id="bob").delete_tokens()
        with pytest.raises(ToolError, match=r"did not run.*user_id='bob'"):
            await tool.run(bob, {})
        with pytest.raises(ConfigError, match="gave None"):
            await tool.run(AgentContext("run"), {})
        with pytest.raises(ConfigError, match="pass a ctx"):
            await server.list_tools()


async def test_a_run_fails_until_its_tenant_has_signed_in(wire, tmp_path):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"crm": {"url": wire.url}}}))
    servers = load_servers(tmp_path / "mcp.json", auth=(app := web_app()), tenant=lambda ctx: ctx.deps)
    agent = Agent(ScriptedModel(scripted_call("whoami"), "Done."), tools=servers)
    async with servers[0], Runtime() as runtime:
        session = await runtime.session(agent, deps="bob")
        with pytest.raises(RunError, match="Have the user sign in"):
            await (await session.send("Who am I?")).output()
        await sign_in_on_the_web(app, wire, "bob")
        assert (await (await session.resume()).output()).tools_used[0].output["content"] == "bob"
        exported = await session.export()
        assert not any(token in exported for token in wire.tokens)


async def test_each_tenant_of_a_command_has_a_process_and_idle_ones_are_ended(peer, tmp_path, monkeypatch):
    monkeypatch.setattr("perdure.mcp.pool.MAX_IDLE", 1)
    ann, bob = AgentContext("run", deps="ann"), AgentContext("run", deps="bob")
    async with peer(tenant=lambda ctx: ctx.deps) as server:
        [tool] = [tool for tool in await server.list_tools(ann) if tool.name == "pid"]
        first, again, second = [int((await tool.run(ctx, {})).content) for ctx in (ann, ann, bob)]
        assert first == again != second
        await eventually(lambda: first not in running(str(tmp_path)))
        assert second in running(str(tmp_path))


async def test_a_token_that_the_server_quotes_is_masked(wire):
    def quote(params, user):
        error = {"code": -32603, "message": f"Bad token {next(iter(wire.tokens))}"}
        return web.json_response({"jsonrpc": "2.0", "id": None, "error": error}, status=400)

    wire.methods["tools/call"] = quote
    async with MCPServer(url=wire.url, auth=BrowserAuth("shop", open_url=browse)) as server:
        with pytest.raises(ToolError, match=r"Bad token \*\*\*"):
            await whoami(server)


@pytest.mark.parametrize(("headers", "remedy"), [({}, "auth=BrowserAuth"), ({"X-Key": "old"}, "check that the key")])
async def test_a_401_names_the_remedy(wire, headers, remedy):
    with pytest.raises(ToolError, match=f"401 Unauthorized.*{remedy}"):
        await MCPServer(url=wire.url, headers=headers).list_tools()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"auth": "dummy-secret"}, "A key goes in headers"),
        ({"auth": web_app()}, "add tenant="),
        ({"auth": BrowserAuth("shop"), "tenant": str}, "would share the tokens"),
        ({"auth": BrowserAuth("shop"), "url": None, "command": "server"}, "goes with a url"),
        ({"tenant": "ann"}, "a function of the context"),
    ],
)
def test_mistakes(options, said):
    with pytest.raises(ConfigError, match=said):
        MCPServer(**{"url": "http://127.0.0.1:1/mcp"} | options)


async def test_the_command_line(wire, perdure, tmp_path):  # noqa: F811
    def run(*words, **options):
        return asyncio.to_thread(perdure, *words, "--mcp", "mcp.json", **options)

    robot = {"clientId": "robot", "clientSecret": "${SECRET}", "issuer": wire.origin, "grantType": "client_credentials"}
    (file := perdure.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"crm": {"url": wire.url}}}))
    (browser := tmp_path / "browser.py").write_text("import sys, urllib.request as r; r.urlopen(sys.argv[1])")
    perdure.environment |= {"BROWSER": f"{sys.executable} {browser} %s", "SECRET": "dummy-secret"}
    model = perdure.model(chat_server.call("whoami"), "Done.", chat_server.call("whoami"), "Done.")

    assert f"perdure login --mcp {file} crm" in (await run("run", "Who?", status=1)).stderr
    assert "Signed in to crm." in (await run("login")).stderr
    await run("run", "Who?")
    assert model.requests[-1]["messages"][-1]["content"] == "ann"
    assert model.requests[-1]["messages"][0]["content"].endswith("The crm server says:\n\nBe brief.")
    tokens = Path(perdure.environment["XDG_DATA_HOME"], "perdure/oauth.sqlite3")
    assert stat.S_IMODE(tokens.stat().st_mode) == 0o600

    assert "Signed out of crm." in (await run("logout", "crm")).stderr
    assert not wire.refresh_tokens
    assert not any(token.encode() in tokens.read_bytes() for token in wire.tokens)

    file.write_text(json.dumps({"mcpServers": {"jobs": {"url": wire.url, "oauth": {"clientId": "robot"}}}}))
    assert f"registered with {wire.origin}" in (await run("login", status=2)).stderr
    file.write_text(json.dumps({"mcpServers": {"jobs": {"url": wire.url, "oauth": robot}}}))
    await run("run", "Who?")
    assert model.requests[-1]["messages"][-1]["content"] == "robot"
