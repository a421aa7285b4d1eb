"""A workflow is struck at each of its writes in turn, and by random sequences, carried on, and audited."""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from perdure import NotFoundError, Runtime, SessionError, StoreError, workflow
from perdure.engine.sessions.requests import interrupt
from perdure.events import Signalled, ToolFinished
from tests.guarantees.claims import EFFECTS, audit, claim_workflow, do_job
from tests.guarantees.faults import READS, WRITES, Faulty
from tests.guarantees.helpers import entries
from tests.guarantees.shop import Ledger

on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
CAUSES = {"interrupt": None, "cancel": "cancellation"}
SEQUENCES = int(os.environ.get("PERDURE_SEQUENCES", 0))


@pytest.fixture
def rounds(store, tmp_path):
    def each():
        for number in count(1):
            yield number, f"order-{number}", Ledger(tmp_path / str(number)), (faulty := Faulty(store))
            if not faulty.has_failed:
                assert number > 25
                return

    return each()


@pytest.mark.parametrize(
    ("store_url", "is_written", "among"),
    [("sqlite", False, WRITES), ("sqlite", True, WRITES), ("postgresql", True, WRITES), ("sqlite", False, READS)],
    indirect=["store_url"],
)
async def test_the_guarantees_hold_after_a_fault_at_any_operation_and_a_deploy(store, rounds, is_written, among):
    seen = Counter()
    async with Runtime(store) as survivor:
        for number, order, ledger, faulty in rounds:
            faulty.fail_at(number, is_written=is_written, is_fatal=(is_fatal := number % 3 > 0), among=among)
            async with Runtime(faulty) as first:
                try:
                    await do_job(first, claim_workflow(version=1 + number % 2), order, ledger)
                except StoreError:
                    await do_job(survivor if is_fatal else first, claim_workflow(version=2 - number % 2), order, ledger)
            seen += await audit(survivor, order, ledger)
    assert seen["late"] and (seen["unknown"] or among is READS)


@pytest.mark.parametrize("size", [1, 20_000])
async def test_a_result_that_the_function_has_seen_outlasts_its_process(store, size):
    async def charge() -> str:
        charges.append(1)
        return "\u2028\n" * size

    @workflow
    async def job(flow) -> str:
        receipt = await flow.call(charge)
        faulty.is_dead = True
        return receipt

    charges, faulty = [], Faulty(store)
    async with Runtime(faulty) as runtime:
        with pytest.raises(StoreError):
            await job.run({}, runtime=runtime, session="s", key="k")
    async with Runtime(store) as runtime:
        assert (await job.run({}, runtime=runtime, session="s", key="k")).value == "\u2028\n" * size
    assert charges == [1]


@on_sqlite
async def test_a_clean_close_during_any_write_leaves_nothing_unknown(store, rounds):
    seen = Counter()
    for number, order, ledger, faulty in rounds:
        runtime, closing = Runtime(faulty, grace=30), []

        async def close(write, runtime=runtime, closing=closing):
            closing.append(asyncio.create_task(runtime.close()))
            return await write()

        faulty.at(number, close)
        with suppress(SessionError):
            await do_job(runtime, claim_workflow(version=1), order, ledger)
        await asyncio.gather(*closing, runtime.close())
        async with Runtime(Faulty(store)) as runtime:
            await do_job(runtime, claim_workflow(version=1), order, ledger)
            seen += await audit(runtime, order, ledger)
    assert (seen["unknown"], seen["reruns"]) == (0, 0)


