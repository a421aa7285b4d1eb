"""A worker is killed while its workflow waits for the bank. Another finishes the claim, and repeats nothing.

    python examples/claim_survives_a_kill.py

It needs no key: the model is a script, and what happens outside is lines in a file.
"""

import asyncio
import subprocess
import sys
import tempfile
from contextlib import chdir
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from perdure import Agent, Flow, Runtime, workflow
from perdure.testing import ScriptedModel

STORE, EFFECTS = "sqlite:///claims.db", Path("effects.txt")


class Verdict(BaseModel):
    cents: int


def note(effect: str) -> None:
    with EFFECTS.open("a") as file:
        print(effect, file=file)


def assess(_request) -> Verdict:
    note("asked the model")
    return Verdict(cents=4500)


def refund(order: str, cents: int) -> None:
    note(f"refunded {cents} cents for {order}")


assessor = Agent(ScriptedModel(assess), name="assessor", output=Verdict)


@workflow
async def claim(flow: Flow, order: str) -> str:
    verdict = await flow.run(assessor, f"Assess the claim for {order}.")
    await flow.call(refund, order, verdict.cents)
    receipt = await flow.receive("paid", str, timeout=timedelta(days=3))
    return f"Settled {order}, receipt {receipt}."


async def work_until_killed() -> None:
    async with Runtime(STORE) as runtime, runtime.worker(claim):
        await asyncio.Event().wait()


async def main(this_file: Path) -> None:
    async with Runtime(STORE) as runtime:
        run = await runtime.start(claim, {"order": "A17"}, session="claim-A17")
        first = subprocess.Popen([sys.executable, this_file, "--worker"])
        try:
            status = (await run.output()).status
        finally:
            first.kill()  # SIGKILL
        print(f"First worker:  killed (status {first.wait()}) while the claim was {status}.")

        await (await runtime.open("claim-A17")).signal("paid", "r-81")  # no worker is alive to hear it
        async with runtime.worker(claim):
            print(f"Second worker: {await run.result()}")
    print(f"In all:        {', '.join(EFFECTS.read_text().splitlines())}.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        asyncio.run(work_until_killed())
    else:
        this_file = Path(__file__).resolve()
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            asyncio.run(main(this_file))
