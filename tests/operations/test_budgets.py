import asyncio
from datetime import UTC, datetime

import pytest

from perdure import Budget, ConfigError, Flow, Message, RunError, Runtime, StopReason, background, workflow
from perdure.models import ModelReply, Usage
from perdure.testing import call
from perdure.types.budget import period_start
from tests.operations.conftest import says, scripted


async def outcome(agent, runtime, tenant="a", input="Go", **more):
    try:
        output = await agent.run(input, runtime=runtime, metadata={"tenant": tenant} if tenant else None, **more)
    except RunError as error:
        return error.output.metadata.get("perdure.limit") or str(error)
    return output.value


@pytest.mark.parametrize("amount", [{"dollars": 0.5}, {"tokens": 20}])
async def test_a_budget_holds_across_runtimes_and_deletion_and_its_run_can_be_resumed(store_url, amount):
    agent, budgets = scripted(*[says()] * 5), [Budget("tenant", **amount, per="day")]
    async with Runtime(store_url, budgets=budgets) as first, Runtime(store_url, budgets=budgets) as second:
        assert [await outcome(agent, runtime) for runtime in (first, second)] == ["Done", "Done"]
        assert len(await first.purge(older_than=0)) == 2
        assert await outcome(agent, second, session="s") == "budget"
        assert [await outcome(agent, first, tenant) for tenant in ("b", None)] == ["Done", "Done"]
        (run,) = await first.runs(status="failed")
        assert run.limit == "budget" and "tenant='a' has reached its budget" in run.error
    async with Runtime(store_url, budgets=[Budget("tenant", dollars=1)]) as runtime:
        assert (await (await (await runtime.session(agent, "s")).resume()).output()).value == "Done"


async def test_an_amount_may_depend_on_the_group():
    async def plan(tenant):
        return {"free": 0, "unlimited": None, "odd": "many"}[tenant]

    runtime, agent = Runtime(budgets=[Budget("tenant", tokens=plan)]), scripted(says())
    assert [await outcome(agent, runtime, tenant) for tenant in ("free", "unlimited")] == ["budget", "Done"]
    assert "must be a number" in await outcome(agent, runtime, "odd")


async def test_the_overshoot_is_one_request_for_each_run(store_url):
    def more():
        return "more"

    looping = ModelReply(Message("assistant", (call("more"),)), StopReason.TOOL_USE, Usage(1, 1, cost=1))
    agent = scripted(*[looping] * 100, tools=[more])
    async with Runtime(store_url, budgets=[Budget("tenant", dollars=10)]) as runtime:
        assert await asyncio.gather(*(outcome(agent, runtime) for _ in range(4))) == ["budget"] * 4
        assert 10 <= (await runtime.usage())[0].cost <= 13


async def test_a_workflow_s_agents_spend_from_its_budget():
    agent, amounts = scripted(says("One"), says("Two")), [10]

    @workflow
    async def twice(flow: Flow) -> str:
        return await flow.run(agent, "First") + await flow.run(agent, "Second")

    runtime = Runtime(budgets=[Budget("tenant", tokens=lambda _: amounts[0])])
    assert await outcome(twice, runtime, input={}, session="s") == "budget"
    amounts[0] = 100
    assert (await (await (await runtime.session(twice, "s")).resume()).output()).value == "OneTwo"


async def test_a_sub_agent_that_meets_the_budget_loses_none_of_its_work():
    def look():
        return "seen"

    helper, amounts = scripted(call("look"), says("Helped"), name="helper", tools=[look]), [1, 1, 0]
    agent = scripted(call("helper", task="Help"), says(), tools=[helper.as_tool()])
    runtime = Runtime(budgets=[Budget("tenant", tokens=lambda _: amounts.pop(0) if len(amounts) > 1 else amounts[0])])
    assert await outcome(agent, runtime, session="s") == "budget"
    amounts[0] = 100
    assert (await (await (await runtime.session(agent, "s")).resume()).output()).value == "Done"
    assert agent.model.requests[-1].messages[-1].tool_results[0].content == "Helped"


async def test_a_session_whose_sub_agent_met_the_budget_takes_a_new_prompt():
    amounts, helper = [1, 0, 100], scripted(name="helper")
    agent = scripted(call("helper", task="Help"), says(), tools=[helper.as_tool()])
    runtime = Runtime(budgets=[Budget("tenant", tokens=lambda _: amounts.pop(0))])
    assert [await outcome(agent, runtime, session="s") for _ in range(2)] == ["budget", "Done"]


async def test_dollars_are_not_left_uncapped_for_want_of_a_price():
    runtime, agent = Runtime(budgets=[Budget("tenant", dollars=5)]), scripted(says(cost=None))
    assert await outcome(agent, runtime) == "Done"
    assert "price of scripted:model is unknown" in await outcome(agent, runtime)


@pytest.mark.parametrize(("per", "day"), [("day", 16), ("week", 14), ("month", 1)])
def test_a_period_starts_by_the_calendar(per, day):
    now = datetime(2030, 1, 16, 23, 59, tzinfo=UTC)
    assert period_start(Budget("tenant", tokens=1, per=per), now) == datetime(2030, 1, day, tzinfo=UTC)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Budget("tenant"),
        lambda: Budget("tenant", dollars=-1),
        lambda: Budget("tenant", tokens=1, per="year"),
        lambda: Budget("", tokens=1),
        lambda: Runtime(budgets=Budget("tenant", tokens=1)),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(make):
    with pytest.raises(ConfigError):
        make()


async def test_a_background_call_is_held_to_the_budget_that_its_spending_counts_under(store_url):
    helper = scripted(says(), name="helper")
    agent = scripted(call("helper", task="Go"), says(), tools=[background(helper.as_tool(approval=True))])
    async with Runtime(store_url, budgets=[Budget("tenant", tokens={"rich": None, "poor": 0}.get)]) as runtime:
        session = await runtime.session(agent, metadata={"tenant": "rich"})
        await session.run("Go")
        await session.set_metadata({"tenant": "poor"})
        await session.approve(session.pending[0].id)
        while session.background:
            await asyncio.sleep(0.01)
        assert [row.group for row in await runtime.usage(group_by="tenant")] == ["rich"]
