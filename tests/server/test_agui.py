import json
import os
import subprocess
from pathlib import Path

from perdure import Agent
from tests.server.conftest import TOKEN, add, cause, events_in, refund
from tests.server.test_openai import PNG
from tests.support.chat_server import Failure, Reply, call
from tests.support.needs import ROOT, missing, program

MODULES = ROOT / ".venv-tools/ag-ui/node_modules"


def play(client, *turns):
    if not MODULES.exists():
        missing("run scripts/install-agui-client")
    script = Path(__file__).with_name("agui_client.cjs")
    command = [program("node"), script, f"{client.url}/v1/ag-ui/agent", TOKEN, json.dumps(turns)]
    done = subprocess.run(command, env=os.environ | {"NODE_PATH": str(MODULES)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return [json.loads(line) for line in done.stdout.splitlines()]


def said(turn):
    return [(message["role"], message.get("content")) for message in turn["messages"]]


def test_the_official_client_completes_a_run_with_a_tool_call_and_an_approval(serve, start):
    model = serve(
        Reply("Adding.", [call("add", a=1, b=2)], reasoning="A sum."),
        "It is 3.",
        call("refund", order="A1"),
        "Refunded.",
    )
    client = start(Agent(model.model(), tools=[add, refund]))
    image = {"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": PNG.partition(",")[2]}}
    summed, paused, done = play(
        client,
        {"say": "1 + 2?"},
        {"say": [{"type": "text", "text": "Refund this"}, image]},
        {"answer": {"approved": True, "editedArgs": {"order": "B2"}}},
    )
    assert said(summed)[1:] == [
        ("reasoning", "A sum."),
        ("assistant", "Adding."),
        ("tool", "3"),
        ("assistant", "It is 3."),
    ]
    assert summed["messages"][2]["toolCalls"][0]["function"] == {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    [interrupt] = paused["last"]["outcome"]["interrupts"]
    assert interrupt["toolCallId"] == paused["messages"][-1]["toolCalls"][0]["id"]
    assert said(done) == [
        *said(paused),
        ("tool", '(Approved with these arguments instead: {"order":"B2"})\nrefunded B2'),
        ("assistant", "Refunded."),
    ]
    assert done["last"]["result"] == "Refunded."

    assert [one["role"] for one in model.requests[2]["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert PNG in str(model.requests[2]) and len(client.ok("GET", "/v1/sessions")["sessions"]) == 1


def test_a_retry_takes_its_text_back_and_a_failure_is_an_error_event(serve, start):
    model = serve(call("add", a=1, b=1), Reply("Half of", cut=True), "All of it.", Failure(400, "Not today"))
    retried, failed = play(start(Agent(model.model(), tools=[add])), {"say": "Go"}, {"say": "Again"})
    assert said(retried)[2:] == [("tool", "2"), ("assistant", "All of it.")]
    assert failed["last"]["type"] == "RUN_ERROR" and "Not today" in failed["last"]["message"]


def test_a_paused_thread_takes_only_clear_answers(serve, start):
    model = serve(call("refund", order="A1"), "Left alone.")
    client = start(Agent(model.model(), tools=[refund]))

    def post(message="m1", **more):
        messages = [{"id": message, "role": "user", "content": "Refund"}]
        return client.post("/v1/ag-ui/agent", json={"threadId": "t", "runId": "r", "messages": messages, **more})

    first, repeated = (list(events_in(post()))[-1] for _ in range(2))
    assert first == repeated and len(model.requests) == 1
    assert cause(post("m2")) == (409, "conflict")
    answer = {"interruptId": first["outcome"]["interrupts"][0]["id"], "status": "resolved"}
    for payload in (None, {}, {"approved": "false"}):
        assert cause(post(resume=[answer | {"payload": payload}])) == (400, "bad_request")
    events = list(events_in(post(resume=[answer | {"status": "cancelled"}])))
    assert "denied" in events[1]["content"] and events[-1]["result"] == "Left alone."
