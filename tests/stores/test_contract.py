"""What every store must do."""

import asyncio

import pytest
from msgspec.structs import replace

from perdure.journal import entries as e
from perdure.ports import store as port
from perdure.ports.store import Query
from perdure.types.errors import LeaseLostError, NotFoundError, SessionError
from perdure.types.messages import MediaPart, Message
from tests.stores.helpers import commit, eventually, leased, new, notes, prompt, steer


async def ids(store, **query):
    return [info.id for info in await store.sessions(Query(**query))]


async def test_a_session_comes_back_as_it_was_made(store):
    waiting = {"z": steer("first"), "run:2": prompt("2"), "a": steer("last")}
    made = new("s", [prompt("1"), *notes("a")], waiting, status="running", metadata={"b": [1], "a": None})
    assert await store.create([made])
    assert await store.info("s") == replace(made.info, entries=2)
    assert list((await store.info("s")).metadata) == ["b", "a"]
    tail = await store.tail("s", 0)
    assert (tail.entries, list(tail.inbox.items())) == (made.entries, list(waiting.items()))
    assert await store.find("s", "run:1") == (1, made.entries[0])
    assert await store.info("other") is None


@pytest.mark.parametrize("batch", [["b", "a"], ["b", "b"]])
async def test_creation_is_all_or_none(store, batch):
    assert await store.create([new("a")])
    assert not await store.create([new(session_id) for session_id in batch])
    assert await ids(store) == ["a"]


async def test_one_of_many_creators_wins(store):
    assert sum(await asyncio.gather(*(store.create([new("s")]) for _ in range(10)))) == 1


async def test_a_missing_session_is_named(store):
    for call in (
        lambda: store.set_metadata("nope", {}),
        lambda: store.delete("nope"),
        lambda: store.read("nope", range(1, 2)),
        lambda: store.tail("nope", 0),
        lambda: store.snapshot("nope"),
        lambda: store.find("nope", "key"),
        lambda: store.post("nope", "key", steer()),
        lambda: store.withdraw("nope", "key"),
        lambda: store.acquire("nope"),
        lambda: store.reserve(port.Reservation("nope", "1", "token")),
        lambda: store.postpone("nope", 1),
        lambda: store.sessions(Query(after="nope")),
    ):
        with pytest.raises(NotFoundError, match="nope"):
            await call()


async def test_entries_are_read_by_number_as_far_as_they_exist(store):
    lease = await leased(store)
    await store.append(lease, commit(0, notes(1, 2)))
    await store.append(lease, commit(2, notes(3, 4), "finished", total_tokens=7, snapshot=b"\0state"))
    await store.append(lease, commit(4, [], "finished", total_tokens=7))
    assert await store.read("s", range(2, 10**12)[:100]) == notes(2, 3, 4)
    assert await store.read("s", [-1, 0, 1, 3, 9, 10**30]) == notes(1, 3)
    assert await store.read("s", []) == await store.read("s", range(5, 9)) == []
    assert [(await store.tail("s", after)).entries for after in (None, 2, 4, 9)] == [[], notes(3, 4), [], []]
    assert await store.snapshot("s") == b"\0state"
    info = await store.info("s")
    assert (info.entries, info.status, info.total_tokens) == (4, "finished", 7)


@pytest.mark.parametrize(
    "text", ["'); DROP TABLE sessions; --", '%s {a,"b"} \\ ? $1', "NULL", "é 日本 🙂\r\n", "x" * 500]
)
async def test_any_text_stays_text(store, text):
    await store.create([new(text, agent=text, metadata={text: text})])
    assert await store.post(text, text, steered := steer(text))
    assert (await store.tail(text, None)).inbox == {text: steered}
    await store.append(await store.acquire(text), commit(0, entries := [prompt(text, text + "\0")], taken=[text]))
    assert await store.find(text, e.run_key(text)) == (1, entries[0])
    assert await ids(store, agent=text, metadata={text: text}) == [text]


