"""What can go wrong between a process and its database."""

import asyncio
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from perdure.ports.store import Query
from perdure.stores import open_store
from perdure.stores.postgres import notifier, reads
from perdure.types.errors import ConfigError, LeaseLostError, StoreError
from tests.stores.helpers import commit, eventually, leased, new, notes, prompt, sql, steer
from tests.support import postgres
from tests.support.postgres import PASSWORD, Postgres, free_port, shared_server


class Wire:
    """A loopback relay to the database that can lose the answer to a request, or everything."""

    def __init__(self, url):
        self.url = url
        self.lost = 0
        self.is_down = False
        self.meanwhile = None  # awaited after the request has taken effect, and before the connection drops
        self._mark = None

    def lose_answer_to(self, mark):
        self._mark = mark.encode()

    async def __aenter__(self):
        self._port = urlsplit(self.url).port
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = self.url.replace(f":{self._port}/", f":{self._server.sockets[0].getsockname()[1]}/")
        return self

    async def __aexit__(self, *_):
        self.is_down = True
        self._server.close()

    async def _relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        is_doomed = False

        async def carry(reader, writer):
            nonlocal is_doomed
            try:
                while (data := await reader.read(65536)) and not self.is_down:
                    if reader is from_client and self._mark and self._mark in data:
                        is_doomed, self._mark = True, None
                    elif reader is from_server and is_doomed:
                        self.lost += 1
                        if self.meanwhile:
                            await self.meanwhile()
                        break
                    writer.write(data)
            finally:
                to_client.close()
                to_server.close()

        await asyncio.gather(carry(from_client, to_server), carry(from_server, to_client), return_exceptions=True)


async def test_a_write_whose_answer_is_lost_happens_once(postgres_url, opened):
    async with Wire(postgres_url) as wire:
        store = opened(wire.url)
        await store.info("warm")

        async def losing(mark, write):
            before = wire.lost
            wire.lose_answer_to(mark)
            result = await write
            assert wire.lost == before + 1
            return result

        assert await losing("perdure.create_session", store.create([new("s")]))
        assert await losing("COMMIT", store.create([new("a"), new("b")]))
        lease = await losing("perdure.acquire", store.acquire("s"))
        assert await losing("perdure.post", store.post("s", "run:1", prompt("1")))
        await losing("perdure.append", store.append(lease, commit(0, notes(1), taken=["run:1"])))
        await store.post("s", "k", steer())
        assert await losing("perdure.withdraw", store.withdraw("s", "k"))
        await losing("perdure.delete_session", store.delete("a"))
        tail = await store.tail("s", 0)
        assert (tail.entries, tail.inbox, await store.info("a")) == (notes(1), {}, None)


async def test_steering_that_was_taken_before_its_answer_was_lost_is_not_posted_again(postgres_url, opened):
    owner = opened(postgres_url)
    lease = await leased(owner)
    async with Wire(postgres_url) as wire:
        sender = opened(wire.url)
        await sender.info("s")
        wire.meanwhile = lambda: owner.append(lease, commit(0, [steer()], taken=["k"]))
        wire.lose_answer_to("perdure.post")
        assert await sender.post("s", "k", steer())
    tail = await owner.tail("s", 0)
    assert (len(tail.entries), tail.inbox) == (1, {})


@pytest.mark.parametrize("is_taken_over", [True, False])
async def test_an_owner_that_was_cut_off_carries_on_unless_another_has(postgres_url, opened, is_taken_over):
    async with Wire(postgres_url.replace("seconds=2", "seconds=0.5")) as wire:
        owner, rival = opened(wire.url), opened(postgres_url)
        lease = await leased(owner)
        wire.is_down = True
        writing = asyncio.create_task(owner.append(lease, commit(0, notes(1))))
        await eventually(lambda: sql(postgres_url, "SELECT NOT is_held(epoch) FROM sessions")[0][0])
        if is_taken_over:
            assert await rival.acquire("s")
        wire.is_down = False
        (result,) = await asyncio.gather(writing, return_exceptions=True)
        assert isinstance(result, LeaseLostError) == is_taken_over
        assert (await rival.info("s")).entries == (0 if is_taken_over else 1)


async def test_a_commit_answered_before_a_freeze_is_not_trusted_after_it(postgres_url, opened):
    store = opened(postgres_url)
    writing = asyncio.create_task(store.append(await leased(store), commit(0, notes(1))))
    for _ in range(2):  # which is enough to send it, and not to read the answer
        await asyncio.sleep(0)
    while not sql(postgres_url, "UPDATE sessions SET epoch = 'another.1' WHERE head = 1 RETURNING 1"):
        time.sleep(0.01)
    time.sleep(0.6)
    with pytest.raises(LeaseLostError):
        await writing


