"""A run is struck at each of its writes in turn, carried on, and audited."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from perdure import NotFoundError, Runtime, SessionError, StoreError
from perdure.events import ToolFinished
from perdure.ports.store import lease_lost
from tests.guarantees.faults import READS, Faulty
from tests.guarantees.helpers import entries
from tests.guarantees.shop import EFFECTS, Ledger, audit, do_job, shop_agent, stubborn_model

on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


@pytest.fixture
def agent(serve):
    return shop_agent(serve(stubborn_model).model())


@pytest.fixture
def rounds(store, tmp_path):
    """A number, a job, its ledger and a store to arm, until the number is past the end of the job."""

    def each():
        for number in count(1):
            yield number, f"order-{number}", Ledger(tmp_path / str(number)), (faulty := Faulty(store))
            if not faulty.has_failed:
                assert number > 15
                return

    return each()


@pytest.mark.parametrize("is_written", [False, True], ids=["write lost", "write kept but reported failed"])
@pytest.mark.parametrize("is_fatal", [False, True], ids=["same process goes on", "another takes over"])
async def test_the_guarantees_hold_after_a_fault_at_any_write(agent, store, rounds, is_written, is_fatal):
    seen = Counter()
    async with Runtime(store) as survivor:
        for number, order, ledger, faulty in rounds:
            faulty.fail_at(number, is_written=is_written, is_fatal=is_fatal)
            async with Runtime(faulty) as first:
                try:
                    await do_job(first, agent, order, ledger)
                except StoreError:
                    assert faulty.has_failed
                    await do_job(survivor if is_fatal else first, agent, order, ledger)
            seen += await audit(survivor, order, ledger)

    assert seen["unknown"] > 0
    assert is_written or (seen["unknown_but_done"] > 0 and seen["reruns"] > 0)


@on_sqlite
async def test_they_hold_after_a_fault_at_any_read(agent, store, rounds):
    for number, order, ledger, faulty in rounds:
        faulty.fail_at(number, is_written=False, is_fatal=False, among=READS)
        async with Runtime(faulty) as runtime:
            try:
                await do_job(runtime, agent, order, ledger)
            except StoreError:
                await do_job(runtime, agent, order, ledger)
        async with Runtime(Faulty(store)) as runtime:
            await audit(runtime, order, ledger)


@on_sqlite
async def test_a_lease_lost_at_any_write_is_taken_again_with_no_error(agent, rounds):
    async def lose(_):
        raise lease_lost("any")

    for number, order, ledger, faulty in rounds:
        faulty.at(number, lose, among=["append"])
        async with Runtime(faulty) as runtime:
            await do_job(runtime, agent, order, ledger)
            await audit(runtime, order, ledger)


@on_sqlite
@pytest.mark.parametrize("grace", [0, 30])
async def test_they_hold_when_the_runtime_closes_during_any_write(agent, store, rounds, grace):
    seen = Counter()
    for number, order, ledger, faulty in rounds:
        runtime, closing = Runtime(faulty, grace=grace), []

        async def close(write, runtime=runtime, closing=closing):
            closing.append(asyncio.create_task(runtime.close()))
            return await write()

        faulty.at(number, close)
        with suppress(SessionError):
            await do_job(runtime, agent, order, ledger)
        await asyncio.gather(*closing, runtime.close())
        async with Runtime(Faulty(store)) as runtime:
            await do_job(runtime, agent, order, ledger)
            seen += await audit(runtime, order, ledger)

    assert not grace or (seen["unknown"], seen["reruns"]) == (0, 0)


@on_sqlite
@pytest.mark.parametrize("is_from_afar", [False, True], ids=["from this process", "from another"])
async def test_an_interrupt_during_any_write_leaves_a_true_account(agent, store, rounds, is_from_afar):
    statuses = Counter()
    for number, order, ledger, faulty in rounds:
        async with Runtime(faulty) as runtime, Runtime(Faulty(store)) as other:
            await runtime.session(agent, order)
            session, stopping = await (other if is_from_afar else runtime).open(order), []

            async def interrupt(write, session=session, stopping=stopping):
                stopping.append(asyncio.create_task(session.interrupt()))
                return await write()

            faulty.at(number, interrupt)
            with suppress(NotFoundError):  # the call that it was about to approve has gone
                await do_job(runtime, agent, order, ledger)
            await asyncio.gather(*stopping)
            await session.refresh()
            family = [session, *[await other.open(child.id) for child in await other.sessions(parent=order)]]
            results = [result for one in family for result in await entries(one, ToolFinished)]

        statuses[session.status] += 1
        assert all(one.status not in ("running", "paused") for one in family)
        assert not any(one.runtime_state.pending_tool_calls for one in family)
        ran = {call_id for name, call_id in ledger.lines("ran") if name in EFFECTS}
        assert ran <= {result.call_id for result in results if result.outcome in ("ok", "unknown")}
    assert statuses["interrupted"] > 10


@on_sqlite
async def test_they_hold_when_each_recovery_crashes_too(agent, store, tmp_path):
    for lifetime in (2, 3, 4, 5):  # writes
        order, ledger = f"order-{lifetime}", Ledger(tmp_path / str(lifetime))
        for crashes in count():
            assert crashes < 60, "Recovery makes no progress"
            faulty = Faulty(store)
            faulty.fail_at(lifetime + crashes % 4, is_written=crashes % 3 == 0, is_fatal=True)
            async with Runtime(faulty) as runtime:
                with suppress(StoreError):
                    await do_job(runtime, agent, order, ledger)
                    break
        async with Runtime(Faulty(store)) as runtime:
            await audit(runtime, order, ledger)
        assert crashes > 2
