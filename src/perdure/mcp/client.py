"""`MCPServer`: a server's tools, for an agent."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self
from urllib.parse import urlsplit

from perdure.context import AgentContext
from perdure.journal.events import ToolOutput
from perdure.mcp.connection import Connection, root_cause
from perdure.mcp.endpoints import Address, Command, Endpoint
from perdure.mcp.results import to_output
from perdure.mcp.sdk import require_sdk
from perdure.outputs import ToolOutputModel
from perdure.tools.base import Tool
from perdure.types.errors import ConfigError, ToolError, UnknownOutcomeError, describe
from perdure.types.event import AgentEvent
from perdure.types.text import clean, clean_json

if TYPE_CHECKING:
    from mcp import Client, types

MAX_PAGES = 200  # of a tool list
Word = str | os.PathLike[str]
Which = bool | Collection[str]  # all of a server's tools, none, or those of these names


class MCPServer:
    """The tools of an MCP server: `Agent(model, tools=[MCPServer("uvx", "mcp-server-git")])`.

    Give a command, or a `url`. It connects when first used and again after a loss. It closes with `close()`, with
    the event loop, or when it is dropped. `repeatable`, `approval`, `include` and `exclude` take the server's own
    names for its tools.
    """

    def __init__(
        self,
        command: Word | None = None,
        *words: Word,
        args: Sequence[Word] = (),
        env: Mapping[str, str] | None = None,
        cwd: Word | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        transport: Literal["http", "sse"] = "http",
        name: str | None = None,
        prefix: str = "",
        include: Which = True,
        exclude: Which = False,
        repeatable: Which = False,
        approval: Which = False,
        timeout: float | None = 600,
        start_timeout: float = 60,
    ) -> None:
        require_sdk()
        self._endpoint: Endpoint
        if command and not url:
            self._endpoint = _command([command, *words, *([args] if isinstance(args, str) else args)], env, cwd)
            self.name = name or os.path.basename(command)
        elif url and not command:
            self._endpoint = _address(url, headers or {}, transport)
            self.name = name or urlsplit(url).netloc.rpartition("@")[2]
        else:
            raise ConfigError("An MCP server needs either a command or a url.")
        self.timeout = timeout
        self.start_timeout = start_timeout
        self._origin = f"\n\n(From the {name} server.)" if name else ""  # tells apart two servers' tools of one name
        self._prefix = prefix
        self._include, self._exclude, self._repeatable, self._approval = include, exclude, repeatable, approval
        self._connections: dict[asyncio.AbstractEventLoop, Connection] = {}
        weakref.finalize(self, _end_all, self._connections)

    async def list_tools(self) -> list[Tool]:
        """The server's tools as they are now."""
        for last_try in (False, True):
            connection = self._connection()
            client = await connection.client()
            try:
                async with asyncio.timeout(self.start_timeout):
                    listed = await _list_all(client)
                break
            except Exception as error:
                if isinstance(error, TimeoutError) or _is_loss(error):
                    connection.end()
                if last_try or connection.usable:
                    reason = connection.explain(describe(root_cause(error)))
                    raise ToolError(f"The MCP server {self.name!r} did not list its tools: {reason}") from None
        self._require_known([tool.name for tool in listed])
        wanted = [tool for tool in listed if _among(tool.name, self._include) and not _among(tool.name, self._exclude)]
        return [self._tool(tool) for tool in wanted]

    async def close(self) -> None:
        """Disconnect, and end the server's process. Using it again reconnects."""
        connection = self._connections.pop(asyncio.get_running_loop(), None)
        _end_all(self._connections)
        if connection:
            await connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<MCPServer {self.name}>"

    def _tool(self, listed: types.Tool) -> Tool:
        tool = _RemoteTool(listed, self.name, self._connection, approval=_among(listed.name, self._approval))
        tool.name = clean(self._prefix + listed.name)
        tool.description = clean((listed.description or listed.title or "") + self._origin).strip()
        tool.repeatable = _among(listed.name, self._repeatable)  # never the server's hint, which anyone can set
        tool.timeout = self.timeout
        return tool

    def _connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        if (connection := self._connections.get(loop)) and connection.usable:
            return connection
        if connection:
            connection.end()
        for other in list(self._connections):
            if other.is_closed():
                self._connections.pop(other, None)
        connection = self._connections[loop] = Connection(self.name, self._endpoint, self.start_timeout)
        return connection

    def _require_known(self, names: list[str]) -> None:
        """A misspelt name here would let a call through unasked."""
        if not isinstance(self._approval, bool):
            asked = [self._approval] if isinstance(self._approval, str) else self._approval
            if unknown := sorted(set(asked) - set(names)):
                raise ConfigError(
                    f"approval names {', '.join(unknown)}, which the MCP server {self.name!r} does not have. "
                    f"Its tools: {', '.join(names)}."
                )


