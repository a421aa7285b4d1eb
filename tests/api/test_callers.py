"""Callers in other event loops and threads, contexts of their own, and user code that ends in unusual ways."""

import asyncio
import gc
import sys
from contextlib import aclosing, contextmanager
from pathlib import Path

import pytest

from perdure import Agent, AgentConfig, AgentContext, ConfigError, Hooks, RunError, Runtime, tool
from tests.api.common import Gate, add, text_of
from tests.support.chat_server import Failure, Reply, call


def calling(name, **arguments):
    return lambda body: "done" if body["messages"][-1]["role"] == "tool" else call(name, **arguments)


def test_a_run_outlives_the_event_loop_that_sent_it(serve, url):
    with Runtime(url) as runtime:
        session = asyncio.run(runtime.session(Agent(serve(lambda _: "a b").model())))
        first, second = asyncio.run(session.send("one")), asyncio.run(session.send("two"))
        assert asyncio.run(text_of(second)) == "a b"
        assert asyncio.run(first.output()).value == "a b"


async def test_a_run_sent_from_sync_code_can_be_awaited(serve):
    with Runtime() as runtime:
        session = runtime.run_sync(runtime.session(Agent(serve(Reply("a b c", delay=0.05)).model())))
        run = runtime.run_sync(session.send("go"))
        async with asyncio.timeout(20):
            assert (await run.output()).value == "a b c"
        await runtime.close()


def test_run_sync_nests_through_async_and_sync_tools(serve):
    def innermost() -> str:
        return Agent(serve("deep").model()).run_sync("go").value

    async def outer() -> str:
        return Agent(serve(calling("innermost")).model(), tools=[innermost]).run_sync("go").tools_used[0].output

    assert Agent(serve(calling("outer")).model(), tools=[outer]).run_sync("go").tools_used[0].output == "deep"


def test_exiting_in_a_callback_reaches_the_caller_and_sync_runs_go_on(serve):
    agent = Agent(serve(calling("add", a=1, b=2)).model(), tools=[tool(add, approval=True)])
    with pytest.raises(SystemExit):
        agent.run_sync("go", approve=lambda _: sys.exit(3))
    assert agent.run_sync("go", approve=lambda _: True).value == "done"


async def test_a_test_that_fails_inside_a_tool_does_not_hang(serve):
    def check():
        pytest.fail("from the tool")

    with pytest.raises(pytest.fail.Exception, match="from the tool"):
        async with asyncio.timeout(20):
            await Agent(serve(call("check")).model(), tools=[check]).run("go")


async def test_a_hook_that_raises_cancellation_fails_the_run(serve):
    async def hook(ctx, request):
        raise asyncio.CancelledError

    with pytest.raises(RunError, match="CancelledError"):
        await Agent(serve().model(), hooks=Hooks(before_model=hook)).run("go")


async def test_a_deps_factory_cannot_swallow_a_failure(serve):
    seen = []

    @contextmanager
    def connect(session_id, metadata):
        try:
            yield "connection"
        except Exception as error:
            seen.append(error)

    with pytest.raises(RunError, match="refused") as raised:
        await Agent(serve(Failure(400, "refused")).model()).run("go", runtime=Runtime(deps=connect))
    assert seen == [raised.value.__cause__]


async def test_a_context_given_to_one_run_does_not_reach_the_next(serve, runtime):
    def whoami(ctx: AgentContext) -> list:
        ctx.set("calls", ctx.get("calls", 0) + 1)
        return [ctx.deps, ctx.get("calls")]

    agent, context = Agent(serve(calling("whoami")).model(), tools=[whoami]), AgentContext("mine")
    context.deps = "alice"
    session = await runtime.session(agent, "s")
    first = await agent.run("go", runtime=runtime, session="s", context=context)
    context.trigger_interrupt()
    second = await (await session.send("go")).output()
    assert [output.tools_used[0].output for output in (first, second)] == [["alice", 1], [None, 2]]
    assert context.get("calls") == 1


async def test_queued_runs_each_have_their_own_context(serve, runtime):
    def whoami(ctx: AgentContext) -> str:
        return ctx.execution_id

    agent = Agent(serve(calling("whoami")).model(), tools=[whoami])
    runs = [agent.run("go", runtime=runtime, session="s", context=AgentContext(name)) for name in "abc"]
    assert [output.tools_used[0].output for output in await asyncio.gather(*runs)] == ["a", "b", "c"]


async def test_a_follower_gets_only_its_own_session_under_a_shared_context(serve, runtime):
    agent, context = Agent(serve(lambda _: "hi").model()), AgentContext("shared")
    ours, theirs = [await runtime.session(agent, name, context=context) for name in ("ours", "theirs")]
    async with aclosing(ours.events(follow=True)) as events:
        first = asyncio.ensure_future(anext(events))
        await (await theirs.send("theirs")).output()
        await (await ours.send("ours")).output()
        event = await first
        while event.seq is None:
            event = await anext(events)
    assert event.data.message.text == "ours"


async def test_a_keyed_run_goes_on_while_anyone_waits_for_it(serve, runtime):
    gate = Gate()
    agent = Agent(serve(calling("wait")).model(), tools=[gate.wait])
    first, second = (asyncio.create_task(agent.run("go", runtime=runtime, session="s", key="k")) for _ in range(2))
    await gate.entered.wait()
    first.cancel()
    await asyncio.wait([first])
    gate.opened.set()
    assert (await second).value == "done"


@pytest.mark.parametrize(("name", "value"), [("runtime", "sqlite:///a.db"), ("context", {}), ("approve", True)])
async def test_an_option_of_the_wrong_kind_is_named(serve, name, value):
    with pytest.raises(ConfigError, match=name):
        await Agent(serve().model()).run("go", **{name: value})


async def test_a_path_is_not_an_export():
    with pytest.raises(ConfigError, match="text or bytes"):
        await Runtime().import_session(Path("session.jsonl"))


def test_a_model_object_from_an_edit_lasts_as_long_as_the_runtime(serve):
    server = serve(lambda body: body["model"])
    agent = Agent(server.model("own"))

    async def switch(runtime):
        session = await runtime.session(agent, "s")
        async with session.edit():
            session.config = AgentConfig(server.model("other"))
        await session.fork(id="fork")

    with Runtime() as runtime:
        asyncio.run(switch(runtime))
        gc.collect()
        assert [agent.run_sync("go", runtime=runtime, session=id).value for id in ("s", "fork")] == ["other"] * 2
