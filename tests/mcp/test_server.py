"""`serve_stdio` in a process of its own, driven by the official client."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client

from perdure import Agent, Runtime
from perdure.mcp import MCPServer
from tests.support.chat_server import Failure, call
from tests.workspace.processes import eventually, long_sleep, running

SERVED = str(Path(__file__).with_name("served.py"))
each_protocol = pytest.mark.parametrize("mode", ["legacy", "auto"])


@pytest.fixture
def connect(tmp_path):
    @asynccontextmanager
    async def connect(model, *words, **options):
        command = StdioServerParameters(
            command=sys.executable, args=[SERVED, str(tmp_path), *words], env=model.environment
        )
        with open(tmp_path / "stderr", "w") as log:
            async with Client(stdio_client(command, errlog=log), **options) as client:
                yield client

    return connect


async def ask(client, task, **arguments):
    result = await client.call_tool("code_helper", {"task": task, **arguments})
    return ("error: " if result.is_error else "") + result.content[0].text


def said(request, role):
    return [message["content"] for message in request["messages"] if message["role"] == role]


async def last_entry(folder, name):
    async with Runtime(f"sqlite:///{folder}/sessions.db") as runtime:
        return [event.data async for event in (await runtime.open(f"mcp:code helper:{name}")).events()][-1]


@each_protocol
async def test_an_agent_is_one_tool(serve, connect, tmp_path, mode):
    model, progress = serve(call("noisy"), "Done, café.", "One.", "Two.", Failure(401, "Bad key"), "Well again."), []

    async def note(step, total, message):
        progress.append((step, message))

    async with connect(model, mode=mode) as client:
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.input_schema["required"]) == ("code_helper", ["task"])
        result = await client.call_tool(tool.name, {"task": "Make a noise"}, progress_callback=note)
        assert (result.content[0].text, result.is_error) == ("Done, café.", False)
        assert result.meta["perdure/session"].startswith("mcp:code helper:")
        assert progress == [(1, "Thinking"), (2, "Calling noisy"), (3, "Thinking")]

        assert [await ask(client, task, session="s") for task in ("First", "Second")] == ["One.", "Two."]
        assert said(model.requests[-1], "user") == ["First", "Second"]
        failed = await ask(client, "Third", session="s")
        assert failed.startswith("error: ") and "Bad key" in failed
        assert await ask(client, "Fourth", session="s") == "Well again."

        assert await ask(client, " ") == "error: task must be a string that says what to do."
        assert "no argument 'sesion'" in await ask(client, "Hi", sesion="s")
        assert (await ask(client, "Hi", session=[1])).startswith("error: session")
        with pytest.raises(MCPError, match="The only one is code_helper"):
            await client.call_tool("other", {})
    assert (tmp_path / "stderr").read_text() == "printed\nechoed\n"


async def test_a_typed_answer_is_structured_content(serve, connect):
    def answer(body):
        return '{"files": 3}' if "response_format" in body else call(body["tools"][-1]["function"]["name"], files=3)

    async with connect(serve(answer), "typed") as client:
        result = await client.call_tool("code_helper", {"task": "Count"})
    assert result.structured_content == json.loads(result.content[0].text) == {"files": 3}


@each_protocol
async def test_the_clients_user_is_asked(serve, connect, tmp_path, mode):
    writes = [call("write_file", path=name, content="new\n") for name in ("yes.txt", "no.txt")]
    model, questions = serve(writes, call("shell", command="echo yes >>count"), "Done."), []

    async def answer(context, params):
        questions.append(params.message)
        return types.ElicitResult(action="accept" if "yes" in params.message else "decline")

    async with connect(model, mode=mode, elicitation_callback=answer) as client:
        assert await ask(client, "Write") == "Done."
    assert ((tmp_path / "yes.txt").exists(), (tmp_path / "no.txt").exists()) == (True, False)
    assert (tmp_path / "count").read_text() == "yes\n"
    assert said(model.requests[-1], "user") == ["Write"]
    assert len(questions) == 3
    assert any("+++ yes.txt" in question and "+new" in question for question in questions)
    assert questions[-1] == "Allow code helper to call shell?\n\necho yes >>count"


async def test_a_call_with_no_preview_to_give_is_shown_by_its_arguments(serve, connect):
    model, questions = serve(call("edit_file", path="later.txt", old_text="a", new_text="unseen"), "No."), []

    async def decline(context, params):
        questions.append(params.message)
        return types.ElicitResult(action="decline")

    async with connect(model, elicitation_callback=decline) as client:
        await ask(client, "Edit")
    assert "does not exist" in questions[0] and '"new_text":"unseen"' in questions[0]


async def test_with_nobody_to_ask_a_call_is_denied(serve, connect, tmp_path):
    model = serve(call("shell", command="touch made"), "I may not.")
    async with connect(model) as client:
        assert await ask(client, "Touch") == "I may not."
    assert "has no way to ask" in said(model.requests[-1], "tool")[0]
    assert not (tmp_path / "made").exists()


async def test_a_question_left_unanswered_is_asked_again_after_a_restart(serve, connect, tmp_path):
    model = serve(call("shell", command="echo ran >>count"), "First done.", "Second done.")

    async def accept(context, params):
        return types.ElicitResult(action="accept")

    async with connect(model, elicitation_callback=accept) as client:
        arguments = {"task": "First", "session": "s"}
        assert (await client.session.call_tool("code_helper", arguments, allow_input_required=True)).input_requests
    assert not (tmp_path / "count").exists()
    async with connect(model, elicitation_callback=accept) as client:
        assert await ask(client, "Second", session="s") == "Second done."
    assert (tmp_path / "count").read_text() == "ran\n"


async def test_cancelling_a_call_stops_its_run_alone(serve, connect, tmp_path):
    seconds = long_sleep()
    model = serve(call("shell", command=f"sleep {seconds}"), "Still here.")
    async with connect(model, "yes") as client:
        first = asyncio.create_task(ask(client, "Sleep", session="s"))
        await eventually(lambda: running(seconds, "sleep"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ask(client, "Queued", session="s"), 0.5)
        assert await ask(client, "") and running(seconds, "sleep")
        first.cancel()
        await eventually(lambda: not running(seconds))
        assert await ask(client, "Awake?", session="s") == "Still here."
    assert said(model.requests[-1], "user") == ["Sleep", "Awake?"]


@pytest.mark.parametrize("how", ["closed input", "Ctrl-C"])
async def test_it_ends_with_its_runs(serve, tmp_path, how):
    seconds = long_sleep()
    model = serve(call("shell", command=f"sleep {seconds}"))
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    work = {"name": "code_helper", "arguments": {"task": "Sleep", "session": "s"}}
    command, pipes = [sys.executable, SERVED, tmp_path, "yes"], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | model.environment, text=True, **pipes) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        try:
            print("not JSON", file=server.stdin)
            send(id=1, method="initialize", params=hello)
            while json.loads(server.stdout.readline()).get("id") != 1:
                pass
            send(method="notifications/initialized")
            send(id=2, method="tools/call", params=work)
            await eventually(lambda: running(seconds, "sleep"))
            server.send_signal(signal.SIGINT) if how == "Ctrl-C" else server.stdin.close()
            assert server.wait(30) == (-signal.SIGINT if how == "Ctrl-C" else 0)
        finally:
            server.kill()
    await eventually(lambda: not running(seconds))
    assert (await last_entry(tmp_path, "s")).status == "interrupted"


async def test_one_agent_calls_another(serve, tmp_path):
    inner, outer = serve("From inside."), serve(call("code_helper", task="Speak"), "Heard.")
    async with MCPServer(sys.executable, SERVED, tmp_path, env=inner.environment) as server:
        assert (await Agent(outer.model(), tools=[server]).run("Ask it")).value == "Heard."
    assert said(outer.requests[-1], "tool") == ["From inside."]


@each_protocol
async def test_questions_are_passed_on_as_forms(serve, connect, mode):
    model = serve(call("survey"), call("pay", order="A17"), "Done.", call("survey"), "Well again.")
    forms = {"Sure?": {"answer": True}, "Count?": {"files": 3}, "Which?": {"answer": "[1, 2]"}}
    forms["Which card for A17?"] = {"last4": "4242"}

    async def answer(context, params):
        content = forms.pop(params.message, None)
        assert content is None or set(content) == set(params.requested_schema["required"])
        return types.ElicitResult(action="accept" if content else "decline", content=content)

    async with connect(model, "asking", mode=mode, elicitation_callback=answer) as client:
        assert await ask(client, "Ask", session="s") == "Done."
        surveyed, paid = said(model.requests[-1], "tool")
        assert (surveyed, "'4242'" in paid) == ("[True, Count(files=3), [1, 2]]", True)
        assert (await ask(client, "Again", session="s")).endswith("needs an answer to: Sure?\nThe user declined.")
        assert await ask(client, "Hello", session="s") == "Well again."


async def test_a_background_call_that_gets_no_answer_is_cancelled_alone(serve, connect, tmp_path):
    model = serve(call("remind"), call("survey"), "Both are under way.", "Hello.")
    async with connect(model, "background") as client, Runtime(f"sqlite:///{tmp_path}/sessions.db") as runtime:
        assert await ask(client, "Start", session="s") == "Both are under way."
        session = await runtime.open("mcp:code helper:s")
        async with asyncio.timeout(20):
            while any(task.status == "running" for task in session.background):
                await asyncio.sleep(0.05)
                await session.refresh()
        assert await ask(client, "Hello", session="s") == "Hello."
        await session.refresh()
        assert [task.name for task in session.background] == ["remind"]
