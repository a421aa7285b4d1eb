import asyncio
import socket
import subprocess
import sys
import tracemalloc

import pytest

from perdure.context import AgentContext
from perdure.types.errors import ConfigError
from perdure.workspace import LocalBackend, SandboxBackend, ShellTool
from tests.workspace.conftest import fill, sandbox
from tests.workspace.processes import eventually, long_sleep, running


def start(backend, command, ctx=None):
    shell = ShellTool(backend)
    return asyncio.create_task(shell.run(ctx or AgentContext("run"), shell.validate({"command": command}).value))


def test_output_and_exit_status(root, call):
    assert call("shell", command="pwd; echo oops >&2; exit 3") == f"{root}\noops\n[exit status 3]"
    assert call("shell", command=r"printf 'caf\xe9\0'") == "café\ufffd\n[exit status 0]"
    assert call("shell", command="yes | head -1") == "y\n[exit status 0]"
    assert call("shell", command="kill -9 $$").endswith("[exit status 137]")
    assert call("shell", command="--version").endswith("command not found\n[exit status 127]")


async def test_output_streams_while_the_command_runs(root, backend):
    ctx = AgentContext("run")
    ctx.idempotency_key = "call-1"
    events = ctx.subscribe("tool_output")
    work = start(backend, r"printf 'first\xc3'; until [ -e go ]; do sleep 0.02; done; printf '\xa9'", ctx)
    first = (await events.recv()).data
    assert (first.call_id, first.text, work.done()) == ("call-1", "first", False)
    (root / "go").touch()
    assert (await work).content == "firsté\n[exit status 0]"
    assert (await events.recv()).data.text == "é"


def test_stdin_is_empty_and_a_background_process_does_not_hold_the_call(call):
    seconds = long_sleep()
    assert (
        call("shell", command=f"cat; sleep {seconds} & setsid sleep {seconds} & echo done") == "done\n[exit status 0]"
    )
    assert not running(seconds)


def test_a_timeout_keeps_the_output_so_far(call):
    seconds = long_sleep()
    said = call("shell", command=f"echo started; sleep {seconds}", timeout=1.5)
    assert said.startswith("TimeoutError: started\n[timed out after 1.5 s")
    assert not running(seconds)


def test_endless_output_is_stopped_in_bounded_memory(call, monkeypatch):
    monkeypatch.setattr("perdure.workspace.shell.MAX_OUTPUT_BYTES", 100 << 20)
    tracemalloc.start()
    try:
        said = call("shell", command="echo first; yes")
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()
    assert said.startswith("ToolError: first\ny\n")
    assert " bytes left out]" in said
    assert said.endswith("of output]")


@pytest.mark.parametrize("how", ["cancel", "signal"])
async def test_a_stop_sends_term_then_kill_and_reaps(root, backend, how):
    seconds, ctx = long_sleep(), AgentContext("run")
    stubborn = f"(trap '' TERM; exec setsid sleep {seconds}) &"
    work = start(backend, f"trap 'touch got-term; exit' TERM; {stubborn} sleep {seconds} && touch finished", ctx)
    await eventually(lambda: len(running(seconds, "sleep")) == 2)
    family = running(seconds)
    work.cancel() if how == "cancel" else ctx.trigger_interrupt()
    await asyncio.wait([work])
    await eventually(lambda: not any((root / f"/proc/{pid}").exists() for pid in family))  # not even as zombies
    assert [file.name for file in root.iterdir()] == ["got-term"]


async def test_reaping_does_not_depend_on_anyone_waiting(backend):
    seconds = long_sleep()
    work = start(backend, f"trap '' TERM; sleep {seconds}")
    await eventually(lambda: running(seconds, "sleep"))
    while not work.done():
        work.cancel()
        await asyncio.sleep(0)
    await eventually(lambda: not running(seconds))


async def test_nothing_outlives_a_killed_parent(root, backend):
    seconds = long_sleep()
    script = f"from perdure.workspace import *; ShellTool({backend!r}).execute(command=input())"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, text=True) as parent:
        try:
            print(f"trap '' TERM; (setsid sleep {seconds} &); sleep {seconds}", file=parent.stdin, flush=True)
            await eventually(lambda: len(running(seconds, "sleep")) == 2)
        finally:
            parent.kill()
    await eventually(lambda: not running(seconds))


def test_keys_do_not_reach_a_command(call, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY", "HF_TOKEN", "PERDURE_STORE", "MY_KEY"):
        monkeypatch.setenv(name, "dummy-secret")
    monkeypatch.setenv("LC_PAPER", "C")
    said = call("shell", command="env | grep -e dummy-secret -e LC_PAPER")
    assert said == "LC_PAPER=C\n[exit status 0]"


@pytest.mark.parametrize("make", [LocalBackend, sandbox])
def test_a_variable_can_be_given_on_purpose(root, make):
    assert ShellTool(make(root, env={"MY_TOKEN": "t"})).execute(command="echo $MY_TOKEN").content.startswith("t\n")


def test_the_sandbox_writes_only_the_workspace_and_sees_no_home(root, monkeypatch):
    home, shared = root.parent / "home", root.parent / "shared"
    fill(root.parent, {"home/private.txt": "private", "shared/a.txt": "shared"})
    monkeypatch.setenv("HOME", str(home))
    shell = ShellTool(sandbox(root, readable=[shared]))

    def works(command):
        return shell.execute(command=command).content.endswith("[exit status 0]")

    assert works(f"touch made && grep shared {shared}/a.txt && python -c 'import pytest'")
    assert not works(f"cat {home}/private.txt || cat ~/private.txt")
    assert not works(f"touch {shared}/b.txt || test -w /usr || test -w / || test -w {sys.prefix}/lib")
    works("touch ../beside")
    assert sorted(file.name for file in root.parent.rglob("*") if file.is_file()) == ["a.txt", "made", "private.txt"]


@pytest.mark.parametrize("network", [False, True])
def test_the_sandbox_has_a_network_only_when_asked(root, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        said = ShellTool(sandbox(root, network=network)).execute(
            command=f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        )
    assert (said.content == "[exit status 0]") == network


def test_a_sandbox_that_is_unavailable_refuses(root, monkeypatch):
    monkeypatch.setenv("PATH", str(root))
    with pytest.raises(ConfigError, match="apt install bubblewrap"):
        SandboxBackend(root)
    fill(root, {"bwrap": "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1"})
    (root / "bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match="cannot start: bwrap: No permissions"):
        SandboxBackend(root)
