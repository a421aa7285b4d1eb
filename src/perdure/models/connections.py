"""Connections: one pool for each event loop, shared by every model, and closed with its loop."""

import asyncio
import atexit
import io
import os
import ssl
import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from perdure.types.errors import ModelError

_CONNECT_TIMEOUT = 30.0
_LARGE_BODY = 1 << 20  # aiohttp wants anything larger as a file, which it sends in pieces
_MAX_REDIRECTS = 3

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}
_inherited: list[object] = []


class Endpoint:
    """An address, with all that can be worked out once: its headers, its proxy and whom to trust."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url = URL(url)
        self._headers = dict(headers)
        if self._url.user is not None:
            login = aiohttp.encode_basic_auth(self._url.user, self._url.password or "")
            self._url, self._headers["authorization"] = self._url.with_user(None), login
        self._proxy = _proxy_for(self._url)
        self._trust = _trust() if self._url.scheme == "https" else True

    async def post(self, body: bytes) -> aiohttp.ClientResponse:
        session = (_pools.get(asyncio.get_running_loop()) or await _open_pool())[0]
        url = self._url
        for _ in range(_MAX_REDIRECTS + 1):
            data = body if len(body) < _LARGE_BODY else io.BytesIO(body)
            response = await session.post(
                url, data=data, headers=self._headers, proxy=self._proxy, ssl=self._trust, allow_redirects=False
            )
            if not 300 <= response.status < 400:
                return response
            response.release()
            location = response.headers.get("location", "")
            try:
                url = url.join(URL(location))
                if response.status not in (307, 308) or url.origin() != self._url.origin():
                    break  # the key and the conversation go only where the user sent them
            except ValueError:
                break
        raise ModelError(f"the server redirects to {location!r}. If that is right, make it the base_url.")

    def failure(self, error: BaseException) -> ModelError:
        """One of `NETWORK_ERRORS` in words. The error itself holds the request's headers, so it goes no further."""
        place = f"{self._url.origin()}" + (f" through the proxy {self._proxy.origin()}" if self._proxy else "")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            problem = f"the certificate of {place} is not trusted: {error.certificate_error}."
            return ModelError(f"{problem} To trust a private authority, set SSL_CERT_FILE.")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            cause = getattr(error, "strerror", None) or "no answer"
            remedy = "Check the address, and that the server is running."
            return ModelError(f"cannot connect to {place}: {cause}. {remedy}", "connection")
        cause = getattr(error, "message", None) if isinstance(error, aiohttp.ClientResponseError) else str(error)
        return ModelError(f"the connection to {place} broke: {cause or type(error).__name__}", "connection")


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


def _most_connections() -> int:
    """No cap, except that it is better to wait for a connection than to run out of file descriptors."""
    if sys.platform == "win32":
        return 0
    import resource

    return max(0, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4)


async def _open_pool() -> tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]:
    for other in list(_pools):
        if other.is_closed():
            _close_pool(other)
    loop = asyncio.get_running_loop()
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_most_connections(), keepalive_timeout=50),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT),
    )
    pool = _pools[loop] = session, _close_with_loop(loop, session)
    await anext(pool[1])
    return pool


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
) -> AsyncGenerator[None, None]:
    """Parked until `asyncio.run` finalises the loop's generators, which is the only shutdown hook that a loop has."""
    try:
        yield
    finally:
        _pools.pop(loop, None)
        await session.close()


def _close_pool(loop: asyncio.AbstractEventLoop) -> None:
    """For a loop that was never shut down properly."""
    if not (pool := _pools.pop(loop, None)):
        return

    async def close() -> None:
        await pool[1].aclose()

    with suppress(StopIteration, RuntimeError, TimeoutError):
        if loop.is_closed():
            close().send(None)  # with no loop there is nothing to wait for
        elif loop.is_running():
            asyncio.run_coroutine_threadsafe(close(), loop).result(timeout=1)
        else:
            loop.run_until_complete(close())


@atexit.register
def _close_pools() -> None:
    for loop in list(_pools):
        _close_pool(loop)


def _leave_pools_to_the_parent() -> None:
    # Kept from the collector: closing them here would take their sockets out of the parent's selector too.
    _inherited.extend(_pools.values())
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_pools_to_the_parent)
