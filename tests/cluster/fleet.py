"""Real `perdure worker` processes."""

import os
import subprocess
import sys
from contextlib import suppress

from perdure import Agent
from tests.stores.helpers import eventually
from tests.support.needs import ROOT

WORKER = [sys.executable, "-m", "perdure", "worker", "--agent=tests.cluster.shop:agent"]


class Fleet:
    def __init__(self, store, temporal, model_server, folder):
        self.folder = folder
        self.agent = Agent(model_server.model(), name="shop")  # a sender needs only its name
        self.workers = []
        self._command = [*WORKER, "--agent=tests.cluster.shop:order", "--deps=tests.cluster.shop:deps"]
        self._command += [f"--temporal={temporal}"] if temporal else []
        self._environment = os.environ | model_server.environment | {"SHOP_FOLDER": str(folder), "PERDURE_STORE": store}
        (folder / "effects").touch()

    async def add(self, *options, may_die=False):
        with open(log := self.folder / f"worker-{len(self.workers)}.log", "w") as file:
            worker = subprocess.Popen([*self._command, *options], stderr=file, cwd=ROOT, env=self._environment)
        worker.log = log
        self.workers.append(worker)
        await eventually(lambda: "Running" in log.read_text() or worker.poll() is not None, 90)
        assert may_die or worker.poll() is None, log.read_text()
        return worker

    @property
    def effects(self):
        """Each as its session, its step, and the process that had it."""
        lines = (self.folder / "effects").read_text().splitlines()
        return [(session, int(step), int(pid)) for session, step, pid in map(str.split, lines)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            with suppress(ProcessLookupError):
                worker.kill()
            worker.wait()


def results_in(body):
    return sum(message["role"] == "tool" for message in body["messages"])


async def outcomes(session):
    return [event.data.outcome async for event in session.events() if event.event_type == "tool_finished"]
