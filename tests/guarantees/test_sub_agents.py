import asyncio
from contextlib import asynccontextmanager

import pytest

from perdure import Agent, AgentContext, Ask, Hooks, Limits, RunError, Runtime, SessionError, StoreError, tool
from perdure.events import SubagentEvent, TextDelta, ToolFinished
from tests.guarantees.faults import Faulty
from tests.guarantees.helpers import entries, forever, outcomes, said, until
from tests.support.chat_server import Reply, call


def relay(*calls):
    """A model that answers a prompt with these calls, and their results with the results."""

    def model(body):
        if body["messages"][-1]["role"] == "user":
            return Reply(calls=list(calls), usage=(100, 10))
        return Reply(" ".join(said(body, "tool")[-len(calls) :]), usage=(100, 10))

    return model


def above(serve, child, name="boss", tasks=("go",), **settings):
    model = serve(relay(*(call(child.name, task=task) for task in tasks))).model()
    return Agent(model, name=name, tools=[child.as_tool()], **settings)


class Till:
    """An agent with one tool that has an effect. Its first `hangs` calls never return."""

    def __init__(self, serve, hangs=0, **options):
        self.paid, self.cancelled = [], 0

        async def pay(amount: int) -> str:
            self.paid.append(amount)
            try:
                return f"paid {amount}" if len(self.paid) > hangs else await forever()
            except asyncio.CancelledError:
                self.cancelled += 1
                raise

        self.server = serve(relay(call("pay", amount=5)))
        self.agent = Agent(self.server.model(), name="till", tools=[tool(pay, **options)])


async def family(runtime, session_id):
    """The statuses of a session's descendants."""
    children = await runtime.sessions(parent=session_id)
    return [status for child in children for status in (child.status, *await family(runtime, child.id))]


@asynccontextmanager
async def after_a_crash(url, agent, when):
    """A runtime and the session "s", whose process died as soon as `when` was true."""
    async with Runtime(url, grace=0) as runtime:
        await (await runtime.session(agent, "s")).send("Pay")
        await until(when)
    async with Runtime(url) as runtime:
        yield runtime, await runtime.session(agent, "s")


async def test_sub_agents_run_side_by_side_and_see_only_their_task(serve):
    all_three = asyncio.Barrier(3)

    async def meet() -> str:
        await all_three.wait()
        return "met"

    server = serve(relay(call("meet")))
    output = await above(serve, Agent(server.model(), name="scout", tools=[meet]), tasks="abc").run("Secret")

    assert output.value == "met met met"
    assert {tuple(said(request, "user")) for request in server.requests} == {("a",), ("b",), ("c",)}


async def test_nested_events_arrive_wrapped_with_their_source(serve):
    boss = above(serve, above(serve, Agent(serve("Deep down").model(), name="leaf"), "middle"))
    texts = {}
    async for event in boss.stream("Go"):
        depth = 0
        while isinstance(event.data, SubagentEvent):
            depth, event = depth + 1, event.data.event
        if isinstance(event.data, TextDelta):
            texts[depth, event.source] = texts.get((depth, event.source), "") + event.data.text

    assert texts == {(2, "leaf"): "Deep down", (1, "middle"): "Deep down", (0, "boss"): "Deep down"}


async def test_a_sub_agent_gets_the_deps_and_can_find_the_values_of_its_parent(serve):
    def whoami(ctx: AgentContext) -> str:
        return f"{ctx.deps} {ctx.find('tenant')} {ctx.get('tenant')}"

    context = AgentContext("run")
    context.set("tenant", "acme")
    child = Agent(serve(relay(call("whoami"))).model(), name="child", tools=[whoami])

    assert (await above(serve, child).run("Go", deps="shop", context=context)).value == "shop acme None"


@pytest.mark.parametrize(("max_depth", "is_reached"), [(0, False), (1, False), (2, True)])
async def test_the_depth_is_capped_by_the_outermost_agent(serve, max_depth, is_reached):
    leaf = serve("Reached")
    boss = above(serve, above(serve, Agent(leaf.model(), name="leaf"), "middle"), limits=Limits(max_depth=max_depth))
    output = await boss.run("Go")

    assert bool(leaf.requests) == is_reached
    assert is_reached or f"max_depth={max_depth}" in output.value


