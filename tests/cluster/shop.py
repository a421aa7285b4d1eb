"""What the workers of tests/cluster/fleet.py run. Its effects are lines in a file."""

import asyncio
import os
from pathlib import Path

from perdure import Agent, AgentContext, Limits


async def charge(ctx: AgentContext[Path], step: int, seconds: float = 0, until: str = "") -> str:
    """Take money. Doing it twice would be a disaster."""
    with open(ctx.deps / "effects", "a") as effects:
        effects.write(f"{ctx.session_id} {step} {os.getpid()}\n")
    await asyncio.sleep(seconds)
    while until and not (ctx.deps / until).exists():
        await asyncio.sleep(0.02)
    return f"charged {step}"


def deps(session_id, metadata):
    return Path(os.environ["SHOP_FOLDER"])


agent = Agent("openai-chat:test-model", name="shop", tools=[charge], limits=Limits(max_turns=100))
