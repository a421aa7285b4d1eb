"""The context that tools get: its values, its settings and its interrupt."""

import asyncio
import subprocess
import sys
import threading

import pytest

from perdure import Agent, AgentContext, ContextConfig, RunError, Runtime
from tests.support.chat_server import Failure, Reply, call


def count(ctx: AgentContext) -> int:
    ctx.set("count", ctx.get("count", 0) + 1)
    return ctx.get("count")


async def test_tools_share_the_values_and_settings_of_the_callers_context(serve):
    def describe(ctx: AgentContext) -> list:
        return [ctx.execution_id, ctx.session_id, ctx.find("region"), ctx.config.custom, ctx.get("count")]

    top = AgentContext.with_session("top", "chat-9").with_config(ContextConfig(custom={"tier": 2}))
    top.set("region", "north")
    ctx = top.child("job")
    ctx.set("connection", object())  # nothing is stored, so any value will do
    agent = Agent(serve(call("count"), call("describe"), "Done").model(), tools=[count, describe])
    output = await agent.run("Go", context=ctx)
    assert output.tools_used[1].output == ["job", "chat-9", "north", {"tier": 2}, 1]
    assert (ctx.get("count"), top.get("count")) == (1, None)


async def test_each_run_of_a_session_is_an_execution_of_its_own(serve):
    def ids(ctx: AgentContext) -> list:
        return [ctx.execution_id, ctx.session_id, ctx.parent]

    agent = Agent(serve(call("ids"), "One", call("ids"), "Two").model(), tools=[ids])
    async with Runtime() as runtime:
        session = await runtime.session(agent, "chat-9")
        for _ in range(2):
            run = await session.send("Go")
            assert (await run.output()).tools_used[0].output == [run.id, "chat-9", None]


async def test_a_sub_agent_gets_a_child(serve):
    seen = []

    def look(ctx: AgentContext) -> None:
        seen.extend([ctx.get("count"), ctx.find("count"), ctx.parent.execution_id, ctx.session_id])
        ctx.set("scratch", 1)

    server = serve(call("count"), call("helper", task="Look"), call("look"), "Seen", "Done")
    helper = Agent(server.model(), name="helper", tools=[look])
    ctx = AgentContext.with_session("job", "chat-9")
    await Agent(server.model(), tools=[count, helper.as_tool()]).run("Go", context=ctx)
    assert (seen, ctx.keys()) == ([None, 1, "job", "chat-9"], ["count"])


async def test_values_come_back_after_a_restart_as_they_were_left(serve, tmp_path):
    def tidy(ctx: AgentContext) -> None:
        ctx.get("basket").append("tea")
        ctx.remove("coupon")

    url = f"sqlite:///{tmp_path}/agents.db"
    agent = Agent(serve([call("count"), call("tidy")], "One", call("count"), "Two").model(), tools=[count, tidy])
    async with Runtime(url) as runtime:
        session = await runtime.session(agent, "shop")
        session.context.set("basket", [])
        session.context.set("coupon", "SPRING")
        await (await session.send("Go")).output()
    async with Runtime(url) as runtime:
        session = await runtime.session(agent, "shop")
        assert (session.context.get("basket"), session.context.contains("coupon")) == (["tea"], False)
        assert (await (await session.send("Again")).output()).tools_used[0].output == 2


DIES_IN_ITS_SECOND_TOOL = """
import os, sys
from perdure import Agent, AgentContext, Runtime
from perdure.models import OpenAIChat

def count(ctx: AgentContext): ctx.set("count", 41)
def die(ctx: AgentContext): ctx.set("count", -1); os._exit(9)

agent = Agent(OpenAIChat("test-model", base_url=sys.argv[1], api_key="dummy-key"), tools=[count, die])
agent.run_sync("Go", runtime=Runtime(sys.argv[2]), session="job")
"""