async def test_usage_is_counted_once_across_pauses(serve, any_store_url):
    till = Till(serve, approval=True)
    boss = above(serve, above(serve, till.agent, "middle"), tasks="ab")
    async with Runtime(any_store_url) as runtime:
        session = await runtime.session(boss)
        output = await (await session.send("Pay")).output()
        while output.status == "paused":
            await session.approve(session.pending[0].id)
            output = await (await session.resume()).output()

        assert till.paid == [5, 5]
        assert len(output.usage) == 10  # five agents, two replies each
        assert [info.total_tokens for info in await runtime.sessions()] == [1_100]


async def test_sub_agents_spend_from_one_budget(serve):
    till = Till(serve)
    boss = above(serve, till.agent, tasks="abcd", limits=Limits(max_tool_calls=6))  # four of them are the agents
    output = await boss.run("Pay")

    assert till.paid == [5, 5]
    assert output.value.count("max_tool_calls=6") == 2


async def test_a_sub_agent_that_never_stops_is_ended_by_its_parents_token_limit(serve):
    server = serve(lambda _: Reply(calls=[call("think")], usage=(100, 10)))
    child = Agent(server.model(), name="child", tools=[tool(lambda: "hm", name="think")])
    with pytest.raises(RunError, match="max_tokens=500, having used 550"):
        await above(serve, child, limits=Limits(max_tokens=500)).run("Go")
    assert len(server.requests) == 4


async def test_a_paused_sub_agent_still_counts_against_the_budget(serve):
    till = Till(serve, approval=True)
    boss = above(serve, till.agent, tasks="ab", limits=Limits(max_tokens=330))  # one reply from each of the three
    async with Runtime() as runtime:
        session = await runtime.session(boss)
        await (await session.send("Pay")).output()
        await session.approve(session.pending[0].id)
        await (await session.resume()).output()

    assert till.paid == [5]
    assert len(till.server.requests) == 2


async def test_a_failed_sub_agent_is_an_error_for_the_model_and_not_for_the_run(serve):
    output = await above(serve, Agent(serve().model(), name="child")).run("Go")
    assert "did not finish" in output.value and "The script has run out" in output.value


@pytest.mark.parametrize("limits", [Limits(), Limits(max_call_attempts=1)])
async def test_an_approval_deep_inside_pauses_the_parent_and_is_decided_there(serve, store_url, limits):
    till = Till(serve, approval=True)
    boss = above(serve, above(serve, till.agent, "middle"), limits=limits)
    async with Runtime(store_url) as runtime:
        assert (await boss.run("Pay", runtime=runtime, session="s")).status == "paused"
    async with Runtime(store_url) as runtime:
        session = await runtime.session(boss, "s")
        (pending,) = session.pending
        assert (pending.agent, pending.name, pending.arguments, till.paid) == ("till", "pay", {"amount": 5}, [])
        await session.approve(pending.id, arguments={"amount": 3})

        assert "paid 3" in (await (await session.resume()).output()).value
        assert till.paid == [3]
        assert await family(runtime, "s") == ["finished", "finished"]


async def test_a_decision_cannot_be_made_behind_the_parents_back(serve):
    till = Till(serve, approval=True)
    async with Runtime() as runtime:
        await above(serve, till.agent).run("Pay", runtime=runtime, session="s")
        child = await runtime.open((await runtime.sessions(parent="s"))[0].id)
        with pytest.raises(SessionError, match="session 's'"):
            await child.approve(child.pending[0].id)


async def test_a_sub_agent_that_needed_approval_itself_can_ask_for_more(serve):
    till, asked = Till(serve, approval=True), []
    boss = above(serve, till.agent, hooks=Hooks(before_tool=lambda ctx, call: Ask()))
    output = await boss.run("Pay", approve=lambda call: not asked.append(call.name))

    assert (asked, output.value) == (["till", "pay"], "paid 5")


