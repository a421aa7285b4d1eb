"""One connection to a server, opened and closed by a single task of its own.

The SDK's cancel scopes must be left by the task that entered them, so no caller's task ever enters one.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from perdure.mcp.endpoints import Endpoint, TransportState
from perdure.mcp.sdk import load_sdk, own_version
from perdure.types.errors import ToolError, describe
from perdure.types.text import clean

if TYPE_CHECKING:
    from mcp import Client

_SHORTEST_SECRET = 8
_owners: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


class Connection:
    """Starts to connect when it is made. Ends when it is closed, the server goes away, or the loop shuts down."""

    def __init__(self, name: str, endpoint: Endpoint, start_timeout: float) -> None:
        self._name = name
        self._endpoint = endpoint
        self._state = TransportState()
        self._client: Client | None = None
        self._failure = "it was closed"
        self._waiters = 0
        self._settled = asyncio.Event()
        self._ending = asyncio.Event()
        self._startup: asyncio.Timeout | None = None
        self._owner = asyncio.create_task(self._own(start_timeout), name=f"mcp {name}", context=contextvars.Context())
        _owners.add(self._owner)
        self._owner.add_done_callback(self._ended)

    @property
    def usable(self) -> bool:
        return not (self._ending.is_set() or self._state.session_lost)

    async def client(self) -> Client:
        self._waiters += 1
        try:
            await self._settled.wait()
        finally:
            self._waiters -= 1
            if not (self._waiters or self._settled.is_set()):  # all who wanted it have been stopped
                self.end()
        if self._client is None:
            raise ToolError(f"The MCP server {self._name!r} is not available: {self.explain(self._failure)}")
        return self._client

    def end(self) -> None:
        """Begin to close. Any task of the same loop may call this."""
        if self._startup and not self._ending.is_set():
            self._owner.cancel()
        self._ending.set()

    def end_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, and ended the connection then
            self._owner.get_loop().call_soon_threadsafe(self.end)

    async def close(self) -> None:
        self.end()
        await asyncio.wait([self._owner])

    def explain(self, reason: str) -> str:
        """A reason, with what the server said last and without its secrets."""
        last_output = "\n".join(self._state.last_output.strip().splitlines()[-12:])
        text = f"{reason.rstrip('.')}." + (f" It said: {last_output}" if last_output else "")
        for secret in sorted(self._endpoint.secrets(), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return clean(text)

    def _ended(self, owner: asyncio.Task[None]) -> None:
        _owners.discard(owner)
        self._ending.set()
        self._settled.set()

    async def _own(self, start_timeout: float) -> None:
        await load_sdk()
        from mcp import MCPError
        from mcp.shared.exceptions import ConnectionClosedError

        for mode in self._endpoint.modes:
            if self._ending.is_set():
                return
            try:
                await self._hold(mode, start_timeout)
                return
            except Exception as raised:
                error = root_cause(raised)
            if isinstance(error, TimeoutError):
                self._failure = f"it did not answer in {start_timeout:g} s (start_timeout)"
            else:
                self._failure = "it closed the connection" if type(error) is ConnectionClosedError else describe(error)
            if type(error) is not MCPError:  # only a refused handshake is worth another kind
                return

    async def _hold(self, mode: str, start_timeout: float) -> None:
        from mcp import Client
        from mcp.types import Implementation

        # A result that breaks its own schema is still the result of a call that ran.
        client = Client(
            self._watched(),
            mode=mode,
            client_info=Implementation(name="perdure", version=own_version()),
            validate_tool_results=False,
        )
        try:
            async with asyncio.timeout(start_timeout) as self._startup, client:
                self._startup.reschedule(None)
                self._startup = None
                self._client = client
                self._settled.set()
                await self._ending.wait()
        finally:
            self._startup = None

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[Any]:
        """The transport, relayed so as to notice a server that exits while no call is waiting."""
        import anyio

        async def relay() -> None:
            with sender, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                async for message in incoming:
                    await sender.send(message)
            if self._client is not None:
                self._ending.set()

        async with self._endpoint.open(self._state) as (incoming, outgoing), anyio.create_task_group() as tasks:
            sender, receiver = anyio.create_memory_object_stream[Any]()
            tasks.start_soon(relay)
            with receiver:
                yield receiver, outgoing
            tasks.cancel_scope.cancel()


def root_cause(error: BaseException) -> BaseException:
    """The error inside the SDK's exception groups, or the network error behind a closed connection."""
    from mcp.shared.exceptions import ConnectionClosedError

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.__cause__ or error if isinstance(error, ConnectionClosedError) else error
