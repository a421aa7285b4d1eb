"""The ways to reach a server."""

from __future__ import annotations

import asyncio
import os
import re
import threading
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from perdure.mcp.sign_in import NO_CREDENTIALS, REFUSED_CREDENTIALS
from perdure.tools.threads import in_thread
from perdure.types.errors import ConfigError
from perdure.workspace.process import supervised

if TYPE_CHECKING:
    import httpx2

Word = str | os.PathLike[str]

MAX_MESSAGE_BYTES = 64 << 20
_SIGN_IN_SECONDS = 330  # a little over what the SDK gives a person in the browser
_KEPT_LOG_BYTES = 4096
# Beyond the SDK's few, what npx and uvx need in order to fetch a server from behind a proxy.
_INHERITED = re.compile(
    r"(?i:(http|https|all|no)_proxy)|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE|LANG|LC_\w+|TMPDIR|TZ"
)


@dataclass
class TransportState:
    """What a transport learns that the SDK does not pass on."""

    last_output: str = ""  # the end of stderr, or the last failing HTTP status
    remedy: str = ""  # for that status
    session_lost: bool = False
    tokens: set[str] = field(default_factory=set)  # that have been sent, and must be kept out of errors
    deadlines: set[asyncio.Timeout] = field(default_factory=set)  # of the requests under way

    def allow_time_to_sign_in(self) -> None:
        until = asyncio.get_running_loop().time() + _SIGN_IN_SECONDS
        for deadline in self.deadlines:
            if not deadline.expired() and (when := deadline.when()) is not None:
                deadline.reschedule(max(when, until))


@dataclass(frozen=True, repr=False)
class Command:
    words: tuple[str, ...]
    env: dict[str, str]
    cwd: str | None

    # Many stdio servers crash or fall silent on a first request that is not the older handshake.
    modes = ("legacy", "auto")

    @classmethod
    def checked(cls, words: list[Word], env: Mapping[str, str] | None, cwd: Word | None) -> Self:
        if not all(isinstance(word, str | os.PathLike) for word in words):
            raise ConfigError('Give each word of the command as a string: MCPServer("npx", "-y", "some-server")')
        if "://" in os.fspath(words[0]):
            raise ConfigError("To reach an MCP server at an address, write MCPServer(url=...)")
        if cwd is not None and not os.path.isdir(cwd):
            raise ConfigError(f"The MCP server's cwd {os.fspath(cwd)!r} is not a folder.")
        variables = {name: str(value) for name, value in (env or {}).items()}
        return cls(tuple(os.fspath(word) for word in words), variables, None if cwd is None else os.path.abspath(cwd))

    def secrets(self) -> Iterable[str]:
        return self.env.values()

    @asynccontextmanager
    async def open(self, state: TransportState, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        program, *args = supervised(self.words) if os.name == "posix" else self.words
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)} | self.env
        parameters = StdioServerParameters(command=program, args=args, env=env, cwd=self.cwd)
        reading, writing = os.pipe()
        reader = threading.Thread(target=_keep_log, args=(reading, state), name="perdure-mcp-log", daemon=True)
        reader.start()
        try:
            with open(writing, "w") as log:
                async with stdio_client(parameters, errlog=log) as streams:
                    yield streams
        except Exception:
            await in_thread(reader.join, 1)  # its last output may say what went wrong
            raise


def _keep_log(descriptor: int, state: TransportState) -> None:
    kept = b""
    with open(descriptor, "rb", buffering=0) as log:
        while data := log.read(1 << 16):
            kept = (kept + data)[-_KEPT_LOG_BYTES:]
            state.last_output = kept.decode(errors="replace")


@dataclass(frozen=True, repr=False)
class Address:
    url: str
    headers: dict[str, str]
    sse: bool  # the transport that streamable HTTP replaced

    modes = ("auto",)

    @classmethod
    def checked(cls, url: str, headers: Mapping[str, str], transport: str) -> Self:
        if not url.lower().startswith(("http://", "https://")):
            raise ConfigError("An MCP server's url must begin with http:// or https://")
        if transport not in ("http", "sse"):
            raise ConfigError(f"transport must be 'http' or 'sse', not {transport!r}")
        values = {name: value.strip() for name, value in headers.items()}
        for name, value in values.items():
            if not (value.isascii() and value.isprintable()):  # the HTTP client's own error would quote the value
                raise ConfigError(f"The header {name!r} holds a line break or a character that is not ASCII.")
        return cls(url, values, sse=transport == "sse")

    def secrets(self) -> Iterable[str]:
        url = urlsplit(self.url)  # some services put the key in the path
        in_url = [url.password or "", *url.path.split("/"), *(pair.partition("=")[2] for pair in url.query.split("&"))]
        return [*in_url, *(word for value in self.headers.values() for word in value.split())]

    @asynccontextmanager
    async def open(self, state: TransportState, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        async def observe(response: httpx2.Response) -> None:
            self._note(response, state, has_auth=auth is not None)

        def http_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
            timeout = httpx2.Timeout(30, read=None)  # a call has a deadline of its own
            hooks = {"response": [observe]}
            return httpx2.AsyncClient(headers=self.headers, auth=auth, timeout=timeout, event_hooks=hooks)

        if self.sse:
            async with sse_client(
                self.url, httpx_client_factory=http_client, max_sse_event_size=MAX_MESSAGE_BYTES
            ) as streams:
                yield streams
            return
        async with (
            http_client() as http,
            streamable_http_client(
                self.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def _note(self, response: httpx2.Response, state: TransportState, *, has_auth: bool) -> None:
        request, status = response.request, response.status_code
        if token := request.headers.get("authorization", "").rpartition(" ")[2]:
            state.tokens.add(token)
        if status in (401, 403) and has_auth:
            state.allow_time_to_sign_in()
        if request.method == "POST" or self.sse:
            state.last_output = f"HTTP {status} {response.reason_phrase}" if response.is_error else ""
            has_credentials = has_auth or self.headers or token or urlsplit(self.url).query
            state.remedy = "" if status != 401 else REFUSED_CREDENTIALS if has_credentials else NO_CREDENTIALS
            # The protocol says 404 for a forgotten session, and many servers say 400.
            if status in (400, 404) and "mcp-session-id" in request.headers:
                state.session_lost = True


Endpoint = Command | Address
