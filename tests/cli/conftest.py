import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.cli.terminal import Terminal

PERDURE = [sys.executable, "-P", "-m", "perdure"]  # -P, since the installed command has no current folder on its path


class Shell:
    """A user's shell, in an empty workspace."""

    def __init__(self, folder, environment, serve, cleanup):
        self.folder, self.environment, self._serve, self._cleanup = folder, environment, serve, cleanup

    def model(self, *script, **options):
        """Start a scripted server, and make it the model of the commands that follow."""
        server = self._serve(*script, **options)
        self.environment |= server.environment | {"PERDURE_MODEL": "openai-chat:test-model"}
        return server

    def start(self, *words, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "env": self.environment, "encoding": "utf-8"} | pipes | options
        process = self._cleanup.enter_context(subprocess.Popen([*PERDURE, *map(str, words)], **options))
        self._cleanup.callback(process.kill)
        return process

    def __call__(self, *words, status=0, input=None, **options):
        process = self.start(*words, **options, **({} if input is None else {"stdin": subprocess.PIPE}))
        return self.finish(process, status, input)

    def finish(self, process, status=0, input=None):
        out, err = process.communicate(input, timeout=90)
        assert process.returncode == status, err
        assert "Traceback" not in str(err)
        return subprocess.CompletedProcess(process.args, status, out, err)

    def terminal(self, *words, **environment):
        terminal = Terminal([*PERDURE, *words], self.folder, self.environment | {"TERM": "xterm"} | environment)
        self._cleanup.callback(terminal.close)
        return terminal


@pytest.fixture
def perdure(tmp_path, tmp_path_factory, serve, private_data_folder):
    (folder := tmp_path / "workspace").mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "PERDURE_DEBUG")}
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):  # compiling would be most of each command's time
        environment["PYTHONPYCACHEPREFIX"] = str(tmp_path_factory.getbasetemp() / "bytecode")
    environment["HF_HUB_OFFLINE"] = "1"
    with ExitStack() as cleanup:
        yield Shell(folder, environment, serve, cleanup)
