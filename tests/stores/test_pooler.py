"""PostgreSQL behind PgBouncer, as hosted databases often are."""

import asyncio

import pytest

from perdure import Agent, Runtime
from perdure.ports.operations import RunQuery
from perdure.ports.store import DUE_WORK
from perdure.stores.postgres import notifier
from tests.stores.helpers import eventually, new, prompt
from tests.stores.test_format_1 import sample  # noqa: F401
from tests.support.chat_server import call
from tests.support.pgbouncer import pgbouncer


def add(a: int, b: int) -> int:
    return a + b


async def test_fifty_runs_share_four_server_connections(postgres_url, serve):
    server = serve(lambda body: "Done" if body["messages"][-1]["role"] == "tool" else call("add", a=1, b=2))
    agent = Agent(server.model(), tools=[add])
    with pgbouncer(postgres_url, "transaction") as url:
        async with Runtime(url) as first, Runtime(url) as second:
            outputs = await asyncio.gather(*(agent.run("Add", runtime=(first, second)[n % 2]) for n in range(50)))
    assert [output.value for output in outputs] == ["Done"] * 50


@pytest.mark.parametrize("mode", ["transaction", "session"])
async def test_changes_are_heard_by_a_quick_poll_only_where_listening_fails(postgres_url, opened, monkeypatch, mode):
    monkeypatch.setattr(notifier, "POLL_SECONDS", 600)
    if mode == "session":
        monkeypatch.setattr(notifier, "POLL_ONLY_SECONDS", 600)
    with pgbouncer(postgres_url, mode) as url:
        writer, watcher, heard, due = opened(url), opened(url), [], []
        await writer.create([new("s")])
        watcher.watch("s", heard.append)
        watcher.watch(DUE_WORK, due.append)
        await eventually(lambda: heard)
        heard.clear()
        due.clear()
        await writer.post("s", "run:1", prompt("1"))
        await eventually(lambda: heard and due)
        await asyncio.gather(writer.close(), watcher.close())


@pytest.mark.parametrize("store_url", ["postgresql"], indirect=True)
async def test_a_store_is_migrated_through_it(sample, opened):  # noqa: F811
    with pgbouncer(sample, "transaction") as url:
        store = opened(url)
        assert await store.runs(RunQuery())
        await store.close()
