"""`perdure run`, as a script sees it."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from tests.cli.conftest import PERDURE
from tests.cli.terminal import until
from tests.support.chat_server import Failure, Reply, call
from tests.support.needs import ROOT, program

ESCAPES = "\x1b]0;title\x07 \x1b[2J \x9b31m \u202e"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)


def is_harmless(text):
    return not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\u202e]", text)


def test_the_answer_alone_is_on_stdout_and_a_failed_attempt_is_not(perdure):
    (perdure.folder / "notes.txt").write_text("The code is 4471.")
    perdure.model(["Let me look.", call("read_file", path="notes.txt")], Reply("It is 99", cut=True), "It is 4471.")
    done = perdure("run", "What is the code?")
    assert done.stdout == "It is 4471.\n"
    assert "Let me look.\n\n● read_file notes.txt\n  │ The code is 4471.\n" in done.stderr
    assert "Starting the reply again" in done.stderr
    assert re.fullmatch(r"[\d,]+ tokens · [\d.]+ s · session \w+", done.stderr.splitlines()[-1])


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_no_escape_from_a_model_a_tool_or_a_file_is_printed(perdure, flags):
    (perdure.folder / "a.txt").write_text(f"a file with some words in it, and then {ESCAPES}")
    calls = [call("read_file", path="a.txt"), call("grep", pattern=ESCAPES), call(f"tool{ESCAPES}")]
    perdure.model([ESCAPES, *calls], f"answer {ESCAPES}")
    done = perdure("run", ESCAPES, "--session", "s", *flags)
    later = [perdure(*words) for words in ([("export", "s")] if flags else [("show", "s"), ("sessions",)])]
    for printed in (done, *later):
        assert "title" in printed.stdout
        assert is_harmless(printed.stdout + printed.stderr)


def test_json_is_one_event_a_line_with_results_in_their_api_rendering(perdure):
    (perdure.folder / "a.txt").touch()
    perdure.model(call("list_directory", path="."), "One file.")
    lines = [json.loads(line) for line in perdure("run", "Look", "--json", "--session", "s").stdout.splitlines()]
    assert {line["session_id"] for line in lines} == {"s"}
    [result] = [line["data"]["output"] for line in lines if line["event_type"] == "tool_finished"]
    assert result == {"type": "file_list", "items": [{"name": "a.txt", "path": "a.txt", "type": "file"}]}
    assert "".join(line["data"]["text"] for line in lines if line["event_type"] == "text_delta") == "One file."
    assert (lines[-1]["event_type"], lines[-1]["data"]["status"]) == ("result", "finished")


def test_the_guide_files_and_piped_input_reach_the_model_however_they_were_saved(perdure):
    (perdure.folder / "AGENTS.md").write_bytes("Use tabs.\r\nBe brief.\r\n".encode("utf-16"))
    (perdure.folder / "menu.txt").write_bytes("a café\r\n".encode("latin-1"))
    (perdure.folder / "cat.png").write_bytes(PNG)
    server = perdure.model("Seen.")
    perdure("run", "Look", "--file", "menu.txt", "--file", "cat.png", input="a log line\n")
    system, user = server.requests[0]["messages"]
    assert system["content"].endswith("Use tabs.\nBe brief.")
    text = "\n".join(part.get("text", "") for part in user["content"])
    assert re.search(r'Look.*"menu.txt">\na café\n</file>.*"stdin">\na log line\n</file>', text, re.DOTALL)
    [image] = [part["image_url"]["url"] for part in user["content"] if part["type"] == "image_url"]
    assert image == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def test_piped_input_may_be_the_task_and_a_session_remembers(perdure):
    server = perdure.model("Hello, Ada.", "Ada.")
    perdure("run", input="I am Ada")
    perdure("run", "Who am I?", "--continue")
    said = [message["content"] for message in server.requests[1]["messages"][1:]]
    assert said == ["I am Ada", "Hello, Ada.", "Who am I?"]


def test_a_stdin_that_never_closes_does_not_hang(perdure):
    perdure.model("Here.")
    reading, writing = os.pipe()
    done = perdure("run", "Hello", stdin=reading)
    os.close(reading), os.close(writing)
    assert done.stdout == "Here.\n"
    assert "going on without it" in done.stderr


def test_closed_standard_streams_harm_nothing(perdure):
    perdure.model("Here.")
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *PERDURE, "run", "Hello", "--session", "s"]
    assert subprocess.run(command, cwd=perdure.folder, env=perdure.environment).returncode == 0
    assert "Here." in perdure("show", "s").stdout


def test_a_reader_that_goes_away_stops_the_run_quietly(perdure):
    perdure.model(Reply("word " * 10_000, delay=0.01))
    process = perdure.start("run", "Talk", "--json")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == 130
    assert "Error" not in process.stderr.read()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_an_answer_that_cannot_be_written_is_a_failure(perdure):
    perdure.model("Here.")
    with open("/dev/full", "w") as full:
        assert "No space left" in perdure("run", "Hello", stdout=full, status=1).stderr


def test_ctrl_c_interrupts_and_the_printed_command_goes_on(perdure):
    server = perdure.model(Reply("Once upon", hold=threading.Event()), "The end.")
    process = perdure.start("run", "A story", "--store", "sqlite:///own.db")
    until(lambda: server.requests)
    process.send_signal(signal.SIGINT)
    stopped = perdure.finish(process, 130)
    assert stopped.stdout == ""
    assert perdure(*re.search("Go on with: perdure (.*)", stopped.stderr)[1].split()).stdout == "The end.\n"


def test_a_failure_is_one_line_and_can_be_tried_again(perdure):
    perdure.model(Failure(401, "Wrong key"), "Here.")
    [line] = perdure("run", "Hello", "--session", "s", status=1).stderr.splitlines()
    assert "Wrong key" in line and line.endswith("perdure resume s")
    assert perdure("resume", "s").stdout == "Here.\n"


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["run"], 2, "There is no task"),
        (["run", "x", "--colour"], 2, "perdure run --help"),
        (["run", "x", "--model", "gpt"], 2, "PROVIDER:NAME"),
        (["run", "x", "--workspace", "nowhere"], 2, "is not a folder"),
        (["run", "x", "--file", "nothing.txt"], 2, "Cannot attach nothing.txt"),
        (["run", "x", "--store", ""], 2, "--store is empty"),
        (["run", "x", "--agent", "shop:agent"], 2, "no module 'shop'"),
        (["run", "x", "--agent", "broken:agent"], 2, "(broken.py, line 1): ZeroDivisionError"),
        (["run", "x", "--agent", "broken:agent", "--sandbox"], 2, "only the built-in agent"),
        (["resume", "nothing"], 1, "no session 'nothing'"),
        (["resume", "s", "--store", "typo.db"], 1, "no store at typo.db"),
        (["show", "s", "--store", "sqlite:///typo.db"], 1, "no store at typo.db"),
        (["sessions", "--store", "typo.db"], 0, "no store at typo.db"),
        (["answer", "s", "-5"], 2, "then --, and then the value"),
        (["run", "x", "--store", "agents"], 2, "not a store URL"),
        (["import", "broken.py"], 1, "line 1"),
    ],
)
def test_a_mistake_gives_one_line(perdure, words, status, expected):
    (perdure.folder / "broken.py").write_text("1 / 0")
    perdure.model()
    done = perdure(*words, status=status)
    [line] = done.stderr.splitlines()
    assert expected in line and done.stdout == ""
    assert not list(perdure.folder.glob("*.db*"))


def test_a_key_in_the_environment_does_not_pick_a_model(perdure, tmp_path):
    server = perdure.model("Paid for.")
    del perdure.environment["PERDURE_MODEL"]
    perdure.environment |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    process = perdure.start("run", "Hello")
    _, complaint = process.communicate()
    assert process.returncode != 0 and not server.requests  # the local model is not at hand here
    assert re.search("SmolLM2|local", complaint)


def test_an_own_agent_keeps_its_renderings_and_its_prints_stay_off_stdout(perdure):
    (perdure.folder / "shop.py").write_text("""
