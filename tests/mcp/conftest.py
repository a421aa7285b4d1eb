import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from perdure.context import AgentContext
from perdure.mcp import MCPServer
from tests.support.needs import ROOT, missing
from tests.workspace.processes import eventually

PEER = str(Path(__file__).with_name("peer.py"))


def reference(name):
    folder = ROOT / ".venv-tools/mcp" / ("git/bin" if name == "git" else "node_modules/.bin")
    if not (folder / f"mcp-server-{name}").exists():
        missing(f"mcp-server-{name} is not installed: run scripts/install-mcp-servers")
    return str(folder / f"mcp-server-{name}")


async def tools_of(server):
    return {tool.name: tool for tool in await server.list_tools()}


async def call(tool, /, **arguments):
    return await tool.run(AgentContext("run"), arguments)


@pytest.fixture
def peer(tmp_path):
    """Makes servers whose command lines hold `tmp_path`, by which their processes are found."""
    return lambda **options: MCPServer(sys.executable, PEER, tmp_path, **options)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@asynccontextmanager
async def listening(command, port):
    """Runs a server until the block ends, and then kills it."""

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env={**os.environ, "PORT": str(port)}) as process:
        try:
            await eventually(is_up)
            yield
        finally:
            process.kill()
