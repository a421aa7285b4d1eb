import json
import subprocess

import pytest

from perdure.mcp import MCPServer, load_servers
from perdure.outputs import ErrorOutputModel, MediaOutputModel, TextOutputModel
from perdure.types.messages import MediaPart
from tests.mcp.conftest import call, listening, reference, tools_of
from tests.support.needs import program


async def test_everything(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-secret")
    async with MCPServer(reference("everything"), "stdio", env={"GIVEN": "yes"}) as server:
        tools = await tools_of(server)
        assert tools["echo"].parameters["required"] == ["message"]
        assert await call(tools["echo"], message="é\u2028x") == TextOutputModel(content="Echo: é\u2028x")

        image = await call(tools["get-tiny-image"])
        [part] = [part for part in image.handle_model() if isinstance(part, MediaPart)]
        assert (part.media_type, part.data[:4]) == ("image/png", b"\x89PNG")

        assert "temperature" in json.loads((await call(tools["get-structured-content"], location="Chicago")).content)
        assert "<demo://" in (await call(tools["get-resource-links"], count=2)).content
        blob = await call(tools["get-resource-reference"], resourceType="Blob", resourceId=2)
        assert any(isinstance(item, MediaOutputModel) for item in blob.items)
        assert isinstance(await call(tools["get-sum"], a="one"), ErrorOutputModel)

        environment = json.loads((await call(tools["get-env"])).content)
        assert (environment["GIVEN"], "OPENAI_API_KEY" in environment) == ("yes", False)


async def test_filesystem_and_git_from_a_file(tmp_path):
    subprocess.run([program("git"), "init", "-q", tmp_path], check=True, capture_output=True)
    entries = {
        "files": {"command": reference("filesystem"), "args": ["${workspaceFolder}"]},
        "git": {"command": reference("git"), "args": ["--repository", "."], "cwd": ".", "repeatable": ["git_status"]},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    files, git = load_servers(tmp_path / "mcp.json")
    async with files, git:
        tools = await tools_of(files) | await tools_of(git)
        await call(tools["write_file"], path=str(tmp_path / "made.txt"), content="hi")
        assert "made.txt" in (await call(tools["git_status"], repo_path=str(tmp_path))).content
        assert [name for name, tool in tools.items() if tool.repeatable] == ["git_status"]


# The server takes no host, and would listen on every interface.
ON_LOOPBACK = """
const { Server } = require("node:net"), listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) { return listen.call(this, Number(port), "127.0.0.1", ...rest); };
"""


@pytest.mark.parametrize(("kind", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
async def test_everything_over_http_through_a_restart(tmp_path, port, kind, path):
    (tmp_path / "loopback.cjs").write_text(ON_LOOPBACK)
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"all": {"url": f"http://127.0.0.1:{port}/{path}"}}}))
    command = [program("node"), "--require", tmp_path / "loopback.cjs", reference("everything"), kind]
    [server] = load_servers(tmp_path / "mcp.json")
    async with server:
        for _ in range(2):
            async with listening(command, port):
                tools = await tools_of(server)
                assert (await call(tools["echo"], message="hi")).content == "Echo: hi"
                assert any(isinstance(item, MediaOutputModel) for item in (await call(tools["get-tiny-image"])).items)