import os, sys
from pydantic import BaseModel
from perdure import Agent
from perdure.outputs import ToolOutputModel
print("importing")

class Order(ToolOutputModel):
    def handle_console(self): return "Order A17 has shipped"
    def handle_api(self): return {"order": "A17"}

class Resolution(BaseModel):
    refund: bool
    note: str

def lookup():
    "Find the order."
    print("looking \\x1b[2J")
    os.system("echo from a child")
    sys.stdout.buffer.write(b"as bytes")
    return Order()

agent = Agent("openai-chat:own", tools=[lookup], output=Resolution)
""")
    answer = {"refund": True, "note": f"{ESCAPES} \x7f é 🙂"}
    server = perdure.model(
        lambda body: (
            call(body["tools"][-1]["function"]["name"], **answer) if len(body["messages"]) > 2 else call("lookup")
        )
    )
    done = perdure(
        "run", "Where is it?", "--agent", "shop:agent", env=perdure.environment | {"PYTHONIOENCODING": "ascii"}
    )
    assert json.loads(done.stdout) == answer and is_harmless(done.stdout)
    assert "from a child" in done.stderr and "as bytes" in done.stderr
    assert "Order A17 has shipped" in done.stderr and "looking \\x1b[2J" in done.stderr
    assert server.requests[0]["model"] == "own"  # not PERDURE_MODEL
    perdure("run", "Where is it?", "--agent", "shop.py:agent", "--model", "openai-chat:other")
    assert server.requests[-1]["model"] == "other"


def test_the_sandbox_needs_no_approval_and_confines_the_shell(perdure, tmp_path):
    program("bwrap")
    perdure.model(call("shell", command=f"touch inside; touch {tmp_path}/outside"), "Done.")
    perdure("run", "Try", "--sandbox")
    assert (perdure.folder / "inside").exists() and not (tmp_path / "outside").exists()


def test_one_perdure_offers_an_agent_that_another_uses_over_mcp(perdure):
    pytest.importorskip("mcp")
    (perdure.folder / "poet.py").write_text(
        "import perdure\nprint('hi')\nagent = perdure.Agent('openai-chat:m', name='poet')"
    )
    server = perdure.model(call("poet", task="A line, please"), "Roses are red.", "The poet has spoken.")
    entry = {"command": PERDURE[0], "args": [*PERDURE[1:], "mcp", "--agent", "poet:agent"], "env": perdure.environment}
    entry["env"] = {name: value for name, value in entry["env"].items() if name.startswith(("OPENAI", "XDG", "PYTHON"))}
    (perdure.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"poet": entry}}))
    assert perdure("run", "Ask the poet", "--mcp", "mcp.json").stdout == "The poet has spoken.\n"
    assert "Roses are red." in server.requests[2]["messages"][-1]["content"]


def test_help_imports_nothing_heavy(perdure):
    command = [sys.executable, "-X", "importtime", *PERDURE[1:], "--help"]
    done = subprocess.run(command, env=perdure.environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"rich", "prompt_toolkit", "aiohttp", "pydantic", "genai_prices", "sqlite3", "fastapi", "mcp"}


def test_the_manual_names_every_command_and_option():
    from typer.main import get_command

    from perdure.cli.app import app

    manual = (ROOT / "docs/command-line.md").read_text("utf-8")
    for name, command in get_command(app).commands.items():
        assert f"perdure {name}" in manual
        if name not in ("serve", "worker"):  # each has a page of its own
            assert not [flag for one in command.params for flag in one.opts if flag[:2] == "--" and flag not in manual]
