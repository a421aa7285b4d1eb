import asyncio

from perdure import Agent, AgentContext, ContextConfig, RichAgentContext, Runtime, tool
from tests.support.chat_server import Reply, call


def outputs(ctx, component=None):
    return [(one.component, one.output) for one in ctx.get_outputs(component)]


def double(n: int) -> int:
    return n * 2


def test_outputs_are_kept_by_component_for_a_whole_family():
    ctx = RichAgentContext.with_session("job", "chat-9").with_config(ContextConfig(max_retries=1))
    ctx.record_output("parser", {"rows": 2})
    ctx.child("below").record_output("checker", "ok")
    ctx.record_output("parser", {"rows": 3})
    assert outputs(ctx, "parser") == [("parser", {"rows": 2}), ("parser", {"rows": 3})]
    assert [component for component, _ in outputs(ctx)] == ["parser", "checker", "parser"]
    assert (ctx.session_id, ctx.metrics.total_tokens) == ("chat-9", 0)


def test_a_plain_context_has_no_metrics_and_can_be_wrapped():
    plain = AgentContext("job")
    rich = RichAgentContext(plain)
    rich.set("shared", 1)
    plain.trigger_interrupt()
    assert (plain.get("shared"), rich.is_interrupted(), hasattr(plain, "metrics")) == (1, True, False)


async def test_metrics_count_a_sub_agent_once_and_agree_with_the_output(serve):
    server = serve(
        Reply(calls=[call("helper", task="Double 4")], usage=(100, 10)),
        Reply(calls=[call("double", n=4)], usage=(20, 2)),
        Reply("Eight", usage=(30, 3)),
        Reply("It is eight", usage=(200, 20), delay=0.005),
    )
    helper = Agent(server.model(), name="helper", tools=[double])
    ctx = RichAgentContext("job")
    output = await Agent(server.model(), name="boss", tools=[helper.as_tool()]).run("Go", context=ctx)
    metrics = ctx.metrics
    assert (metrics.model_calls, metrics.tool_calls, metrics.input_tokens, metrics.output_tokens) == (4, 2, 350, 35)
    assert metrics.total_tokens == output.token_usage.total_tokens
    assert metrics.duration_ms == output.duration_ms > 0
    assert outputs(ctx) == [("double", 8), ("helper", "Eight"), ("helper", "Eight"), ("boss", "It is eight")]


async def test_a_tool_gets_the_rich_context_that_the_run_was_given(serve):
    def note(ctx: RichAgentContext) -> int:
        ctx.record_output("notes", "seen")
        return ctx.metrics.model_calls

    ctx = RichAgentContext("job")
    await Agent(serve(call("note"), "Done").model(), tools=[note]).run("Go", context=ctx)
    assert outputs(ctx)[:2] == [("notes", "seen"), ("note", 1)]


async def test_it_adds_up_a_sessions_runs_across_a_pause(serve):
    agent = Agent(serve(call("double", n=1), "Two", "Bye").model(), tools=[tool(double, approval=True)])
    async with Runtime() as runtime:
        session = await runtime.session(agent)
        rich = RichAgentContext(session.context)
        await (await session.send("Go")).output()
        await session.approve(session.pending[0].id)
        await (await session.resume()).output()
        await (await session.send("Bye")).output()
    assert (rich.metrics.model_calls, rich.metrics.tool_calls) == (3, 1)
    assert rich.metrics.total_tokens == session.conversation.total_tokens


async def test_runs_side_by_side_under_one_context_each_stream_their_own_events(serve):
    agent = Agent(serve(lambda body: Reply(body["messages"][-1]["content"], delay=0.002)).model())
    ctx = RichAgentContext("batch")

    async def said(prompt):
        events = agent.stream(prompt, context=ctx.child(prompt))
        return "".join([event.data.text async for event in events if event.event_type == "text_delta"])

    prompts = ["a a a a", "b b b b", "c c c c"]
    assert await asyncio.gather(*map(said, prompts)) == prompts
    assert ctx.metrics.model_calls == 3
