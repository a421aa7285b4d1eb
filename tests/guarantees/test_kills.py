"""A short version of scripts/kill-test, and a check that its audit can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

from perdure import Runtime
from tests.guarantees.kills import kill_and_audit
from tests.guarantees.shop import Ledger, audit, do_job, shop_agent, stubborn_model


@pytest.mark.parametrize("kind", ["agent", "workflow"])
async def test_random_kills_lose_nothing_and_repeat_nothing(sqlite_url, tmp_path, kind):
    seen = await kill_and_audit(sqlite_url, tmp_path, kills=25, seed=1, kind=kind)
    assert seen["jobs"] > 1


def test_the_example_refunds_once():
    example = Path(__file__).parents[2] / "examples/refund_survives_a_kill.py"
    assert subprocess.check_output([sys.executable, example], text=True).splitlines() == [
        "First process:  killed (status -9). Refunds at the bank: 1",
        "Second process: The bank confirms the refund of A17. Refunds at the bank: 1",
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (("ran", "refund", "call_2"), "refund ran 2 times"),
        (("ran", "look_up", "call_2"), "no record of its start"),
        (("saw", "order", 3, "other"), "delivered, and then lost"),
        (("saw", "order", 999, "other"), "delivered, and then lost"),
        (("decided", "call_2"), "decision in order was lost"),
    ],
)
async def test_the_audit_notices_a_broken_guarantee(serve, tmp_path, line, complaint):
    async with Runtime() as runtime:
        await do_job(runtime, shop_agent(serve(stubborn_model).model()), "order", ledger := Ledger(tmp_path / "ledger"))
        await audit(runtime, "order", ledger)
        ledger.add(*line)
        with pytest.raises(AssertionError, match=complaint):
            await audit(runtime, "order", ledger)
