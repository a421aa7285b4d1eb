import subprocess
import sys
from pathlib import Path

from perdure import Agent
from tests.server.conftest import TOKEN, refund
from tests.support.chat_server import call

SETTINGS = """
[parameters]
"path.agent" = "agent"
"query.follow" = "false"
"query.wait" = 0
{real_ids}
"""


def test_schemathesis_finds_no_server_error_and_no_undescribed_answer(serve, start, tmp_path, caplog):
    model = serve(lambda body: call("refund", order="A") if body["messages"][-1]["content"] == "Refund" else "Hi.")
    client = start(Agent(model.model(), tools=[refund]))
    run = client.say(client.create(), "Refund")
    real_ids = (
        f'"path.session" = "{run["session"]}"\n"path.run" = "{run["id"]}"\n"path.call" = "{run["pending"][0]["id"]}"'
    )
    passes = [
        (real_ids, ["--phases", "fuzzing", "--exclude-operation-id", "delete_session"]),
        ("", ["--phases", "fuzzing", "--include-path-regex", "{session}"]),
    ]
    for ids, options in passes:
        (tmp_path / "schemathesis.toml").write_text(SETTINGS.format(real_ids=ids))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.url}/openapi.json", *options]
        command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
        command += ["-H", f"Authorization: Bearer {TOKEN}", "--max-examples", "15" if ids else "4", "--seed", "1"]
        done = subprocess.run(
            [*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert len(model.requests) > 1  # it got past validation, as far as the model
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
