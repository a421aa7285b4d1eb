from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel

from perdure import (
    Agent,
    AgentContext,
    ConfigError,
    Flow,
    Hooks,
    Runtime,
    ToolError,
    background,
    handoff,
    tool,
    workflow,
)
from perdure.testing import ReplayError, ScriptedModel, call, replay
from perdure.toolsets import ToolSearch
from tests.agents.common import offered, stored
from tests.api.common import until


def is_manager(ctx):
    return ctx.deps == "manager"


async def test_a_condition_is_asked_each_turn_and_its_changes_are_stored(runtime):
    done = []
    login = tool(lambda ctx: ctx.set("in", True), name="login")
    pay = tool(lambda: done.append(1), name="pay", when=lambda ctx: ctx.get("in"))
    model = ScriptedModel([call("login"), call("pay")], call("pay"), "Done.")
    session = await runtime.session(Agent(model, tools=[pay, login]))
    output = await session.run("go")
    assert [offered(request) for request in model.requests] == [["login"], ["pay", "login"], ["pay", "login"]]
    assert model.requests[1].tools is model.requests[2].tools
    assert ([one.success for one in output.tools_used], done) == ([True, False, True], [1])
    assert [one.withheld for one in await stored(session, "tools_changed")] == [("pay",), ()]


async def test_an_approved_call_does_not_run_once_its_tool_is_out_of_reach(runtime):
    pay = tool(lambda: 1 / 0, name="pay", approval=True, when=is_manager)
    agent = Agent(ScriptedModel(call("pay"), "No."), tools=[pay])
    await (await runtime.session(agent, "s", deps="manager")).run("go")
    session = await runtime.session(agent, "s", deps="clerk", approve=lambda call: True)
    assert "not available now" in (await (await session.resume()).output()).tools_used[0].error


async def test_sub_agents_workflows_and_steps_take_a_condition():
    pay = tool(lambda: "paid", name="pay", when=is_manager)

    @workflow(when=is_manager)
    async def claim(flow: Flow) -> str:
        try:
            return await flow.call(pay)
        except ToolError as error:
            return str(error)

    agent = Agent(ScriptedModel("a", "b"), tools=[claim, Agent(ScriptedModel(), name="x").as_tool(when=is_manager)])
    for deps in ("manager", "clerk"):
        await agent.run("go", deps=deps)
    assert [offered(request) for request in agent.model.requests] == [["claim", "x"], []]
    assert (await claim.run(deps="manager")).value == "paid"
    assert "not available now" in (await claim.run(deps="clerk")).value
    with pytest.raises(ConfigError, match="when takes a function"):
        tool(print, when=False)


async def test_a_toolset_is_given_the_context_only_if_it_takes_it():
    def named(name):
        return [tool(lambda: "", name=name)]

    class Plain:
        async def list_tools(self):
            return named("plain")

    class WithOption:
        async def list_tools(self, refresh=False):
            return named(f"refresh_{refresh}")

    class Required:
        async def list_tools(self, context, /):
            return named(f"a_{context.deps}")

    class Typed:
        async def list_tools(self, run: AgentContext | None = None):
            return named(f"b_{run.deps}")

    agent = Agent(ScriptedModel("a", "b"), tools=[Plain(), WithOption(), Required(), Typed()])
    for tenant in "xy":
        await agent.run("go", deps=tenant)
        assert offered(agent.model.requests[-1]) == ["plain", "refresh_False", f"a_{tenant}", f"b_{tenant}"]


@tool(ends_run=True)
def submit(text: str) -> str:
    if not text:
        raise ToolError("it is empty")
    return text.upper()


async def test_a_result_ends_the_run_unless_it_is_an_error(runtime):
    model = ScriptedModel(call("submit", text=""), ["Sending.", call("submit", text="hi")], "Next.")
    session = await runtime.session(agent := Agent(model, tools=[submit]))
    run = await session.send("go", key="k")
    assert [event.data.text async for event in run if event.event_type == "text_delta"] == ["Sending.", "HI"]
    assert (await session.run("more")).value == "Next."
    assert (await session.run("go", key="k")).value == "HI"
    assert [one.value for one in await replay(agent, session)] == ["HI", "Next."]
    with pytest.raises(ReplayError):
        await replay(agent.replace(tools=[tool(submit.function)]), session)


