import pytest

from perdure import Agent, Hooks, Runtime, tool
from perdure.journal.apply import MAX_FOUND
from perdure.testing import ScriptedModel, call, replay
from perdure.toolsets import ToolSearch
from tests.agents.common import offered


def named(name, description="", **options):
    return tool(lambda: f"{name} ran", name=name, description=description, **options)


def catalogue(**options):
    filler = [named(f"widget_{n}", f"Adjust the widget number {n}.") for n in range(300)]
    return ToolSearch([*filler, named("createIssue", "Open a ticket in GitHub.", **options)])


def search(query):
    return call("search_tools", query=query)


async def test_a_tool_is_neither_shown_nor_run_until_it_is_found():
    model = ScriptedModel(call("createIssue"), search("creating issues"), call("createIssue"), "Done.")
    hooks = Hooks(after_tool=lambda ctx, call, output: output.handle_console() + "!")
    output = await Agent(model, tools=[catalogue(), named("own")], hooks=hooks).run("go")
    assert [offered(request) for request in model.requests[1:3]] == [
        ["own", "search_tools"],
        ["own", "search_tools", "createIssue"],
    ]
    assert [one.success for one in output.tools_used] == [False, True, True]


async def test_what_was_found_outlasts_a_restart_and_keeps_its_approval(tmp_path):
    url = f"sqlite:///{tmp_path}/a.db"
    async with Runtime(url) as runtime:
        agent = Agent(ScriptedModel(search("github"), call("createIssue")), tools=[catalogue(approval=True)])
        assert (await agent.run("go", runtime=runtime, session="s")).status == "paused"
    async with Runtime(url) as runtime:
        agent = Agent(ScriptedModel("Done.", "Hello."), tools=[catalogue(approval=True)])
        session = await runtime.session(agent, "s", approve=lambda call: True)
        assert (await (await session.resume()).output()).tools_used[1].output == "createIssue ran"
        await agent.run("go", runtime=runtime, session="another")
        assert offered(agent.model.requests[1]) == ["search_tools"]
        await replay(agent, session)


async def test_each_tenant_finds_only_its_own_and_what_is_in_reach():
    class Tenants:
        async def list_tools(self, ctx):
            return [named(f"report_{ctx.deps}"), named("report_all", when=lambda ctx: ctx.deps == "a")]

    agent = Agent(ScriptedModel(*[search("report"), "Done."] * 2), tools=[ToolSearch([Tenants()])])
    await agent.run("go", deps="a")
    assert set(offered(agent.model.requests[-1])) == {"search_tools", "report_a", "report_all"}
    output = await agent.run("go", deps="b")
    assert offered(agent.model.requests[-1]) == ["search_tools", "report_b"]
    assert "report_all" not in output.tools_used[0].output


async def test_a_hidden_tool_never_takes_the_name_of_the_agents_own():
    hidden = tool(lambda: "hidden", name="read")
    model = ScriptedModel(search("read"), [call("read"), call("read_2")], "Done.")
    output = await Agent(model, tools=[ToolSearch([hidden]), named("read")]).run("go")
    assert [one.output for one in output.tools_used[1:]] == ["read ran", "hidden"]


async def test_only_the_latest_stay_on_offer():
    searches = [search(" ".join(f"widget_{n}" for n in range(start, start + 5))) for start in range(0, 70, 5)]
    model = ScriptedModel(*searches, "Done.")
    await Agent(model, tools=[catalogue()]).run("go")
    assert set(offered(model.requests[-1])[1:]) == {f"widget_{n}" for n in range(70 - MAX_FOUND, 70)}


@pytest.mark.parametrize(
    "query", ["", '"', "a* NEAR(b) OR -c:d ^", "\x00", "_", "日本語", pytest.param("x y " * 50_000, id="long")]
)
async def test_any_query_is_only_words(query):
    output = await Agent(ScriptedModel(search(query), "Done."), tools=[catalogue()]).run("go")
    assert output.tools_used[0].success
