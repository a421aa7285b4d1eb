import asyncio

import pytest

from perdure import Agent, Message, Runtime, StopReason
from perdure.models import ModelReply, Usage
from perdure.testing import ScriptedModel, call
from tests.support.stores import any_store_url, store_url  # noqa: F401


def says(text="Done", tokens=10, cost=0.25):
    return ModelReply(Message.assistant(text), StopReason.STOP, Usage(tokens, 0, cost=cost))


def scripted(*replies, name="clerk", **more):
    return Agent(ScriptedModel(*replies), name=name, **more)


class Bank:
    """Its first payment never returns."""

    def __init__(self):
        self.attempts, self.is_paying = 0, asyncio.Event()

    async def pay(self, cents: int) -> str:
        self.attempts += 1
        if self.attempts == 1:
            self.is_paying.set()
            await asyncio.Event().wait()
        return "paid"


async def crash_in_payment(url, bank, work):
    """Leaves the store as if the process had died while `work(runtime)` was paying."""
    async with Runtime(url, grace=0) as runtime:
        working = asyncio.ensure_future(work(runtime))
        await asyncio.wait_for(bank.is_paying.wait(), 20)
    await asyncio.gather(working, return_exceptions=True)


async def leave_unknown(url, session="s", metadata=None):
    """A run that has finished, though the outcome of its payment is unknown."""
    bank = Bank()
    agent = scripted(call("pay", cents=5), says("Unsure"), tools=[bank.pay])
    await crash_in_payment(
        url, bank, lambda runtime: agent.run("Pay", runtime=runtime, session=session, metadata=metadata)
    )
    async with Runtime(url) as runtime:
        await (await (await runtime.session(agent, session)).resume()).output()
    return bank


@pytest.fixture
async def runtime(any_store_url):  # noqa: F811
    async with Runtime(any_store_url) as runtime:
        yield runtime
