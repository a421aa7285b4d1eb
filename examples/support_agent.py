"""A support desk to start from: triage, billing, a guard, and a refund that waits for a manager in the background.

    python examples/support_agent.py ask ann "My teapot, order A17, came broken. Please refund it."
    python examples/support_agent.py ask ann "While I wait: when are you open?"
    python examples/support_agent.py review

Each command is a process of its own, and days may pass between them.
Name a capable model in PERDURE_MODEL, such as anthropic:claude-sonnet-5-5.
"""

import asyncio
import getpass
import os
import re
import sys
from dataclasses import dataclass
from datetime import timedelta

from pydantic import BaseModel, PositiveInt

from perdure import (
    Agent,
    AgentContext,
    Deny,
    Hooks,
    Limits,
    Runtime,
    Session,
    ToolError,
    background,
    events,
    handoff,
    tool,
)

MODEL = os.environ.get("PERDURE_MODEL", "local:")
NEEDS_A_MANAGER = 2_000  # cents


# Your own systems go here.


class Order(BaseModel):
    item: str
    cents: int


ORDERS = {"ann": {"A17": Order(item="teapot", cents=4_500)}, "bob": {"B02": Order(item="sencha", cents=900)}}


@dataclass
class Customer:
    """What tools may reach. It comes from the session's metadata, so nothing that a customer writes can change it."""

    orders: dict[str, Order]

    def order(self, number: str) -> Order:
        if number not in self.orders:
            raise ToolError(f"This customer has no order {number}. Ask them to check the number.")
        return self.orders[number]

    async def refund(self, order: str, cents: int, reference: str) -> None:
        # A real one refuses to pay out more than is left of the order, and takes each reference once.
        print(f"[payments] refunded {cents} cents for {order}, reference {reference}")


def customer_of(session_id: str, metadata: dict[str, str]) -> Customer:
    return Customer(ORDERS.get(metadata["customer"], {}))


# Tools and guards


@tool(repeatable=True)
def lookup(ctx: AgentContext[Customer], order: str) -> Order:
    """Find one of the customer's orders by its number."""
    return ctx.deps.order(order)


def needs_a_manager(ctx: AgentContext[Customer], order: str) -> bool:
    """By the order's price, so that a large refund cannot be split into small ones."""
    return ctx.deps.order(order).cents > NEEDS_A_MANAGER


@tool(approval=needs_a_manager, approval_timeout=timedelta(days=3))
async def refund(ctx: AgentContext[Customer], order: str, cents: PositiveInt) -> str:
    """Refund all or part of an order."""
    if cents > (paid := ctx.deps.order(order).cents):
        raise ToolError(f"The order cost only {paid} cents.")
    await ctx.deps.refund(order, cents, reference=ctx.idempotency_key)
    return f"Refunded {cents} cents."


def screen(ctx: AgentContext[Customer], text: str) -> Deny | None:
    if re.search(r"\b(?:\d[ -]?){13,19}\b", text):
        return Deny("please do not send card numbers. We never need them.")
    return None


# Agents. Customers write to triage, so its guard checks what they say even while billing has the conversation.

billing: Agent[str, Customer] = Agent(
    MODEL,
    name="billing",
    instructions=(
        "You handle a tea shop's orders and refunds. Look an order up before you refund it, and say that a refund is "
        "made only once its outcome has come. Transfer any other question to triage."
    ),
    tools=[lookup, background(refund), handoff(lambda: triage, description="For all but orders and refunds.")],
)
triage: Agent[str, Customer] = Agent(
    MODEL,
    name="triage",
    instructions="You answer a tea shop's customers. It is open from 9 to 17. Transfer orders and refunds to billing.",
    tools=[handoff(billing, description="For orders, payments and refunds.")],
    hooks=Hooks(on_input=screen),
    limits=Limits(max_turns=12),  # of the whole run, billing's part included
)


# The customer's side, and the manager's. A service would keep `runtime.worker(triage)` running beside them.


async def show_replies(session: Session[str, Customer], after: int, outcomes: set[str]) -> None:
    """Print what the agents say, until all of the `outcomes` that are still to come wait for a manager."""
    async for event in session.events(after, follow=True):
        match event.data:
            case events.ModelReplied(message) if message.text:
                print(f"{event.source}: {message.text}")
            case events.BackgroundStarted(call_id):
                outcomes.add(call_id)
            case events.BackgroundFinished(result):
                outcomes.discard(result.call_id)
            case events.RunEnded(error=error):
                if error:
                    print(error)
                if outcomes <= {call.id for call in session.pending}:
                    return


async def ask(runtime: Runtime, customer: str, message: str) -> None:
    session = await runtime.session(triage, f"chat-{customer}", metadata={"customer": customer})
    seen = session.info.entries
    await session.send(message)
    await show_replies(session, seen, set())


async def review(runtime: Runtime) -> None:
    async for info in runtime.sessions(agent=triage.name):
        session = await runtime.session(triage, info.id)
        for call in session.pending:
            seen = session.info.entries
            answer = input(f"{info.id}: {call.name} {call.arguments}. Type yes, or a reason to refuse: ")
            if answer == "yes":
                await session.approve(call.id, by=getpass.getuser())
            else:
                await session.deny(call.id, answer, by=getpass.getuser())
            await session.resume()
            await show_replies(session, seen, {call.id})


async def main() -> None:
    async with Runtime("sqlite:///support.db", deps=customer_of) as runtime:
        match sys.argv[1:]:
            case ["ask", customer, message]:
                await ask(runtime, customer, message)
            case ["review"]:
                await review(runtime)
            case _:
                print(__doc__)


if __name__ == "__main__":
    asyncio.run(main())
