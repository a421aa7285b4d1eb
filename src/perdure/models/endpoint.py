"""Posting to one address.

aiohttp connects, pools, tunnels and parses. Its `ClientSession` is left out: building each request anew, with cookies,
tracing and a task for the body, costs as much as all the rest of an exchange.
"""

import asyncio
import math
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import RawResponseMessage
from yarl import URL

from perdure.models.connections import pool_of
from perdure.models.deadline import Deadline
from perdure.types.errors import ModelError

_CONNECT_TIMEOUT = 30.0
_MAX_REDIRECTS = 3
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [^\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]*", re.ASCII)

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, aiohttp.EofStream, OSError)


class Response:
    __slots__ = ("_connection", "content", "headers", "reason", "status")

    def __init__(self, connection: Connection, head: RawResponseMessage, content: aiohttp.StreamReader) -> None:
        self.status, self.reason, self.headers, self.content = head.code, head.reason, head.headers, content
        self._connection = connection

    def release(self) -> None:
        """The connection is used again only if both sides had said everything."""
        transport = self._connection.transport
        if transport and self.content.at_eof() and not transport.get_write_buffer_size():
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
        for name, value in self._headers.items():
            if not _HEADER.fullmatch(f"{name}: {value}") or ":" in name:
                raise ModelError(f"the header {name!r} has characters that no header may have.")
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

    async def post(self, body: bytes, deadline: Deadline) -> Response:
        """`deadline` is left watching the response's content."""
        loop = asyncio.get_running_loop()
        if (prepared := self._prepared) is None or prepared[0].loop is not loop:
            prepared = self._prepared = self._prepare(self._url)
        for _ in range(_MAX_REDIRECTS + 1):
            request, opening = prepared
            try:
                connection = await (await pool_of(loop)).connect(request, [], self._timeout)
            except TimeoutError:  # which would pass for a slow model
                raise aiohttp.ConnectionTimeoutError from None
            try:
                protocol, transport = connection.protocol, connection.transport
                if protocol is None or transport is None:
                    raise aiohttp.ServerDisconnectedError
                protocol.set_response_params(read_until_eof=True, max_field_size=1 << 16)
                transport.write(b"%b%d\r\n\r\n%b" % (opening, len(body), body))
                deadline.watch(protocol)
                head, content = await protocol.read()
                while head.code < 200:  # an interim response
                    head, content = await protocol.read()
                deadline.watch(content)
            except BaseException:
                _hang_up(connection)
                raise
            response = Response(connection, head, content)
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
