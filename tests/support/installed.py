"""Checks a plain installation of perdure in the environment that is named. scripts/check-install calls it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.chat_server import ChatServer, call
from tests.support.needs import ROOT


def files_of(package):
    files = (file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(package) for file in files}


def check(environment):
    (site,) = environment.glob("lib/*/site-packages")
    packages = len(list(site.glob("*.dist-info")))
    assert packages < 35, f"the base install has {packages} packages"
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
    print(f"{environment.name}: {packages} packages, and an agent runs")


if __name__ == "__main__":
    check(Path(sys.argv[1]))
