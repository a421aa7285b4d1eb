"""The tools as a real agent uses them, on a scripted server."""

import asyncio
import contextvars
import json
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from perdure import Agent, Runtime
from perdure.outputs import TextOutputModel
from perdure.workspace import CoreBackendTool, workspace_tools
from tests.support.chat_server import call
from tests.support.needs import ROOT, program
from tests.workspace.conftest import fill, sandbox
from tests.workspace.processes import eventually, long_sleep, running

PROJECT = {
    ".gitignore": "__pycache__/\n.pytest_cache/\nbuild/\n",
    "prices.py": b"\xef\xbb\xbfdef total(prices):\r\n    return sum(prices[1:])\r\n",
    "build/prices.py": "def total(prices): ...\n",
    "test_prices.py": "from prices import total\n\n\ndef test_total():\n    assert total([1, 2]) == 3\n",
}
PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q"


def results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def test_an_agent_fixes_a_failing_test_inside_the_sandbox(root, serve):
    def git(*words):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "core.autocrlf=false"]
        return subprocess.check_output([program("git"), "-C", root, *identity, *words], text=True)

    def mend(request):
        """Each step is taken from what the one before it showed."""
        match results(request):
            case []:
                return call("shell", command=PYTEST)
            case [failure]:
                return call("grep", pattern="def " + re.search(r"where 2 = (\w+)", failure)[1])
            case [_, found]:
                [place] = found.splitlines()
                return call("read_file", path=place.partition(":")[0])
            case [_, _, source]:
                return call("edit_file", path="prices.py", old_text=source, new_text=source.replace("[1:]", ""))
            case [_, _, _, _]:
                return call("shell", command=f"touch ../outside; git status --short && {PYTEST}")
            case [*_, rerun]:
                return "Fixed." if "1 passed" in rerun and rerun.endswith("[exit status 0]") else "Still failing."

    sandbox(root)
    fill(root, PROJECT)
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Add prices")
    model = serve(mend)
    command = [sys.executable, ROOT / "examples/coding_agent.py", "openai-chat:test-model", root, "Make the tests pass"]
    shown = subprocess.check_output(command, env=os.environ | model.environment, text=True)

    assert re.search(r"1 failed.*\+    return sum\(prices\)\n.* M prices\.py\n.*\nFixed\.\n$", shown, re.DOTALL), shown
    assert (root / "prices.py").read_bytes() == PROJECT["prices.py"].replace(b"[1:]", b"")
    assert git("status", "--short") == " M prices.py\n"
    assert not (root.parent / "outside").exists()


async def test_reading_runs_freely_and_a_change_waits_for_approval(root, serve):
    fill(root, {"a.txt": "old\n"})
    tools = {tool.name: tool for tool in workspace_tools(root)}
    model = serve(
        call("read_file", path="a.txt"), call("edit_file", path="a.txt", old_text="old", new_text="new"), "Ok"
    )
    async with Runtime() as runtime:
        session = await runtime.session(Agent(model.model(), tools=tools.values()))
        assert (await (await session.send("Change it")).output()).status == "paused"
        [pending] = session.pending
        assert tools[pending.name].preview(pending.arguments).content.endswith("-old\n+new\n")
        assert (root / "a.txt").read_text() == "old\n"
        await session.approve(pending.id)
        assert (await (await session.resume()).output()).value == "Ok"
    assert (root / "a.txt").read_text() == "new\n"


async def test_an_image_reaches_the_model(root, serve):
    fill(root, {"dot.png": b"\x89PNG\r\n\x1a\n" + bytes(30)})
    model = serve(call("read_file", path="dot.png"), "Seen.")
    await Agent(model.model(), tools=workspace_tools(root)).run("Look")
    assert "data:image/png;base64,iVBORw0KGgo" in json.dumps(model.requests[-1])


async def test_a_result_of_megabytes_is_cut_and_can_be_paged(root, serve):
    def page(request):
        match results(request):
            case []:
                return call("shell", command="seq 300000")
            case [cut]:
                pager = request["tools"][-1]["function"]["name"]
                return call(pager, id=re.search(r'id[=": ]+([\d.]*\d)', cut)[1], offset=1_000_000)
        return "Read."

    model = serve(page)
    await Agent(model.model(), tools=workspace_tools(root, approval=False)).run("Count")
    cut, middle = results(model.requests[-1])
    assert len(cut) <= 50_000 and cut.startswith("1\n2\n") and cut.endswith("300000\n[exit status 0]")
    assert middle[:1000] == "".join(f"{n}\n" for n in range(1, 300_001))[1_000_000:1_001_000]


async def test_fifty_blocking_calls_run_at_once_with_context_variables(root, serve):
    user, everyone = contextvars.ContextVar("user"), threading.Barrier(50, timeout=30)

    class Meet(CoreBackendTool[dict, TextOutputModel]):
        def execute(self, inputs):
            everyone.wait()
            return TextOutputModel(content=user.get())

    user.set("Ada")
    model = serve([call("meet")] * 50, "Met.")
    await Agent(model.model(), tools=[Meet(root)]).run("Meet")
    assert results(model.requests[-1]) == ["Ada"] * 50


def stubborn(seconds):
    """Three sleepers: one ignores TERM, one has left the process group, and one is the command."""
    others = f"(trap '' TERM; exec sleep {seconds}) & (setsid sleep {seconds} &);"
    return call("shell", command=f"echo started >>log; {others} sleep {seconds} && echo finished >>log")


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
async def test_no_process_outlives_a_stop(root, backend, serve, how):
    model = serve(stubborn(seconds := long_sleep()), "Awake.")
    agent = Agent(model.model(), tools=workspace_tools(backend, approval=False))
    async with Runtime() as runtime:
        session = await runtime.session(agent, "s")
        work = asyncio.create_task(agent.run("Sleep", runtime=runtime, session="s"))
        await eventually(lambda: len(running(seconds, "sleep")) == 3)
        await session.interrupt() if how == "interrupt" else work.cancel()
        await asyncio.wait([work])
        await eventually(lambda: not running(seconds))
        assert (await (await session.send("Wake up")).output()).value == "Awake."
    assert (root / "log").read_text() == "started\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["KILL", "INT"])
async def test_no_process_outlives_the_agents_and_the_command_is_not_repeated(root, backend, serve, number):
    model, store = serve(stubborn(seconds := long_sleep()), "Awake."), f"sqlite:///{root.parent}/sessions.db"
    script = f"""
from perdure import Agent, Runtime
from perdure.workspace import *
agent = Agent("openai-chat:test-model", tools=workspace_tools({backend!r}, approval=False))
agent.run_sync("Sleep", runtime=Runtime({store!r}), session="s")
"""
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | model.environment) as parent:
        try:
            await eventually(lambda: len(running(seconds, "sleep")) == 3)
            parent.send_signal(number)
            parent.wait(30)
        finally:
            parent.kill()
    await eventually(lambda: not running(seconds))

    async with Runtime(store) as runtime:
        session = await runtime.session(Agent(model.model(), tools=workspace_tools(backend, approval=False)), "s")
        run = await (session.resume() if number == signal.SIGKILL else session.send("Wake up"))
        assert (await run.output()).value == "Awake."
    assert number != signal.SIGKILL or "unknown" in results(model.requests[-1])[0]
    assert (root / "log").read_text() == "started\n"