async def test_after_a_crash_the_values_are_those_of_the_last_stored_result(serve, tmp_path):
    server, url = serve(call("count"), call("die"), call("count"), "Done"), f"sqlite:///{tmp_path}/agents.db"
    assert subprocess.run([sys.executable, "-c", DIES_IN_ITS_SECOND_TOOL, server.url, url]).returncode == 9
    async with Runtime(url) as runtime:
        session = await runtime.session(Agent(server.model(), tools=[count]), "job")
        assert (await (await session.resume()).output()).tools_used[-1].output == 42


async def test_a_stored_session_refuses_a_value_that_is_not_json_but_an_unstored_child_takes_it(serve):
    def keep(ctx: AgentContext) -> None:
        ctx.child("scratch").set("anything", object())
        ctx.set("tags", {"a"})

    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve(call("keep"), "Done").model(), tools=[keep]))
        output = await (await session.send("Go")).output()
    assert "'tags' of a stored session must be JSON" in output.tools_used[0].error


async def test_a_values_change_reaches_another_runtime_on_refresh(serve, tmp_path):
    url, agent = f"sqlite:///{tmp_path}/agents.db", Agent(serve(call("count"), "Done").model(), tools=[count])
    async with Runtime(url) as writer, Runtime(url) as reader:
        session = await writer.session(agent, "job")
        watched = await reader.open("job")
        await (await session.send("Go")).output()
        await watched.refresh()
        assert watched.context.get("count") == 1


@pytest.fixture(params=["on the agent", "on the context", "on both"])
def run_with(request):
    def run(server, config, **settings):
        ctx = None if request.param == "on the agent" else AgentContext("job").with_config(config)
        own = {"on the agent": config, "on the context": None, "on both": ContextConfig(max_retries=9)}[request.param]
        return Agent(server.model(), context_config=own, **settings).run("Go", context=ctx)

    return run


@pytest.mark.parametrize("retries", [0, 2])
async def test_max_retries_bounds_the_attempts_at_a_model_call(serve, run_with, retries):
    server = serve(lambda _: Failure(503))
    with pytest.raises(RunError, match="unwell"):
        await run_with(server, ContextConfig(max_retries=retries))
    assert len(server.requests) == retries + 1


@pytest.mark.parametrize("stuck", [Reply("Thinking", hold=threading.Event()), call("wait")], ids=["model", "tool"])
async def test_timeout_ms_bounds_the_execution(serve, run_with, stuck):
    async def wait() -> None:
        await asyncio.Event().wait()

    with pytest.raises(RunError, match="timeout_ms=150") as failure:
        await asyncio.wait_for(run_with(serve(stuck), ContextConfig(timeout_ms=150), tools=[wait]), 10)
    assert failure.value.output.metadata["perdure.limit"] == "timeout_ms"


async def test_the_callers_interrupt_stops_a_run_and_later_ones_until_it_is_cleared(serve):
    ctx, noticed = AgentContext("job"), threading.Event()

    def grind(own: AgentContext) -> None:
        threading.Thread(target=ctx.trigger_interrupt).start()
        while not own.is_interrupted():
            noticed.wait(0.001)
        noticed.set()

    server = serve(call("grind"), "Fine")
    agent = Agent(server.model(), tools=[grind])
    assert (await agent.run("Go", context=ctx)).status == "interrupted"
    assert noticed.wait(5)
    assert ((await agent.run("Go", context=ctx)).status, len(server.requests)) == ("interrupted", 1)
    ctx.clear_interrupt()
    assert (await agent.run("Go", context=ctx)).value == "Fine"


async def test_a_tool_can_interrupt_its_run_and_the_session_goes_on(serve):
    async def give_up(ctx: AgentContext) -> None:
        ctx.trigger_interrupt()

    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve(call("give_up"), "Back").model(), tools=[give_up]))
        statuses = [(await (await session.send("Go")).output()).status for _ in range(2)]
    assert statuses == ["interrupted", "finished"]
