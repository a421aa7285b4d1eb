"""The child process that runs mistral.rs, as its parent sees it.

Only ending a process stops mistral.rs while it quantises, loads or reads a prompt, each of which may take minutes, and
nothing else makes it give back the memory of earlier prompts.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from perdure.models.local.job import POLL_SECONDS, Job
from perdure.types.errors import ModelError

_GRACE_SECONDS = 1  # to stop between two tokens, and so keep the model loaded


class Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("child.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "RUST_LOG": "off"},
        )
        self._commands, self._results = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._received: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="perdure-local-results", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._commands.close()

    def run(self, job: Job, failure: str, command: str, **arguments: Any) -> Generator[Any, None, None]:
        """Yield the results of one of the child's commands. `failure` begins the message of any error."""
        kind = "item"
        self._send([command, arguments])
        try:
            while kind == "item":
                job.check()
                try:
                    kind, value = self._received.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                if kind == "item":
                    yield value
                elif kind == "error":
                    raise ModelError(f"{failure}: {value}")
        finally:
            if kind == "item":
                self._stop()

    def _stop(self) -> None:
        self._send(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        try:
            while self._received.get(timeout=max(0, deadline - time.monotonic()))[0] == "item":
                pass
        except queue.Empty:
            self.close()

    def _send(self, command: object) -> None:
        with suppress(OSError, ValueError):  # it has ended, as `_listen` reports
            self._commands.write(f"{json.dumps(command)}\n".encode())
            self._commands.flush()

    def _listen(self) -> None:
        with self._results:
            for line in self._results:
                with suppress(ValueError):  # cut short by the child's end
                    self._received.put(json.loads(line))
        self._received.put(["error", f"its process ended with status {self._process.wait()}. Is memory short?"])
