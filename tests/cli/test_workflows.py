"""Workflows on the command line, and whose run a command may carry on."""

import json
import sys

import pytest

from tests.cli.terminal import CTRL_D
from tests.cli.test_control import SHOP, json_lines
from tests.mcp.test_elicitation import ASKING_PEER
from tests.support.chat_server import call

CLAIMS = """
import asyncio
from pydantic import BaseModel
from perdure import Agent, Flow, background, workflow

class Card(BaseModel):
    last4: str

def refund(order: str, card: str) -> str:
    with open("refunds", "a") as file:
        file.write(f"{order} {card}\\n")
    return "sent"

@workflow
async def claim(flow: Flow, order: str) -> dict:
    "Settle a claim."
    card = await flow.ask("Which card?", Card)
    await flow.call(refund, order, card.last4)
    return {"receipt": await flow.receive("paid", str)}

@workflow
async def survey(flow: Flow) -> list:
    return await asyncio.gather(flow.ask("Postcode?"), flow.ask("Happy?", bool))

@workflow
async def race(flow: Flow) -> str:
    asking, called_off = asyncio.create_task(flow.ask("Go ahead?")), asyncio.create_task(flow.receive("off"))
    await asyncio.wait([asking, called_off], return_when=asyncio.FIRST_COMPLETED)
    return "called off" if called_off.done() else "answered"

@workflow
async def nap(flow: Flow, seconds: float) -> None:
    await flow.sleep(seconds)

@workflow
async def whoami(flow: Flow) -> str:
    await flow.receive("go")
    return flow.deps

def deps(session_id, metadata):
    return f"deps of {session_id}"

desk = Agent("openai-chat:own", name="desk", tools=[claim])
busy = desk.replace(tools=[background(survey)])
"""


@pytest.fixture(autouse=True)
def claims(perdure):
    (perdure.folder / "claims.py").write_text(CLAIMS)


def test_a_workflow_is_started_answered_signalled_and_shown(perdure):
    paused = perdure("run", '{"order": "A17"}', "-a", "claims:claim", "-s", "s", status=3)
    assert 'takes {"last4": string}' in paused.stderr and "perdure answer s VALUE --wait wait_" in paused.stderr
    [question] = json_lines(perdure("waits", "--json"))
    assert (question["session_id"], question["name"]) == ("s", "Which card?")
    assert "still open" in perdure("answer", "s", "4242", status=2).stderr
    perdure("answer", "s", '{"last4": "4242"}', "--by", "ann")
    assert "perdure signal s paid VALUE" in perdure("resume", "s", status=4).stderr
    assert json_lines(perdure("resume", "s", "--json", status=4))[-1]["data"]["waits"][0]["name"] == "paid"
    shown = perdure("show", "s").stdout
    assert "● ask Which card?  answered by ann" in shown and '● refund A17 card="4242"' in shown
    assert "◷ claim waits for the signal paid" in shown
    perdure("signal", "s", "paid", "007", "--key", "k")
    assert json.loads(perdure("resume", "s").stdout) == {"receipt": "007"}
    assert (perdure.folder / "refunds").read_text() == "A17 4242\n"


def test_answers_are_read_as_their_questions_types(perdure):
    perdure("run", "-a", "claims:survey", "-s", "s", status=3)
    assert "Several questions" in perdure("answer", "s", "yes", status=2).stderr
    postcode, _ = json_lines(perdure("waits", "s", "--json"))
    perdure("answer", "s", "1234", "--wait", postcode["id"])
    perdure("answer", "s", "Yes")
    assert json.loads(perdure("resume", "s").stdout) == ["1234", True]


def test_arguments_that_do_not_fit_leave_nothing_behind(perdure):
    assert "arguments (order)" in perdure("run", "Refund A17", "-a", "claims:claim", status=2).stderr
    assert "is a workflow" in perdure("run", "-a", "claims:survey", "-m", "openai:m", status=2).stderr
    assert "There is no task" in perdure("run", "-a", "claims:desk", status=2).stderr
    assert json_lines(perdure("sessions", "--json")) == []


def test_a_new_run_waits_behind_a_timer_and_a_stopped_workflow_is_not_started_again(perdure):
    assert "nap sleeps until" in perdure("run", '{"seconds": 3600}', "-a", "claims:nap", "-s", "s", status=4).stderr
    perdure("stop", "s")
    assert "cannot go on" in perdure("resume", "s", status=130).stderr
    perdure("run", '{"seconds": 3600}', "-s", "s", status=4)
    assert "waits behind" in perdure("run", '{"seconds": 0}', "-s", "s", status=4).stderr


def test_deps_are_remembered_and_must_be_given_where_they_are_not(perdure, tmp_path):
    perdure("run", "-a", "claims:whoami", "--deps", "claims:deps", "-s", "s", status=4)
    perdure("signal", "s", "go")
    perdure("import", "--id", "copy", input=perdure("export", "s").stdout)
    assert perdure("resume", "s", cwd=tmp_path).stdout == "deps of s\n"
    assert "--deps" in perdure("resume", "copy", "-a", "claims:whoami", status=2).stderr
    assert perdure("resume", "copy", "--deps", "claims:deps").stdout == "deps of copy\n"