async def test_a_blocked_event_loop_with_every_spare_connection_holds_up_no_other(postgres_url, opened):
    store = opened(f"{postgres_url}&pool_size=3")
    await leased(store)
    for _ in range(3):
        await asyncio.gather(*(store.info("s") for _ in range(5)))
    reading = asyncio.gather(*(store.info("s") for _ in range(5)))
    await asyncio.sleep(0)
    with ThreadPoolExecutor() as threads:
        assert threads.submit(asyncio.run, store.info("s")).result(timeout=30).id == "s"
    assert len(await reading) == 5
    others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'perdure'"
    assert sql(postgres_url, others)[0][0] <= 3 + 2  # renewals and notifications have one each


async def test_a_cancelled_statement_leaves_its_connection_fit_for_the_next(postgres_url, opened):
    store = opened(f"{postgres_url}&pool_size=2")
    await leased(store)
    with psycopg.connect(postgres_url.partition("?")[0]) as blocker:
        blocker.execute("SELECT FROM perdure.sessions FOR UPDATE")
        for _ in range(4):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(store.set_metadata("s", {"n": 1}), 0.05)
            assert (await store.info("s")).metadata == {}


async def test_a_release_that_fails_is_made_good(postgres_url, opened):
    async with Wire(f"{postgres_url}&wait_seconds=0") as wire:
        owner = opened(wire.url)
        lease, _ = await leased(owner), await leased(owner, "keeps the owner alive")
        wire.is_down = True
        await owner.release(lease)
        with pytest.raises(StoreError, match="Nothing stored is lost"):
            await owner.info("s")
        wire.is_down = False
        await eventually(lambda: sql(postgres_url, "SELECT 1 FROM sessions WHERE id = 's' AND epoch IS NULL"))


async def test_a_restart_longer_than_a_lease_costs_only_time(opened):
    with Postgres() as server:
        url = f"{server.new_database()}?lease_seconds=2"
        owner, rival, heard = opened(url), opened(url), []
        lease = await leased(owner)
        await owner.append(lease, commit(0, notes(1)))
        await rival.info("s")
        rival.watch("s", heard.append)
        server.stop()
        waiting = asyncio.gather(owner.append(lease, commit(1, notes(2))), rival.acquire("s"))
        await asyncio.sleep(2.2)
        server.start()
        assert (await waiting)[1] is None
        assert await rival.read("s", range(1, 9)) == notes(1, 2)
        heard.clear()
        await owner.post("s", "k", steer())
        await eventually(lambda: "inbox" in heard)


async def test_word_travels_without_the_poll(postgres_url, opened, monkeypatch):
    monkeypatch.setattr(notifier, "POLL_SECONDS", 3600)
    sender, receiver, heard, text = opened(postgres_url), opened(postgres_url), [], []
    lease = await leased(sender)
    receiver.listen("s", text.append)
    receiver.watch("s", heard.append)
    await eventually(lambda: heard)  # it is listening now
    await sender.append(lease, commit(0, notes(1)))
    await eventually(lambda: "journal" in heard)
    for piece in ("a", "a", "x" * 40_000, "b"):
        sender.broadcast("s", piece)
    await eventually(lambda: "".join(text) == "aa" + "x" * 40_000 + "b")


async def test_live_text_is_notified_only_while_someone_follows_it(postgres_url, opened):
    sender, follower, channel = opened(postgres_url), opened(postgres_url), notifier._channel(notifier._LIVE, "s")
    lease = await leased(sender)

    async def say(text):
        await follower.sync_listeners()
        sender.broadcast("s", text)
        await sender.append(lease, commit(0, []))  # which waits until the text has been sent

    with psycopg.connect(postgres_url.partition("?")[0], autocommit=True) as bystander:
        bystander.execute(f'LISTEN "{channel}"')
        await say("before")
        stop = follower.listen("s", len)
        await say("during")
        stop()
        await say("after")
        assert [notice.payload for notice in bystander.notifies(timeout=0.2)] == ["0 during"]


async def test_the_poll_finds_what_no_word_was_sent_of(postgres_url, opened, monkeypatch):
    monkeypatch.setattr(notifier, "POLL_SECONDS", 0.05)
    store, heard = opened(postgres_url), []
    await store.create([new("s")])
    store.watch("s", heard.append)
    await eventually(lambda: len(heard) == 2)  # on listening, and at the first poll
    sql(postgres_url, "UPDATE sessions SET head = 1")
    await eventually(lambda: heard[2:] == ["journal"])


