"""Classify every file in a folder. Kill it at any moment and run it again: finished files cost nothing.

    python examples/batch.py FOLDER > results.jsonl

Name the model in PERDURE_MODEL, such as anthropic:claude-haiku-5-5.
"""

import asyncio
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from perdure import Agent, AgentError, Runtime


class Label(BaseModel):
    kind: Literal["invoice", "complaint", "question", "other"]
    summary: str


agent = Agent(os.environ.get("PERDURE_MODEL", "local:"), name="sorter", instructions="Classify this.", output=Label)


async def classify(runtime: Runtime, file: Path) -> dict[str, str]:
    content = file.read_bytes()  # text, a PDF or an image
    session = hashlib.sha256(content).hexdigest()  # so that a changed file is read again, and a renamed one is not
    try:
        output = await agent.run(content, runtime=runtime, session=session, key="classify")
        return output.value.model_dump()
    except AgentError as error:  # the next run of the batch tries it again
        return {"error": str(error)}


async def main(folder: str) -> None:
    files = (file for file in sorted(Path(folder).rglob("*")) if file.is_file())

    async def work(runtime: Runtime) -> None:
        for file in files:
            print(json.dumps({"file": str(file), **await classify(runtime, file)}), flush=True)

    async with Runtime("sqlite:///batch.db") as runtime:
        await asyncio.gather(*(work(runtime) for _ in range(8)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
