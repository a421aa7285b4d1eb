"""A support agent inside a FastAPI application. Customers ask for refunds, and only managers approve them.

    export PERDURE_MODEL=anthropic:MODEL SHOP_KEYS="ann=KEY1 lee=KEY2" SHOP_MANAGERS=lee
    uvicorn fastapi_app:app --app-dir examples

Then open http://127.0.0.1:8000/agents/ and sign in with one of the keys.
"""

import os
import secrets

from fastapi import FastAPI, Request

from perdure import Agent, AgentContext, Runtime, tool
from perdure.outputs import TableOutputModel
from perdure.server import AgentServer, Caller

KEYS = dict(pair.split("=", 1) for pair in os.environ["SHOP_KEYS"].split())
MANAGERS = os.environ.get("SHOP_MANAGERS", "").split()


@tool(repeatable=True)
def orders(ctx: AgentContext[str]) -> TableOutputModel:
    """List the customer's orders."""
    return TableOutputModel(headers=["customer", "order", "item", "paid"], rows=[[ctx.deps, "A17", "Kettle", "49.00"]])


@tool(approval=True)
def refund(ctx: AgentContext[str], order: str) -> str:
    """Refund one of the customer's orders."""
    return f"Refunded {order} to {ctx.deps}, with the reference {ctx.idempotency_key}."


async def authenticate(request: Request) -> Caller | None:
    """Put your own check here: a cookie, a JWT, or what your middleware has left in `request.state`."""
    given = request.headers.get("authorization", "").removeprefix("Bearer ").encode()
    for name, key in KEYS.items():
        if key and secrets.compare_digest(given, key.encode()):
            return Caller(name, sees="all", approves="all") if name in MANAGERS else Caller(name, approves="none")
    return None


agent = Agent(
    os.environ["PERDURE_MODEL"],
    name="support",
    instructions="Help the customer with their orders.",
    tools=[orders, refund],
)
# The server stores the caller's name as `owner`, which no client can change, so tools may trust it.
runtime = Runtime("sqlite:///shop.db", deps=lambda session_id, metadata: metadata["owner"])
agents = AgentServer(agent, runtime=runtime, authenticate=authenticate)

app = FastAPI(lifespan=agents.lifespan)
app.mount("/agents", agents)