async def test_a_key_is_posted_once_even_after_it_has_been_journaled(store):
    lease = await leased(store)
    assert sum(await asyncio.gather(*(store.post("s", "run:1", prompt("1")) for _ in range(10)))) == 1
    seq, item = await store.find("s", "run:1")
    assert seq is None
    await store.append(lease, commit(0, [*notes("before"), item], taken=["run:1"]))
    assert not await store.post("s", "run:1", prompt("1", "again"))
    assert await store.find("s", "run:1") == (2, item)
    assert await store.find("s", "run:2") is None
    assert (await store.tail("s", None)).inbox == {}


async def test_the_inbox_keeps_its_order_and_counts_its_changes(store):
    lease = await leased(store)
    start = (await store.tail("s", None)).inbox_version
    for key in "cab":
        await store.post("s", key, steer(key))
    assert await store.withdraw("s", "c")
    assert not await store.withdraw("s", "c")
    await store.post("s", "c", steer())
    tail = await store.tail("s", None)
    assert (list(tail.inbox), tail.inbox_version) == (["a", "b", "c"], start + 5)
    assert await store.append(lease, commit(0, [], taken=["a"])) == start + 5


async def test_each_type_of_item_has_its_own_room_in_the_inbox(store, monkeypatch):
    monkeypatch.setattr(port, "MAX_INBOX", 2)
    monkeypatch.setattr(port, "MAX_SIGNALS", 2)
    await store.create([new("s")])
    for kind, make in enumerate([steer, prompt, lambda key: e.Signalled("paid", key)]):
        assert [await store.post("s", key, make(key)) for key in (f"{kind}a", f"{kind}b")] == [True, True]
        with pytest.raises(SessionError, match="2 items waiting"):
            await store.post("s", "more", make("more"))
    assert not await store.post("s", "0a", steer())
    assert await store.withdraw("s", "0a")
    assert await store.post("s", "more", steer())
    assert await store.post("s", "stop", e.Interrupt("1"))


async def test_there_is_one_lease_at_a_time(store):
    await store.create([new("s")])
    (first,) = filter(None, await asyncio.gather(*(store.acquire("s") for _ in range(10))))
    await store.release(first)
    second = await store.acquire("s")
    await store.release(first)
    assert second.epoch != first.epoch
    assert await store.acquire("s") is None


@pytest.mark.parametrize("times", [1, 2])
async def test_a_cancelled_acquire_leaves_no_lease_behind(store, times):
    await store.release(await leased(store))
    task = asyncio.create_task(store.acquire("s"))
    for _ in range(times):
        await asyncio.sleep(0)
        task.cancel()
    (result,) = await asyncio.gather(task, return_exceptions=True)
    if isinstance(result, port.Lease):
        await store.release(result)
    assert await eventually(lambda: store.acquire("s"))


async def test_a_stale_writer_writes_nothing(store):
    old = await leased(store)
    await store.release(old)
    lease = await store.acquire("s")
    await store.post("s", "here", steer())
    await store.append(lease, commit(0, notes(1)))
    before = await store.tail("s", 0), await store.info("s")
    for writer, head, taken in [(old, 1, []), (lease, 0, []), (lease, 2, []), (lease, 1, ["gone"])]:
        with pytest.raises(LeaseLostError):
            await store.append(writer, commit(head, notes(2), "failed", taken=["here", *taken], snapshot=b"x"))
    assert (await store.tail("s", 0), await store.info("s")) == before
    assert await store.snapshot("s") is None


async def test_what_is_staged_outlasts_its_lease_and_goes_with_the_next_commit(store):
    old = await leased(store)
    await store.save_staged(old, 0, "first\nsecond")
    await store.release(old)
    lease = await store.acquire("s")
    for writer, head in [(old, 0), (lease, 1)]:
        with pytest.raises(LeaseLostError):
            await store.save_staged(writer, head, "stale")
    assert ((tail := await store.tail("s", 0)).entries, tail.staged) == ([], "first\nsecond")
    await store.append(lease, commit(0, notes(1)))
    assert (await store.tail("s", 0)).staged is None


