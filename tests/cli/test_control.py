"""Pauses, crashes and stops, dealt with from other processes."""

import json
import os
import threading
from pathlib import Path

from tests.cli.terminal import until
from tests.support.chat_server import Reply, call

WRITE = call("write_file", path="a.txt", content="hello\n")
SHOP = """
from pathlib import Path
from perdure import Agent, tool
Path(__file__).with_name("imported").touch()

@tool(approval=True)
def refund(order: str):
    "Refund an order."
    Path("refunded").write_text(order)

agent = Agent("openai-chat:own", name="shop", tools=[refund])
"""


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_pause_is_approved_and_resumed_from_anywhere_with_no_options(perdure, serve, tmp_path):
    server = serve(WRITE, "Written.")
    perdure.environment["OPENAI_API_KEY"] = "dummy-key"
    paused = perdure("run", "Write", "-s", "s", "--model", "openai-chat:m", "--base-url", server.url, status=3)
    assert paused.stdout == "" and "+hello" in paused.stderr and "perdure approve s call_" in paused.stderr
    assert [one["id"] for one in json_lines(perdure("sessions", "--status", "paused", "--json"))] == ["s"]
    perdure("resume", "s", status=3)
    approved = perdure("approve", "s", "--by", "ada", "--arguments", '{"path": "b.txt", "content": "changed"}')
    assert approved.stderr.endswith("Go on with: perdure resume s\n")
    assert os.listdir(perdure.folder) == []
    assert perdure("resume", "s", cwd=tmp_path).stdout == "Written.\n"
    assert os.listdir(perdure.folder) == ["b.txt"]
    [decision] = [one["data"] for one in json_lines(perdure("show", "s", "--json")) if "decided" in one["event_type"]]
    assert decision["by"] == "ada"
    assert "already approved" in perdure("deny", "s", decision["call_id"], status=1).stderr
    assert perdure("resume", "s").stdout == "Written.\n" and len(server.requests) == 2


def test_a_new_task_waits_behind_a_pause_and_a_denial_tells_the_model_why(perdure):
    server = perdure.model([WRITE, call("shell", command="touch b")], "I will not.", "Second answer.")
    perdure("run", "Write", "-s", "s", status=3)
    assert "waits behind" in perdure("run", "Second task", "-s", "s", status=3).stderr
    assert "Several calls" in perdure("deny", "s", status=2).stderr
    perdure("deny", "s", "--all", "--reason", "Not today")
    resumed = perdure("resume", "s")
    assert resumed.stdout == "I will not.\nSecond answer.\n" and "○ shell touch b" in resumed.stderr
    assert "Not today" in server.requests[1]["messages"][-1]["content"]
    assert os.listdir(perdure.folder) == []


def test_a_prompt_that_was_left_queued_is_seen_through_before_a_new_one(perdure):
    perdure.model(WRITE, WRITE)
    perdure("run", "First", "-s", "s", status=3)
    perdure("run", "Second", "-s", "s", status=3)
    perdure("stop", "s")
    assert "write_file needs approval" in perdure("run", "Third", "-s", "s", status=3).stderr


def test_yes_never_approves_a_repeat_of_a_call_whose_outcome_is_unknown(perdure):
    pay, ledger = call("shell", command="echo paid >> ledger; [ -e quick ] || sleep 60"), perdure.folder / "ledger"
    perdure.model(pay, pay, "Paid.")
    process = perdure.start("run", "Pay", "-s", "s", "--yes")
    until(lambda: ledger.exists() and ledger.read_text())
    process.kill()
    process.wait()
    (perdure.folder / "quick").touch()
    paused = perdure("resume", "s", "--yes", "--json", status=3)
    [repeat] = json_lines(paused)[-1]["data"]["pending"]
    assert "may do the same thing twice" in paused.stderr
    assert "? shell echo paid" in perdure("show", "s").stdout
    perdure("approve", "s", "--all", status=2)
    assert ledger.read_text() == "paid\n"
    perdure("approve", "s", repeat["id"])
    perdure("resume", "s")
    assert ledger.read_text() == "paid\npaid\n"


def test_a_sub_agents_calls_are_shown_and_approved_under_its_name(perdure):
    (perdure.folder / "shop.py").write_text(f"{SHOP}\nboss = Agent('openai-chat:own', tools=[agent.as_tool()])")
    perdure.model(call("shop", task="Refund A17"), call("refund", order="A17"), "Refunded.", "It is done.")
    assert "refund of shop needs approval" in perdure("run", "Go", "-s", "s", "-a", "shop:boss", status=3).stderr
    done = perdure("resume", "s", "--yes")
    assert done.stdout == "It is done.\n" and "● shop › refund A17" in done.stderr


