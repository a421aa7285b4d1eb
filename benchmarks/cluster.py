"""Turns a second on a cluster, and what each costs its parts. From the project's root: python -m benchmarks.cluster

Everything runs on this machine: PostgreSQL with fsync on, Temporal's development server, the workers, the sender and
a model server that answers at once. Linux only, since CPU time is read from /proc.
"""

import argparse
import asyncio
import os
import tempfile
import time
from pathlib import Path

from benchmarks.processes import cpu_seconds
from perdure import Runtime
from perdure.stores import open_store
from tests.cluster.fleet import Fleet, results_in
from tests.support.chat_server import ChatServer, call
from tests.support.postgres import Postgres, sql
from tests.support.temporal import TemporalServer

ROWS = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables"
WAL = "SELECT pg_current_wal_insert_lsn() - '0/0'"
COLUMNS = (
    *("Workers", "Turns a prompt", "Deltas a turn", "Turns a second"),
    *("Worker CPU", "PostgreSQL CPU", "Temporal CPU", "Sender CPU", "Journal commits", "Rows written", "WAL bytes"),
)
WARM_UP = 10  # sessions


async def measure(postgres, temporal, workers, sessions, turns, deltas):
    def script(body):
        model.requests.clear()
        step = results_in(body)
        return [text, call("charge", step=step)] if step < turns - 1 else text

    async def converse(runtime):
        output = await (await (await runtime.session(fleet.agent)).send("Go")).output()
        assert output.status == "finished"

    def readings():
        parts = {"workers": [worker.pid for worker in fleet.workers]}
        parts |= {"PostgreSQL": [postgres.process.pid], "Temporal": [temporal.process.pid]}
        cpu = {name: sum(map(cpu_seconds, pids)) for name, pids in parts.items()}
        model_cpu = time.clock_gettime(time.pthread_getcpuclockid(model._thread.ident))
        return cpu | {"sender": time.process_time() - model_cpu, "seconds": time.perf_counter()}

    store, text = postgres.new_database(), " ".join(["word"] * deltas)
    with (
        ChatServer(script) as model,
        tempfile.TemporaryDirectory() as folder,
        Fleet(store, temporal.address, model, Path(folder)) as fleet,
    ):
        await asyncio.gather(*(fleet.add(f"--max-runs={100 // workers}") for _ in range(workers)))
        async with Runtime(store, temporal=temporal.address) as runtime:
            await asyncio.gather(*(converse(runtime) for _ in range(WARM_UP)))
            ((wal_before,),), before = sql(store, WAL), readings()
            await asyncio.gather(*(converse(runtime) for _ in range(sessions)))
            after, ((wal_after,),) = readings(), sql(store, WAL)
        for worker in fleet.workers:
            worker.terminate()
            worker.wait()

    spent = {name: after[name] - before[name] for name in after}
    measured, everything = sessions * turns, (sessions + WARM_UP) * turns
    ((commits,),) = sql(store, "SELECT count(DISTINCT xmin::text) FROM entries")
    ((rows,),) = sql(store, ROWS)
    cells = [workers, turns, deltas, f"{measured / spent.pop('seconds'):.0f}"]
    cells += [f"{seconds / measured * 1000:.1f}" for seconds in spent.values()]
    cells += [f"{commits / everything:.2f}", f"{rows / everything:.1f}", f"{(wal_after - wal_before) / measured:.0f}"]
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


async def measure_listening(postgres, sessions=500, rounds=20):
    """What live text costs PostgreSQL: with no follower, with one, and for each other connection that listens."""
    url = postgres.new_database()
    speaker, follower, others = open_store(url), open_store(url), [open_store(url) for _ in range(10)]

    async def listen(store, prefix):
        stops = [store.listen(f"{prefix}{session}", len) for session in range(sessions)]
        await store.sync_listeners()
        return stops

    async def cost():
        before = cpu_seconds(postgres.process.pid)
        for _ in range(rounds):
            for session in range(sessions):
                speaker.broadcast(str(session), "x" * 1000)
            await asyncio.sleep(0.6)  # for the longest that text is held
        return (cpu_seconds(postgres.process.pid) - before) / (rounds * sessions) * 1e6

    await speaker.sync_listeners()
    stops = await listen(follower, "")
    alone = await cost()
    for index, other in enumerate(others):
        await listen(other, f"{index}-")
    crowded = await cost()
    for stop in stops:
        stop()
    await follower.sync_listeners()
    print(f"\n1 KB of live text takes {alone:.1f} µs, and {(crowded - alone) / len(others):.1f} more for each other")
    print(f"listener ({sessions} sessions each). With {len(others)} of those but no follower, {await cost():.1f} µs.")
    await asyncio.gather(*(store.close() for store in (speaker, follower, *others)))


async def main(turns_in_all):
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. CPU (ms) and writes are for one turn.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with Postgres(fsync=True) as postgres, TemporalServer() as temporal:
        for workers, turns, deltas, share in ((1, 20, 4, 1), (2, 20, 4, 1), (1, 20, 200, 0.25), (1, 1, 4, 0.1)):
            await measure(postgres, temporal, workers, max(int(turns_in_all * share / turns), 1), turns, deltas)
        await measure_listening(postgres)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4000, help="in all, for each row with long runs")
    asyncio.run(main(parser.parse_args().turns))
