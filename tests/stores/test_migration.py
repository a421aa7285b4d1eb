"""Stores that the first release has made, and may still be using."""

import asyncio
import os
import subprocess
import sys
import threading
import time

import pytest

from perdure import Runtime, StoreError
from perdure.journal.due import Due
from perdure.journal.entries import FORMAT
from perdure.ports.operations import RunQuery, UsageQuery
from perdure.ports.store import Claim, Query, Reservation
from perdure.stores import backfill
from perdure.stores.sqlite import schema
from perdure.types.text import now_ms
from tests.stores import first_release
from tests.stores.first_release import clerk
from tests.stores.helpers import commit, leased, new, notes, sql, steer
from tests.stores.test_format_1 import sample  # noqa: F401
from tests.stores.test_processes import program
from tests.support.needs import ROOT

FIRST_RELEASE = "bcc9a83"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout does not have the first release in its history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


@pytest.fixture
def old_process(release, store_url):
    command = [sys.executable, "-P", first_release.__file__, store_url]
    environment = os.environ | {"PYTHONPATH": str(release)}
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=environment) as process:
        try:
            assert process.stdout.readline().startswith("ready")
            yield process
        finally:
            process.kill()


def contents(url):
    columns = {"sessions": "id, metadata, head, status", "entries": "session, seq, body", "inbox": "session, key, body"}
    return [sql(url, f"SELECT {names} FROM {table} ORDER BY 1, 2") for table, names in columns.items()]


def stored_format(url):
    return sql(url, "PRAGMA user_version" if url.startswith("sqlite") else "SELECT format FROM store")[0][0]


async def test_a_store_in_use_by_the_first_release_is_taken_over_whole(old_process, store_url, opened):
    before, store = contents(store_url), opened(store_url)
    assert [info.id for info in await store.sessions(Query(due_by=now_ms()))] == ["crashed"]
    due = (await store.tail("paused", None)).due
    assert (due.at_ms, due.program) == (None, "clerk")
    runs = {run.session_id: (run.status, run.input_tokens) for run in await store.runs(RunQuery())}
    assert runs == {
        "done": ("finished", 110),
        "failed": ("failed", 0),
        "paused": ("paused", 0),
        "crashed": ("running", 0),
    }
    spent = await store.usage(UsageQuery("agent", {"tenant": "a"}))
    assert {row.group: row.input_tokens for row in spent if row.input_tokens} == {"helper": 100, "clerk": 10}

    outcomes = old_process.communicate("\n", timeout=60)[0].splitlines()
    assert len(outcomes) == 6
    assert all(line.startswith("StoreError") and "newer format" in line for line in outcomes), outcomes
    assert contents(store_url) == before

    async with Runtime(store_url) as runtime:
        assert len((await runtime.open("wide")).metadata) == 1_100
        done = await runtime.session(clerk(), "done")
        assert await done.call(first_release.double, {"number": 50}, key="step") == 4
        paused = await runtime.session(agent := clerk("Refunded"), "paused")
        await paused.approve(paused.pending[0].id)
        assert (await (await paused.resume()).output()).value == "Refunded"
        assert agent.model.requests[0].messages[-1].tool_results[0].content == "refunded A17"
        (run,) = await runtime.resume_unfinished(agent := clerk("Unsure", "Served"))
        assert (await run.output()).value == "Unsure"
        assert (await (await (await runtime.session(agent, "crashed")).resume()).output()).value == "Served"
    (unknown,) = await store.runs(RunQuery(unknown=True))
    assert (unknown.session_id, unknown.unknown[0].name) == ("crashed", "pay")


async def test_a_migration_that_is_killed_changes_nothing(sample, opened):  # noqa: F811
    before = contents(sample)
    body = """
        from perdure.stores import backfill
        backfill.changes_since_creation = lambda *_: (print("migrating"), time.sleep(100))
        await store.info("s")
    """
    async with program(sample, body) as process:
        assert await process.stdout.readline() == b"migrating\n"
    assert (stored_format(sample), contents(sample)) == (1, before)
    assert await opened(sample).runs(RunQuery())
    assert (stored_format(sample), contents(sample)) == (FORMAT, before)


async def test_many_may_start_at_once_however_long_it_takes(sample, opened, monkeypatch):  # noqa: F811
    work, migrators = backfill.changes_since_creation, set()

    def slowly(*arguments):
        migrators.add(threading.get_ident())
        time.sleep(0.3)
        return work(*arguments)

    monkeypatch.setattr(schema, "BUSY_SECONDS", 0.2)
    monkeypatch.setattr(backfill, "changes_since_creation", slowly)
    found = await asyncio.gather(*(opened(sample).runs(RunQuery()) for _ in range(4)))
    assert found[0] and all(runs == found[0] for runs in found) and len(migrators) == 1


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE entries SET body = 'not json' WHERE seq = 3",
        "DELETE FROM entries WHERE seq = 3",
        """UPDATE entries SET body = '{"type":"tool_finished","call_id":"no","name":"a","content":""}' WHERE seq = 2""",
    ],
)
async def test_a_session_that_cannot_be_read_does_not_stop_the_migration(sample, opened, damage, caplog):  # noqa: F811
    sql(sample, "UPDATE sessions SET status = 'running' WHERE parent IS NULL")
    sql(sample, "UPDATE inbox SET body = '{'")
    sql(sample, damage)
    before = contents(sample)
    ((info, due),) = (await opened(sample).claim(Claim(["support"], now_ms(), 0, 9))).sessions
    assert due == Due(info.updated_ms, "support", "")
    assert f"{info.id!r} cannot be read" in caplog.text
    assert contents(sample) == before


async def test_a_process_stops_writing_once_the_store_has_a_later_format(store_url, opened):
    store = opened(store_url)
    lease = await leased(store)
    await store.create([new("t", inbox={"k": steer()}, due=Due(1, "a", "1"))])
    before = contents(store_url)
    sql(store_url, "PRAGMA user_version = 99" if store_url.startswith("sqlite") else "UPDATE store SET format = 99")
    for write in (
        lambda: store.append(lease, commit(0, notes(1))),
        lambda: store.create([new("u")]),
        lambda: store.post("s", "k", steer()),
        lambda: store.withdraw("t", "k"),
        lambda: store.set_metadata("s", {"a": 1}),
        lambda: store.delete("t"),
        lambda: store.acquire("t"),
        lambda: store.reserve(Reservation("t", "1", "token")),
        lambda: store.claim(Claim(["a"], 5, 9, 1)),
        lambda: store.postpone("t", 1),
        lambda: store.offer("worker", ["a"]),
    ):
        with pytest.raises(StoreError, match="newer format 99"):
            await write()
    assert contents(store_url) == before
