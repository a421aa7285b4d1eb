import json
import subprocess
import sys
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from perdure import Agent
from tests.server.conftest import TOKEN, refund
from tests.support.chat_server import call

SETTINGS = """
[parameters]
"path.agent" = "agent"
"query.follow" = "false"
"query.wait" = 0
"path.session" = "{session}"
"path.run" = "{id}"
"path.call" = "{pending[0][id]}"
"""


def test_schemathesis_finds_no_server_error_and_no_undescribed_answer(serve, start, tmp_path, caplog):
    model = serve(lambda body: call("refund", order="A") if body["messages"][-1]["content"] == "Refund" else "Hi.")
    client = start(Agent(model.model(), tools=[refund]))
    run = client.say(client.create(), "Refund")
    (tmp_path / "schemathesis.toml").write_text(SETTINGS.format(**run))
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.url}/openapi.json"]
    command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
    command += ["--phases", "fuzzing", "--max-examples", "15", "--seed", "1", "--suppress-health-check", "all"]
    command += ["-H", f"Authorization: Bearer {TOKEN}"]
    command += ["--exclude-operation-id", "delete_session"]  # or the rest would meet nothing but 404
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(model.requests) > 1  # it got past validation, as far as the model
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


KEYS = st.sampled_from(["type", "text", "content", "url", "image_url", "file", "file_data", "source", "value", "id"])
WORDS = st.sampled_from(["", " ", "text", "image", "image_url", "file", "data", "url", "data:,x", "\0", "\ud800"])
VALUES = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)
HI = {"id": "hi", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
ROLES = st.sampled_from(["user", "user", "assistant", "system", "tool"])
MESSAGES = st.lists(st.fixed_dictionaries({"id": WORDS, "role": ROLES, "content": VALUES}), min_size=1, max_size=3)


def test_odd_conversations_are_run_or_refused(serve, start):
    """Bodies made from the description alone seldom get as far as the conversation."""
    client = start(Agent(serve(lambda _: "Hi.").model()))
    session, statuses = client.create(), set()

    @given(MESSAGES, st.uuids())
    def check(messages, thread):
        for path, body in [
            ("/v1/chat/completions", {"model": "agent", "messages": messages}),
            ("/v1/ag-ui/agent", {"threadId": str(thread), "runId": messages[0]["id"], "messages": messages}),
            (
                "/v1/ai-sdk/agent",
                {"id": str(thread), "messages": [one | {"parts": [one["content"]]} for one in messages]},
            ),
            ("/v1/ai-sdk/agent", {"id": str(thread), "messages": [HI], "tools": {"a": {"inputSchema": messages[0]}}}),
            (f"{session}/runs", {"input": messages[0]["content"]}),
        ]:
            response = client.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
            assert "internal_error" not in response.text
            statuses.add(response.status_code)

    check()
    assert statuses == {200, 202, 400}