class _RemoteTool(Tool):
    def __init__(self, listed: types.Tool, server: str, connect: Callable[[], Connection], *, approval: bool) -> None:
        self._server, self._connect, self._approval = server, connect, approval
        self._remote_name = listed.name
        self._schema: dict[str, Any] = {"type": "object", "properties": {}, **clean_json(listed.input_schema)}
        self._schema.pop("$schema", None)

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

        connection = self._connect()
        client = await connection.client()
        server = f"The MCP server {self._server!r}"
        try:
            return to_output(await client.call_tool(self._remote_name, arguments, progress_callback=report))
        except Exception as raised:
            error = raised
        from mcp import MCPError

        reason = describe(root_cause(error))
        if type(error) is MCPError:
            raise ToolError(f"{server} answered with an error: {connection.explain(error.message)}")
        if may_retry and _is_loss(error) and (self.repeatable or _never_arrived(error)):
            return await self._call(ctx, arguments, may_retry=False)
        if _never_arrived(error):
            raise ToolError(f"{server} could not be reached, so the call did not run: {connection.explain(reason)}")
        raise UnknownOutcomeError(f"{server} may have run the call, but gave no result: {connection.explain(reason)}")


async def _list_all(client: Client) -> list[types.Tool]:
    from mcp import MCPError

    tools, cursor = [], None
    for _ in range(MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if type(error) is MCPError and client.server_capabilities.tools is None:
                return []  # it never claimed to have any
            raise
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ToolError(f"the list runs past {MAX_PAGES} pages")


def _is_loss(error: Exception) -> bool:
    from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

    return isinstance(error, ConnectionClosedError | SessionNotFoundError)


def _never_arrived(error: Exception) -> bool:
    import httpx2
    from mcp.shared.exceptions import SessionNotFoundError

    return isinstance(root_cause(error), SessionNotFoundError | httpx2.ConnectError | httpx2.ConnectTimeout)


def _among(name: str, which: Which) -> bool:
    return which if isinstance(which, bool) else name == which if isinstance(which, str) else name in which


def _end_all(connections: dict[asyncio.AbstractEventLoop, Connection]) -> None:
    while connections:
        connections.popitem()[1].end_from_any_thread()


def _command(words: list[Word], env: Mapping[str, str] | None, cwd: Word | None) -> Command:
    if not all(isinstance(word, str | os.PathLike) for word in words):
        raise ConfigError('Give each word of the command as a string: MCPServer("npx", "-y", "some-server")')
    if "://" in os.fspath(words[0]):
        raise ConfigError("To reach an MCP server at an address, write MCPServer(url=...)")
    if cwd is not None and not os.path.isdir(cwd):
        raise ConfigError(f"The MCP server's cwd {os.fspath(cwd)!r} is not a folder.")
    variables = {name: str(value) for name, value in (env or {}).items()}
    folder = None if cwd is None else os.path.abspath(cwd)
    return Command(tuple(os.fspath(word) for word in words), variables, folder)


def _address(url: str, headers: Mapping[str, str], transport: str) -> Address:
    if not url.lower().startswith(("http://", "https://")):
        raise ConfigError("An MCP server's url must begin with http:// or https://")
    if transport not in ("http", "sse"):
        raise ConfigError(f"transport must be 'http' or 'sse', not {transport!r}")
    values = {name: value.strip() for name, value in headers.items()}
    for name, value in values.items():
        if not (value.isascii() and value.isprintable()):  # the HTTP client's own error would quote the value
            raise ConfigError(f"The header {name!r} holds a line break or a character that is not ASCII.")
    return Address(url, values, sse=transport == "sse")
