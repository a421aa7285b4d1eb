"""What the workers of tests/cluster/fleet.py run. Its effects are lines in a file."""

import asyncio
import os
import signal
from pathlib import Path

from perdure import Agent, AgentContext, Budget, Flow, Limits, Schedule, UnknownOutcomeError, tool, workflow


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


@workflow
async def order(flow: Flow[Path], nap: float = 0, seconds: float = 0, until: str = "") -> list[str]:
    """Sleep, pay, receive, and pay again."""

    async def pay(step: int) -> str:
        try:
            return await flow.call(charge, step, seconds, until)
        except UnknownOutcomeError:
            return "unknown"

    await flow.sleep(nap)
    return [await pay(0), await flow.receive("paid", str), await pay(1)]


@tool(repeatable=True)
async def work(seconds: float) -> None:
    await asyncio.sleep(seconds)


@workflow
async def job(flow: Flow[Path], is_poison: bool = False) -> str:
    await flow.call(work, 0.1 if is_poison else 0.5)  # so that the others are under way, and cannot finish beside it
    if is_poison and not (flow.deps / "mended").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return "done"


schedules = [Schedule(0.2, job, name="often")]
budget = Budget("tenant", tokens=1, per="day")
