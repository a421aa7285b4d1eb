"""A lead splits a question among sub-agents, which read a folder side by side on one shared budget.

    python examples/research.py FOLDER "How does this project handle errors, and how is that tested?"

Name a capable model in PERDURE_MODEL, such as anthropic:claude-sonnet-5-5.
"""

import asyncio
import os
import sys

from perdure import Agent, Limits
from perdure.events import SubagentEvent, TextDelta, ToolStarted
from perdure.workspace import workspace_tools

MODEL = os.environ.get("PERDURE_MODEL", "local:")


async def main(folder: str, question: str) -> None:
    researcher = Agent(
        MODEL,
        name="researcher",
        instructions="Answer from the files alone, and name the files that you relied on.",
        tools=workspace_tools(folder, read_only=True),
    )
    lead = Agent(
        MODEL,
        name="lead",
        instructions="Split the question into parts, hand them all to researchers at once, and join what they find.",
        tools=[researcher.as_tool(description="Research one narrow question in the files.")],
        limits=Limits(max_tokens=500_000),
    )
    async for event in lead.stream(question):
        match event.data:
            case ToolStarted(call_id=call_id, arguments=arguments):
                print(f"[{call_id[-4:]}] {arguments['task']!r}", file=sys.stderr)
            case SubagentEvent(call_id, event=inner) if isinstance(inner.data, ToolStarted):
                print(f"[{call_id[-4:]}]   {inner.data.name} {inner.data.arguments}", file=sys.stderr)
            case TextDelta(text):
                print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
