"""Who gets a worker's places, and what a worker does when its runs cannot start."""

import asyncio
import time
from collections import Counter
from itertools import pairwise

import pytest

from perdure import ConfigError, Flow, RunError, Runtime, StoreError, workflow
from perdure.scheduling import scheduler, slices
from tests.stores.helpers import eventually


class Jobs:
    """Each holds its place until it is let go."""

    def __init__(self):
        self.started, self.running, self.most = [], {}, 0
        self.is_open = False

        async def work(who: str) -> None:
            self.started.append(who)
            self.running[gate := asyncio.Event()] = who
            self.most = max(self.most, len(self.running))
            if not self.is_open:
                await gate.wait()
            del self.running[gate]

        @workflow
        async def job(flow: Flow, who: str) -> None:
            await flow.call(work, who)

        self.job = job

    async def add(self, runtime, who, count):
        metadata = {"tenant": who} if who else {}
        await asyncio.gather(*(runtime.start(self.job, {"who": who}, metadata=metadata) for _ in range(count)))

    async def finish_one(self, who=None):
        """Returns who got its place."""
        before = len(self.started)
        next(gate for gate, one in self.running.items() if who in (None, one)).set()
        await eventually(lambda: len(self.started) > before)
        return self.started[-1]

    def open(self):
        self.is_open = True
        for gate in self.running:
            gate.set()


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.setattr("perdure.scheduling.shares._SEARCH_SHARE", float("inf"))  # so that no test depends on timing
    return Jobs()


async def test_a_worker_keeps_to_its_limit_and_leaves_the_rest_to_others(deployment, jobs):
    await jobs.add(web := await deployment.runtime(), "a", 8)
    await deployment.worker(jobs.job, max_runs=3)
    await eventually(lambda: len(jobs.running) == 3)
    await asyncio.sleep(0.2)
    assert (jobs.most, (await web.queues())[0].due) == (3, 5)
    await deployment.worker(jobs.job, max_runs=5)
    await eventually(lambda: len(jobs.running) == 8, 8)  # sooner than a claim runs out
    jobs.open()


async def test_a_worker_claims_no_more_than_its_runtime_lets_work(store_url, jobs):
    async with Runtime(store_url, max_runs=2) as runtime:
        await jobs.add(runtime, "a", 5)
        async with runtime.worker(jobs.job):
            await eventually(lambda: len(jobs.running) == 2)
            assert (await runtime.queues())[0].due == 3
            jobs.open()


async def test_a_run_that_never_ends_lets_others_through(deployment):
    async def step() -> None:
        await asyncio.sleep(0.02)

    @workflow
    async def count(flow: Flow, to: int) -> int:
        for _ in range(to):
            await flow.call(step)
        return to

    await deployment.worker(count, max_runs=1, slice_seconds=0.1)
    web = await deployment.runtime()
    await web.start(count, {"to": 10**6})
    await eventually(lambda: web.sessions(status="running"))
    assert await (await web.start(count, {"to": 1})).result(30) == 1


async def test_one_job_goes_ahead_of_another_tenants_backlog(deployment, jobs):
    await jobs.add(web := await deployment.runtime(), "big", 40)
    await deployment.worker(jobs.job, max_runs=4, share_by="tenant")
    await eventually(lambda: len(jobs.running) == 4)  # a lone tenant may have every place
    await jobs.add(web, "small", 1)
    assert [await jobs.finish_one("big"), await jobs.finish_one("small")] == ["small", "big"]
    jobs.open()


async def test_tenants_with_backlogs_hold_equal_shares_whoever_came_first(deployment, jobs):
    web = await deployment.runtime()
    for who in "abc":
        await jobs.add(web, who, 15)
    await deployment.worker(jobs.job, max_runs=6, share_by="tenant")
    await eventually(lambda: len(jobs.running) == 6)
    for _ in range(6):
        await jobs.finish_one()
    assert Counter(jobs.running.values()) == {"a": 2, "b": 2, "c": 2}
    assert [await jobs.finish_one("c") for _ in range(3)] == ["c"] * 3  # quick jobs lose no place to slow ones
    jobs.open()


async def test_tenants_take_turns_at_one_place_and_nothing_is_left_over(any_store_url, jobs):
    async with Runtime(any_store_url) as runtime:
        for who in ("a", "b", "c", ""):
            await jobs.add(runtime, who, 6 if who else 1)
        jobs.open()
        async with runtime.worker(jobs.job, max_runs=1, share_by="tenant"):
            await eventually(lambda: len(jobs.started) == 19)
    turns = "".join(jobs.started)
    assert set(turns[:6]) == set("abc") and all(set(turns[at : at + 3]) == set("abc") for at in range(6, 12))


@workflow
async def use(flow: Flow[str]) -> str:
    return flow.deps


