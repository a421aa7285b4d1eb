"""What can go wrong with a database file, and what reaches the disk when."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from perdure import Agent, ConfigError, Hooks, Runtime, StoreError
from perdure.ports.store import Query
from perdure.stores.sqlite import queries, schema
from tests.stores.helpers import eventually, new, notes, sql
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
    [Query("paused", {"team": "a"}), Query("paused"), Query(metadata={"team": "a"}), Query(unfinished=True)],
)
async def test_a_manager_s_inbox_is_one_indexed_query(sqlite_url, opened, query):
    """Counted in SQLite's own instructions: 5,000 sessions that do not match add none."""
    store, costs = opened(sqlite_url), []
    await store.create([new("wanted", status="running" if query.unfinished else "paused", metadata={"team": "a"})])
    for others in (50, 5000):
        await store.create([new(f"{others}-{n}", status="finished", metadata={"team": "b"}) for n in range(others)])
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db:
            steps = []
            db.set_progress_handler(lambda steps=steps: steps.append(1), 1)
            assert [info.id for info in queries.sessions(db, query)] == ["wanted"]
            costs.append(len(steps))
    assert costs[0] == costs[1]