async def test_a_commit_is_flushed_whatever_the_server_s_default(postgres_url, opened):
    database = urlsplit(postgres_url).path[1:]
    sql(postgres_url, f"ALTER DATABASE {database} SET synchronous_commit = off")
    store = opened(postgres_url)
    lease = await leased(store)
    for head in range(5):
        ((before,),) = sql(postgres_url, "SELECT pg_current_wal_insert_lsn()::text")
        await store.append(lease, commit(head, notes(head), sync=True))
        assert sql(postgres_url, f"SELECT pg_current_wal_flush_lsn() > '{before}'") == [(True,)]


async def test_a_manager_s_inbox_is_one_indexed_query(postgres_url, opened):
    await opened(postgres_url).create([new("s", status="paused", metadata={"team": "a"})])
    sql(
        postgres_url,
        """INSERT INTO sessions (id, agent, status, metadata, head, total_tokens, created_ms, updated_ms)
        SELECT i, 'agent', 'finished', '{}', 0, 0, 0, 0 FROM generate_series(1, 10000) i;
        INSERT INTO labels SELECT n % 500, n FROM sessions; ANALYZE""",
    )
    for query in (
        Query("paused", {"team": "a"}),
        Query("paused"),
        Query(metadata={"team": "a"}),
        Query(due_by=5, programs=["a"]),
    ):
        statement, values = reads.listing(query)
        plan = str(postgres.sql(postgres_url, f"EXPLAIN {statement}", values))
        assert "Index" in plan and "Seq Scan on sessions" not in plan and "Seq Scan on labels" not in plan


async def test_a_newer_format_is_refused(postgres_url, opened):
    await opened(postgres_url).create([new("s")])
    sql(postgres_url, "UPDATE store SET format = 99")
    with pytest.raises(StoreError, match=r"newer format 99.*Upgrade"):
        await opened(postgres_url).create([new("t")])
    assert sql(postgres_url, "SELECT id FROM sessions") == [("s",)]


async def test_a_role_needs_only_a_schema_of_its_own(postgres_url, opened):
    sql(postgres_url, "CREATE ROLE modest LOGIN PASSWORD 'pw'")
    url = postgres_url.replace(f"perdure:{PASSWORD}", "modest:pw")
    with pytest.raises(StoreError, match="must own the schema `perdure`"):
        await opened(url).info("s")
    sql(postgres_url, "CREATE SCHEMA perdure AUTHORIZATION modest")
    assert await leased(opened(url))


async def test_a_read_only_database_says_so(postgres_url, opened):
    await opened(postgres_url).create([new("s")])
    store = opened(f"{postgres_url}&options=-cdefault_transaction_read_only%3Don")
    assert await store.info("s")
    with pytest.raises(StoreError, match="Name the primary"):
        await store.acquire("s")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://perdure:s3cret@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgres://perdure@127.0.0.1:{port}/postgres?password=s3cret", "password authentication failed"),
        ("postgresql://perdure:s3cret@127.0.0.1:{closed}/postgres", "Connection refused"),
        ("postgresql://perdure:" + PASSWORD + "@127.0.0.1:{port}/absent", '"absent" does not exist'),
        ("postgresql://perdure:s3cret%zz@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://perdure:a@s3cret@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://127.0.0.1:s3cret/a@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://perdure:s3cret@127.0.0.1:{port}/postgres?colour=red", "unknown parameter"),
        ("postgresql://perdure:s3cret@127.0.0.1:{port}/postgres?lease_seconds=nan", "lease_seconds"),
        ("mysql://perdure:s3cret@127.0.0.1/db", "not a store URL"),
        ("host=127.0.0.1 password=s3cret", "not a store URL"),
        ("perdure:s3cret@127.0.0.1/db", "not a store URL"),
    ],
)
async def test_an_error_names_its_cause_and_never_the_password(url, cause, opened, caplog):
    with pytest.raises((StoreError, ConfigError), match=cause) as caught:
        await opened(url.format(port=shared_server().port, closed=free_port())).info("s")
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert "s3cret" not in shown and PASSWORD not in shown


async def test_a_store_that_is_dropped_lets_its_connections_go(postgres_url):
    count = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'perdure'"
    store = open_store(postgres_url)
    await store.info("s")
    assert sql(postgres_url, count) != [(0,)]
    del store
    await eventually(lambda: sql(postgres_url, count) == [(0,)])