async def test_a_failing_deps_factory_is_tried_later_and_later_and_spares_the_rest(deployment, monkeypatch):
    monkeypatch.setattr(slices, "_FIRST_DELAY_MS", 200)
    monkeypatch.setattr(scheduler, "_LOOK_SECONDS", 0.05)
    tries = []

    def deps(session_id, metadata):
        if session_id == "unlucky":
            tries.append(time.monotonic())
            if len(tries) <= 3:
                raise OSError("The vault is down")
        return session_id

    await deployment.worker(use, deps=deps, max_runs=1)
    web = await deployment.runtime()
    runs = [await web.start(use, session=name) for name in ("unlucky", "other")]
    assert await asyncio.gather(*(run.result(30) for run in runs)) == ["unlucky", "other"]
    gaps = [later - earlier for earlier, later in pairwise(tries)]
    assert [gap > least for gap, least in zip(gaps, (0.19, 0.39, 0.79), strict=True)] == [True] * 3, gaps


async def test_a_deps_factory_that_never_works_fails_the_run_in_the_end(deployment, monkeypatch):
    monkeypatch.setattr(slices, "_FIRST_DELAY_MS", 1)
    monkeypatch.setattr(slices, "_DEPS_ATTEMPTS", 2)
    await deployment.worker(use, deps=lambda _, metadata: metadata["tenant"])
    with pytest.raises(RunError, match="KeyError"):
        await (await (await deployment.runtime()).start(use)).result(30)


async def test_a_fault_that_all_share_is_not_tried_on_the_whole_queue(sqlite_url):
    tries = []
    async with Runtime(sqlite_url, deps=lambda *_: tries.append(time.monotonic()) or 1 / 0) as runtime:
        await asyncio.gather(*(runtime.start(use) for _ in range(50)))
        async with runtime.worker(use, max_runs=1):
            await eventually(lambda: len(tries) >= 6)
    assert tries[5] - tries[0] > 0.7


async def test_a_slow_deps_factory_holds_only_its_own_place(deployment):
    ready = asyncio.Event()

    async def deps(session_id, metadata):
        if session_id == "slow":
            await ready.wait()
        return session_id

    await deployment.worker(use, deps=deps, max_runs=2)
    web = await deployment.runtime()
    slow, *others = [await web.start(use, session=name) for name in ("slow", "a", "b")]
    assert [await run.result(30) for run in others] == ["a", "b"]
    ready.set()
    assert await slow.result(30) == "slow"


def count_claims(runtime, monkeypatch, claims, failing=lambda: False):
    claim = runtime.internal.store.claim

    async def counted(wanted):
        claims.append(time.monotonic())
        if failing():
            raise StoreError("The store is down")
        return await claim(wanted)

    monkeypatch.setattr(runtime.internal.store, "claim", counted)


async def test_a_worker_backs_off_from_a_store_that_fails_however_much_is_posted(deployment, monkeypatch):
    monkeypatch.setattr(scheduler, "_LOOK_SECONDS", 0.1)
    runtime, claims = await deployment.runtime(deps=lambda *_: "back"), []
    count_claims(runtime, monkeypatch, claims, lambda: len(claims) <= 3)
    async with runtime.worker(use):
        runs = [await runtime.start(use) for _ in range(5)]
        assert [await run.result(30) for run in runs] == ["back"] * 5
    assert claims[3] - claims[0] > 0.69


async def test_idle_workers_do_not_all_claim_at_each_post(monkeypatch):
    claims, workers, posts = [], 20, 50
    async with Runtime(deps=lambda *_: "done") as runtime:
        count_claims(runtime, monkeypatch, claims)
        fleet = [runtime.worker(use) for _ in range(workers)]
        await asyncio.gather(*(worker.connect() for worker in fleet))
        running = asyncio.gather(*(worker.run() for worker in fleet))
        started = time.monotonic()
        for _ in range(posts):
            assert await (await runtime.start(use)).result(30) == "done"
        seconds = time.monotonic() - started
    await running
    assert len(claims) < 2 * (workers + posts) + 100 * seconds  # with no pause it is over `workers * posts`


async def test_a_claim_that_is_under_way_at_a_stop_is_given_back(store_url, monkeypatch):
    async with Runtime(store_url, deps=lambda *_: "next") as runtime:
        run, claim, leaving = await runtime.start(use), runtime.internal.store.claim, runtime.worker(use)

        async def slow_claim(wanted):
            claimed = await claim(wanted)
            leaving.stop()
            await asyncio.sleep(0.05)
            return claimed

        with monkeypatch.context() as patch:
            patch.setattr(runtime.internal.store, "claim", slow_claim)
            await leaving.run()
        async with runtime.worker(use):
            assert await run.result(8) == "next"  # sooner than a claim runs out


@pytest.mark.parametrize(
    ("programs", "settings", "message"),
    [
        ([], {}, "one or more"),
        (["use"], {}, "takes agents and workflows"),
        ([use], {"max_runs": 0}, "max_runs"),
        ([use], {"slice_seconds": 0}, "slice_seconds"),
        ([use], {"share_by": ["tenant"]}, "share_by"),
        ([use], {"max_runs": None}, "not None"),
        ([use], {"schedules": [use]}, "Schedule objects"),
    ],
)
def test_a_bad_worker_is_refused_at_once(programs, settings, message):
    with pytest.raises(ConfigError, match=message):
        Runtime().worker(*programs, **settings)
