"""`MCPServer`: a server's tools, instructions, resources and prompts, for an agent."""

from __future__ import annotations

import os
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from perdure.context import AgentContext
from perdure.mcp import listing
from perdure.mcp.connection import Connection, Revision, is_loss
from perdure.mcp.endpoints import Address, Command, Endpoint, Word
from perdure.mcp.pool import ConnectionPool
from perdure.mcp.results import prompt_input, resource_output
from perdure.mcp.sdk import require_sdk
from perdure.mcp.sign_in import Auth, check_auth, tenant_auth
from perdure.mcp.tools import RemoteTool, resource_tools
from perdure.outputs import ToolOutputModel
from perdure.tools.base import Tool
from perdure.types.errors import ConfigError, ToolError
from perdure.types.input import AgentInput
from perdure.types.text import clean

if TYPE_CHECKING:
    from mcp import Client, types

T = TypeVar("T")
Which = bool | Collection[str]  # all of a server's tools, none, or those of these names
Tenant = Callable[[AgentContext[Any]], str]
_MODES = {"modern": ("auto",), "legacy": ("legacy",)}


class MCPServer:
    """The tools of an MCP server: `Agent(model, tools=[MCPServer("uvx", "mcp-server-git")])`.

    Give a command, or a `url`. It connects when first used and again after a loss. It closes with `close()`, with
    the event loop, or when it is dropped. `repeatable`, `approval`, `include` and `exclude` take the server's own
    names for its tools. A method's `ctx` is needed only if the server was given `tenant`.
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
        auth: Auth | None = None,
        tenant: Tenant | None = None,
        protocol: Literal["modern", "legacy"] | None = None,
        name: str | None = None,
        prefix: str = "",
        include: Which = True,
        exclude: Which = False,
        repeatable: Which = False,
        approval: Which = False,
        resources: bool = False,
        elicitation: bool = True,
        timeout: float | None = 600,
        start_timeout: float = 60,
    ) -> None:
        require_sdk()
        self._endpoint: Endpoint
        if command and not url:
            self._endpoint = Command.checked([command, *words, *([args] if isinstance(args, str) else args)], env, cwd)
            self.name = name or os.path.basename(command)
        elif url and not command:
            self._endpoint = Address.checked(url, headers or {}, transport)
            self.name = name or urlsplit(url).netloc.rpartition("@")[2]
        else:
            raise ConfigError("An MCP server needs either a command or a url.")
        if protocol is not None and protocol not in _MODES:
            raise ConfigError(f"protocol must be 'modern' or 'legacy', not {protocol!r}")
        if tenant is not None and not callable(tenant):
            raise ConfigError("tenant must be a function of the context, such as lambda ctx: ctx.deps.tenant_id")
        if auth is not None:
            check_auth(auth, has_url=bool(url), has_tenant=tenant is not None)
        self.timeout = timeout
        self.start_timeout = start_timeout
        self._auth, self._tenant, self._protocol = auth, tenant, protocol
        self._origin = f"\n\n(From the {name} server.)" if name else ""  # tells apart two servers' tools of one name
        self._prefix, self._offers_resources, self._may_ask = prefix, resources, elicitation
        self._include, self._exclude, self._repeatable, self._approval = include, exclude, repeatable, approval
        self._revision = Revision()
        self._pool = ConnectionPool()
        weakref.finalize(self, self._pool.end_all)

    @property
    def revision(self) -> int:
        """Goes up whenever the server says that its list of tools has changed."""
        return self._revision.number

    async def list_tools(self, ctx: AgentContext[Any] | None = None) -> list[Tool]:
        """The server's tools as they are now."""

        async def tools_and_resources(client: Client) -> tuple[list[types.Tool], bool]:
            return await listing.tools(client), client.server_capabilities.resources is not None

        listed, has_resources = await self._read(ctx, "list its tools", tools_and_resources)
        self._require_known([tool.name for tool in listed])
        tools = [self._tool(tool) for tool in listed if self._is_offered(tool)]
        if self._offers_resources and has_resources:
            tools += resource_tools(
                self.list_resources, self.read_resource, self.name, self._prefix, approval=self._approval is True
            )
        return tools

    async def instructions(self, ctx: AgentContext[Any] | None = None) -> str:
        """What the server says about using it, or "". It fits `Agent(instructions=server.instructions)`."""
        with self._connect(ctx) as connection:
            return clean((await connection.client()).instructions or "")

    async def list_resources(
        self, ctx: AgentContext[Any] | None = None
    ) -> list[types.Resource | types.ResourceTemplate]:
        """The server's resources, and then its templates for the addresses of more."""
        return await self._read(ctx, "list its resources", listing.resources)

    async def read_resource(self, uri: str, ctx: AgentContext[Any] | None = None) -> ToolOutputModel:
        """A resource's text or media."""
        result = await self._read(ctx, f"read {uri!r}", lambda client: client.read_resource(uri), may_ask=True)
        return resource_output(result)

    async def list_prompts(self, ctx: AgentContext[Any] | None = None) -> list[types.Prompt]:
        return await self._read(ctx, "list its prompts", listing.prompts)

    async def get_prompt(
        self, name: str, arguments: Mapping[str, object] | None = None, ctx: AgentContext[Any] | None = None
    ) -> AgentInput:
        """A prompt with its arguments filled in, ready for `agent.run`."""
        texts = {key: str(value) for key, value in (arguments or {}).items()}
        what = f"give the prompt {name!r}"
        return prompt_input(await self._read(ctx, what, lambda client: client.get_prompt(name, texts), may_ask=True))

    async def close(self) -> None:
        """Disconnect, and end the server's process. Using it again reconnects."""
        await self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<MCPServer {self.name}>"

    async def _read(
        self,
        ctx: AgentContext[Any] | None,
        what: str,
        request: Callable[[Client], Awaitable[T]],
        *,
        may_ask: bool = False,
    ) -> T:
        """Make a request that changes nothing, and so can be made again if the connection is lost."""
        may_retry = True
        while True:
            with self._connect(ctx) as connection:
                client = await connection.client()
                try:
                    async with connection.deadline(self.start_timeout):
                        with connection.router.request(None) if may_ask else nullcontext():
                            return await request(client)
                except Exception as error:
                    if isinstance(error, TimeoutError) or is_loss(error):
                        connection.retire()
                    if connection.usable or not may_retry:
                        reason = connection.explain(error)
                        raise ToolError(f"The MCP server {self.name!r} did not {what}: {reason}") from None
            may_retry = False

    def _connect(self, ctx: AgentContext[Any] | None) -> AbstractContextManager[Connection]:
        tenant = self._tenant_of(ctx)

        def start() -> Connection:
            endpoint, auth = self._endpoint, None
            if self._auth is not None and isinstance(endpoint, Address):
                auth = tenant_auth(self._auth, endpoint.url, tenant)
            modes = _MODES[self._protocol] if self._protocol else endpoint.modes
            return Connection(
                self.name, endpoint, auth, modes, self.start_timeout, self._revision, may_ask=self._may_ask
            )

        return self._pool.use(tenant, start)

    def _tenant_of(self, ctx: AgentContext[Any] | None) -> str:
        if self._tenant is None:
            return ""
        if ctx is None:
            raise ConfigError(f"The MCP server {self.name!r} has tenants, so pass a ctx that says which one is asking.")
        if not isinstance(tenant := self._tenant(ctx), str) or not tenant:
            raise ConfigError(f"The tenant function of the MCP server {self.name!r} gave {tenant!r}, and not a name.")
        return tenant

    def _is_offered(self, listed: types.Tool) -> bool:
        needs_tasks = listed.execution is not None and listed.execution.task_support == "required"
        return _among(listed.name, self._include) and not _among(listed.name, self._exclude) and not needs_tasks

    def _tool(self, listed: types.Tool) -> Tool:
        tool = RemoteTool(listed, self.name, self._connect, approval=_among(listed.name, self._approval))
        tool.name = clean(self._prefix + listed.name)
        tool.description = clean((listed.description or listed.title or "") + self._origin).strip()
        tool.repeatable = _among(listed.name, self._repeatable)  # never the server's hint, which anyone can set
        tool.timeout, tool.asks_questions = self.timeout, self._may_ask
        return tool

    def _require_known(self, names: list[str]) -> None:
        """A misspelt name here would let a call through unasked."""
        if not isinstance(self._approval, bool):
            asked = [self._approval] if isinstance(self._approval, str) else self._approval
            if unknown := sorted(set(asked) - set(names)):
                raise ConfigError(
                    f"approval names {', '.join(unknown)}, which the MCP server {self.name!r} does not have. "
                    f"Its tools: {', '.join(names)}."
                )


def _among(name: str, which: Which) -> bool:
    return which if isinstance(which, bool) else name == which if isinstance(which, str) else name in which
