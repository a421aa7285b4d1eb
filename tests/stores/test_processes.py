"""What a store that outlives its process must do besides."""

import asyncio
import os
import sys
import textwrap
from contextlib import asynccontextmanager

import pytest

from perdure.journal import entries as e
from perdure.types.errors import StoreError
from perdure.types.messages import MediaPart, Message
from tests.stores.helpers import commit, eventually, leased, new, notes, sql, steer
from tests.support.needs import ROOT

PRELUDE = """
import asyncio, os, sys, time
from perdure.stores import open_store
from tests.stores.helpers import *
store = open_store(sys.argv[1])
async def main():
{}
asyncio.run(main())
"""


@asynccontextmanager
async def program(url, body):
    code = PRELUDE.format(textwrap.indent(textwrap.dedent(body), "    "))
    process = await asyncio.create_subprocess_exec(sys.executable, "-u", "-c", code, url, stdout=-1, cwd=ROOT)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_many_can_set_a_store_up_at_once(store_url, opened):
    stores = [opened(store_url) for _ in range(8)]
    assert all(await asyncio.gather(*(store.create([new(str(n))]) for n, store in enumerate(stores))))
    assert sql(store_url, "SELECT count(*) FROM sessions") == [(8,)]


async def test_a_watcher_hears_of_changes_made_elsewhere(store_url, opened):
    writer, reader, heard = opened(store_url), opened(store_url), []
    lease = await leased(writer)
    reader.watch("s", heard.append)
    await writer.append(lease, commit(0, notes(1)))
    await eventually(lambda: heard)
    for change in (
        lambda: writer.post("s", "k", steer()),
        lambda: writer.withdraw("s", "k"),
        lambda: writer.delete("s"),
    ):
        await asyncio.sleep(0.1)
        heard.clear()
        await change()
        await eventually(lambda: "inbox" in heard)


async def test_a_lease_lasts_as_long_as_its_process_however_busy(store_url, opened):
    body = """
        await store.append(await leased(store), commit(0, notes(1)))
        print("holding")
        time.sleep(100)
    """
    store = opened(store_url)
    async with program(store_url, body) as owner:
        assert await owner.stdout.readline() == b"holding\n"
        await asyncio.sleep(3 if "lease_seconds" in store_url else 0)
        assert await store.acquire("s") is None
    lease = await (eventually(lambda: store.acquire("s")) if "lease_seconds" in store_url else store.acquire("s"))
    await store.append(lease, commit(1, notes(2)))
    assert await store.read("s", range(1, 3)) == notes(1, 2)


async def test_closing_ends_its_leases_and_it_can_be_used_again(store_url, opened):
    first, second = opened(store_url), opened(store_url)
    await leased(first)
    await first.close()
    assert await second.acquire("s")
    assert await first.acquire("s") is None


async def test_a_forked_child_is_another_process(store_url):
    body = """
        lease = await leased(store)
        async def child():
            print(await store.acquire("s"), await store.post("s", "k", steer()))
            await store.close()
        if (pid := await asyncio.to_thread(lambda: os.fork() or os._exit(asyncio.run(child()) or 0))):
            os.waitpid(pid, 0)
        await store.append(lease, commit(0, notes(1), taken=["k"]))
        print(await open_store(sys.argv[1]).acquire("s"))
    """
    async with program(store_url, body) as parent:
        assert await parent.stdout.read() == b"None True\nNone\n"


async def test_a_file_is_stored_once_and_goes_with_its_last_user(store_url, opened):
    store, shown = opened(store_url), e.Steered(Message("user", (MediaPart("image/png", os.urandom(50_000)),)))
    await store.create([new("a", [shown, shown]), new("b", inbox={"k": shown})])
    assert sql(store_url, "SELECT count(*), (SELECT max(length(body)) < 500 FROM entries) FROM media") == [(1, True)]
    await store.delete("a")
    assert sql(store_url, "SELECT count(*) FROM media") == [(1,)]
    await store.delete("b")
    for table in ("media", "media_uses", "entries", "inbox", "sessions"):
        assert sql(store_url, f"SELECT count(*) FROM {table}") == [(0,)]


@pytest.mark.parametrize("damage", ["DELETE FROM entries WHERE seq = 2", "UPDATE entries SET body = '{' WHERE seq = 2"])
async def test_a_damaged_journal_is_reported_and_never_read_around(store_url, opened, damage):
    store = opened(store_url)
    await store.create([new("s", notes(1, 2, 3))])
    sql(store_url, damage)
    for reading in (lambda: store.tail("s", 0), lambda: store.read("s", range(1, 4)), lambda: store.read("s", [2])):
        with pytest.raises(StoreError, match=r"[Rr]estore a backup"):
            await reading()


async def test_one_caller_s_bad_data_fails_nobody_else(store_url, opened):
    store = opened(store_url)
    calls = [store.create([new(session_id)]) for session_id in ("a", "b", "\ud800", "c")]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [result if result is True else type(result) for result in results] == [True, True, StoreError, True]
