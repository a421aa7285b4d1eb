"""What can go wrong with a database file, and what reaches the disk when."""

import asyncio
import os
import random
import re
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from perdure import Agent, ConfigError, Hooks, Runtime, StoreError
from perdure.journal.due import Due
from perdure.journal.entries import RunEnded
from perdure.ports.operations import Purge
from perdure.ports.store import Claim, Query
from perdure.stores.sqlite import leases, queries, schema
from perdure.stores.sqlite.owners import Owners
from tests.stores.helpers import commit, eventually, new, notes, prompt, sql
from tests.stores.test_records import purged, reply
from tests.support import needs
from tests.support.chat_server import call


def clerk(wrapper, folder, server, *options):
    command = [needs.program(wrapper[0]), *wrapper[1:], sys.executable, "-m", "tests.stores.clerk", folder, *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=needs.ROOT, env=os.environ | server.environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_call_s_start_is_synced_before_the_call_runs(serve, tmp_path):
    calls = "trace=write,pwrite64,fsync,fdatasync"
    strace = ["strace", "-f", "--seccomp-bpf", "-y", "-s", "5000", "-e", calls, "-o", tmp_path / "trace"]
    assert clerk(strace, tmp_path, serve(call("pay"), "Done")) == ["PAID", "Done"]
    before, _, _ = (tmp_path / "trace").read_text().partition('"PAID\\n"')
    written = re.search(r"pwrite64\(\d+<[^>]*store\.db-wal>.*tool_started", before)
    assert written, "the start was not written before the call"
    log = re.findall(r"(pwrite64|fsync|fdatasync)\(\d+<[^>]*store\.db-wal>(.*)", before[written.start() :])
    assert log[-1][0] != "pwrite64"
    assert re.search(r"sync(\(\d+<[^>]*-wal>| resumed>)\)\s+= 0", before[before.rindex("pwrite64(") :])


def test_a_full_disk_stops_a_call_from_running_and_loses_nothing(serve, tmp_path):
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", "1000000", "--tmpfs", tmp_path]
    server = serve(call("pay"), "Done")
    error, *afterwards = clerk(small_disk, tmp_path, server, "--fill-disk")
    assert "the disk is full. Free some space, then resume" in error
    assert afterwards == ["PAID", "Done"]


async def test_a_read_only_store_runs_nothing(serve, tmp_path, opened):
    store = opened(f"sqlite:///{tmp_path}/store.db")
    await store.create([new("s")])
    await store.close()
    server = serve(call("pay"))
    (error,) = clerk(["bwrap", "--dev-bind", "/", "/", "--ro-bind", tmp_path, tmp_path], tmp_path, server)
    assert "store.db cannot be used" in error and "writable" in error
    assert server.requests == []


async def test_a_locked_store_stops_a_call_and_another_process_can_resume(serve, sqlite_url, monkeypatch):
    monkeypatch.setattr(schema, "BUSY_SECONDS", 0.1)
    paid, locks = [], [sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), isolation_level=None)]

    def pay() -> str:
        paid.append(1)
        return "paid"

    async def lock(*_):
        locks[0].execute("BEGIN IMMEDIATE")

    agent = Agent(serve(call("pay"), "Done").model(), tools=[pay])
    async with Runtime(sqlite_url) as first, Runtime(sqlite_url) as second:
        session = await first.session(agent.replace(hooks=Hooks(before_tool=lock)), "s")
        with pytest.raises(StoreError, match="another program has kept it locked"):
            await (await session.send("Pay")).output()
        assert paid == []
        locks[0].close()
        await eventually(lambda: sql(sqlite_url, "SELECT epoch FROM sessions") == [(None,)])
        assert (await (await (await second.session(agent, "s")).resume()).output()).value == "Done"
    assert paid == [1]


def scribble(path):
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(b"\xa5" * (path.stat().st_size - 4096))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (scribble, "it is corrupt. Restore a backup"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "it is corrupt"),
        (lambda path: path.write_text("Dear diary, " * 100), "is not a SQLite database"),
        (lambda path: sql(f"sqlite:///{path}", "PRAGMA user_version = 99"), "newer format 99"),
        (lambda path: sql(f"sqlite:///{path}", "PRAGMA application_id = 0"), "another program's database"),
    ],
)
async def test_a_file_that_cannot_be_trusted_is_refused_and_left_as_it_is(serve, tmp_path, opened, spoil, message):
    store = opened(url := f"sqlite:///{(path := tmp_path / 'store.db')}")
    await store.create([new("s", notes(*range(100)))])
    await store.close()
    spoil(path)
    before, server = path.read_bytes(), serve()
    async with Runtime(url) as runtime:
        with pytest.raises(StoreError, match=message):
            await Agent(server.model()).run("Go", runtime=runtime, session="s")
    assert (path.read_bytes(), server.requests) == (before, [])


@pytest.mark.parametrize("name", ["absent/store.db", ""])
async def test_a_path_that_is_no_file_says_so(tmp_path, opened, name):
    with pytest.raises(StoreError, match="cannot be opened"):
        await opened(f"sqlite:///{tmp_path}/{name}").info("s")


@pytest.mark.parametrize("url", ["agents.db", "sqlite://agents.db", "sqlite:///", ""])
def test_a_url_that_is_none_gets_examples(url):
    with pytest.raises(ConfigError, match=r"sqlite:///relative\.db"):
        Runtime(url)


