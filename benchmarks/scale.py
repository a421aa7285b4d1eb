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
from perdure import Agent, Flow, Hooks, Limits, Runtime, tool, workflow
from perdure.models import OpenAIChat
from perdure.testing import ScriptedModel, call

REPEATS = 3
ROWS = [
    ("One run, by turns: CPU a turn", "turns", (200, 2_000), ("memory", "SQLite")),
    ("Concurrent runs of 3 turns: CPU a run", "runs", (500, 5_000), ("memory", "SQLite")),
    ("Replaying a workflow, by steps: CPU a step", "replay", (1_000, 10_000), ("SQLite",)),
    ("Steps gathered at once: CPU a step", "gather", (1_000, 10_000), ("SQLite",)),
    ("A loop of waits: CPU a wake-up", "waits", (100, 1_000), ("SQLite",)),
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


@workflow
async def one_by_one(flow: Flow, steps: int) -> None:
    for n in range(steps):
        await flow.call(add, n, 1)
    await flow.receive("end")


@workflow
async def all_at_once(flow: Flow, steps: int) -> None:
    await asyncio.gather(*(flow.call(add, n, 1) for n in range(steps)))


async def replay(size, store, url):
    """The function is replayed by another runtime, which then only has to end the run."""
    async with Runtime(store) as runtime:
        await (await (await runtime.session(one_by_one, "s")).send({"steps": size})).output()
    started = time.process_time()
    async with Runtime(store) as runtime:
        session = await runtime.session(one_by_one, "s")
        await session.signal("end")
        await (await session.resume()).result()
    return (time.process_time() - started) / size


async def gather(size, store, url):
    async with Runtime(store) as runtime:
        await all_at_once.run({"steps": 1}, runtime=runtime)
        started = time.process_time()
        await all_at_once.run({"steps": size}, runtime=runtime)
        return (time.process_time() - started) / size


async def waits(size, store, url):
    """A worker carries the run on. Each signal is sent once the run has parked."""

    @workflow
    async def on_each_signal(flow: Flow) -> None:
        for _ in range(size):
            await flow.receive("next")

    async with Runtime(store) as runtime, runtime.worker(on_each_signal):
        session, started = await runtime.open((await runtime.start(on_each_signal, {})).session_id), time.process_time()
        async for event in session.events(follow=True):
            if event.event_type == "run_waiting":
                await session.signal("next")
            elif event.event_type == "run_ended":
                break
        return (time.process_time() - started) / size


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
        for title, workload, sizes, stores in ROWS:
            for store in stores:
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
            workloads = {function.__name__: function for function in (turns, runs, replay, gather, waits)}
            print(asyncio.run(workloads[workload](int(size), store, url)))
        case _:
            main()
