import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from perdure import Agent
from perdure.server import ServerLimits
from perdure.server.body import ValueCounter
from tests.server.clients import claim
from tests.server.conftest import cause, eventually
from tests.support.chat_server import Reply

JSON = {"content-type": "application/json"}


def by_name(request):
    return request.headers["authorization"].removeprefix("Bearer ")


def test_one_caller_cannot_take_every_run_or_stream(serve, start):
    hold = threading.Event()
    model = serve(lambda body: Reply("Hi", hold=hold))
    client = start(Agent(model.model()), authenticate=by_name, limits=ServerLimits(max_runs=4, max_streams=4))
    ann, bob = client.as_("ann"), client.as_("bob")

    def send(caller):
        return caller.post(f"{caller.create()}/runs", json={"input": "Hi"})

    with ThreadPoolExecutor(6) as pool, ExitStack() as streams:
        assert sorted(one.status_code for one in pool.map(send, [ann] * 6)) == [202, 202, 429, 429, 429, 429]
        assert cause(refused := send(ann)) == (429, "max_runs") and "ann already has 2" in refused.text
        assert send(bob).status_code == 202

        def follow(caller):
            return streams.enter_context(caller.stream("GET", f"{caller.create()}/events")).status_code

        assert sorted(pool.map(follow, [ann] * 6)) == [200, 200, 429, 429, 429, 429]
        assert follow(bob) == 200
    hold.set()
    eventually(lambda: send(ann).status_code == 202)
    session = ann.create()
    eventually(lambda: ann.get(f"{session}/events", params={"follow": False}).status_code == 200)


def test_a_body_of_too_many_values_is_refused_on_every_route(serve, start):
    client = start(Agent(serve("Read.").model()), limits=ServerLimits(max_body_values=1000))
    session, many = client.create(), [[]] * 1000
    paths = client.ok("GET", "/openapi.json")["paths"]
    for path in (path for path in paths if "post" in paths[path]):
        assert cause(client.post(path, json={"input": many})) == (413, "max_body_values")
    wide = json.dumps({"input": ["∀", many]}, ensure_ascii=False).encode("utf-16")  # that letter holds a quote's byte
    for body in (wide, b"[" * 2000, b'""' * 4000):
        assert cause(client.post(f"{session}/runs", content=body, headers=JSON)) == (413, "max_body_values")
    assert client.say(session, json.dumps([{"a": "\\"}] * 5000))["output"] == "Read."


def test_what_is_under_that_limit_cannot_multiply_the_work(serve, start):
    client = start(Agent(serve().model()), claim, limits=ServerLimits(max_body_values=20_000))
    session, hi = client.create(agent="agent"), {"id": "m", "role": "user", "content": "Hi"}
    thread, hidden = {"threadId": "t", "runId": "r"}, json.dumps({"order": [0] * 20_001})
    calls = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": json.dumps(hidden)}}]
    history = [hi, {"id": "a", "role": "assistant", "toolCalls": calls, "tool_calls": calls}, hi]
    for path, body, words in [
        (f"{session}/runs", {"input": ["a"] * 10_001}, "10,000 parts"),
        (f"{session}/runs", {str(number): 0 for number in range(1000)} | {"input": "Hi"}, "Extra inputs"),
        (f"{client.create(agent='claim')}/runs", {"input": hidden}, "max_body_values"),
        ("/v1/ag-ui/claim", thread | {"messages": [hi | {"content": hidden}]}, "max_body_values"),
        ("/v1/ag-ui/agent", thread | {"messages": [hi | {"content": [0] * 10_001}]}, "10,000 parts"),
        ("/v1/ag-ui/agent", thread | {"messages": [hi | {"id": str(n)} for n in range(101)]}, "100 new messages"),
        ("/v1/ag-ui/agent", thread | {"messages": history}, "max_body_values"),
        ("/v1/chat/completions", {"model": "agent", "messages": history}, "max_body_values"),
    ]:
        assert (refused := client.post(path, json=body)).is_client_error and words in refused.text
    assert len(client.ok("GET", "/v1/sessions")["sessions"]) == 2


def test_values_are_counted_however_a_body_is_cut():
    chance = random.Random(1)
    for _ in range(300):
        texts = ["".join(chance.choices('\\",[{a\né', k=chance.randrange(8))) for _ in range(5)]
        body, counter = json.dumps(texts).encode(), ValueCounter()
        size = chance.randrange(1, 6)
        assert [counter.feed(body[at : at + size]) for at in range(0, len(body), size)][-1] == 5


def test_steering_with_a_key_counts_once(serve, start):
    model = serve("One.", "Two.")
    client = start(Agent(model.model()))
    session = client.create()
    for text in ("Go", "Again"):  # a repeat while it is queued, and another after it was read
        for _ in range(2):
            client.ok("POST", f"{session}/steer", {"input": "Be brief"}, key="k")
        client.say(session, text)
    assert str(model.requests[-1]).count("Be brief") == 1
    other = client.post(f"{session}/steer", json={"input": "Be long"}, headers={"idempotency-key": "k"})
    assert cause(other) == (409, "conflict")
