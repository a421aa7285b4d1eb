"""Child processes that end with their call, a stop, or this process."""

import os
import selectors
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

PYTHON = (sys.executable, "-I", "-S")  # nothing in the workspace or the environment can change what it runs
_SUPERVISOR = str(Path(__file__).with_name("standalone") / "supervisor.py")
_TICK_SECONDS = 0.02


def supervised(command: Sequence[str], *, launcher: bool = False) -> list[str]:
    """The command line that runs a command under a supervisor, which ends it when this process ends."""
    return [*PYTHON, _SUPERVISOR, str(os.getpid()), "launcher" if launcher else "command", *command]


def run_process(
    command: Sequence[str],
    *,
    folder: Path,
    env: Mapping[str, str],
    receive: Callable[[bytes], None],
    should_stop: Callable[[], bool],
    launcher: bool = False,
) -> int | None:
    """Run a command with empty input, and return its exit status, or None if it was stopped."""
    process = subprocess.Popen(
        supervised(command, launcher=launcher),
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # no terminal to read from, and out of reach of a signal to this process's group
    )
    assert process.stdout
    stopped = False
    give_up = float("inf")
    with process, selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        try:
            while time.monotonic() < give_up:
                if process.poll() is not None:  # what still holds the pipe is beyond the supervisor's reach
                    give_up = min(give_up, time.monotonic() + 0.2)
                elif not stopped and should_stop():
                    stopped = True
                    process.terminate()
                if selector.select(_TICK_SECONDS):
                    if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                        break
                    receive(data)
        except BaseException:
            process.terminate()
            raise
    return None if stopped else process.returncode
