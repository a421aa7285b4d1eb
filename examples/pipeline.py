"""Draft, review and publish, in plain Python. Run it again with the same job, and no finished step is repeated.

    python examples/pipeline.py job-1 "Announce that the shop now opens on Sundays."

Name a capable model in PERDURE_MODEL, such as anthropic:claude-sonnet-5-5.
"""

import asyncio
import os
import sys
from pathlib import Path

from pydantic import BaseModel

from perdure import Agent, Runtime

MODEL = os.environ.get("PERDURE_MODEL", "local:")
ROUNDS = 3


class Review(BaseModel):
    is_ready: bool
    advice: str


writer = Agent(MODEL, name="writer", instructions="Write a short announcement. Reply with its text alone.")
reviewer = Agent(
    MODEL, name="reviewer", instructions="Is this announcement clear and true to its brief?", output=Review
)


def publish(text: str) -> str:
    with Path("announcements.txt").open("a", encoding="utf-8") as file:  # doing this twice would show
        print(text, file=file)
    return "Published in announcements.txt."


async def announce(runtime: Runtime, job: str, brief: str) -> str:
    request = brief
    for attempt in range(ROUNDS):
        draft = await writer.run(request, runtime=runtime, session=job, key=f"draft-{attempt}")
        submission = {"brief": brief, "draft": draft.value}
        review = await reviewer.run(submission, runtime=runtime, session=f"{job}-review-{attempt}", key="review")
        if review.value.is_ready:
            session = await runtime.session(writer, job)
            return await session.call(publish, {"text": draft.value}, key="publish")
        request = f"Revise it: {review.value.advice}"
    return f"Not ready after {ROUNDS} drafts."


async def main(job: str, brief: str) -> None:
    async with Runtime("sqlite:///pipeline.db") as runtime:
        print(await announce(runtime, job, brief))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
