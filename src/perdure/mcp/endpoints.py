"""The ways to reach a server."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from perdure.tools.threads import in_thread
from perdure.workspace.process import supervised

if TYPE_CHECKING:
    import httpx2

MAX_MESSAGE_BYTES = 64 << 20
_KEPT_LOG_BYTES = 4096
# Beyond the SDK's few, what npx and uvx need in order to fetch a server from behind a proxy.
_INHERITED = re.compile(
    r"(?i:(http|https|all|no)_proxy)|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE|LANG|LC_\w+|TMPDIR|TZ"
)


@dataclass
class TransportState:
    """What a transport learns that the SDK does not pass on."""

    last_output: str = ""  # the end of stderr, or the last failing HTTP status
    session_lost: bool = False


@dataclass(frozen=True, repr=False)
class Command:
    words: tuple[str, ...]
    env: dict[str, str]
    cwd: str | None

    # Many stdio servers crash or fall silent on a first request that is not the older handshake.
    modes = ("legacy", "auto")

    def secrets(self) -> Iterable[str]:
        return self.env.values()

    @asynccontextmanager
    async def open(self, state: TransportState) -> AsyncIterator[Any]:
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

    def secrets(self) -> Iterable[str]:
        url = urlsplit(self.url)  # some services put the key in the path
        in_url = [url.password or "", *url.path.split("/"), *(pair.partition("=")[2] for pair in url.query.split("&"))]
        return [*in_url, *(word for value in self.headers.values() for word in value.split())]

    @asynccontextmanager
    async def open(self, state: TransportState) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        if self.sse:
            async with sse_client(self.url, self.headers, 30, max_sse_event_size=MAX_MESSAGE_BYTES) as streams:
                yield streams
            return

        async def observe(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                state.last_output = f"HTTP {response.status_code} {response.reason_phrase}" if response.is_error else ""
                # The protocol says 404 for a forgotten session, and many servers say 400.
                if response.status_code in (400, 404) and "mcp-session-id" in response.request.headers:
                    state.session_lost = True

        timeout = httpx2.Timeout(30, read=None)  # a call has a deadline of its own
        async with (
            httpx2.AsyncClient(headers=self.headers, timeout=timeout, event_hooks={"response": [observe]}) as http,
            streamable_http_client(
                self.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


Endpoint = Command | Address
