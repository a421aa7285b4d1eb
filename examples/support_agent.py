"""A support agent whose large refunds wait for a manager, who may answer days later.

    python examples/support_agent.py ask ticket-1 "My teapot, order A17, came broken. Please refund it."
    python examples/support_agent.py review

Name a capable model in PERDURE_MODEL, such as anthropic:claude-sonnet-5-5.
"""

import asyncio
import getpass
import os
import sys
from dataclasses import dataclass

from pydantic import BaseModel

from perdure import Agent, AgentContext, Run, Runtime, ToolError, tool


class Order(BaseModel):
    item: str
    cents: int


@dataclass
class Shop:
    orders: dict[str, Order]

    async def refund(self, order: str, cents: int, reference: str) -> None:
        print(f"[payments] refunded {cents} cents for {order}, reference {reference}")


@tool(repeatable=True)
def lookup(ctx: AgentContext[Shop], order: str) -> Order:
    """Find an order by its number."""
    if order not in ctx.deps.orders:
        raise ToolError(f"There is no order {order}. Ask the customer to check the number.")
    return ctx.deps.orders[order]


@tool(approval=lambda cents: cents > 2_000)
async def refund(ctx: AgentContext[Shop], order: str, cents: int) -> str:
    """Refund all or part of an order."""
    await ctx.deps.refund(order, cents, reference=ctx.idempotency_key)
    return "Refunded."


agent = Agent(
    os.environ.get("PERDURE_MODEL", "local:"),
    name="support",
    instructions="You answer a tea shop's customers. Look an order up before you refund it.",
    tools=[lookup, refund],
)
shop = Shop({"A17": Order(item="teapot", cents=4_500), "B02": Order(item="sencha", cents=900)})


async def show(run: Run) -> None:
    output = await run.output()
    print("A manager will look at this." if output.status == "paused" else output.to_text())


async def review(runtime: Runtime) -> None:
    async for info in runtime.sessions(agent=agent.name, status="paused"):
        session = await runtime.session(agent, info.id)
        for call in session.pending:
            answer = input(f"{info.id}: {call.name} {call.arguments}. Type yes, or a reason to refuse: ")
            if answer == "yes":
                await session.approve(call.id, by=getpass.getuser())
            else:
                await session.deny(call.id, answer, by=getpass.getuser())
        await show(await session.resume())


async def main() -> None:
    async with Runtime("sqlite:///support.db", deps=lambda session_id, metadata: shop) as runtime:
        match sys.argv[1:]:
            case ["ask", ticket, message]:
                await show(await (await runtime.session(agent, ticket)).send(message))
            case ["review"]:
                await review(runtime)
            case _:
                print(__doc__)


if __name__ == "__main__":
    asyncio.run(main())
