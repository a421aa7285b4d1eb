"""Whether cost stays flat at ten times the size. Each sample is a fresh process. Run: python -m benchmarks.scale"""

import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

from benchmarks.frameworks.run import model_server
from perdure import Agent, Hooks, Limits, Runtime, tool
from perdure.models import OpenAIChat
from perdure.testing import ScriptedModel, call

REPEATS = 3
ROWS = [
    ("One run, by turns: CPU a turn", "turns", (200, 2_000)),
    ("Concurrent runs of 3 turns: CPU a run", "runs", (500, 5_000)),
]


async def add(a: int, b: int) -> str:
    return str(a + b)


async def turns(size, store, url):
    agent = Agent(chat(f"tools-{size}", url), tools=[add], limits=Limits(max_turns=None))
    async with Runtime(store) as runtime:
        return await per_item(agent, runtime, 1, url) / size


async def runs(size, store, url):
    async with Runtime(store) as runtime:
        return await per_item(Agent(chat("tools-2-lat-100", url), tools=[add]), runtime, size, url)


def chat(name, url):
    return OpenAIChat(name, base_url=url, api_key="unused", context_window=10_000_000)


async def per_item(agent, runtime, count, url):
    await agent.replace(model=chat("tools-1", url)).run("Warm up.", runtime=runtime)
    started = time.process_time()
    outputs = await asyncio.gather(*(agent.run("Add.", runtime=runtime) for _ in range(count)))
    assert all(output.value.startswith("sum") for output in outputs)
    return (time.process_time() - started) / count


async def write_long_session(store, entries):
    """A tool loop with 1 KB results in a 32,000-token window."""
    count = entries // 3
    model = ScriptedModel(*[call("page")] * count, "Done.", context_window=32_000)
    agent = Agent(
        model,
        tools=[tool(lambda: "word " * 200, name="page", repeatable=True)],
        limits=Limits(max_turns=None),
        hooks=Hooks(compact=lambda ctx, messages: "Earlier pages."),
    )
    async with Runtime(store) as runtime:
        await agent.run("Read.", runtime=runtime, session="long")


async def open_long_session(store):
    """Seconds, and the peak of bytes allocated."""

    async def once():
        async with Runtime(store) as runtime:
            await runtime.sessions()
            tracemalloc.reset_peak()
            before, started = tracemalloc.get_traced_memory()[0], time.perf_counter()
            await runtime.open("long")
            return time.perf_counter() - started, tracemalloc.get_traced_memory()[1] - before

    seconds = median([(await once())[0] for _ in range(21)])
    tracemalloc.start()
    peak = (await once())[1]
    tracemalloc.stop()
    return seconds, peak


def sample(workload, size, store, url):
    with tempfile.TemporaryDirectory() as folder:
        address = f"sqlite:///{folder}/a.db" if store == "SQLite" else "memory:"
        command = [sys.executable, "-m", "benchmarks.scale", workload, str(size), address, url]
        return json.loads(subprocess.check_output(command))


def print_row(title, sizes, figures, unit):
    small, large = (f"{figure:.2f} {unit} at {size:,}" for figure, size in zip(figures, sizes, strict=True))
    print(f"| {title} | {small} | {large} | {figures[1] / figures[0]:.2f} |", flush=True)


def main():
    print("| Workload | Small | Ten times as large | Ratio |\n|---|---|---|---|")
    with model_server(Path(sys.executable)) as url:
        for title, workload, sizes in ROWS:
            for store in ("memory", "SQLite"):
                samples = [[sample(workload, size, store, url) for size in sizes] for _ in range(REPEATS)]
                print_row(f"{title}, {store}", sizes, [median(one) * 1e3 for one in zip(*samples, strict=True)], "ms")
    with tempfile.TemporaryDirectory() as folder:
        stores = {size: f"sqlite:///{folder}/{size}.db" for size in (10_000, 100_000)}
        for size, store in stores.items():
            asyncio.run(write_long_session(store, size))
        seconds, peaks = zip(*(asyncio.run(open_long_session(store)) for store in stores.values()), strict=True)
        print_row("Opening a session, by entries: time", stores, [one * 1e3 for one in seconds], "ms")
        print_row("Opening a session, by entries: memory", stores, [one / 1e6 for one in peaks], "MB")


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(16_384, most), most))
    match sys.argv[1:]:
        case [workload, size, store, url]:
            print(asyncio.run({"turns": turns, "runs": runs}[workload](int(size), store, url)))
        case _:
            main()