@pytest.mark.parametrize(
    "query",
    [Query("paused", {"team": "a"}), Query("paused"), Query(metadata={"team": "a"}), Query(due_by=5, programs=["a"])],
)
async def test_a_manager_s_inbox_is_one_indexed_query(sqlite_url, opened, query):
    """Counted in SQLite's own instructions: 5,000 sessions that do not match add none."""
    store, costs = opened(sqlite_url), []
    await store.create([new("wanted", status="paused", due=Due(1, "a", "1"), metadata={"team": "a"})])
    for others in (50, 5000):
        await store.create([new(f"{others}-{n}", status="finished", metadata={"team": "b"}) for n in range(others)])
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db:
            steps = []
            db.set_progress_handler(lambda steps=steps: steps.append(1), 1)
            assert [info.id for info in queries.sessions(db, query)] == ["wanted"]
            costs.append(len(steps))
    assert costs[0] == costs[1]


async def test_one_bad_statement_fails_alone(sqlite_url, opened, monkeypatch):
    store = opened(sqlite_url)
    monkeypatch.setattr(queries, "snapshot", lambda db, _: db.execute("SELECT " + " AND ".join(["1 = ?"] * 2000)))
    jobs = [store.snapshot("s") if n == 10 else store.create([new(str(n))]) for n in range(20)]
    results = await asyncio.gather(*jobs, return_exceptions=True)
    assert isinstance(results.pop(10), StoreError)
    assert (results, len(await store.sessions(Query()))) == ([True] * 19, 19)


async def test_a_claim_costs_the_same_however_many_sessions_wait(sqlite_url, opened, tmp_path):
    store, costs = opened(sqlite_url), []
    await store.create([new("wanted", due=Due(1, "a", "1"))])
    for others in (60, 6000):
        dues = [Due(None, "a", "1"), Due(999, "a", "1"), Due(1, "another", "1")] * (others // 3)
        await store.create([new(f"{others}-{n}", due=due) for n, due in enumerate(dues)])
        with closing(schema.connect(Path(sqlite_url.removeprefix("sqlite:///")))) as db:
            steps = []
            db.set_progress_handler(lambda steps=steps: steps.append(1), 1)
            assert len(leases.claim(db, Claim(["a"], 5, 5, 10), Owners(tmp_path / "unused")).sessions) == 1
            costs.append(len(steps))
    assert costs[0] == costs[1]


async def test_a_program_that_uses_a_loop_for_each_request_leaves_nothing_behind(sqlite_url, opened):
    store, threads = opened(sqlite_url), []
    await store.create([new("s")])

    async def request():
        store.watch("s", lambda _: None)
        await store.offer(os.urandom(4).hex(), ["a"])
        assert await store.acquire("s")

    with ThreadPoolExecutor(1) as only:  # the loop's own executor may add a thread whenever its last is slow to idle
        for _ in range(50):
            await asyncio.wrap_future(only.submit(asyncio.run, request()))
            threads.append(threading.active_count())
    await eventually(lambda: sql(sqlite_url, "SELECT count(*) FROM offers") == [(0,)])
    assert max(threads) <= threads[0] + 1
    assert len(os.listdir(sqlite_url.removeprefix("sqlite:///") + "-owners")) == 1


@pytest.mark.parametrize("how", ["delete", "purge"])
async def test_deleted_text_cannot_be_read_from_the_files(sqlite_url, opened, how):
    store, other, choose = opened(sqlite_url), opened(sqlite_url), random.Random(1)
    names = [f"{('kept', 'secret')[n % 2]} {n}" for n in range(40)]
    await store.create([new(name, metadata={"note": name, "is": name[0]}) for name in names])
    held, heads = {name: await store.acquire(name) for name in names}, dict.fromkeys(names, 0)
    for step in range(400):
        name = choose.choice(names)
        await store.post(
            name, key := f"run:{step}", item := prompt(f"{name}{step}", name * choose.choice([1, 30, 900]))
        )
        entries = [item, reply(1, 1), RunEnded(item.run_id, "failed", name)]
        await store.append(held[name], commit(heads[name], entries, "failed", taken=[key], snapshot=name.encode()))
        heads[name] += 3
    await other.info("keeps the log from being removed")
    for name in names[1::2]:
        await (store.delete(name) if how == "delete" else store.release(held[name]))
    await (store.close() if how == "delete" else purged(store, Purge(2**60, {"is": "s"})))
    path = Path(sqlite_url.removeprefix("sqlite:///"))
    read = subprocess.run(["cat", path, f"{path}-wal"], capture_output=True, check=True).stdout  # keeps our locks
    assert (b"kept" in read, b"secret" in read) == (True, False)


@pytest.mark.parametrize("is_busy", [False, True])
async def test_a_large_file_is_written_anew_unless_a_run_is_at_work(sqlite_url, opened, monkeypatch, caplog, is_busy):
    monkeypatch.setattr("perdure.stores.sqlite.erasing.MAX_REWRITE_BYTES", 0)
    store = opened(sqlite_url)
    await store.create([new("busy")])
    lease = await store.acquire("busy") if is_busy else None
    for name in "ab":
        await store.create([new(name, metadata={"is": "old"})])
        assert await purged(store, Purge(2**60, {"is": "old"})) == [name]
    assert caplog.text.count("VACUUM") == (lease is not None)
