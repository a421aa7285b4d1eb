"""HTTP itself: TLS, proxies, compression, and servers that get the protocol wrong."""

import asyncio
import gzip
import os
import ssl
import subprocess
from base64 import b64encode
from contextlib import asynccontextmanager, suppress

import pytest
from aiohttp import web

from perdure import Message
from perdure.models import ModelRequest, OpenAIChat
from tests.models.common import error_of, python, reply_of
from tests.support import needs
from tests.support.strict import KEY, Say, StrictServer, frame

LOGIN = b64encode(b"me:p@ss word").decode()
BODY = frame({"choices": [{"delta": {"content": "Done."}, "finish_reason": "stop"}]}) + frame("[DONE]")
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout key.pem -out cert.pem"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [needs.program("openssl"), "req", *options.split(), *names.split()]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


@pytest.fixture
async def secure(certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    async with StrictServer(context) as server:
        yield server


@asynccontextmanager
async def listening(answer):
    """A bare server. `answer(head, reader, writer)` gets the head of each connection's first request."""
    tasks = []

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await answer((await reader.readuntil(b"\r\n\r\n")).decode(), reader, writer)
        writer.close()

    listener = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    finally:
        listener.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)


async def pipe(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)


def proxy_to(server, heads):
    """A proxy that wants a login, and leads only to this server."""

    async def answer(head, reader, writer):
        heads.append(head)
        if f"proxy-authorization: basic {LOGIN}".lower() not in head.lower():
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.url.rpartition(":")[2])
        try:
            if head.startswith("CONNECT"):
                writer.write(OK + b"\r\n")
            else:
                far_writer.write(head.encode())
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
        finally:
            far_writer.close()

    return listening(answer)


def with_login(url, password="p%40ss%20word"):
    return url.replace("//", f"//me:{password}@")


async def test_a_private_authority_is_trusted_only_when_named(secure, certificate, monkeypatch):
    failure = await error_of(secure.model("chat"))
    assert "SSL_CERT_FILE" in str(failure) and not failure.retryable and not secure.exchanges
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert (await reply_of(secure.model("chat"))).message.text == "Done."


@pytest.mark.parametrize("run", ["asyncio.run(agent.run('Hi'))", "agent.run_sync('Hi')"])
async def test_a_tls_connection_closes_without_a_warning(secure, certificate, monkeypatch, run):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{secure.url}/v1")
    program = f"import asyncio, gc, perdure; agent = perdure.Agent('openai-chat:m'); {run}; gc.collect()"
    await python("-X", "dev", "-W", "error", "-c", program)
    assert len(secure.exchanges) == 1


async def test_a_plain_proxy_with_a_login_and_no_proxy(server, monkeypatch):
    async with proxy_to(server, heads := []) as proxy:
        monkeypatch.setenv("http_proxy", with_login(proxy))
        assert (await reply_of(server.model("chat"))).message.text == "Done."
        assert heads[0].startswith(f"POST {server.url}/v1/chat/completions ")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        await reply_of(server.model("chat"))
        assert server.last.http.raw_path == "/v1/chat/completions"
        assert "proxy-authorization" not in server.last.http.headers


async def test_a_tunnel_is_kept_and_neither_end_sees_the_others_secret(secure, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    async with proxy_to(secure, heads := []) as proxy:
        monkeypatch.setenv("https_proxy", with_login(proxy))
        model = secure.model("chat")
        assert [(await reply_of(model)).message.text for _ in range(2)] == ["Done."] * 2
        [head] = heads
        assert head.startswith(f"CONNECT {secure.url.removeprefix('https://')} ") and KEY not in head
        assert "proxy-authorization" not in secure.last.http.headers

        monkeypatch.setenv("https_proxy", with_login(proxy, "wrong-password"))
        failure = await error_of(secure.model("chat"))
        assert "407" in str(failure) and "wrong-password" not in str(failure) and not failure.retryable


async def test_a_handshake_that_never_ends_is_not_blamed_on_the_model():
    async with listening(None) as url:  # it waits for a head, which TLS never sends
        model = OpenAIChat("m", base_url=url.replace("http", "https"), first_event_timeout=0.2)
        assert "cannot connect" in str(await error_of(model))


async def test_a_login_in_the_address(server):
    await reply_of(server.model("chat", base_url=f"{with_login(server.url)}/v1", api_key=""))
    assert server.last.http.headers["authorization"] == f"Basic {LOGIN}"


async def test_large_bodies_both_ways_with_gzip_leave_the_connection_usable(server):
    text = "é123456789" * 300_000

    async def compressed(exchange):
        assert exchange.history[0]["content"] == text and "gzip" in exchange.http.headers["accept-encoding"]
        return web.Response(
            body=gzip.compress(b"".join(exchange.frames(Say(text)))), headers={"Content-Encoding": "gzip"}
        )

    server.script(compressed)
    model = server.model("chat", first_event_timeout=60)
    assert (await reply_of(model, ModelRequest([Message.user(text)]))).message.text == text
    assert (await reply_of(model)).message.text == "Done." and len(server.peers) == 1


def saying(data, hang=False):
    async def answer(head, reader, writer):
        await reader.readuntil(b"]}")
        writer.write(data)
        if hang:
            await reader.read()

    return listening(answer)


SIZED = b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n" + OK + SIZED,
        OK + b"Set-Cookie: %b\r\n" % (b"x" * 20_000) + SIZED,
        OK + SIZED,
    ],
    ids=["ended by closing", "interim responses", "a long header", "no keep-alive"],
)
async def test_unusual_http(data):
    async with saying(data) as url:
        model = OpenAIChat("m", base_url=url)
        assert [(await reply_of(model)).message.text for _ in range(2)] == ["Done."] * 2


@pytest.mark.parametrize(
    "data, hang",
    [
        (b"", False),
        (b"HTTP/1.1 20", False),
        (b"not http at all\r\n\r\n", True),
        (b"HTTP/1.1 204 No Content\r\n\r\n", True),
        (OK + b"Content-Length: 999\r\n\r\n" + BODY[:20], False),
        (CHUNKED + b"not a size\r\n", True),
        (OK + b"Content-Encoding: gzip\r\n" + SIZED, True),
    ],
    ids=["nothing", "half a head", "not http", "no content", "a short body", "a bad chunk", "bad gzip"],
)
async def test_broken_http_is_retryable_at_once(data, hang):
    async with saying(data, hang) as url:
        assert (await error_of(OpenAIChat("m", base_url=url, first_event_timeout=20))).kind in (
            "connection",
            "protocol",
        )


async def test_a_refusal_that_comes_before_the_request_has_been_read():
    async def answer(head, reader, writer):
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        await asyncio.Future()

    async with listening(answer) as url:
        model = OpenAIChat("m", base_url=url, first_event_timeout=20)
        for _ in range(2):  # the second would hang if it were written behind the rest of the first
            assert (await error_of(model, ModelRequest([Message.user("x" * 20_000_000)]))).kind == "overflow"


async def test_redirects_keep_the_body_and_are_bounded(server):
    async def again(exchange):
        return web.Response(status=308, headers={"Location": f"?hop={exchange.serial}"})

    server.script(again)
    await reply_of(server.model("chat"))
    assert server.last.http.query["hop"] == "0" and server.last.body == server.exchanges[0].body
    server.otherwise = again
    assert "redirects" in str(await error_of(server.model("chat")))
    assert len(server.exchanges) == 6
