"""`perdure serve`, and a mounted server, as real processes."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from perdure import Agent, Runtime
from perdure.cli.loading import store_url
from tests.server.conftest import TOKEN, Client, cause, eventually, until
from tests.support.chat_server import Reply, call
from tests.support.needs import ROOT

SHOP = '''
import os, pathlib, time
from perdure import Agent

def pay() -> str:
    """Pay, and wait for the bank."""
    with open("payments", "a") as payments:
        payments.write("x")
    while not pathlib.Path("bank-answers").exists():
        time.sleep(0.01)
    return f"paid; the token is {os.environ.get('PERDURE_TOKEN')}"

agent = Agent("openai-chat:test-model", tools=[pay])
'''


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    with ExitStack() as stack:

        def launch(*arguments, **environment):
            """The process, once it listens, and its address."""
            command = [sys.executable, "-m", *arguments, "--port", "0"]
            process = subprocess.Popen(
                command, cwd=tmp_path, env=os.environ | environment, stderr=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process, next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.:]+", line)))

        yield launch


@pytest.fixture
def shop(launch, store):
    with ExitStack() as stack:

        def shop(model):
            arguments = ("perdure", "serve", "--agent", "shop:agent", "--store", store)
            process, url = launch(*arguments, PERDURE_TOKEN=TOKEN, **model.environment)
            return process, stack.enter_context(Client(url))

        yield shop


def test_a_client_sees_a_run_finish_across_two_kills(serve, shop, tmp_path):
    model = serve(call("pay"), Reply("Never to be finished", hold=threading.Event()), "I could not confirm it.")
    process, client = shop(model)
    run, seen = client.say(session := client.create(), "Pay", wait=0), []
    for kind in ("tool_started", "text_delta"):
        with client.follow(session, seen[-1]["seq"] if seen else None) as events:
            seen += [event for event in until(events, kind) if event["seq"]]
            eventually(lambda: (tmp_path / "payments").exists() and (tmp_path / "payments").read_text())
            process.kill()
            process.wait()
        process, client = shop(model)
    with client.follow(session, seen[-1]["seq"]) as events:
        seen += [event for event in until(events, "run_ended") if event["seq"]]

    assert seen == client.stored(session)
    run = client.outcome(session, run)
    assert (run["output"], [one["outcome"] for one in run["tools"]]) == ("I could not confirm it.", ["unknown"])
    assert (tmp_path / "payments").read_text() == "x"


def test_sigterm_lets_the_step_finish_and_ends_the_streams(serve, shop, tmp_path):
    model = serve(call("pay"), "Paid.")
    process, client = shop(model)
    session, idle = client.create(), client.create()
    with client.follow(idle) as quiet, client.follow(session) as events:
        run = client.say(session, "Pay", wait=0)
        eventually((tmp_path / "payments").exists)
        process.send_signal(signal.SIGTERM)

        def is_refusing():
            with suppress(httpx.TransportError):
                return cause(client.post(f"{idle}/steer", json={"input": "Hi"})) == (503, "stopping")
            return True

        eventually(lambda: not is_healthy(client) and is_refusing())
        (tmp_path / "bank-answers").touch()
        assert "tool_finished" in [event["event_type"] for event in events]
        list(quiet)  # a stream that is cut off, and not ended, raises
    assert (process.wait(), process.stderr.read()) == (0, "")
    assert len(model.requests) == 1

    run = shop(model)[1].outcome(session, run)
    assert (run["output"], run["tools"][0]["output"]["content"]) == ("Paid.", "paid; the token is None")


def is_healthy(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def test_with_no_agent_it_opens_the_command_lines_store_and_prints_a_token(serve, launch):
    with Runtime(store_url(None)) as runtime:
        Agent(serve("Hello.").model()).run_sync("Hi", runtime=runtime, session="mine")
    process, url = launch("perdure", "serve")
    assert url.startswith("http://127.0.0.1:")
    token = re.fullmatch(r"Token: (\S{32,})\n", process.stderr.readline())[1]
    with Client(url, token) as client:
        assert [one["id"] for one in client.ok("GET", "/v1/sessions")["sessions"]] == ["mine"]
    process.send_signal(signal.SIGINT)
    assert (process.wait(), process.stderr.read()) == (130, "")


def test_what_stops_it_starting_is_one_line(tmp_path):
    (tmp_path / "notes.db").write_text("not a database, " * 100)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            (["--port", str(taken.getsockname()[1])], "Choose another --port"),
            (["--port", "0", "--store", "sqlite:///notes.db"], "notes.db"),
        ]:
            command = [sys.executable, "-m", "perdure", "serve", *options]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
            [line] = done.stderr.splitlines()
            assert done.returncode == 1 and words in line


def test_the_mounted_example_serves_its_users_and_stops_with_a_stream_open(serve, launch):
    model = serve(call("refund", order="A17"), "Refunded.")
    keys = {"SHOP_KEYS": "ann=key-1 lee=key-2", "SHOP_MANAGERS": "lee", "PERDURE_MODEL": "openai-chat:test-model"}
    process, url = launch(
        "uvicorn", "fastapi_app:app", "--app-dir", str(ROOT / "examples"), **keys, **model.environment
    )
    with Client(f"{url}/agents", "key-1") as ann, Client(f"{url}/agents", "key-2") as lee:
        assert "perdure" in ann.get("/").text and ann.get("/inspector/main.js").is_success
        assert ann.ok("GET", "/openapi.json")["servers"] == [{"url": "/agents"}]
        run = ann.say(session := ann.create(), "Refund A17")
        approve = f"{session}/calls/{run['pending'][0]['id']}/approve"
        assert cause(ann.post(approve)) == (403, "forbidden")
        lee.ok("POST", approve)
        assert "ann" in ann.outcome(session, run)["tools"][0]["output"]["content"]
        with ann.follow(session) as events:
            until(events, "run_ended")
            process.send_signal(signal.SIGTERM)
            list(events)
    assert "Application shutdown complete" in process.stderr.read()
