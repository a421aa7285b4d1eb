"""Posting to one address.

aiohttp connects, pools, tunnels and parses. Its `ClientSession` is left out: building each request anew, with cookies,
tracing and a task for the body, takes 60% more time for a bare exchange. Some of the calls made here and in
`connections` are undocumented, so pyproject.toml allows one minor release of aiohttp, and CI tests its first and its
latest.
"""

import asyncio
import math
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from time import monotonic
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import RawResponseMessage
from yarl import URL

from perdure.models.connections import idle_since, pool_of
from perdure.models.deadline import Deadline
from perdure.types.errors import ModelError
from perdure.types.text import clean

_CONNECT_TIMEOUT = 30.0
_MAX_REDIRECTS = 3
_WORTH_A_WRITE = 64 << 10  # bytes of a body, from which copying it costs more than a write of its own
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [^\x00-\x08\x0a-\x1f\x7f]*", re.ASCII)

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, aiohttp.EofStream, OSError)
_LOST = (aiohttp.ClientConnectionError, aiohttp.EofStream, OSError)


class Response:
    __slots__ = ("_connection", "content", "headers", "reason", "status")

    def __init__(self, connection: Connection, head: RawResponseMessage, content: aiohttp.StreamReader) -> None:
        self.status, self.reason, self.headers, self.content = head.code, head.reason, head.headers, content
        self._connection = connection

    def release(self) -> None:
        """The connection is used again only if both sides had said everything."""
        transport = self._connection.transport
        if transport and self.content.at_eof() and not transport.get_write_buffer_size():
            idle_since[self._connection.protocol] = monotonic()
            self._connection.release()
        else:
            _hang_up(self._connection)


def _hang_up(connection: Connection) -> None:
    if (transport := connection.transport) and transport.get_write_buffer_size():
        transport.abort()  # closing would wait for a server that has stopped reading
    connection.close()


