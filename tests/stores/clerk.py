"""A program with one non-repeatable call, for tests that must run it under another program or in a small world."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

from perdure import Agent, Hooks, Runtime, StoreError


def pay() -> str:
    os.write(1, b"PAID\n")
    return "paid"


async def attempt(folder, before_tool=None):
    agent = Agent("openai-chat:test-model", tools=[pay], hooks=Hooks(before_tool=before_tool))
    try:
        async with Runtime(f"sqlite:///{folder}/store.db") as runtime:
            print((await agent.run("Pay", runtime=runtime, session="s", key="k")).value, flush=True)
    except StoreError as error:
        print(error, flush=True)


async def main(folder, fills_disk):
    def fill_disk(*_):
        with open(folder / "ballast", "wb", buffering=0) as ballast, suppress(OSError):
            while True:
                ballast.write(bytes(4096))

    if fills_disk:
        await attempt(folder, fill_disk)
        (folder / "ballast").unlink()
    await attempt(folder)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), "--fill-disk" in sys.argv))
