import asyncio

import pytest

from perdure import Flow, NotFoundError, RunError, Runtime, SessionError, UnknownOutcomeError, workflow
from perdure.testing import call
from tests.operations.conftest import Bank, crash_in_payment, leave_unknown, says, scripted


async def settle_the_one(runtime, **finding):
    (run,) = await runtime.runs(unknown=True)
    await (await runtime.open(run.session_id)).settle(run.unknown[0].id, **finding)
    assert await runtime.runs(unknown=True) == []
    return run


@pytest.mark.parametrize("happened", [True, False])
async def test_the_model_is_told_and_may_repeat_only_what_did_not_happen(store_url, happened):
    bank = await leave_unknown(store_url)
    async with Runtime(store_url) as runtime:
        run = await settle_the_one(runtime, happened=happened, result="See the ledger", by="ann")
        assert (run.session_id, run.status, run.unknown[0].name) == ("s", "finished", "pay")
        agent = scripted(call("pay", cents=5), says(), tools=[bank.pay])
        output = await agent.run("Again", runtime=runtime, session="s")
    told = agent.model.requests[0].messages[-2].text
    assert "See the ledger" in told and ("did not take effect" in told) != happened
    assert (output.status, bank.attempts) == (("paused", 1) if happened else ("finished", 2))


async def test_a_call_is_settled_once(store_url):
    await leave_unknown(store_url)
    async with Runtime(store_url) as first, Runtime(store_url) as second:
        call_id = (await first.runs(unknown=True))[0].unknown[0].id
        sessions = [await first.open("s"), await second.open("s")]
        with pytest.raises(NotFoundError, match=call_id):
            await sessions[0].settle("other", happened=True)
        rivals = [session.settle(call_id, happened=bool(n)) for n, session in enumerate(sessions)]
        assert {type(one) for one in await asyncio.gather(*rivals, return_exceptions=True)} == {
            type(None),
            SessionError,
        }
        assert [event.event_type async for event in sessions[0].events()].count("outcome_settled") == 1
        await first.import_session(await sessions[0].export(), id="copy")
        assert await first.runs(unknown=True) == []


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("happened", "value", "attempts"), [(True, "receipt", 1), (False, "paid", 2)])
async def test_a_workflow_that_failed_on_it_goes_on(store_url, is_nested, happened, value, attempts):
    bank = Bank()

    @workflow
    async def inner(flow: Flow) -> str:
        return await flow.call(bank.pay, 5)

    @workflow
    async def outer(flow: Flow) -> str:
        return await flow.run(inner, {})

    program = outer if is_nested else inner
    await crash_in_payment(store_url, bank, lambda runtime: program.run({}, runtime=runtime, session="s"))
    async with Runtime(store_url) as runtime:
        session = await runtime.session(program, "s")
        with pytest.raises(RunError, match="unknown"):
            await (await session.resume()).output()
        await settle_the_one(runtime, happened=happened, result="receipt")
        assert ((await (await session.resume()).output()).value, bank.attempts) == (value, attempts)
        assert await runtime.runs(unknown=True) == []


async def test_what_a_workflow_has_built_on_an_unknown_outcome_stands(store_url):
    bank = Bank()

    @workflow
    async def careful(flow: Flow) -> str:
        try:
            return await flow.call(bank.pay, 5)
        except UnknownOutcomeError:
            return await flow.receive("checked", str)

    await crash_in_payment(store_url, bank, lambda runtime: careful.run({}, runtime=runtime, session="s"))
    async with Runtime(store_url) as runtime:
        session = await runtime.session(careful, "s")
        assert (await (await session.resume()).output()).status == "waiting"
        await settle_the_one(runtime, happened=False)
        await session.signal("checked", "by hand")
        assert ((await (await session.resume()).output()).value, bank.attempts) == ("by hand", 1)


@pytest.mark.parametrize(("happened", "value", "attempts"), [(True, "receipt", 1), (False, "paid", 2)])
async def test_the_key_of_a_step_gives_what_was_found(store_url, happened, value, attempts):
    bank = Bank()

    async def pay(runtime):
        return await (await runtime.session(scripted(), "s")).call(bank.pay, {"cents": 5}, key="k")

    await crash_in_payment(store_url, bank, pay)
    async with Runtime(store_url) as runtime:
        with pytest.raises(UnknownOutcomeError):
            await pay(runtime)
        assert (await settle_the_one(runtime, happened=happened, result="receipt")).session_id == "s/step:k"
        assert (await pay(runtime), await pay(runtime), bank.attempts) == (value, value, attempts)
