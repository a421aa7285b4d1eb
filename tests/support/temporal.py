"""A throwaway Temporal development server on a free loopback port."""

import atexit
import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.needs import ROOT, missing
from tests.support.postgres import free_port, tethered


def program():
    found = shutil.which("temporal", path=ROOT / ".venv-tools/temporal/bin") or shutil.which("temporal")
    return found or missing("Temporal is not installed; run scripts/install-services")


class TemporalServer:
    def __init__(self, remembers=False):
        """With `remembers`, its workflows are still there after `stop` and `start`."""
        self._command = [program(), "server", "start-dev", "--headless", "--ip=127.0.0.1", "--namespace=other"]
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="perdure-temporal-"))
        self._command.append(f"--port={self.port}")
        if remembers:
            self._command += [f"--db-filename={self.folder}/temporal.db", "--sqlite-pragma=synchronous=off"]
        self.start()

    def start(self):
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(tethered(self._command), stdout=log, stderr=log, cwd=self.folder)
        while self.process.poll() is None:
            with socket.socket() as probe:  # it prints its address once its namespaces are ready
                if f":{self.port}" in (self.folder / "log").read_text() and not probe.connect_ex(
                    ("127.0.0.1", self.port)
                ):
                    return
            time.sleep(0.05)
        raise RuntimeError(f"Temporal did not start:\n{(self.folder / 'log').read_text()}")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@functools.cache
def shared_server():
    """One for all the tests of this process. Each store has task queues of its own in it."""
    server, pid = TemporalServer(), os.getpid()
    atexit.register(lambda: os.getpid() == pid and server.close())
    return server
