"""Shared workloads. Usage: <peer>_driver.py WORKLOAD BASE_URL; prints one JSON line.

Import this before the peer: it switches telemetry off and refuses non-loopback sockets.
Env: BENCH_STORE (a folder; turns persistence on), BENCH_VARIANT (a peer-specific option),
BENCH_FAULT (the model name for the "fault" workload).
"""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import pairwise
from typing import Any

os.environ.update(
    DO_NOT_TRACK="1", OTEL_SDK_DISABLED="true", AWS_EC2_METADATA_DISABLED="true",
    PYDANTIC_AI_NO_VERSION_CHECK="1", PYDANTIC_AI_NO_BANNER="1", AGNO_TELEMETRY="false",
    OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false",
)  # fmt: skip

Run = Callable[[bool], AsyncIterator[str]]  # resume? -> text deltas of one run
Make = Callable[[str, str], Awaitable[Run]]  # base URL, model name -> Run

PROMPT = "Add the numbers."
STORE = os.environ.get("BENCH_STORE")
VARIANT = os.environ.get("BENCH_VARIANT", "")
cpu = time.process_time  # user + system, all threads

tool_calls: list[tuple[int, float]] = []  # (turn, CPU clock)
refused: list[str] = []
padding = ""
crash_at: int | None = None


def loopback_only(real: Callable[..., Any], host_of: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if (host := host_of(*args, **kwargs)) not in ("127.0.0.1", b"127.0.0.1"):
            refused.append(str(host))
            raise OSError(f"benchmark is loopback only: {host}")
        return real(*args, **kwargs)

    return guarded


socket.getaddrinfo = loopback_only(socket.getaddrinfo, lambda host, *_, **__: host)
socket.socket.connect = loopback_only(socket.socket.connect, lambda _, address: address[0])  # type: ignore[method-assign]


async def add(a: int, b: int) -> str:
    """Add two integers."""
    tool_calls.append((a + 1, cpu()))
    if a + 1 == crash_at:
        await asyncio.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    return f"{a + b}{padding}"


def median(values: list[float]) -> float:  # importing statistics would add to the cold start
    return sorted(values)[len(values) // 2]


def proc_field(file: str, key: str) -> int:
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(key))


async def tool_run(run: Run, turns: int, resume: bool = False) -> None:
    text = "".join([delta async for delta in run(resume)])
    assert text == f"sum {turns * turns} pad {turns * len(padding)}", f"wrong answer: {text[:200]!r}"


async def timed(work: Awaitable[object]) -> tuple[float, float]:
    start_cpu, start_wall = cpu(), time.perf_counter()
    await work
    return cpu() - start_cpu, time.perf_counter() - start_wall


async def measure(workload: str, make: Make, url: str) -> dict[str, Any]:
    global padding, crash_at
    if workload == "fault":
        run = await make(url, os.environ["BENCH_FAULT"])
        text = "".join([delta async for delta in run(False)])
        return {"text": text, "tools": sorted(turn for turn, _ in tool_calls)}

    if workload == "cold":
        await tool_run(await make(url, "tools-0"), 0)
        return {"cpu_ms": cpu() * 1e3, "finished_at": time.monotonic()}

    if workload in ("crash", "resume"):  # SIGKILL inside tool call 11 of 20, then a new process
        crash_at = 11 if workload == "crash" else None
        await tool_run(await make(url, "tools-20-lat-50"), 20, resume=workload == "resume")
        return {"first_tool_turn": tool_calls[0][0], "tools_run": len(tool_calls)}

    if workload == "loop":
        run = await make(url, "tools-10")
        samples = [await timed(tool_run(run, 10)) for _ in range(23)][3:]
        return {
            "cpu_ms_turn": median([c for c, _ in samples]) / 11 * 1e3,
            "wall_ms_turn": median([w for _, w in samples]) / 11 * 1e3,
        }

    if workload in ("long", "durable"):  # no warm-up run: it would land in the store
        padding = "~" * 2048
        run = await make(url, "tools-200")
        gc.collect()  # else the one full collection that imports bring on falls inside the timing, or not, by chance
        used, wall = await timed(tool_run(run, 200))
        assert len(tool_calls) == 200
        per_turn = [(b - a) * 1e3 for (_, a), (_, b) in pairwise(tool_calls)]
        return {
            "cpu_s": used, "wall_s": wall,
            "turn20_ms": median(per_turn[14:23]), "turn200_ms": median(per_turn[-9:]),
            "written_mb": proc_field("io", "write_bytes") / 1e6,
        }  # fmt: skip

    await tool_run(await make(url, "tools-1"), 1)  # warm up lazy imports
    if workload in ("stream", "paced"):
        count, suffix = (10_000, "") if workload == "stream" else (1_000, "-gap-2")
        run = await make(url, f"stream-{count}{suffix}")
        gc.collect()
        start_cpu, start_wall, first, deltas = cpu(), time.perf_counter(), 0.0, []
        async for delta in run(False):
            first = first or time.perf_counter()
            deltas.append(delta)
        used = cpu() - start_cpu
        assert "".join(deltas) == "".join(f"w{i % 10} " for i in range(count))
        return {"cpu_us_delta": used / count * 1e6, "first_ms": (first - start_wall) * 1e3, "deltas": len(deltas)}

    if workload == "fanout":
        run = await make(url, "tools-2-lat-100")
        gc.collect()
        used, wall = await timed(asyncio.gather(*(tool_run(run, 2) for _ in range(500))))
        return {"cpu_s": used, "wall_s": wall}
    raise SystemExit(f"unknown workload: {workload}")


def main(make: Make) -> None:
    async def report(workload: str, url: str) -> None:
        try:
            figures = await measure(workload, make, url)
            assert not refused, f"tried to reach {refused}"
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        print(json.dumps({**figures, "rss_mb": proc_field("status", "VmHWM") / 1024}), flush=True)
        os._exit(0)  # shutdown is not measured, and some peers leave threads behind

    asyncio.run(report(*sys.argv[1:3]))
