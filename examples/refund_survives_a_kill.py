"""A process is killed between making a refund and recording it. The next one finishes the job, with no second refund.

    python examples/refund_survives_a_kill.py

It needs no key: the model is a script, and the bank is a file.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from perdure import Agent, AgentContext, Runtime, tool
from perdure.testing import ScriptedModel, call


class Bank:
    def __init__(self, folder: Path, is_fatal: bool = False) -> None:
        self.file = folder / "bank.txt"
        self.is_fatal = is_fatal

    def refund(self, order: str, reference: str) -> None:
        with self.file.open("a") as file:
            print(order, reference, file=file)
        if self.is_fatal:  # the worst moment: the money has gone, and the journal does not know
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    def references(self) -> list[str]:
        return [line.split()[-1] for line in self.file.read_text().splitlines()] if self.file.exists() else []


def ask_the_bank(ctx: AgentContext[Bank], order: str) -> str | None:
    """Without this, the model would be told "outcome unknown", and a second refund would wait for a person."""
    return f"The bank confirms the refund of {order}." if ctx.idempotency_key in ctx.deps.references() else None


@tool(reconcile=ask_the_bank)
def refund(ctx: AgentContext[Bank], order: str) -> str:
    """Refund an order."""
    ctx.deps.refund(order, reference=ctx.idempotency_key)
    return f"Refunded {order}."


def reply(request):
    results = request.messages[-1].tool_results
    return results[0].content if results else call("refund", order="A17")


agent = Agent(ScriptedModel(reply, reply), name="support", tools=[refund])


async def handle_ticket(folder: Path, bank: Bank) -> str:
    """Both processes run this. The key makes the second one carry on the first one's run."""
    async with Runtime(f"sqlite:///{folder / 'agents.db'}") as runtime:
        output = await agent.run("Refund order A17", deps=bank, runtime=runtime, session="ticket-42", key="message-1")
        return output.value


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        bank = Bank(Path(name))
        first = subprocess.run([sys.executable, __file__, "--first-process", name])
        print(f"First process:  killed (status {first.returncode}). Refunds at the bank: {len(bank.references())}")
        answer = asyncio.run(handle_ticket(Path(name), bank))
        print(f"Second process: {answer} Refunds at the bank: {len(bank.references())}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--first-process", name]:
            asyncio.run(handle_ticket(Path(name), Bank(Path(name), is_fatal=True)))
        case _:
            main()
