"""A run is crashed at each of its writes in turn, carried on, and audited."""

from collections import Counter
from itertools import count

import pytest

from perdure import Runtime, StoreError
from tests.guarantees.faults import Faulty
from tests.guarantees.shop import Ledger, audit, do_job, shop_agent, stubborn_model


@pytest.mark.parametrize("is_written", [False, True], ids=["write lost", "write kept but reported failed"])
@pytest.mark.parametrize("is_fatal", [False, True], ids=["same process goes on", "another takes over"])
async def test_the_guarantees_hold_after_a_fault_at_any_write(serve, store, tmp_path, is_written, is_fatal):
    agent, seen = shop_agent(serve(stubborn_model).model()), Counter()
    async with Runtime(store) as survivor:
        for write in count(1):
            order, ledger, faulty = f"order-{write}", Ledger(tmp_path / str(write)), Faulty(store)
            faulty.fail_at(write, is_written=is_written, is_fatal=is_fatal)
            async with Runtime(faulty) as first:
                try:
                    await do_job(first, agent, order, ledger)
                except StoreError:
                    assert faulty.has_failed
                    await do_job(survivor if is_fatal else first, agent, order, ledger)
            seen += await audit(survivor, order, ledger)
            if not faulty.has_failed:
                break

    assert write > 20
    assert seen["unknown"] > 0
    assert is_written or (seen["unknown_but_done"] > 0 and seen["reruns"] > 0)


async def test_they_hold_when_each_recovery_crashes_too(serve, store, tmp_path):
    agent = shop_agent(serve(stubborn_model).model())
    for lifetime in (2, 3, 4, 5):  # writes
        order, ledger = f"order-{lifetime}", Ledger(tmp_path / str(lifetime))
        for crashes in count():
            assert crashes < 60, "Recovery makes no progress"
            faulty = Faulty(store)
            faulty.fail_at(lifetime + crashes % 4, is_written=crashes % 3 == 0, is_fatal=True)
            async with Runtime(faulty) as runtime:
                try:
                    await do_job(runtime, agent, order, ledger)
                except StoreError:
                    continue
            break
        async with Runtime(Faulty(store)) as runtime:
            await audit(runtime, order, ledger)
        assert crashes > 2
