"""What every store must do for scheduling: due times, claims, reservations and offers."""

import asyncio
import random

import pytest

from perdure.journal import entries as e
from perdure.journal.due import Due
from perdure.ports.scheduling import Plan, QueueInfo, Ticks
from perdure.ports.store import DUE_WORK, Claim, Query, Reservation
from perdure.stores.memory import MemoryStore
from perdure.types.errors import LeaseLostError
from tests.stores.helpers import commit, eventually, leased, new, prompt, steer


async def due(store, session_id="s"):
    return (await store.tail(session_id, None)).due


async def reserved(store, session_id="s"):
    return (await store.tail(session_id, None)).reserved


async def claimed(store, now=100, programs=("a",), limit=10, skipping=()):
    found = await store.claim(Claim(programs, now, now + 50, limit, skipping))
    return [info.id for info, _ in found.sessions]


def in_a_loop_of_its_own(work):
    return asyncio.to_thread(asyncio.run, work)


async def test_an_idle_session_is_due_for_the_earliest_run_that_is_asked_for(store):
    await store.create([new("s")])
    await store.post("s", "steer", steer())
    assert await due(store) is None
    await store.post("s", "run:1", prompt("1", agent="a", at=5, not_before=90))
    await store.post("s", "run:2", prompt("2", agent="b", at=10))
    assert await due(store) == Due(10, "b", "2")
    await store.withdraw("s", "run:2")
    assert await due(store) == Due(90, "a", "1")
    await store.withdraw("s", "run:1")
    assert await due(store) is None


@pytest.mark.parametrize(("deadline", "expected"), [(None, 20), (90, 20), (15, 15)])
async def test_only_what_may_wake_a_parked_run_brings_it_forward(store, deadline, expected):
    await store.create([new("s", status="waiting", due=Due(deadline, "a", "1"))])
    await store.post("s", "run:2", prompt("2", at=10))
    assert await due(store) == Due(deadline, "a", "1")
    await store.post("s", "signal:k", e.Signalled("paid", "k", at=20))
    assert await due(store) == Due(expected, "a", "1")


async def test_a_commit_does_not_hide_a_post_that_raced_with_it(store):
    lease = await leased(store)
    await store.post("s", "signal:k", e.Signalled("paid", "k", at=20))
    version = await store.append(lease, commit(0, [], "waiting", due=Due(None, "a", "1")))
    assert await due(store) == Due(20, "a", "1")
    await store.append(lease, commit(0, [], "waiting", due=Due(None, "a", "1"), inbox_version=version))
    assert await due(store) == Due(None, "a", "1")
    await store.post("s", "run:2", prompt("2", agent="b", at=30))
    await store.append(lease, commit(0, [], "finished", inbox_version=version))
    assert await due(store) == Due(30, "b", "2")


async def test_every_store_keeps_the_due_that_the_one_in_memory_does(store):
    choose, stores = random.Random(7), (store, MemoryStore())
    leases = [await leased(one) for one in stores]
    for step in range(200):
        key, at = str(choose.randrange(6)), choose.randrange(5)
        items = [
            prompt(key, at=at),
            steer(),
            e.Interrupt(key, at=at),
            e.RunResumed(key, choose.choice(["", "b"]), at=at),
        ]
        item, status = choose.choice(items), choose.choice(["running", "paused", "finished"])
        version = (await store.tail("s", None)).inbox_version - choose.randrange(2)
        worked_out = Due(choose.choice([None, at]), "a", key) if status != "finished" else None
        action = choose.randrange(3)
        for one, lease in zip(stores, leases, strict=True):
            if action == 0:
                await one.post("s", key, item)
            elif action == 1:
                await one.withdraw("s", key)
            else:
                await one.append(lease, commit(0, [], status, due=worked_out, inbox_version=version))
        assert await store.tail("s", None) == await stores[1].tail("s", None), step


async def test_sessions_are_listed_by_what_is_due(store):
    dues = {"soon": Due(10, "a", "1"), "late": Due(90, "b", "1"), "parked": Due(None, "a", "1"), "idle": None}
    await store.create([*(new(name, due=one) for name, one in dues.items()), new("c", parent="idle", due=dues["soon"])])
    for query, expected in [
        (Query(due_by=10), ["soon"]),
        (Query(due_by=90), ["late", "soon"]),
        (Query(due_by=90, programs=["b"]), ["late"]),
        (Query(programs=["a"]), ["parked", "soon"]),
        (Query(programs=[]), []),
        (Query(due_by=10, parent="idle"), ["c"]),
    ]:
        assert [info.id for info in await store.sessions(query)] == expected


