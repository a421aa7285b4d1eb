"""A server on the official SDK: `peer.py FOLDER [PORT [sse]]`. It notes each effect in FOLDER/effects."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

effects = Path(sys.argv[1], "effects")
server = MCPServer("peer", log_level="CRITICAL")


def note(effect):
    with effects.open("a") as file:
        print(effect, file=file)


@server.tool(annotations=ToolAnnotations(idempotent_hint=True, read_only_hint=True))
def echo(message: str) -> str:
    """Say it back."""
    return f"peer: {message}"


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def header(ctx: Context, name: str) -> str:
    return ctx.request_context.request.headers.get(name, "")


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
def charge() -> str:
    """Takes effect and, the first time, dies before answering."""
    first = not effects.exists()
    note("charged")
    if first:
        os._exit(1)
    return "charged"


@server.tool()
def spawn(seconds: str) -> str:
    subprocess.Popen(["sleep", seconds], start_new_session=True)
    return "spawned"


@server.tool()
async def wait(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "waiting")
    try:
        await asyncio.sleep(100)
    finally:
        note("cancelled")
    return "done"


@server.tool()
async def unlock(ctx: Context) -> str:
    server.add_tool(lambda: "here", name="unlocked")
    await ctx.notify_tools_changed()  # the modern way
    await ctx.session.send_tool_list_changed()
    return "done"


if len(sys.argv) > 2:
    server.run("sse" if "sse" in sys.argv else "streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
