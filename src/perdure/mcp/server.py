"""Offering an agent to MCP clients."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO, cast

from perdure.agent import Agent
from perdure.hooks import Approver
from perdure.mcp.sdk import load_sdk, own_version
from perdure.runtime import Runtime
from perdure.tools.threads import in_thread
from perdure.types.errors import AgentError, ConfigError
from perdure.types.text import new_id, require_name

if TYPE_CHECKING:
    from mcp import types
    from mcp.server import Server, ServerRequestContext

_PARAMETERS: dict[str, Any] = {
    "task": {"type": "string", "description": "What to do, with all that is needed: it sees nothing else."},
    "session": {"type": "string", "description": "A name you choose. Calls with the same name are one conversation."},
}


async def serve_stdio(
    agent: Agent[Any, Any],
    runtime: Runtime | None = None,
    *,
    description: str | None = None,
    deps: Any = None,
    approve: Approver | None = None,
) -> None:
    """Offer an agent as one tool, on this process's stdin and stdout, until the client closes stdin.

    Meanwhile whatever else is printed goes to stderr. Nothing may have been printed to stdout before.

    Args:
        runtime: Where sessions are stored. The caller closes it. By default they are kept in memory.
        description: Tells the client's model what the agent is good for.
        approve: Decides on calls that need approval. Otherwise the client's user is asked.
    """
    await load_sdk()
    from mcp.server.stdio import stdio_server

    async with AsyncExitStack() as stack:
        runtime = runtime or await stack.enter_async_context(Runtime())
        server = _server(agent, runtime, description, deps, approve)
        lines = _lines(stack.enter_context(_private_stdin()))
        incoming, outgoing = await stack.enter_async_context(stdio_server(stdin=cast(Any, lines)))
        sys.stdout.flush()  # the SDK has pointed it at stderr by now
        stack.enter_context(redirect_stdout(sys.stderr))
        await server.run(incoming, outgoing, server.create_initialization_options())


def _server(
    agent: Agent[Any, Any], runtime: Runtime, description: str | None, deps: Any, approve: Approver | None
) -> Server[Any]:
    from mcp import MCPError, types
    from mcp.server import Server

    from perdure.mcp.agent_call import AgentCall, failure

    offered = types.Tool(
        name=re.sub(r"[^A-Za-z0-9_-]+", "_", agent.name).strip("_")[:64] or "agent",
        description=description or f"Hand a task to the agent {agent.name}, and get its answer.",
        input_schema={"type": "object", "properties": _PARAMETERS, "required": ["task"], "additionalProperties": False},
    )

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[offered])

    async def call_tool(
        request: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.name != offered.name:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r}. The only one is {offered.name}.")
        try:
            task, name = _read_arguments(params.arguments or {})
            key = params.request_state or new_id()  # a call that comes back with answers joins its own run
            # The prefix keeps a client out of the store's other sessions.
            session = await runtime.session(agent, f"mcp:{agent.name}:{name or key}", deps=deps, approve=approve)
            return await AgentCall(request, session, key).run(task, params.input_responses or {})
        except AgentError as error:
            return failure(str(error))

    return Server(agent.name, version=own_version(), on_list_tools=list_tools, on_call_tool=call_tool)


def _read_arguments(arguments: dict[str, Any]) -> tuple[str, str | None]:
    if unknown := sorted(arguments.keys() - _PARAMETERS.keys()):
        raise ConfigError(f"There is no argument {unknown[0]!r}. Give task and, if you like, session.")
    if not isinstance(task := arguments.get("task"), str) or not task.strip():
        raise ConfigError("task must be a string that says what to do.")
    name = arguments.get("session")
    return task, None if name in (None, "") else require_name(name, "session", 100)


@contextmanager
def _private_stdin() -> Iterator[TextIO]:
    """Take stdin for the protocol, so that a tool or its child process cannot read a message away."""
    wire = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    try:  # the file is left open, since closing it would wait for the thread that reads it
        yield os.fdopen(wire, encoding="utf-8", errors="replace", closefd=False)
    finally:
        os.dup2(wire, 0)


async def _lines(file: TextIO) -> AsyncIterator[str]:
    """Unlike the SDK's own reader, this can be cancelled, so Ctrl-C need not wait for a line."""
    while line := await in_thread(file.readline):
        yield line
