"""A store at 100,000 runs: an operator's questions, a scheduler's, and a purge. Run: python -m benchmarks.operations"""

import asyncio
import sys
import tempfile
import time
from statistics import median

from msgspec.structs import replace

from perdure.journal import entries as e
from perdure.journal.due import Due
from perdure.ports.operations import DAY_MS, Purge, RunQuery, UsageQuery
from perdure.ports.store import DUE_WORK, Claim, NewSession, Query, SessionInfo
from perdure.stores import open_store
from perdure.types.messages import Message, StopReason, Usage
from perdure.types.text import now_ms
from tests.support.postgres import sql
from tests.support.stores import new_store

RUNS, TENANTS, NOW = 100_000, 200, now_ms()
MONTH_AGO = NOW - 30 * DAY_MS
QUESTIONS = [
    ("A page of runs", "runs", RunQuery()),
    ("… that failed in the last day", "runs", RunQuery(status="failed", since_ms=NOW - DAY_MS)),
    ("… of one tenant", "runs", RunQuery(metadata={"tenant": "t7"})),
    ("… with metadata that all have", "runs", RunQuery(metadata={"region": "eu"})),
    ("… of an agent that has none", "runs", RunQuery(agent="absent")),
    ("… with an unknown outcome", "runs", RunQuery(unknown=True)),
    ("A month's usage by tenant", "usage", UsageQuery("tenant", since_ms=MONTH_AGO)),
    ("… by model", "usage", UsageQuery("model", since_ms=MONTH_AGO)),
    ("… by day, for one tenant", "usage", UsageQuery("day", {"tenant": "t7"}, MONTH_AGO)),
    ("… by user, for one tenant", "usage", UsageQuery("user", {"tenant": "t7"}, MONTH_AGO)),
    ("… by tenant, with metadata that all have", "usage", UsageQuery("tenant", {"region": "eu"}, MONTH_AGO)),
    ("A budget's check", "usage", UsageQuery(None, {"tenant": "t7"}, MONTH_AGO // DAY_MS * DAY_MS)),
    ("Sessions by a filter of 100 keys", "sessions", Query(metadata={f"k{n}": n for n in range(100)})),
]


def session(n):
    """One run of two requests. They are spread over a month, and each session waits for a timer."""
    at, agent = MONTH_AGO + 30 * DAY_MS * n // RUNS, f"agent{n % 3}"
    usage = Usage(1_000 + n % 50, 100, model=f"openai:gpt-4o{'-mini' * (n % 7 > 2)}")
    entries = [
        e.RunStarted(f"run{n}", agent, Message.user("Refund A17"), at=at + 1),
        e.ModelReplied(Message.assistant("Looking"), StopReason.TOOL_USE, usage, at=at + 2),
        e.ToolFinished("call", "refund", "Refunded", "ok" if n % 500 else "unknown", at=at + 3),
        e.ModelReplied(Message.assistant("Done"), StopReason.STOP, usage, at=at + 4),
        e.RunEnded(f"run{n}", "finished" if n % 20 else "failed", at=at + 5),
    ]
    metadata = {"tenant": f"t{n % TENANTS}", "user": f"u{n % 1_001}", "ticket": n, "region": "eu"}
    info = SessionInfo(f"s{n}", agent, "waiting", metadata, created_ms=at, updated_ms=at)
    return NewSession(info, entries, due=Due(NOW + DAY_MS + n, agent, f"run{n}"))


async def milliseconds(ask, *arguments, repeats=7):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        await ask(*arguments)
        times.append(time.perf_counter() - started)
    return median(times) * 1000


async def fill(store, start, stop):
    for first in range(start, stop, 500):
        assert await store.create([session(n) for n in range(first, first + 500)])


async def scheduling(url, store):
    other, heard, times = open_store(url), asyncio.Event(), []
    other.watch(DUE_WORK, lambda _: heard.set())
    await other.offer("worker", ["agent0"])
    await asyncio.sleep(1)
    cpu = time.process_time()
    await asyncio.sleep(5)
    yield "A watching worker's share of a core, idle (%)", (time.process_time() - cpu) / 5 * 100
    for n in range(31):
        await asyncio.sleep(0.013 * (n % 7))
        heard.clear()
        started = time.perf_counter()
        await store.post("s0", f"signal:{n}", e.Signalled("paid", str(n)))
        await heard.wait()
        times.append(time.perf_counter() - started)
    yield "From a post until another store hears of it", median(times) * 1000
    await other.close()


async def purging(store):
    purge, times = Purge(MONTH_AGO + 3 * DAY_MS, unfinished=True), []
    while True:
        started = time.perf_counter()
        if not (batch := await store.purge(purge)).session_ids:
            return median(times) * 1000
        times.append(time.perf_counter() - started)
        purge = replace(purge, after=batch.last)


async def measure(url):
    store, claim = open_store(url), Claim(["agent0", "agent1", "agent2"], NOW, NOW, 100)
    await fill(store, 0, 1_000)
    yield "A claim among 1,000 waiting sessions", await milliseconds(store.claim, claim, repeats=99)
    await fill(store, 1_000, RUNS)
    yield "… among 100,000", await milliseconds(store.claim, claim, repeats=99)
    if url.startswith("postgresql"):
        sql(url, "VACUUM ANALYZE")  # as the server would have in the course of a month
    for name, method, query in QUESTIONS:
        yield name, await milliseconds(getattr(store, method), query)
    async for row in scheduling(url, store):
        yield row
    yield "One batch of a purge", await purging(store)
    await store.close()


async def main(kinds):
    for kind in kinds:
        print(f"\n{kind}, in milliseconds")
        with tempfile.TemporaryDirectory() as folder, new_store(kind, folder) as url:
            async for name, figure in measure(url.partition("?")[0]):
                print(f"{name:50}{figure:8.2f}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["sqlite", "postgresql"]))
