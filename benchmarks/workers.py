"""What workers cost and how soon they act, on the store alone. From the project's root: python -m benchmarks.workers

Workers are processes of their own, and PostgreSQL runs on this machine with fsync on. Linux only, since CPU time is
read from /proc.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

from benchmarks.processes import cpu_seconds
from perdure import Flow, Runtime, workflow
from perdure.journal.due import Due
from perdure.ports.store import Claim, NewSession, SessionInfo
from perdure.types.text import now_ms
from tests.support.postgres import Postgres, sql

DAY_MS = 86_400_000


async def clock() -> float:
    return time.time()


@workflow
async def wake(flow: Flow, seconds: float | None = None) -> float:
    """The time at which its first call after a timer or a signal has started."""
    await (flow.receive("go") if seconds is None else flow.sleep(seconds))
    return await flow.call(clock)


@asynccontextmanager
async def worker_process(url, *options):
    command = [sys.executable, "-m", "perdure", "worker", "--agent=benchmarks.workers:wake", f"--store={url}", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            await asyncio.to_thread(process.stderr.readline)
            yield process
        finally:
            process.terminate()


async def add_waiting(store, first, last):
    """Sessions as a scheduler sees those that sleep: rows that are due tomorrow. It reads no journal to skip them."""
    for start in range(first, last, 1000):
        due = Due(now_ms() + DAY_MS, wake.name, "run")
        batch = [
            NewSession(SessionInfo(f"waiting-{n}", wake.name, "waiting"), due=due) for n in range(start, start + 1000)
        ]
        await store.create(batch)


async def claim_cost(store, server_cpu, rounds=500):
    """Milliseconds of CPU, here and in the server, for a claim that gets one session."""
    name = os.urandom(4).hex()
    await store.create([NewSession(SessionInfo(f"{name}-{n}", name), due=Due(n, name, "run")) for n in range(rounds)])
    before = time.process_time() + server_cpu()
    for _ in range(rounds):
        assert (await store.claim(Claim([wake.name, name], now_ms(), now_ms() + DAY_MS, 1))).sessions
    spent = time.process_time() + server_cpu() - before
    for n in range(rounds):
        await store.delete(f"{name}-{n}")
    return spent / rounds * 1000


async def delays(runtime, rounds):
    """Median milliseconds from a signal, and from a timer's end, to the first call after it."""

    async def signal():
        run = await runtime.start(wake)
        assert (await run.output()).status == "waiting"
        session = await runtime.open(run.session_id)
        await asyncio.sleep(random.uniform(0.05, 0.15))
        sent = time.time()
        await session.signal("go")
        return await run.result() - sent

    async def timer():
        run = await runtime.start(wake, {"seconds": 0.3})
        await run.output()
        waits = (await runtime.open(run.session_id)).waits
        return await run.result() - waits[0].expires_at.timestamp() if waits else await timer()

    return [median([await one() for _ in range(rounds)]) * 1000 for one in (signal, timer)]


async def newcomer(url, runtime, backlog):
    """Seconds for one tenant's job, sent to a worker that is busy with another's backlog; and what is left of that."""
    for _ in range(backlog // 100):
        await asyncio.gather(*(runtime.start(wake, {"seconds": 0}, metadata={"tenant": "big"}) for _ in range(100)))
    async with worker_process(url, "--share-by=tenant", "--max-runs=10"):
        await asyncio.sleep(1)
        sent = time.time()
        ran = await (await runtime.start(wake, {"seconds": 0}, metadata={"tenant": "small"})).result()
        return ran - sent, next(one.due for one in await runtime.queues() if one.agent == wake.name)


async def measure(name, url, server_cpu, options):
    async with Runtime(url) as runtime:
        store = runtime.internal.store
        await add_waiting(store, 0, 1000)
        few = await claim_cost(store, server_cpu)
        await add_waiting(store, 1000, options.waiting)
        if name == "PostgreSQL":
            sql(url, "VACUUM ANALYZE")  # or else its own would be counted as the idle worker's
        many = await claim_cost(store, server_cpu)
        print(f"{name}: a claim takes {few:.2f} ms of CPU with 1,000 waiting, {many:.2f} with {options.waiting:,}")
        async with worker_process(url) as process:
            await asyncio.sleep(1)
            before = cpu_seconds(process.pid), server_cpu()
            await asyncio.sleep(options.seconds)
            after = cpu_seconds(process.pid), server_cpu()
            worker, server = ((end - start) / options.seconds for start, end in zip(before, after, strict=True))
            print(f"{name}: an idle worker uses {worker:.2%} of a core, and the server {server:.2%}")
            signal, timer = await delays(runtime, options.rounds)
            print(f"{name}: the next call starts {signal:.0f} ms after a signal, and {timer:.0f} after a timer")
        seconds, left = await newcomer(url, runtime, options.backlog)
        print(f"{name}: another tenant's job is done in {seconds:.2f} s, with {left:,} still queued", flush=True)


async def main(options):
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        await measure("SQLite", f"sqlite:///{Path(folder, 'store.db')}", lambda: 0, options)
    with Postgres(fsync=True) as postgres:
        await measure("PostgreSQL", postgres.new_database(), lambda: cpu_seconds(postgres.process.pid), options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=100_000, help="sessions, in whole thousands")
    parser.add_argument("--backlog", type=int, default=10_000, help="jobs of one tenant")
    parser.add_argument("--seconds", type=float, default=30, help="for which a worker is left idle")
    parser.add_argument("--rounds", type=int, default=21, help="of each delay")
    asyncio.run(main(parser.parse_args()))