def test_only_resume_with_an_agent_takes_a_run_over(perdure):
    (perdure.folder / "shop.py").write_text(f"{SHOP}\nother = agent.replace(name='other')")
    perdure.model(call("refund", order="A17"), "Refunded.")
    perdure("run", "Refund", "-s", "s", "-a", "shop:agent", status=3)
    for command in ("run", "chat"):
        refused = perdure(command, "Hello", "-s", "s", "-a", "shop:other", "--yes", status=2)
        assert "unfinished run of 'shop'" in refused.stderr
    perdure("approve", "s")
    assert "'shop'" in perdure("run", "Hello", "-s", "s", "-a", "shop:other", "--yes", status=1).stderr
    assert not (perdure.folder / "refunded").exists()
    assert "other takes over the run of shop" in perdure("resume", "s", "-a", "shop:other", status=3).stderr
    assert perdure("resume", "s", "--yes").stdout == "Refunded.\n"


def test_chat_asks_the_question_of_a_workflow_that_the_agent_calls(perdure):
    perdure.model(call("claim", order="A17"), "All settled.")
    chat = perdure.terminal("chat", "Refund A17", "-a", "claims:desk", "-s", "s")
    chat.see('Answer with {"last4": string}')
    chat.enter("the blue one")
    chat.see("still open")
    chat.see("Answer:")
    chat.enter('{"last4": "4242"}')
    chat.see("/resume goes on once")
    chat.press(CTRL_D)
    assert chat.exit_status() == 4
    perdure("signal", "s", "paid", "r-1")
    perdure.terminal("chat", "-s", "s", "/resume").see("All settled.")


def test_a_signal_that_wins_a_race_ends_the_question_at_the_terminal(perdure):
    running = perdure.terminal("run", "-a", "claims:race", "-s", "s")
    running.see("Answer:")
    perdure("signal", "s", "off")
    running.see("called off")
    assert running.exit_status() == 0


def test_a_question_is_asked_while_an_mcp_server_keeps_its_call_open(perdure, tmp_path):
    till = {"command": sys.executable, "args": [ASKING_PEER, str(tmp_path)]}
    (perdure.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"till": till}}))

    def script(body):
        [name] = [one["function"]["name"] for one in body["tools"] if one["function"]["name"].endswith("pay")]
        return "It is paid." if body["messages"][-1]["role"] == "tool" else call(name, order="A17")

    perdure.model(script)
    running = perdure.terminal("run", "Pay", "--mcp", "mcp.json")
    running.see("Answer:")
    running.enter('{"last4": "4242"}')
    running.see("It is paid.")
    assert (running.exit_status(), (tmp_path / "effects").read_text()) == (0, "paid A17\n")


def test_a_workflow_in_the_background_is_answered_after_its_run_has_finished(perdure):
    perdure.model(call("survey"), "I have asked.", "Thank you.")
    assert "perdure answer s" in perdure("run", "Ask me", "-a", "claims:busy", "-s", "s").stderr
    for wait, answer in zip(json_lines(perdure("waits", "s", "--json")), ("1234", "no"), strict=True):
        perdure("answer", "s", answer, "--wait", wait["id"])
    assert perdure("resume", "s").stdout.endswith("Thank you.\n")


NESTED = """
from perdure import Flow, workflow

def pay() -> None:
    print("Paid", file=open("bank.txt", "a"))

@workflow
async def inner(flow: Flow) -> str:
    await flow.call(pay)
    return await flow.ask("Why?")

@workflow
async def outer(flow: Flow) -> str:
    return await flow.run(inner, {})
"""


def test_a_nested_session_is_named_and_leads_back_to_the_outermost(perdure):
    (perdure.folder / "nested.py").write_text(NESTED)
    assert perdure("run", "--agent", "nested:outer", "--session", "s", status=3).stderr.count("perdure answer") == 1
    part = perdure("show", "s").stdout.partition("Within it: inner, paused, as session ")[2].split()[0]
    assert "perdure resume s\n" in perdure("show", part).stderr
    assert "is a part of 's'" in perdure("resume", part, status=1).stderr
    assert "could repeat a call" in perdure("delete", part, status=1).stderr
    perdure("answer", "s", "Broken")
    assert perdure("resume", "s").stdout == "Broken\n"
    assert (perdure.folder / "bank.txt").read_text() == "Paid\n"
    assert part not in perdure("show", "s").stdout
    assert part in perdure("show", "s", "--full").stdout
    perdure("delete", part)


FAILING = """
import os
from perdure import Agent, Deny, Flow, Hooks, workflow
from perdure.testing import ScriptedModel

def pay() -> None:
    os._exit(9)

@workflow
async def payout(flow: Flow) -> None:
    await flow.call(pay)

guarded = Agent(ScriptedModel(), hooks=Hooks(on_input=lambda ctx, text: Deny("No.")))
"""


def test_a_failure_that_resuming_cannot_mend_says_what_can(perdure):
    (perdure.folder / "failing.py").write_text(FAILING)
    denied = perdure("run", "Hello", "--agent", "failing:guarded", "--session", "g", status=1)
    for told in (denied.stderr, perdure("show", "g").stderr):
        assert "perdure run --session g TASK" in told and "resume" not in told

    perdure("run", "--agent", "failing:payout", "--session", "s", status=9)
    call_id = perdure("resume", "s", status=1).stderr.partition("perdure settle s ")[2].split()[0]
    assert f"perdure settle s {call_id}" in perdure("show", "s").stderr
    perdure("settle", "s", call_id, "--happened")
    assert perdure("show", "s").stderr == "To try again: perdure resume s\n"
    perdure("resume", "s")
