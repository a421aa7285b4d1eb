"""One connection to a server, opened and closed by a single task of its own.

The SDK's cancel scopes must be left by the task that entered them, so no caller's task ever enters one.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from perdure.mcp.elicitation import QuestionRouter
from perdure.mcp.endpoints import Endpoint, TransportState
from perdure.mcp.sdk import load_sdk, own_version
from perdure.mcp.sign_in import describe_refusal
from perdure.types.errors import ToolError, describe
from perdure.types.text import clean

if TYPE_CHECKING:
    import httpx2
    from mcp import Client

_SHORTEST_SECRET = 8
_LISTEN_AGAIN_SECONDS = 5
_owners: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


@dataclass
class Revision:
    """Counts the changes to a server's tools. Connections hold this and not the server, which can then be dropped."""

    number: int = 0


class Connection:
    """Starts to connect when it is made. Ends when it is closed, the server goes away, or the loop shuts down."""

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        auth: httpx2.Auth | None,
        modes: Sequence[str],
        start_timeout: float,
        revision: Revision,
        *,
        may_ask: bool,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.router, self._may_ask = QuestionRouter(name), may_ask
        self._name, self._endpoint, self._auth, self._revision = name, endpoint, auth, revision
        self._state = TransportState()
        self._client: Client | None = None
        self._failure: BaseException = ToolError("it was closed")
        self._waiters = 0
        self._is_starting = self._is_retired = False
        self._settled = asyncio.Event()
        self._ending = asyncio.Event()
        owning = self._own(modes, start_timeout)
        self._owner = asyncio.create_task(owning, name=f"mcp {name}", context=contextvars.Context())
        _owners.add(self._owner)
        self._owner.add_done_callback(self._ended)

    @property
    def usable(self) -> bool:
        return not (self._ending.is_set() or self._is_retired or self._state.session_lost)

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

    @asynccontextmanager
    async def deadline(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """A time limit for the server, which is put off if a person has to sign in."""
        try:
            async with asyncio.timeout(seconds) as deadline:
                self._state.deadlines.add(deadline)
                try:
                    yield deadline
                finally:
                    self._state.deadlines.discard(deadline)
        except TimeoutError:
            raise TimeoutError(f"it did not answer in {seconds:g} s (start_timeout)") from None

    def retire(self) -> None:
        """Take no more requests, but let those under way finish."""
        self._is_retired = True

    def end(self) -> None:
        """Begin to close. Any task of the same loop may call this."""
        if self._is_starting and not self._ending.is_set():
            self._owner.cancel()
        self._ending.set()

    def end_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, and ended the connection then
            self.loop.call_soon_threadsafe(self.end)

    async def close(self) -> None:
        self.end()
        await asyncio.wait([self._owner])

    def explain(self, error: BaseException) -> str:
        """Why a request failed, with what the server said last and without its secrets."""
        from mcp import MCPError
        from mcp.client.oauth import OAuthError
        from mcp.shared.exceptions import ConnectionClosedError

        if isinstance(error := root_cause(error), OAuthError):
            text = f"{describe_refusal(error)}."
        else:
            reason = str(error) if type(error) in (MCPError, TimeoutError) else describe(error)
            reason = "it closed the connection" if type(error) is ConnectionClosedError else reason
            last_output = "\n".join(self._state.last_output.strip().splitlines()[-12:])
            text = f"{reason.rstrip('.')}." + (f" It said: {last_output}" if last_output else "")
            text += f". {self._state.remedy}." if self._state.remedy else ""
        for secret in sorted([*self._endpoint.secrets(), *self._state.tokens], key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return clean(text)

    def _ended(self, owner: asyncio.Task[None]) -> None:
        _owners.discard(owner)
        self._ending.set()
        self._settled.set()

    async def _own(self, modes: Sequence[str], start_timeout: float) -> None:
        await load_sdk()
        from mcp import MCPError

        for mode in modes:
            if self._ending.is_set():
                return
            try:
                await self._hold(mode, start_timeout)
                return
            except Exception as raised:
                self._failure = root_cause(raised)
            if type(self._failure) is not MCPError:  # only a refused handshake is worth another kind
                return

    async def _hold(self, mode: str, start_timeout: float) -> None:
        import anyio
        from mcp import Client
        from mcp.types import Implementation

        client = Client(
            self._watched(),
            mode=mode,
            client_info=Implementation(name="perdure", version=own_version()),
            elicitation_callback=self.router.elicit if self._may_ask else None,
            message_handler=self._take_notification,
            validate_tool_results=False,  # a result that breaks its own schema is still that of a call that ran
            cache=None,
        )
        self._is_starting = True
        try:
            async with self.deadline(start_timeout) as startup, client, anyio.create_task_group() as tasks:
                tasks.start_soon(self._listen, client)
                startup.reschedule(None)
                self._is_starting, self._client = False, client
                self._settled.set()
                await self._ending.wait()
                tasks.cancel_scope.cancel()
        finally:
            self._is_starting = False

    async def _take_notification(self, message: object) -> None:
        from mcp.types import ToolListChangedNotification

        self._revision.number += isinstance(message, ToolListChangedNotification)

    async def _listen(self, client: Client) -> None:
        """In the modern protocol, a server reports changes only to a client that subscribes."""
        from mcp import MCPError
        from mcp_types.version import MODERN_PROTOCOL_VERSIONS

        tools = client.server_capabilities.tools
        while tools and tools.list_changed and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self._revision.number += 1  # a change before this moment was missed
                    async for _change in changes:
                        self._revision.number += 1
            except Exception as error:  # tools are still listed for each run
                if type(error) is MCPError:
                    return
            await asyncio.sleep(_LISTEN_AGAIN_SECONDS)

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[Any]:
        async with self._endpoint.open(self._state, self._auth) as (incoming, outgoing):
            yield _Incoming(incoming, self._server_has_gone), outgoing

    def _server_has_gone(self) -> None:
        if self._client is not None:
            self._ending.set()


class _Incoming:
    """A transport's messages, watched so as to notice a server that exits while no call is waiting."""

    def __init__(self, stream: Any, has_ended: Callable[[], None]) -> None:
        self._stream, self._has_ended = stream, has_ended

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Any:
        return self._stream

    async def __aenter__(self) -> None:
        await self._stream.__aenter__()

    async def __aexit__(self, *details: object) -> None:
        self._has_ended()
        await self._stream.__aexit__(*details)


def root_cause(error: BaseException) -> BaseException:
    """The error inside the SDK's exception groups, or the network error behind a closed connection."""
    from mcp.shared.exceptions import ConnectionClosedError

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.__cause__ or error if isinstance(error, ConnectionClosedError) else error


def is_loss(error: Exception) -> bool:
    from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

    return isinstance(error, ConnectionClosedError | SessionNotFoundError)


def never_arrived(error: Exception) -> bool:
    import httpx2
    from mcp.client.oauth import OAuthError
    from mcp.shared.exceptions import SessionNotFoundError

    if isinstance(cause := root_cause(error), httpx2.ConnectError | httpx2.ConnectTimeout):
        return cause.request.method == "POST"  # a GET tries to resume the answer to a request that did arrive
    return isinstance(error, OAuthError) or isinstance(cause, SessionNotFoundError)
