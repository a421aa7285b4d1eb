"""Finding a test's own processes, in or out of a sandbox, by a word that no other command line holds."""

import asyncio
import random
from contextlib import suppress
from pathlib import Path


def long_sleep():
    """Seconds for `sleep` that also serve as such a word."""
    return f"100.{random.SystemRandom().randrange(10**12):012}"


def running(word, program=""):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if word in (line := file.read_text(errors="replace")) and line.startswith(program):
                found.append(int(file.parent.name))
    return found


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)