async def test_a_lease_does_not_carry_over_to_a_session_made_again(store):
    old = await leased(store)
    await store.delete("s")
    assert await leased(store)
    with pytest.raises(LeaseLostError):
        await store.append(old, commit(0, notes(1)))


async def test_an_item_is_withdrawn_or_taken_but_never_both(store):
    lease, head = await leased(store), 0
    for key in map(str, range(20)):
        await store.post("s", key, steer())
        race = [store.append(lease, commit(head, notes(key), taken=[key])), store.withdraw("s", key)]
        tasks = {one: asyncio.create_task(one) for one in (race if int(key) % 2 else race[::-1])}
        taken, withdrawn = await asyncio.gather(*(tasks[one] for one in race), return_exceptions=True)
        assert withdrawn is isinstance(taken, LeaseLostError)
        head += not withdrawn
    assert (await store.info("s")).entries == head


async def test_sessions_are_listed_newest_first_by_page_and_filter(store):
    for n in range(6):
        metadata = {"team": "ab"[n % 2], "n": n, "where": {"x": 1, "y": 2}}
        await store.create([new(f"s{n}", agent="ab"[n // 3], status=("paused", "finished")[n > 3], metadata=metadata)])
    await store.create([new("child", parent="s0", status="paused")])
    assert await ids(store, limit=2) == ["s5", "s4"]
    assert await ids(store, limit=2, after="s4") == ["s3", "s2"]
    assert await ids(store, status="paused", metadata={"team": "b"}) == ["s3", "s1"]
    assert await ids(store, agent="b", metadata={"team": "a", "where": {"y": 2, "x": 1}}) == ["s4"]
    assert await ids(store, metadata={"n": "1"}) == await ids(store, metadata={"n": True}) == []
    assert await ids(store, parent="s0") == ["child"]
    await store.set_metadata("s3", {"team": "c"})
    assert await ids(store, metadata={"team": "b"}) == ["s5", "s1"]
    assert await ids(store, metadata={"team": "c"}) == ["s3"]


async def test_metadata_is_not_shared_with_the_caller(store):
    await store.create([new("a", metadata=(first := {"tags": ["x"]})), new("b")])
    await store.set_metadata("b", second := {"tags": ["x"]})
    for metadata in (first, second, (await store.info("a")).metadata):
        metadata["tags"].append("y")
    assert await ids(store, metadata={"tags": ["x"]}) == ["b", "a"]


async def test_deleting_takes_descendants_and_leaves_shared_media(store):
    shown = e.Steered(Message("user", (MediaPart("image/png", b"\x89PNG\0" * 1000),)))
    await store.create([new("a", [shown]), new("a/1", parent="a"), new("a/1/2", [shown], parent="a/1"), new("b")])
    await store.post("b", "k", shown)
    await store.append(await store.acquire("b"), commit(0, [shown]))
    await store.delete("a")
    assert [await store.info(session_id) for session_id in ("a", "a/1", "a/1/2")] == [None] * 3
    tail = await store.tail("b", 0)
    assert (tail.entries, tail.inbox) == ([shown], {"k": shown})
    assert await store.create([new("a")])
    assert (await store.tail("a", 0)).entries == []


async def test_a_watcher_hears_of_changes_until_it_stops(store):
    lease, heard = await leased(store), []
    stop = store.watch("s", heard.append)
    await store.append(lease, commit(0, notes(1)))
    await eventually(lambda: "journal" in heard)
    heard.clear()
    await store.post("s", "k", steer())
    await eventually(lambda: "inbox" in heard)
    stop()
    heard.clear()
    await store.withdraw("s", "k")
    await asyncio.sleep(0.1)
    assert heard == []


async def test_a_store_serves_several_event_loops(store):
    await store.create([new("s")])
    posts = (asyncio.to_thread(asyncio.run, store.post("s", key, steer())) for key in "abc")
    assert await asyncio.gather(*posts) == [True] * 3
    assert sorted((await store.tail("s", None)).inbox) == ["a", "b", "c"]
