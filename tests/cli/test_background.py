"""A background call from a shell, where each command is a process of its own."""

import json

from tests.support.chat_server import call

SHOP = """
import asyncio, os
from perdure import Agent, background, tool

async def refund(order: str) -> str:
    await asyncio.sleep(0.3)
    return f"Refunded {order}."

careful = Agent(os.environ["PERDURE_MODEL"], tools=[background(tool(refund, approval=True))])
quick = careful.replace(tools=[background(refund)])

async def stall() -> None:
    await asyncio.sleep(600)

slow = careful.replace(tools=[background(stall)])
"""


def test_a_run_stays_for_the_reply_that_its_background_call_wakes(perdure):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "It is under way.", "It is done.")
    assert perdure("run", "Refund A17", "--agent", "shop:quick").stdout == "It is under way.\nIt is done.\n"


def test_it_is_shown_approved_and_resumed(perdure):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "It is under way.", "It is done.")
    told = perdure("run", "Refund A17", "--agent", "shop:careful", "--session", "s").stderr
    assert "perdure approve s" in told and told.count("refund needs approval") == 1
    assert "In the background: refund, paused" in perdure("show", "s").stdout
    assert "perdure resume s" in perdure("approve", "s").stderr
    assert perdure("resume", "s").stdout == "It is done.\n"
    shown = perdure("show", "s").stdout
    assert "background › refund" in shown
    assert "Refunded A17." in shown


def test_a_decision_says_that_a_worker_takes_the_call_up(perdure):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "It is under way.", "It is done.")
    worker = perdure.start("worker", "--agent", "shop:careful")
    assert worker.stderr.readline().startswith("Running")
    perdure("run", "Refund A17", "--agent", "shop:careful", "--session", "s")
    assert "A worker carries the run on." in perdure("approve", "s").stderr


def test_the_last_line_of_json_has_the_call_that_has_come_to_wait(perdure):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "It is under way.")
    for command in (("run", "Refund A17", "--agent", "shop:careful", "--session", "s"), ("resume", "s")):
        result = json.loads(perdure(*command, "--json").stdout.splitlines()[-1])["data"]
        assert (result["status"], [one["name"] for one in result["pending"]]) == ("finished", ["refund"])


def test_at_a_terminal_a_run_asks_about_it(perdure):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "It is under way.", "It is done.")
    run = perdure.terminal("run", "Refund A17", "--agent", "shop:careful")
    run.see("Allow?")
    run.enter("y")
    run.see("It is done.")
    assert run.exit_status() == 0


def test_ctrl_c_cancels_it_and_is_no_success(perdure):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("stall"), "It is under way.")
    run = perdure.terminal("run", "Go", "--agent", "shop:slow", "--session", "s")
    run.see("Working in the background")
    run.press("\x03")
    assert run.exit_status() == 130
    assert "In the background" not in perdure("show", "s").stdout


def test_a_chat_goes_on_meanwhile_and_shows_each_reply_that_is_woken(perdure):
    (perdure.folder / "shop.py").write_text(SHOP)
    perdure.model(call("refund", order="A17"), "It is under way.", "We open at nine.", "It is done.", "Goodbye.")
    chat = perdure.terminal("chat", "Refund A17", "--agent", "shop:careful")
    chat.see("refund waits for you in the background")
    chat.enter("When do you open?")
    chat.see("We open at nine.")
    chat.wait_until_idle()
    chat.enter("/resume")
    chat.see("Allow?")
    chat.enter("y")
    chat.see("It is done.")
    chat.wait_until_idle()
    chat.enter("Thanks")
    chat.see("Goodbye.")
    chat.enter("/exit")
    assert chat.exit_status() == 0
    assert [chat.text.count(text) for text in ("It is done.", "Refunded A17.", "waits for you")] == [1, 1, 1]