async def test_a_claim_gives_the_longest_due_first_and_says_when_to_ask_again(store):
    times = {"a30": 30, "b20": 20, "a10": 10, "c5": 5, "b300": 300, "a200": 200, "c150": 150, "a": None}
    await store.create([new(name, due=Due(at, name[0], "1"), metadata={"n": at}) for name, at in times.items()])
    await store.create([new("child", parent="a", due=Due(1, "a", "1"))])
    found = await store.claim(Claim(["a", "b", "a"], 100, 150, 2))
    assert found.sessions == [
        (await store.info("a10"), Due(10, "a", "1")),
        (await store.info("b20"), Due(20, "b", "1")),
    ]
    assert found.next_ms == 200
    assert await claimed(store, limit=0) == await claimed(store, programs=[]) == []
    assert await claimed(store, 149, ["a", "b"]) == ["a30"]
    assert await claimed(store, 150, ["a", "b"]) == ["a10", "b20"]
    assert (await store.claim(Claim(["c"], 150, 160, 9))).next_ms is None


async def test_each_session_goes_to_one_of_many_claims(store):
    await store.create([new(str(n), due=Due(n, "a", "1")) for n in range(40)])
    shares = await asyncio.gather(*(claimed(store, limit=5) for _ in range(10)))
    assert sorted(int(one) for share in [*shares, await claimed(store, limit=40)] for one in share) == list(range(40))


async def test_a_claim_passes_over_what_is_leased_reserved_postponed_or_skipped(store):
    names = ["leased", "reserved", "postponed", "skipped", "free"]
    await store.create([new(name, due=Due(at, "a", "1"), metadata={"is": name}) for at, name in enumerate(names)])
    lease = await store.acquire("leased")
    await store.reserve(reservation := Reservation("reserved", "1", "token"))
    await store.reserve(Reservation("free", "another run", "token"))
    await store.postpone("postponed", 101)
    assert await claimed(store, limit=1, skipping=[("is", "skipped"), ("is", 7)]) == ["free"]
    await store.release(lease)
    await store.release(reservation)
    assert await claimed(store) == ["leased", "reserved", "skipped"]
    await store.release(await store.acquire("free"))
    assert await claimed(store, 101) == ["postponed", "free"]


async def test_a_claim_can_start_further_down_the_queue(store):
    await store.create([new(str(at), due=Due(at, "a", "1")) for at in (10, 20, 30, 200)])
    found = await store.claim(Claim(["a"], 100, 150, 10, from_ms=20))
    assert ([info.id for info, _ in found.sessions], found.next_ms) == (["20", "30"], 200)
    assert await claimed(store) == ["10"]


async def test_a_run_is_reserved_for_one_caller_at_a_time(store):
    await store.create([new("s")])
    first, second = Reservation("s", "1", "a.b"), Reservation("s", "1", "other")
    assert await store.post("s", "run:1", prompt("1"), first)
    assert not await store.post("s", "run:1", prompt("1"), second)
    assert not await store.post("s", "run:1", prompt("1"), first)
    assert (await store.reserve(second), await store.reserve(first)) == (False, True)
    await store.release(second)
    assert await reserved(store) == {"1": "a.b"}
    await store.release(first)
    assert await reserved(store) == {}
    assert sum(await asyncio.gather(*(store.reserve(Reservation("s", "1", str(n))) for n in range(10)))) == 1


async def test_a_reservation_ends_with_its_run_or_its_prompt(store):
    lease = await leased(store)
    for run_id in "123":
        await store.post("s", f"run:{run_id}", prompt(run_id), Reservation("s", run_id, "token"))
    await store.append(lease, commit(0, [prompt("1"), e.RunPaused("1")], taken=["run:1"]))
    await store.withdraw("s", "run:2")
    assert await reserved(store) == {"1": "token", "3": "token"}
    await store.append(lease, commit(2, [e.RunEnded("1", "failed")]))
    assert await reserved(store) == {"3": "token"}
    await store.delete("s")
    await store.create([new("s")])
    assert await reserved(store) == {}


async def test_a_reservation_can_be_released_while_its_post_is_under_way(store):
    await store.create([new("s")])
    posting = asyncio.create_task(store.post("s", "run:1", prompt("1"), mine := Reservation("s", "1", "token")))
    await asyncio.sleep(0)
    posting.cancel()
    await store.release(mine)
    await asyncio.sleep(0.1)
    assert await store.reserve(Reservation("s", "1", "other"))


