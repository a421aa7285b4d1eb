"""One agent and one pipeline that any process can make, and that leave their effects in a ledger."""

from typing import NamedTuple

from pydantic import BaseModel

from perdure import Agent, AgentContext, Runtime, tool
from perdure.models import OpenAIChat
from tests.guarantees.helpers import forever, said, until
from tests.guarantees.peers import die, report
from tests.guarantees.shop import Ledger
from tests.support.chat_server import call


class World(NamedTuple):
    """All that a process needs to make the same agent as the others."""

    store: str
    model_url: str
    ledger: Ledger

    def tool(self, then=None, **options):
        """`then` is what happens in this process just after the effect."""

        async def pay(ctx: AgentContext, amount: int, currency: str = "EUR") -> str:
            self.ledger.add("paid", amount, ctx.idempotency_key)
            if then == "die":
                die()
            if then == "hang":
                report("paying")
                await forever()
            if then == "linger":
                report("paying")
                await until(lambda: self.ledger.lines("go on"))
            return f"paid {amount}"

        return tool(pay, **options)

    def agent(self, then=None, settings=None, **options):
        model = OpenAIChat("model", base_url=self.model_url, api_key="dummy-key")
        return Agent(model, tools=[self.tool(then, **options)], **(settings or {}))

    @property
    def paid(self):
        return [amount for amount, _ in self.ledger.lines("paid")]

    @property
    def keys(self):
        return {key for _, key in self.ledger.lines("paid")}


def pays_once(body):
    return said(body, "tool")[-1] if said(body, "tool") else call("pay", amount=5)


async def run_to_the_end(world, then=None, options=None):
    async with Runtime(world.store) as runtime:
        output = await world.agent(then, **(options or {})).run("Pay", runtime=runtime, session="s", key="first")
        return output.status, output.to_text()


class Quote(BaseModel):
    amount: int


async def pipeline(world, then=None, **options):
    async with Runtime(world.store) as runtime:
        agent = world.agent(settings={"output": Quote})
        quote = (await agent.run("Quote", runtime=runtime, session="job", key="quote")).value
        session = await runtime.session(agent, "job")
        deposit = await session.call(world.tool(), {"amount": 1}, key="deposit")
        return quote, deposit, await session.call(world.tool(then, **options), {"amount": quote.amount}, key="rest")
