"""Background calls over HTTP."""

from perdure import background
from tests.background.shop import agent_with
from tests.server.conftest import cause, eventually, refund


def test_they_are_listed_decided_and_cancelled(start):
    client = start(agent_with(background(refund)))
    session = client.create()
    for order in "AB":
        assert client.say(session, f'refund {{"order": "{order}"}}')["status"] == "finished"
    first, second = client.ok("GET", session)["background"]
    assert (first["name"], first["arguments"], first["status"]) == ("refund", {"order": "A"}, "paused")
    assert client.ok("DELETE", f"{session}/background/{first['id']}")["background"] == [second]
    client.ok("DELETE", f"{session}/background/{first['id']}")
    assert cause(client.delete(f"{session}/background/call_1")) == (404, "not_found")
    assert client.ok("GET", "/v1/sessions", parent=session.rpartition("/")[2])["sessions"][0]["title"] == "refund · B"
    client.ok("POST", f"{session}/calls/{second['id']}/approve", {})
    eventually(lambda: client.get(f"{session}/runs/{second['id']}").json().get("status") == "finished")
    assert client.ok("GET", f"{session}/runs/{second['id']}")["output"].startswith("ok: ")