async def test_offers_are_those_of_live_workers(store):
    await store.offer("one", ["a", "b"])
    await store.offer("two", ["b", "c"])
    await store.offer("two", ["b", "d"])
    assert await store.offered() == {"a", "b", "d"}
    await store.offer("one", [])
    await store.offer("never made", [])
    assert await store.offered() == {"b", "d"}


async def test_a_queue_counts_its_workers_and_the_due_sessions_that_have_no_owner(store):
    dues = {"due": Due(1, "a", "1"), "owned": Due(1, "a", "1"), "later": Due(9, "c", "1"), "lost": Due(2, "d", "1")}
    await store.create([new(name, due=due) for name, due in dues.items()])
    await store.acquire("owned")
    await store.offer("one", ["a", "b"])
    await store.offer("two", ["a"])
    assert await store.queues(5) == [QueueInfo("a", 1, 2), QueueInfo("b", 0, 1), QueueInfo("d", 1, 0)]


async def test_a_schedule_moves_on_once_and_only_together_with_its_session(store):
    start, fired = Ticks(plan := Plan("a", 60), 1), Ticks(Plan("b", "0 3 * * *", "Europe/Oslo", {"t": 1}), 2, 2)
    assert await store.tick("other", None, start)
    assert (await store.ticks("nightly"), await store.tick("nightly", None, start)) == ({}, True)
    assert not await store.tick("nightly", None, Ticks(plan, 5))
    moves = await asyncio.gather(*(store.tick("nightly", 1, fired, new(name)) for name in "ab"))
    assert sorted(moves) == [False, True]
    assert moves == [await store.info(name) is not None for name in "ab"]
    assert not await store.tick("nightly", 2, Ticks(plan, 3, 3), new("ab"[moves.index(True)]))
    assert await store.ticks("nightly") == {"nightly": fired}
    assert await store.ticks() == {"nightly": fired, "other": start}


async def take_all(store):
    await store.offer("worker", ["a"])
    await store.reserve(Reservation("s", "1", "token"))
    return await store.acquire("s")


async def test_what_a_loop_took_ends_when_it_closes(store):
    await store.create([new("s", due=Due(1, "a", "1"))])
    lost = await in_a_loop_of_its_own(take_all(store))
    assert (await reserved(store), await store.offered(), await claimed(store)) == ({}, set(), ["s"])
    lease = await store.acquire("s")
    assert (lost.follows_crash, lease.follows_crash) == (False, True)
    with pytest.raises(LeaseLostError):
        await store.append(lost, commit(0, []))
    await store.release(lease)
    assert not (await store.acquire("s")).follows_crash


@pytest.mark.parametrize("ending", ["loop", "store"])
async def test_others_see_that_a_loop_or_a_store_has_closed(store_url, opened, ending):
    mine, other = opened(store_url), opened(store_url)
    await mine.create([new("s", due=Due(1, "a", "1"))])
    loop = asyncio.new_event_loop()
    await asyncio.to_thread(loop.run_until_complete, take_all(mine))
    assert (await reserved(other), await other.offered(), await claimed(other)) == ({"1": "token"}, {"a"}, [])
    assert await other.acquire("s") is None
    if ending == "store":
        await mine.close()
    else:
        loop.close()
    assert await eventually(lambda: claimed(other)) == ["s"]
    assert (await reserved(other), await other.offered()) == ({}, set())
    assert (await other.acquire("s")).follows_crash
    loop.close()


async def check_due_work_is_heard(writer, watcher):
    heard = []
    watcher.watch(DUE_WORK, heard.append)
    await watcher.create([new("s")])
    lease = await writer.acquire("s")
    for change in (
        lambda: writer.create([new("job", due=Due(1, "a", "1"))]),
        lambda: writer.post("s", "run:1", prompt("1")),
        lambda: writer.release(lease),
    ):
        await asyncio.sleep(0.15)
        heard.clear()
        await change()
        await eventually(lambda: heard)


async def test_a_scheduler_hears_of_due_work(store):
    await check_due_work_is_heard(store, store)


async def test_a_scheduler_hears_of_due_work_from_elsewhere(store_url, opened, monkeypatch):
    monkeypatch.setattr("perdure.stores.postgres.notifier.POLL_SECONDS", 600)
    await check_due_work_is_heard(opened(store_url), opened(store_url))
