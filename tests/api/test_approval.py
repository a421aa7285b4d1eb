import asyncio

import pytest

from perdure import Agent, AgentState, Deny, Limits, NotFoundError, Rewrite, Runtime, SessionError, tool
from tests.api.common import add, results, said
from tests.support.chat_server import call


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda amount: amount > 10)
    def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay


async def paused(runtime, agent):
    session = await runtime.session(agent, "s")
    assert (await (await session.send("go")).output()).status == "paused"
    return session


async def resumed(session):
    return await (await session.resume()).output()


async def test_only_the_calls_that_need_it_wait(serve, runtime, pay, paid):
    server = serve([call("pay", amount=50), call("pay", amount=5), call("pay", amount=60)], "done")
    session = await paused(runtime, Agent(server.model(), tools=[pay]))
    assert (paid, session.state, session.status) == ([5], AgentState.PAUSED, "paused")
    assert [info.id for info in await runtime.sessions(status="paused")] == ["s"]
    assert (await resumed(session)).status == "paused"
    first, second = session.pending
    await session.approve(first.id, by="ada")
    assert ((await resumed(session)).status, paid) == ("paused", [5, 50])
    await session.deny(second.id, "too much")
    assert (await resumed(session)).value == "done"
    assert results(server.requests[1]) == ["paid 50", "paid 5", "Not run: the call was denied: too much."]
    assert [one.data.by async for one in session.events() if one.event_type == "approval_decided"] == ["ada", ""]


async def test_a_decision_comes_from_another_runtime_and_may_change_the_arguments(serve, url, pay, paid):
    server = serve(call("pay", amount=50), "done")
    async with Runtime(url) as runtime, Runtime(url) as manager:
        session = await paused(runtime, Agent(server.model(), tools=[pay]))
        inbox = await manager.open("s")
        await inbox.approve(inbox.pending[0].id, arguments={"amount": 20})
        assert (len(session.pending), inbox.pending) == (1, [])
        await session.refresh()
        assert session.pending == []
        await resumed(session)
    assert paid == [20]
    assert '"amount":20' in results(server.requests[1])[0]


async def test_the_first_decision_stands(serve, runtime, pay):
    session = await paused(runtime, Agent(serve(call("pay", amount=50), "done").model(), tools=[pay]))
    call_id = session.pending[0].id
    outcomes = await asyncio.gather(session.approve(call_id, by="ada"), session.deny(call_id), return_exceptions=True)
    assert outcomes[0] is None
    assert "already approved by ada" in str(outcomes[1])
    await resumed(session)
    await session.approve(call_id)
    with pytest.raises(SessionError, match="already approved"):
        await session.approve(call_id, arguments={"amount": 1})
    with pytest.raises(NotFoundError):
        await session.approve("call_other")


async def test_changing_a_pending_call_in_place_changes_nothing(serve, runtime, pay, paid):
    session = await paused(runtime, Agent(serve(call("pay", amount=50), "done").model(), tools=[pay]))
    session.pending[0].arguments["amount"] = 5_000
    await session.approve(session.pending[0].id)
    await resumed(session)
    assert paid == [50]


@pytest.mark.parametrize(("tools", "told"), [([], "no tool"), ([tool(add, name="pay")], "has changed")])
async def test_an_approval_does_not_pass_to_a_changed_tool(serve, runtime, pay, tools, told):
    server = serve(call("pay", amount=50), "done")
    session = await paused(runtime, Agent(server.model(), tools=[pay]))
    await session.approve(session.pending[0].id)
    await resumed(await runtime.session(Agent(server.model(), tools=tools), "s"))
    assert told in results(server.requests[1])[0]


async def test_a_prompt_waits_behind_a_pause_which_holds_no_task(serve, runtime, pay):
    server = serve(call("pay", amount=50), "first", "second")
    session = await paused(runtime, Agent(server.model(), tools=[pay]))
    queued = await session.send("more")
    await asyncio.sleep(0.1)
    assert (len(server.requests), asyncio.all_tasks()) == (1, {asyncio.current_task()})
    await session.approve(session.pending[0].id)
    assert (await queued.output()).value == "second"
    assert ("assistant", "first") in said(server.requests[2])


async def test_an_interrupt_abandons_a_pause(serve, runtime, pay, paid):
    session = await paused(runtime, Agent(serve(call("pay", amount=50), "next").model(), tools=[pay]))
    call_id = session.pending[0].id
    await session.interrupt()
    with pytest.raises(NotFoundError):
        await session.approve(call_id)
    assert ((await (await session.send("more")).output()).value, paid) == ("next", [])


async def test_a_callback_decides_on_the_spot_and_its_wait_is_free(serve, pay, paid):
    verdicts = {20: True, 30: False, 40: Deny("no"), 50: Rewrite({"amount": 11})}

    async def ask(pending):
        await asyncio.sleep(0.3)
        return verdicts[pending.arguments["amount"]]

    server = serve([call("pay", amount=amount) for amount in verdicts], "done")
    output = await Agent(server.model(), tools=[pay], limits=Limits(max_seconds=1)).run("go", approve=ask)
    assert (output.value, paid) == ("done", [20, 11])


async def test_a_run_with_nobody_to_ask_pauses(serve, pay, paid):
    output = await Agent(serve(call("pay", amount=50)).model(), tools=[pay]).run("go")
    assert (output.status, paid) == ("paused", [])