async def test_an_answer_waits_for_the_replys_other_calls_across_a_restart(sqlite_url):
    tools = [submit, tool(lambda: "ok", name="pay", approval=True)]
    async with Runtime(sqlite_url) as runtime:
        agent = Agent(ScriptedModel([call("submit", text="hi"), call("pay")]), tools=tools)
        assert (await agent.run("go", runtime=runtime, session="s")).status == "paused"
    async with Runtime(sqlite_url) as runtime:
        session = await runtime.session(Agent(ScriptedModel(), tools=tools), "s", approve=lambda call: True)
        assert (await (await session.resume()).output()).value == "HI"


class Trip(BaseModel):
    city: str
    day: date
    nights: int = 1


async def test_a_typed_agent_takes_a_result_that_fits_and_asks_again_otherwise():
    trip = Trip(city="Oslo", day=date(2030, 1, 2))
    results = iter(["nonsense", trip])
    book = tool(lambda: next(results), name="book", ends_run=True)
    agent = Agent(ScriptedModel(call("book"), call("book")), output=Trip, tools=[book])
    assert (await agent.run("go")).value == trip
    assert "not valid" in agent.model.requests[1].messages[-1].text


async def test_a_sub_agent_with_a_typed_input_and_approval_keeps_its_inner_approvals(runtime):
    pay = tool(lambda: "paid", name="pay", approval=True)
    booker = Agent(ScriptedModel(call("pay"), "Booked."), name="booker", tools=[pay])
    as_tool = booker.as_tool(input=Trip, approval=lambda day, nights: day.year > 2029 and nights == 1)
    model = ScriptedModel(call("booker", city="Oslo"), call("booker", city="Oslo", day="2030-01-02"), "Done.")
    session = await runtime.session(Agent(model, tools=[as_tool]))
    output = await session.run("go")
    assert "day: Field required" in output.tools_used[0].error
    assert model.requests[0].tools[0].parameters["required"] == ["city", "day"]
    assert booker.model.requests == []
    await session.approve(session.pending[0].id, arguments={"city": "Rome", "day": "2030-01-03"})
    await (await session.resume()).output()
    assert [(one.agent, one.name) for one in session.pending] == [("booker", "pay")]
    await session.approve(session.pending[0].id)
    output = await (await session.resume()).output()
    assert (output.value, len(output.usage)) == ("Done.", 5)
    assert booker.model.requests[0].messages[0].text == '{"city":"Rome","day":"2030-01-03","nights":1}'


async def test_as_tool_takes_dataclasses_and_a_task_predicate_and_refuses_the_rest():
    @dataclass
    class Job:
        size: int

    inner = Agent(ScriptedModel("ok"), name="inner")
    tools = [inner.as_tool("a", input=Job, approval=lambda size: size > 1), inner.as_tool(approval=lambda task: task)]
    agent = Agent(ScriptedModel(call("a", size=1), call("inner", task="go")), tools=tools)
    output = await agent.run("go")
    assert (output.status, output.tools_used[0].output) == ("paused", "ok")
    with pytest.raises(ConfigError, match="a dataclass or a TypedDict"):
        inner.as_tool(input=int)
    with pytest.raises(ConfigError, match="may take only: ctx, size"):
        inner.as_tool(input=Job, approval=lambda cents: True)


async def test_a_background_tool_keeps_its_condition_and_may_be_found_behind_a_handoff(runtime):
    pay = background(tool(lambda: "paid", name="pay", approval=True, when=is_manager))
    model = ScriptedModel(call("search_tools", query="pay"), call("pay"), "Started.", "Paid.", "No.")
    billing = Agent(model, name="billing", tools=[ToolSearch([pay])], hooks=Hooks(on_input=lambda ctx, text: text * 2))
    triage = Agent(ScriptedModel(call("transfer_to_billing")), tools=[handoff(billing)])
    session = await runtime.session(triage, "s", deps="manager")
    await session.run("go")
    await session.approve(session.pending[0].id)
    await until(lambda: model.remaining == 1 and session.status == "finished")
    assert model.requests[-1].messages[-1].text.count("paid") == 1
    await replay(triage, session, deps="manager")
    await (await runtime.session(triage, "s", deps="clerk")).run("again")
    assert offered(model.requests[-1]) == ["search_tools"]
    for one in (submit, handoff(billing)):
        with pytest.raises(ConfigError, match="cannot go to the background"):
            background(one)