@on_sqlite
@pytest.mark.parametrize("how", ["interrupt", "cancel"])
async def test_stopping_during_any_write_leaves_a_true_account(store, rounds, how):
    """A run whose caller was cancelled is carried on by its key, and repeats nothing."""
    for number, order, ledger, faulty in rounds:
        claim = claim_workflow(version=1)
        async with Runtime(faulty) as runtime:
            session, stopping = await runtime.session(claim, order), []

            async def stop(write, session=session, stopping=stopping):
                stopping.append(asyncio.create_task(interrupt(session.internal.owner, None, CAUSES[how])))
                return await write()

            faulty.at(number, stop)
            with suppress(NotFoundError):  # what it was about to decide has gone
                await do_job(runtime, claim, order, ledger)
            await asyncio.gather(*stopping)
            await session.refresh()
            family = [session, *[await runtime.open(child.id) for child in await runtime.sessions(parent=order)]]
            assert all(one.status in ("finished", "interrupted") and not one.waits for one in family)
            results = [result for one in family for result in await entries(one, ToolFinished)]
            ran = {call_id for name, call_id in ledger.lines("ran") if name in EFFECTS}
            assert ran <= {result.call_id for result in results if result.outcome in ("ok", "unknown")}
            if how == "cancel":
                await claim.run({"order": order}, runtime=runtime, session=order, key="job", deps=ledger)
                assert (await do_job(runtime, claim, order, ledger)).status == "finished"
                assert set(Counter(name for name, _ in ledger.lines("ran") if name in EFFECTS).values()) == {1}


def random_plan(chance, depth=0):
    """A tree of steps, as data."""
    kinds = ["call", "call", "sleep", "receive", "hurry"] + ["each", "all", "race", "nest"] * 2 * (depth < 3)
    kind = chance.choice(kinds) if depth else "each"
    parts = [random_plan(chance, depth + 1) for _ in range(chance.randint(2, 3))] if kind in kinds[5:] else []
    return [kind, f"{chance.getrandbits(32):x}", parts]


async def effect(ctx, name: str) -> str:
    ctx.deps.add("ran", name)
    await asyncio.sleep(0.003)
    return name


@workflow
async def interpreter(flow, plan: list) -> list:
    async def follow(kind, name, parts):
        match kind:
            case "call":
                with suppress(Exception):
                    return await flow.call(effect, name)
            case "sleep":
                return await flow.sleep(0.004)
            case "receive" | "hurry":
                with suppress(TimeoutError):
                    return await flow.receive("tick", int, timeout=0.003 if kind == "hurry" else None)
            case "each":
                return [await follow(*part) for part in parts]
            case "all":
                return await asyncio.gather(*(follow(*part) for part in parts))
            case "nest":
                return await flow.run(interpreter, {"plan": ["each", name, parts]})
            case "race":
                tasks = [asyncio.create_task(follow(*part)) for part in parts]
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
                return next([at, task.result()] for at, task in enumerate(tasks) if task in done)

    values = []
    for at, part in enumerate(plan[2]):
        values.append(await follow(*part))
        await follow("call", f"{plan[1]} {at}", [])  # by the end of which the value is stored
        flow.deps.add("value", f"{plan[1]} {at}", repr(values[-1]))
    return values


@on_sqlite
@pytest.mark.parametrize("seed", [random.getrandbits(32) for _ in range(SEQUENCES)] or range(12))
async def test_any_workflow_takes_one_course_through_any_crashes(store, tmp_path, seed):
    chance, ledger = random.Random(seed), Ledger(tmp_path / "ledger")
    plan, sent = random_plan(chance), 0
    for _ in range(400):
        (faulty := Faulty(store)).fail_at(chance.randint(2, 12), is_written=chance.random() < 0.5, is_fatal=True)
        async with Runtime(faulty, grace=0) as runtime:
            with suppress(StoreError, TimeoutError):
                session = await runtime.session(interpreter, "s", deps=ledger)
                if any(wait.kind == "signal" for wait in session.waits):
                    await session.signal("tick", sent, key=str(sent))
                    sent += 1
                await (await session.send({"plan": plan}, key="k")).result(timeout=chance.choice([0.02, 0.1]))
                break
    else:
        pytest.fail("The workflow makes no progress")

    assert max(Counter(ledger.lines("ran")).values(), default=1) == 1
    values = set(ledger.lines("value"))
    assert len(values) == len(dict(values)), "A replay took another course"
    async with Runtime(Faulty(store)) as runtime:
        received = [one.key for one in await entries(await runtime.open("s"), Signalled)]
    assert len(received) == len(set(received))
    kept = {item.key for item in (await store.tail("s", None)).inbox.values() if isinstance(item, Signalled)}
    assert {*received, *kept} >= set(map(str, range(sent))), "A signal was lost"
