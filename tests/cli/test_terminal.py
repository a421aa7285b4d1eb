"""`chat` and `run` in a real pseudo-terminal."""

import re
import threading

from tests.cli.terminal import ALT_ENTER, CTRL_C, CTRL_D, ESC, TAB, UP, until
from tests.support.chat_server import Failure, Reply, call


def said(request):
    return [message["content"] for message in request["messages"] if message["role"] == "user"]


def test_chat_through_a_steer_an_approval_a_stop_and_a_resume(perdure):
    (notes := perdure.folder / "notes.txt").write_text("colour = red\n")
    steered = threading.Event()
    server = perdure.model(
        Reply("Reading it.", [call("read_file", path="notes.txt")], hold=steered),
        call("edit_file", path="notes.txt", old_text="red", new_text="blue"),
        Reply("It is blue now, and", hold=threading.Event()),
        "That was **all**.",
    )
    chat = perdure.terminal("chat")
    chat.see("openai-chat:test-model · context")
    chat.enter("Change the colour")
    chat.see("Reading it.")
    chat.enter("Make it blue")
    chat.see("↳ Make it blue")
    steered.set()

    chat.see("Allow?")
    assert said(server.requests[1]) == ["Change the colour", "Make it blue"]
    assert "│ -colour = red\n  │ +colour = blue" in chat.text and notes.read_text() == "colour = red\n"
    chat.enter("y")
    chat.see("It is blue now, and")
    assert notes.read_text() == "colour = blue\n"

    chat.press(ESC)
    chat.see("Stopped.")
    until(lambda: server.abandoned)
    chat.press(CTRL_D)
    assert chat.exit_status() == 0
    assert "Go on with: perdure chat --session" in chat.text

    chat = perdure.terminal("chat", "--continue")
    chat.see("It is blue now, and")
    chat.enter("/resume")
    chat.see("That was all.")
    assert "It is blue now, and" in [message["content"] for message in server.requests[3]["messages"]]


def test_chat_commands_history_and_several_lines(perdure):
    (perdure.folder / "notes.txt").write_text("attached")
    server = perdure.model(lambda body: f"Answer {len(server.requests)}. " + "More words. " * 40)
    chat = perdure.terminal("chat", "First", "--session", "s")
    chat.see("Answer 1.")
    chat.wait_until_idle()
    chat.enter("/help")
    chat.see("Stop the run, and keep the session")
    chat.enter("/model nonsense")
    chat.see("names no provider")
    chat.enter(f"/mo{TAB}openai-chat:gpt-4o")
    chat.see("openai-chat:gpt-4o · context")
    chat.enter(f"/file no{TAB}")
    chat.see("goes with the next message")
    chat.enter(f"one\\\rtwo{ALT_ENTER}three")
    chat.see("Answer 2.")
    chat.wait_until_idle()
    assert server.requests[1]["model"] == "gpt-4o"
    assert said(server.requests[1])[-1] == 'one\ntwo\nthree\n\n<file name="notes.txt">\nattached\n</file>'
    chat.enter(UP)
    chat.see("Answer 3.")
    chat.wait_until_idle()
    assert said(server.requests[2])[-1] == "one\ntwo\nthree"
    chat.enter("/fork 1")
    chat.see("The original is kept: perdure chat --session s")
    for number in (4, 5, 6, 7):
        chat.enter("Again")
        chat.see(f"Answer {number}.")
        chat.wait_until_idle()
    assert said(server.requests[3]) == ["First", "Again"]
    chat.enter("/compact")
    chat.see("Compacted the conversation")
    chat.wait_until_idle()
    chat.press(CTRL_C)
    chat.see("Ctrl-C again")
    chat.press(CTRL_C)
    assert chat.exit_status() == 130


def test_a_question_can_be_refused_left_for_later_or_answered_from_elsewhere(perdure):
    touch = [call("shell", command=f"touch {name}") for name in "abcd"]
    server = perdure.model(*touch, "Done.", Failure(400, "Unwell"))
    chat = perdure.terminal("chat", "Go", "--session", "s")
    chat.see("Allow?")
    chat.enter("Use b instead")
    chat.wait(lambda shown: "touch b" in shown and "Allow?" in shown)
    assert "Use b instead" in server.requests[1]["messages"][-1]["content"]
    chat.press(CTRL_D)
    assert chat.exit_status() == 3

    chat = perdure.terminal("chat", "--session", "s")
    chat.see("Allow?")
    perdure("approve", "s")
    chat.wait(lambda shown: "touch c" in shown and "Allow?" in shown)
    chat.enter("a")
    chat.see("Done.")
    assert sorted(file.name for file in perdure.folder.iterdir()) == ["b", "c", "d"]
    chat.wait_until_idle()
    chat.enter("More")
    chat.see("Unwell")
    chat.enter("/exit")
    assert chat.exit_status() == 0


def test_ctrl_c_at_a_question_runs_nothing(perdure):
    perdure.model(call("shell", command="touch a"))
    run = perdure.terminal("run", "Go")
    run.see("Allow?")
    run.press(CTRL_C)
    assert run.exit_status() == 130
    assert run.text.count("needs approval") == 1 and "○ shell touch a" in run.text
    assert not (perdure.folder / "a").exists()


def test_a_chat_in_which_nothing_is_said_leaves_no_session(perdure):
    perdure.model()
    chat = perdure.terminal("chat", NO_COLOR="1")
    chat.see("context")
    chat.press(CTRL_D)
    assert chat.exit_status() == 0
    assert not re.search(rb"\x1b\[[\d;]*(3[0-8]|9[0-7])[;m]", chat.raw)
    assert perdure("sessions").stdout == ""


def test_a_piped_chat_takes_a_message_a_line(perdure):
    perdure.model("One.", "Two.")
    assert perdure("chat", input="First\r\n\nSecond").stdout == "One.\nTwo.\n"


def test_run_asks_at_a_terminal_and_draws_markdown_without_obeying_it(perdure):
    answer = "# Done\n\nSee `List<int>` and <b>[this](http://127.0.0.1/x)</b>. \x1b]0;owned\x07\n\n- one\n- two"
    ready = threading.Event()
    command = "printf '\\033]0;owned\\007'; touch a"
    server = perdure.model(Reply(calls=[call("shell", command=command)], hold=ready), answer)
    run = perdure.terminal("run", "Go")
    until(lambda: server.requests)
    run.enter("n")  # typed before the question, so it is no answer to it
    run.wait(lambda _: b"n\r\n" in run.raw)
    ready.set()
    run.see("Allow?")
    run.enter("y")
    assert run.exit_status() == 0
    assert (perdure.folder / "a").exists()
    assert (
        "Done\n\nSee List<int> and <b>this (http://127.0.0.1/x)</b>. \\x1b]0;owned\\x07\n\n • one\n • two" in run.text
    )
    assert b"\x1b]" not in run.raw


def test_run_under_no_color_streams_plain_text_and_ctrl_c_stops_it(perdure):
    perdure.model(Reply("Once **upon** a", hold=threading.Event()))
    run = perdure.terminal("run", "A story", NO_COLOR="1")
    run.see("Once **upon** a")
    run.press(CTRL_C)
    assert run.exit_status() == 130
    assert "Go on with: perdure resume" in run.text and b"\x1b" not in run.raw