def test_stop_reaches_a_run_in_another_process(perdure):
    server = perdure.model(Reply("Once upon", hold=threading.Event()))
    process = perdure.start("run", "A story", "-s", "s")
    until(lambda: server.requests)
    assert "Interrupt it" in perdure("delete", "s", status=1).stderr
    assert perdure("stop", "s").stderr == "Stopped.\n"
    perdure.finish(process, 130)
    assert perdure("show", "s").stdout.startswith("› A story\n\nOnce upon\n\nStopped.\n\ninterrupted · ")


def test_fork_export_import_and_delete(perdure):
    server = perdure.model("One.", "Two.", "Other.")
    perdure("run", "First", "-s", "s", "--model", "openai-chat:chosen")
    perdure("run", "Second", "-s", "s")
    assert perdure("fork", "s", "--turn", "1", "--id", "f").stdout == "f\n"
    perdure("run", "Instead", "-s", "f")
    assert [message["content"] for message in server.requests[2]["messages"][1:]] == ["First", "One.", "Instead"]
    assert {request["model"] for request in server.requests} == {"chosen"}
    assert perdure("import", "-", "--id", "copy", input=perdure("export", "s").stdout).stdout == "copy\n"
    assert perdure("import", "--store", "new.db", input=perdure("export", "f").stdout).stdout == "f\n"
    assert "Other." in perdure("show", "f", "--store", f"sqlite:///{perdure.folder}/new.db").stdout
    perdure("delete", "s", "mistyped", status=1)
    perdure("delete", "s", "f")
    header, row = perdure("sessions").stdout.splitlines()
    assert (header.split()[:2], row.split()[:2], row.split()[-1]) == (
        ["SESSION", "STATUS"],
        ["copy", "finished"],
        "First",
    )


def test_what_an_imported_session_names_is_not_run_until_the_user_names_it(perdure, tmp_path):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "Refunded.")
    perdure("run", "Refund", "-s", "s", "--agent", "shop:agent", status=3)
    perdure("export", "s", "--output", tmp_path / "s.jsonl")
    (imported := perdure.folder / "imported").unlink()
    other = ["--store", "sqlite:///other.db"]
    perdure("import", tmp_path / "s.jsonl", *other)
    perdure("approve", "s", *other)
    assert "--agent shop:agent" in perdure("resume", "s", *other, status=2).stderr
    assert not imported.exists()
    perdure("resume", "s", "--agent", "shop:agent", *other)
    assert (perdure.folder / "refunded").read_text() == "A17"


def test_only_its_own_user_can_resume_a_session_of_a_shared_store_with_no_options(perdure, tmp_path):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "Refunded.")
    perdure.environment["PERDURE_STORE"] = f"sqlite:///{tmp_path}/shared.db"
    perdure("run", "Refund", "-s", "s", "--agent", "shop:agent", status=3)
    (imported := perdure.folder / "imported").unlink()
    perdure("resume", "s", "--yes", env=perdure.environment | {"XDG_DATA_HOME": str(tmp_path / "other")}, status=2)
    assert not imported.exists()
    perdure("resume", "s", "--yes", cwd=tmp_path)
    assert (perdure.folder / "refunded").exists()


def test_the_secrets_of_a_base_url_are_neither_stored_nor_printed(perdure):
    server = perdure.model(WRITE)
    del perdure.environment["OPENAI_API_KEY"]
    url = server.url.replace("://", "://ada:hunter2@") + "?key=hunter3"
    paused = perdure("run", "Write", "--base-url", url, status=3)
    stored = b"".join(file.read_bytes() for file in Path(perdure.environment["XDG_DATA_HOME"]).rglob("*.db"))
    assert server.url.encode() in stored
    assert b"hunter" not in stored and "hunter" not in paused.stderr
    assert "--base-url URL" in paused.stderr


DESK = """
from perdure import Agent, Deny, Hooks, handoff, tool

def screen(ctx, text):
    return Deny("no secrets") if "SECRET" in text else None

bye = tool(lambda: "Goodbye.", name="bye", ends_run=True)
billing = Agent("openai-chat:own", name="billing", tools=[bye], hooks=Hooks(on_input=screen))
agent = Agent("openai-chat:own", name="triage", tools=[handoff(billing)])
"""


def test_a_handoff_a_denied_input_and_a_tools_answer_are_shown(perdure):
    (perdure.folder / "desk.py").write_text(DESK)
    perdure.model(call("transfer_to_billing"), call("bye"))
    done = perdure("run", "Go", "-s", "s", "-a", "desk:agent")
    assert done.stdout == "Goodbye.\n" and "triage handed the conversation to billing." in done.stderr
    denial = "The guard screen denied the input: no secrets"
    assert denial in perdure("run", "SECRET", "-s", "s", status=1).stderr
    shown = perdure("show", "s").stdout
    assert shown.count("handed the conversation") == shown.count(denial) == 1