async def test_a_crash_reattaches_to_the_sub_agent(serve, store_url):
    till = Till(serve, hangs=1, reconcile=lambda amount: f"found {amount}")
    async with after_a_crash(store_url, above(serve, above(serve, till.agent, "middle")), lambda: till.paid) as found:
        runtime, session = found
        output = await (await session.resume()).output()

        assert (output.value, till.paid, len(till.server.requests), len(output.usage)) == ("found 5", [5], 2, 6)
        assert await family(runtime, "s") == ["finished", "finished"]


async def test_an_interrupt_reaches_the_tools_of_nested_sub_agents(serve, any_store_url):
    till = Till(serve, hangs=2)
    async with Runtime(any_store_url) as runtime:
        session = await runtime.session(above(serve, above(serve, till.agent, "middle"), tasks="ab"), "s")
        run = await session.send("Pay")
        await until(lambda: len(till.paid) == 2)
        await session.interrupt()
        output = await run.output()

        assert (output.status, till.cancelled, len(output.usage)) == ("interrupted", 2, 5)
        assert await family(runtime, "s") == ["interrupted"] * 4


async def test_interrupting_a_paused_parent_ends_its_sub_agents(serve, any_store_url):
    till = Till(serve, approval=True)
    async with Runtime(any_store_url) as runtime:
        session = await runtime.session(above(serve, above(serve, till.agent, "middle")), "s")
        await (await session.send("Pay")).output()
        await session.interrupt()
        output = await (await session.resume()).output()

        assert (output.status, till.paid, len(output.usage)) == ("interrupted", [], 3)
        assert await family(runtime, "s") == ["interrupted", "interrupted"]


async def assert_the_repeat_is_held(session, till):
    output = await (await session.send("Try again")).output()
    assert (output.status, till.paid) == ("paused", [5])
    assert [(call.name, call.is_repeat) for call in session.pending] == [("pay", True)]


async def test_a_new_sub_agent_cannot_repeat_a_call_that_an_interrupted_one_left_unknown(serve):
    till = Till(serve, hangs=1)
    async with Runtime() as runtime:
        session = await runtime.session(above(serve, above(serve, till.agent, "middle")), approve=lambda _: True)
        await session.send("Pay")
        await until(lambda: till.paid)
        await session.interrupt()

        assert await outcomes(session) == [("middle", "unknown")]
        await assert_the_repeat_is_held(session, till)


async def test_nor_one_that_a_finished_one_left_unknown(serve):
    till = Till(serve, hangs=1, timeout=0.01)
    async with Runtime() as runtime:
        session = await runtime.session(above(serve, till.agent))
        assert "Outcome unknown" in (await (await session.send("Pay")).output()).value
        await assert_the_repeat_is_held(session, till)


@pytest.mark.parametrize("then", ["interrupt", "fork", "drop the sub-agent"])
async def test_nor_one_that_a_crashed_one_left_unknown(serve, store_url, then):
    till = Till(serve, hangs=1)
    boss = above(serve, above(serve, till.agent, "middle"))
    async with after_a_crash(store_url, boss, lambda: till.paid) as (runtime, session):
        if then == "fork":
            session = await session.fork()
        elif then == "interrupt":
            await session.interrupt()
        else:
            await (await (await runtime.session(Agent(boss.model, name="boss"), "s")).resume()).output()

        assert await family(runtime, "s") == ["running" if then == "fork" else "interrupted"] * 2
        assert (await entries(session, ToolFinished))[0].outcome == "unknown"
        await assert_the_repeat_is_held(session, till)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("write", range(1, 5))
async def test_an_interrupt_that_crashes_half_way_is_finished_by_the_next_owner(serve, store, write):
    till, faulty = Till(serve, hangs=1), Faulty(store)
    boss = above(serve, above(serve, till.agent, "middle"))
    async with Runtime(faulty, grace=0) as runtime:
        session = await runtime.session(boss, "s")
        await session.send("Pay")
        await until(lambda: till.paid)
        faulty.fail_at(write, is_written=False, is_fatal=True)
        try:
            await session.interrupt()
        except StoreError:
            assert faulty.has_failed
    async with Runtime(store) as runtime:
        session = await runtime.session(boss, "s")
        await session.interrupt()

        assert await family(runtime, "s") == ["interrupted"] * 2
        await assert_the_repeat_is_held(session, till)
