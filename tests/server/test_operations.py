"""Runs, usage, settling and purging, each under the caller's rights."""

import asyncio
import json

import pytest

from perdure.server import Caller
from tests.operations.conftest import leave_unknown, says, scripted
from tests.server.conftest import cause, eventually

CALLERS = {
    "ann": Caller("ann", metadata={"tenant": "a"}),
    "bob": Caller("bob", metadata={"tenant": "b"}),
    "auditor": Caller("auditor", sees="all", changes="none", approves="none"),
    "keeper": Caller("keeper", sees={"tenant": "b"}, changes="all"),
    "blind": Caller("blind", sees="none"),
}


@pytest.fixture
def client(start, store):
    asyncio.run(leave_unknown(store, "lost", {"owner": "ann", "tenant": "a"}))
    agent = scripted(says(tokens=100), says(tokens=1000))
    client = start(agent, authenticate=lambda request: CALLERS[request.headers["authorization"].split()[1]])
    for caller in map(client.as_, ("ann", "bob")):
        caller.say(caller.create(), "Go")
    return client


def test_each_caller_lists_and_sums_only_what_it_sees(client):
    def seen(name, **query):
        runs = client.as_(name).ok("GET", "/v1/runs", **query)["runs"]
        rows = client.as_(name).ok("GET", "/v1/usage", group_by="tenant", **query)["rows"]
        return [run["input_tokens"] for run in runs], {row["group"]: row["input_tokens"] for row in rows}

    assert seen("ann") == ([100, 10], {"a": 110})
    assert seen("keeper") == ([1000], {"b": 1000})
    assert seen("auditor", since="2020-01-01T00:00:00Z") == ([1000, 100, 10], {"a": 110, "b": 1000})
    assert seen("blind") == seen("ann", metadata=json.dumps({"owner": "bob"})) == seen("ann", until=1) == ([], {})
    first = client.as_("auditor").ok("GET", "/v1/runs", limit=2)
    last = client.as_("auditor").ok("GET", "/v1/runs", limit=2, after=first["next"])
    assert ([run["session_id"] for run in last["runs"]], last["next"]) == (["lost"], None)
    for query in ({"since": "2020-01-01T00:00"}, {"after": "x"}, {"metadata": "[]"}, {"status": "new"}):
        assert cause(client.as_("ann").get("/v1/runs", params=query)) == (400, "bad_request")


def test_settling_takes_the_right_to_approve(client):
    ann = client.as_("ann")
    (run,) = ann.ok("GET", "/v1/runs", unknown=True)["runs"]
    path, body = f"/v1/sessions/lost/calls/{run['unknown'][0]['id']}/settle", {"happened": True, "result": {"id": 7}}
    assert cause(client.as_("bob").post(path, json=body)) == (404, "not_found")
    assert cause(client.as_("auditor").post(path, json=body)) == (403, "forbidden")
    ann.ok("POST", path, body)
    assert cause(ann.post(path, json=body)) == (409, "conflict")
    assert ann.ok("GET", "/v1/runs", unknown=True)["runs"] == []
    finding = ann.stored("/v1/sessions/lost")[-1]["data"]
    assert (finding["by"], finding["result"]) == ("ann", {"id": 7})


def test_a_purge_takes_only_what_the_caller_sees_and_may_change(client):
    def purge(name, **more):
        return client.as_(name).ok("POST", "/v1/purge", {"older_than": 0, **more})["sessions"]

    assert cause(client.as_("auditor").post("/v1/purge", json={"older_than": 0})) == (403, "forbidden")
    assert purge("blind") == purge("ann", metadata={"owner": "bob"}) == purge("keeper", metadata={"tenant": "a"}) == []
    assert purge("ann", dry_run=True)[0] == "lost"
    assert eventually(lambda: purge("keeper"))
    assert [run["metadata"]["owner"] for run in client.as_("auditor").ok("GET", "/v1/runs")["runs"]] == ["ann", "ann"]