class Endpoint:
    """An address, with all that can be worked out once: its headers, its proxy and whom to trust."""

    def __init__(self, url: str, headers: Mapping[str, str], patience: float) -> None:
        """`patience` is the seconds that getting a connection may take."""
        self._url = URL(url)
        self._headers = dict(headers)
        if self._url.user is not None:
            self._url, self._headers["authorization"] = self._url.with_user(None), _login(self._url)
        self._proxy = _proxy_for(self._url)
        if self._proxy and self._proxy.user is not None and self._url.scheme == "http":  # else the tunnel logs in
            self._headers["proxy-authorization"] = _login(self._proxy)
        _lines(self._headers)
        self.url = str(self._url)
        self._lost_at = -math.inf  # when a pooled connection last turned out to be dead
        self._trust = _trust() if self._url.scheme == "https" else True
        self._timeout = aiohttp.ClientTimeout(None, None if patience == math.inf else patience, None, _CONNECT_TIMEOUT)
        self._prepared: tuple[aiohttp.ClientRequest, bytes] | None = None

    def _prepare(self, url: URL) -> tuple[aiohttp.ClientRequest, bytes]:
        """What the pool connects by, and the head of every request up to its length."""
        request = aiohttp.ClientRequest(
            "POST", url, headers=self._headers, loop=asyncio.get_running_loop(), proxy=self._proxy, ssl=self._trust
        )
        target = request.url if self._proxy and url.scheme == "http" else request.url.raw_path_qs
        headers = [f"{name}: {value}" for name, value in request.headers.items() if name.lower() != "content-length"]
        return request, "\r\n".join([f"POST {target} HTTP/1.1", *headers, "Content-Length: "]).encode()

    async def post(self, body: bytes, fresh_headers: Mapping[str, str], deadline: Deadline) -> Response:
        """`deadline` is left watching the response's content."""
        loop = asyncio.get_running_loop()
        if (prepared := self._prepared) is None or prepared[0].loop is not loop:
            prepared = self._prepared = self._prepare(self._url)
        more = _lines({n: v for n, v in fresh_headers.items() if n not in self._headers}) if fresh_headers else b""
        for _ in range(_MAX_REDIRECTS + 1):
            request, opening = prepared
            response = await self._send(request, b"%b%d\r\n%b\r\n" % (opening, len(body), more), body, deadline)
            if not 300 <= response.status < 400:
                return response
            response.release()
            location = response.headers.get("location", "")
            try:
                url = request.url.join(URL(location))
                if response.status not in (307, 308) or url.origin() != self._url.origin():
                    break  # the key and the conversation go only where the user sent them
                prepared = self._prepare(url)
            except ValueError:
                break
        raise ModelError(f"the server redirects to {location!r}. If that is right, make it the base_url.")

    async def _send(self, request: aiohttp.ClientRequest, preamble: bytes, body: bytes, deadline: Deadline) -> Response:
        """A pooled connection may have died unseen, which is no fault of the server's: a new one is tried at once."""
        may_send_again = True
        while True:
            connection = await self._connect(request)
            protocol, transport = connection.protocol, connection.transport
            try:
                if protocol is None or transport is None:
                    raise aiohttp.ServerDisconnectedError
                protocol.set_response_params(read_until_eof=True, max_field_size=1 << 16)
                if len(body) < _WORTH_A_WRITE:
                    transport.write(preamble + body)
                else:
                    transport.write(preamble)
                    transport.write(body)
                deadline.watch(protocol)
                head, content = await protocol.read()
                while head.code < 200:  # an interim response
                    head, content = await protocol.read()
                deadline.watch(content)
                return Response(connection, head, content)
            except BaseException as error:
                _hang_up(connection)
                if protocol is None or protocol not in idle_since or not isinstance(error, _LOST):
                    raise
                self._lost_at = monotonic()
                if deadline.at <= self._lost_at or not may_send_again:
                    raise
                may_send_again = False

    async def _connect(self, request: aiohttp.ClientRequest) -> Connection:
        """Whatever killed one idle connection has most likely killed those that were idle with it."""
        pool = await pool_of(request.loop)
        while True:
            try:
                connection = await pool.connect(request, [], self._timeout)
            except TimeoutError:  # which would pass for a slow model
                raise aiohttp.ConnectionTimeoutError from None
            if connection.protocol is None or idle_since.get(connection.protocol, math.inf) > self._lost_at:
                return connection
            connection.close()

    def failure(self, error: BaseException) -> ModelError:
        """One of `NETWORK_ERRORS` in words. The error itself holds the request's headers, so it goes no further."""
        place = f"{self._url.origin()}" + (f" through the proxy {self._proxy.origin()}" if self._proxy else "")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            problem = f"the certificate of {place} is not trusted: {error.certificate_error}."
            return ModelError(f"{problem} To trust a private authority, set SSL_CERT_FILE.")
        if isinstance(error, aiohttp.ClientHttpProxyError):
            problem = f"cannot connect to {place}: it answered {error.status} {error.message}."
            return ModelError(f"{problem} Check HTTPS_PROXY.", "connection" if error.status >= 500 else "request")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            cause = getattr(error, "strerror", None) or "no answer"
            remedy = "Check the address, and that the server is running."
            return ModelError(f"cannot connect to {place}: {cause}. {remedy}", "connection")
        cause = getattr(error, "message", None) if isinstance(error, aiohttp.ClientResponseError) else str(error)
        return ModelError(f"the connection to {place} broke: {cause or type(error).__name__}", "connection")


def _lines(headers: Mapping[str, str]) -> bytes:
    for name, value in headers.items():
        if not _HEADER.fullmatch(line := f"{name}: {value}") or ":" in name or clean(line) != line:
            raise ModelError(f"the header {name!r} has characters that no header may have.")
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


def _login(url: URL) -> str:
    return aiohttp.encode_basic_auth(url.user or "", url.password or "")


def _proxy_for(url: URL) -> URL | None:
    proxies, host = getproxies(), url.host or ""
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{host}:{url.port}"):
        return None
    with suppress(ValueError):
        address = URL(proxy if "://" in proxy else f"http://{proxy}")
        if address.scheme in ("http", "https") and address.host:
            return address
    raise ModelError(f"the proxy for {url.scheme} is not an HTTP proxy. Change it, or add {host} to NO_PROXY.")


def _trust() -> ssl.SSLContext | bool:
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR")
    name = next(filter(os.environ.get, names), None)
    try:
        return _trusting(os.environ[name]) if name else True
    except OSError as error:
        raise ModelError(f"cannot read the certificates that {name} names: {error}") from None


@cache
def _trusting(path: str) -> ssl.SSLContext:
    return ssl.create_default_context(capath=path) if os.path.isdir(path) else ssl.create_default_context(cafile=path)
