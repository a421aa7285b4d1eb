"""Checks a plain installation of perdure in the environment that is named. scripts/check-install calls it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.chat_server import ChatServer, call
from tests.support.needs import ROOT

MOST_PACKAGES = 40  # so that one more is a decision
FLOWS = """
import asyncio
from perdure import Flow, Runtime, Schedule, workflow

def double(number: int) -> int:
    return 2 * number

@workflow
async def doubling(flow: Flow) -> int:
    await flow.sleep(0.1)
    return await flow.call(double, await flow.ask("Which number?", int))

yearly = Schedule("0 0 1 1 *", doubling, timezone="Europe/Oslo")

async def main():
    async with Runtime("sqlite:///flows.db") as runtime:
        run = await runtime.start(doubling)
        session = await runtime.open(run.session_id)
        async with asyncio.timeout(60):
            while session.status != "paused":
                await asyncio.sleep(0.05)
                await session.refresh()
            await session.answer(session.waits[0].id, 21)
            print(await run.result())

if __name__ == "__main__":
    asyncio.run(main())
"""


def files_of(package):
    files = (file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(package) for file in files}


def check(environment):
    (site,) = environment.glob("lib/*/site-packages")
    packages = len(list(site.glob("*.dist-info")))
    assert packages <= MOST_PACKAGES, f"the base install has {packages} packages"
    absent = files_of(ROOT / "src/perdure") - files_of(site / "perdure")
    assert not absent, f"not installed: {absent}"

    with tempfile.TemporaryDirectory() as folder, ChatServer([call("read_file", path="note.txt"), "Noon."]) as server:
        Path(folder, "note.txt").write_text("We meet at noon.")

        def perdure(*arguments):
            variables = server.environment | {"PATH": os.defpath, "HOME": folder}
            command = [environment / "bin/perdure", *arguments]
            return subprocess.run(command, cwd=folder, env=variables, input="", capture_output=True, text=True)

        done = perdure("run", "When?", "--model", "openai-chat:any")
        assert (done.returncode, done.stdout) == (0, "Noon.\n"), done
        assert "We meet at noon." in server.requests[1]["messages"][-1]["content"]
        for arguments, extra in ((["run", "When?"], "local"), (["serve"], "server")):
            done = perdure(*arguments)
            assert done.returncode and f"perdure[{extra}]" in done.stderr and "Traceback" not in done.stderr, done
    check_worker(environment)
    print(f"{environment.name}: {packages} packages; an agent runs, and so does a workflow with a worker")


def check_worker(environment):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "flows.py").write_text(FLOWS)
        place = {"cwd": folder, "env": {"PATH": os.defpath, "HOME": folder}}
        command = [environment / "bin/perdure", "worker", "--store=flows.db", "--schedule=flows:yearly"]
        with subprocess.Popen(command, **place) as worker:
            try:
                done = subprocess.run([environment / "bin/python", "flows.py"], capture_output=True, text=True, **place)
            finally:
                worker.terminate()
        assert (done.stdout, worker.returncode) == ("42\n", 0), done


if __name__ == "__main__":
    check(Path(sys.argv[1]))
