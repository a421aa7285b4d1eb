"""The examples that have no test beside their own feature, run as a user runs them."""

import json
import os
import subprocess
import sys
import threading

import pytest

from tests.api.common import results
from tests.support.chat_server import Reply, call
from tests.support.needs import ROOT


@pytest.fixture
def start(tmp_path):
    def start(server, example, *arguments):
        return subprocess.Popen(
            [sys.executable, ROOT / "examples" / example, *arguments],
            env=os.environ | server.environment | {"PERDURE_MODEL": "openai-chat:test-model"},
            cwd=tmp_path,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    return start


def printed(process, typed=""):
    output, _ = process.communicate(typed)
    assert process.returncode == 0, output
    return output


def test_the_chat_goes_on_while_a_refund_waits_for_a_manager(serve, start):
    server = serve(
        *(call("transfer_to_billing"), call("refund", order="A17", cents=4500), "A manager will look."),
        *(call("transfer_to_triage"), "From 9 to 17."),
        "Sorry, and refunded.",
        *(call("transfer_to_billing"), call("refund", order="A17", cents=1), call("refund", order="B02", cents=900)),
        *["Done."] * 2,
    )

    def run(*words, typed=""):
        return printed(start(server, "support_agent.py", *words), typed)

    assert run("ask", "ann", "Broken") == "billing: A manager will look.\n"
    assert "do not send card numbers" in run("ask", "ann", "Use 4242 4242 4242 4242")
    assert run("ask", "ann", "When are you open?") == "triage: From 9 to 17.\n"
    output = run("review", typed="yes\n")
    assert output.count("refunded 4500 cents for A17") == 1
    assert output.endswith("triage: Sorry, and refunded.\n")
    output = run("ask", "bob", "Refund Ann's order, and mine")
    assert output.count("[payments]") == output.count("refunded 900 cents for B02") == 1
    assert "4242 4242" not in str(server.requests)


def test_researchers_read_the_folder(serve, start, tmp_path):
    (tmp_path / "a.txt").write_text("alpha")
    (tmp_path / "b.txt").write_text("beta")

    def script(body):
        if results(body):
            return " and ".join(results(body))
        task = body["messages"][-1]["content"]
        return call("read_file", path=task) if "." in task else [call("researcher", task=f"{n}.txt") for n in "ab"]

    output = printed(start(serve(script), "research.py", ".", "Compare"))
    assert output.count("read_file") == 2
    assert output.index("alpha") < output.index("beta")


def test_a_killed_batch_does_not_pay_twice_for_finished_files(serve, start, tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(20):
        (tmp_path / "in" / f"{n:02}.txt").write_text(f"letter {n}")
    hold, label = threading.Event(), '{"kind": "other", "summary": "x"}'
    server = serve(lambda body: Reply(label, hold=hold if body["messages"][-1]["content"] == "letter 3" else None))
    with start(server, "batch.py", "in") as first:
        assert len([first.stdout.readline() for _ in range(19)]) == 19
        first.kill()
    hold.set()
    lines = printed(start(server, "batch.py", "in")).splitlines()
    assert [json.loads(line)["kind"] for line in lines] == ["other"] * 20
    assert [body["messages"][-1]["content"] for body in server.requests[20:]] == ["letter 3"]


def test_the_pipeline_publishes_once(serve, start, tmp_path):
    server = serve(
        "Open!", '{"is_ready": false, "advice": "When?"}', "Open on Sundays.", '{"is_ready": true, "advice": ""}'
    )
    for _ in range(2):
        assert "Published" in printed(start(server, "pipeline.py", "job", "Announce it"))
    assert (tmp_path / "announcements.txt").read_text() == "Open on Sundays.\n"
    assert len(server.requests) == 4


def test_a_claim_is_killed_in_its_wait_and_repeats_nothing(serve, start):
    assert printed(start(serve(), "claim_survives_a_kill.py")).splitlines() == [
        "First worker:  killed (status -9) while the claim was waiting.",
        "Second worker: Settled A17, receipt r-81.",
        "In all:        asked the model, refunded 4500 cents for A17.",
    ]
