"""The tools through which a model uses a server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from perdure.context import AgentContext
from perdure.journal.events import ToolOutput
from perdure.mcp.connection import Connection, is_loss, never_arrived
from perdure.mcp.results import describe_resource, to_output
from perdure.outputs import ToolOutputModel
from perdure.tools.base import Tool
from perdure.tools.function import tool
from perdure.types.errors import ToolError, UnknownOutcomeError
from perdure.types.event import AgentEvent
from perdure.types.text import clean, clean_json

if TYPE_CHECKING:
    from mcp import types

Connect = Callable[[AgentContext[Any]], AbstractContextManager[Connection]]


class RemoteTool(Tool):
    """Each call connects as its own context's tenant, whoever listed the tool."""

    def __init__(self, listed: types.Tool, server: str, connect: Connect, *, approval: bool) -> None:
        self._server, self._connect, self._approval = server, connect, approval
        self._remote_name = listed.name
        self._schema: dict[str, Any] = {"type": "object", "properties": {}, **clean_json(listed.input_schema)}

    @property
    def parameters(self) -> dict[str, Any]:
        return self._schema

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return self._approval

    async def run(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> ToolOutputModel:
        return await self._call(ctx, arguments, may_retry=True)

    async def _call(self, ctx: AgentContext[Any], arguments: dict[str, Any], *, may_retry: bool) -> ToolOutputModel:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            text = clean(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))
            ctx.emit_event(AgentEvent("tool_output", ToolOutput(call_id=ctx.idempotency_key, text=f"{text}\n")))

        with self._connect(ctx) as connection:
            client = await connection.client()
            try:
                return to_output(await client.call_tool(self._remote_name, arguments, progress_callback=report))
            except Exception as raised:
                error = raised
        from mcp import MCPError

        server, reason = f"The MCP server {self._server!r}", connection.explain(error)
        if type(error) is MCPError:
            raise ToolError(f"{server} answered with an error: {reason}")
        if may_retry and is_loss(error) and (self.repeatable or never_arrived(error)):
            return await self._call(ctx, arguments, may_retry=False)
        if never_arrived(error):
            raise ToolError(f"{server} could not be reached, so the call did not run: {reason}")
        raise UnknownOutcomeError(f"{server} may have run the call, but gave no result: {reason}")


def resource_tools(
    listing: Callable[[AgentContext[Any]], Awaitable[list[types.Resource | types.ResourceTemplate]]],
    reading: Callable[[str, AgentContext[Any]], Awaitable[ToolOutputModel]],
    server: str,
    prefix: str,
    *,
    approval: bool,
) -> list[Tool]:
    async def list_resources(ctx: AgentContext[Any]) -> str:
        return "\n".join(map(describe_resource, await listing(ctx))) or "There are none."

    async def read_resource(ctx: AgentContext[Any], uri: str) -> ToolOutputModel:
        return await reading(uri, ctx)

    described: dict[Callable[..., Any], str] = {
        list_resources: f"List the documents and data that the {server} server offers, with their URIs.",
        read_resource: f"Read a resource of the {server} server by its URI. Fill in the {{parts}} of a template first.",
    }
    return [
        tool(function, name=prefix + function.__name__, description=text, repeatable=True, approval=approval)
        for function, text in described.items()
    ]
