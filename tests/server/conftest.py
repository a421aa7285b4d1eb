import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn

from perdure import Runtime, tool
from perdure.server import AgentServer

TOKEN = "test-token"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


def eventually(check, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


class Client(httpx.Client):
    def __init__(self, url, token=TOKEN):
        super().__init__(base_url=url, headers={"authorization": f"Bearer {token}"}, timeout=30, trust_env=False)
        self.url = url

    def ok(self, method, path, body=None, key=None, **query):
        response = self.request(method, path, json=body, params=query, headers={"idempotency-key": key} if key else {})
        assert response.is_success, response.text
        return response.json() if response.content else None

    def create(self, **body):
        """The path of a new session."""
        return "/v1/sessions/" + self.ok("POST", "/v1/sessions", body)["id"]

    def say(self, session, text, key=None, wait=20):
        return self.ok("POST", f"{session}/runs", {"input": text}, key, wait=wait)

    def outcome(self, session, run):
        return self.ok("GET", f"{session}/runs/{run['id']}", wait=20)

    def stored(self, session):
        return list(events_in(self.get(f"{session}/events", params={"follow": False})))

    @contextmanager
    def follow(self, session, after=None):
        headers = {} if after is None else {"last-event-id": str(after)}
        with self.stream("GET", f"{session}/events", headers=headers) as response:
            assert response.status_code == 200
            yield events_in(response)


def events_in(response):
    """As the SSE standard reads them, checking that an event has an id exactly if it is stored."""
    unread = b""
    for chunk in response.iter_bytes():
        *frames, unread = (unread + chunk).split(b"\n\n")
        for frame in frames:
            fields = dict(line.decode().partition(": ")[::2] for line in frame.splitlines())
            if "data" in fields:
                event = json.loads(fields["data"])
                assert fields.get("id") == (None if event.get("seq") is None else str(event["seq"]))
                yield event


def until(events, kind):
    taken = []
    for event in events:
        taken.append(event)
        if event["event_type"] == kind:
            return taken
    raise AssertionError(f"the stream ended with no {kind}: {taken}")


def cause(response):
    error = response.json()["error"]
    assert error["message"]
    return response.status_code, error["code"]


@contextmanager
def running(app, port=0):
    """Any ASGI application under uvicorn, on a loopback port. Gives its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/agents.db"


@pytest.fixture
def start(serve, store):
    """`start(agent, …)` serves agents, and gives a client. `client.as_("ann")` gives one with another token."""
    with ExitStack() as stack:

        def start(*agents, deps=None, **options):
            options.setdefault("token", None if "authenticate" in options else TOKEN)
            url = stack.enter_context(
                running(AgentServer(*agents, runtime=Runtime(store, deps=deps, grace=0), **options))
            )
            client = stack.enter_context(Client(url))
            client.as_ = lambda token: stack.enter_context(Client(url, token))
            return client

        yield start
