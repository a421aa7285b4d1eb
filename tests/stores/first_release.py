"""A program for the first release to run: `python first_release.py URL`. It leaves work in every state, and lives on.

It prints "ready" from inside a call. After a line of input the call returns, and it prints what becomes of each write.
"""

import asyncio
import sys
from contextlib import suppress

from perdure import Agent, RunError, Runtime, tool
from perdure.ports.model import ModelReply
from perdure.testing import ScriptedModel, call
from perdure.types.messages import Message, StopReason, Usage

is_paying, may_finish = asyncio.Event(), asyncio.Event()


@tool(approval=True)
def refund(order: str) -> str:
    return f"refunded {order}"


async def pay() -> str:
    is_paying.set()
    await may_finish.wait()
    return "paid"


def double(number: int) -> int:
    return 2 * number


def says(text, tokens):
    return ModelReply(Message.assistant(text), StopReason.STOP, Usage(tokens, 1, cost=0.25))


def clerk(*replies, helper_says=()):
    helper = Agent(ScriptedModel(*helper_says), name="helper").as_tool(description="Helps.")
    return Agent(ScriptedModel(*replies), name="clerk", tools=[refund, pay, helper])


async def main(url):
    runtime = Runtime(url)

    async def send(session_id, agent):
        session = await runtime.session(agent, session_id, metadata={"tenant": "a"})
        return session, await session.send("Go")

    done, run = await send("done", clerk(call("helper", task="Hi"), says("Done", 10), helper_says=[says("Hi", 100)]))
    await run.output()
    await done.call(double, {"number": 2}, key="step")
    await done.fork(id="fork")
    with suppress(RunError):
        await (await send("failed", clerk(ValueError("no luck"))))[1].output()
    paused, run = await send("paused", clerk(call("refund", order="A17")))
    await run.output()
    await runtime.session(clerk(), "wide", metadata={f"key{n}": n for n in range(1_100)})
    crashed, paying = await send("crashed", clerk(call("pay")))
    await is_paying.wait()
    queued = await crashed.send("Next")
    print("ready", queued.id, flush=True)

    await asyncio.to_thread(sys.stdin.readline)
    may_finish.set()
    for write in (
        paying.output,
        lambda: runtime.session(clerk(), "late"),
        lambda: done.set_metadata({}),
        lambda: done.steer("More"),
        lambda: paused.approve(paused.pending[0].id),
        lambda: runtime.delete("done"),
    ):
        try:
            print("written:", await write(), flush=True)
        except Exception as error:
            print(type(error).__name__, error, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
