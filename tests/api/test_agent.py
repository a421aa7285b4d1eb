import asyncio
import contextvars
import subprocess
import sys
import threading
from dataclasses import FrozenInstanceError

import pytest
from pydantic import BaseModel

from perdure import Agent, AgentConfig, AgentContext, AgentInput, ConfigError, Limits, ModelError, RunError, tool
from perdure.events import TextDelta, ToolFinished, ToolStarted, to_json
from perdure.outputs import ToolOutputModel
from tests.api.common import Gate, add, results, said, text_of, until
from tests.support.chat_server import Failure, Reply, call


class Resolution(BaseModel):
    refunded: bool


async def test_a_run_calls_a_tool_and_reports_what_it_did(serve):
    server = serve(Reply("Let me add.", [call("add", a=1, b=2)], usage=(10, 5)), Reply("It is 3.", usage=(20, 3)))
    output = await Agent(server.model(), instructions="Be brief.", tools=[add]).run("1 + 2?")
    assert (output.status, output.value) == ("finished", "It is 3.")
    assert [(used.name, used.input, used.output) for used in output.tools_used] == [("add", {"a": 1, "b": 2}, 3)]
    assert [step.step_type.kind for step in output.reasoning_steps] == [
        "Thought",
        "Action",
        "Observation",
        "FinalAnswer",
    ]
    assert (output.token_usage.prompt_tokens, output.token_usage.total_tokens) == (30, 38)
    assert said(server.requests[0]) == [("system", "Be brief."), ("user", "1 + 2?")]
    assert results(server.requests[1]) == ["3"]


async def test_runs_with_no_runtime_share_nothing(serve):
    server = serve("one", "two")
    agent = Agent(server.model())
    assert [(await agent.run(prompt)).value for prompt in "ab"] == ["one", "two"]
    assert said(server.requests[1]) == [("user", "b")]


async def test_events_come_in_order_and_can_be_matched(serve):
    seen = []
    async for event in Agent(serve(call("add", a=1, b=2), "It is 3.").model(), tools=[add]).stream("go"):
        match event.data:
            case ToolStarted(name=name, arguments=arguments):
                seen.append((name, arguments))
            case ToolFinished(content=content):
                seen.append(content)
                assert to_json(event)["data"]["output"]["type"]
            case TextDelta(text):
                seen.append(text)
    assert seen == [("add", {"a": 1, "b": 2}), "3", "It", " is", " 3."]
    assert event.event_type == "run_ended"


async def test_a_failure_raises_from_run_and_at_the_end_of_a_stream(serve):
    agent = Agent(serve(lambda _: Failure(400, "No such model")).model())
    with pytest.raises(RunError, match="No such model") as failure:
        await agent.run("go")
    assert failure.value.output.is_error()
    assert isinstance(failure.value.__cause__, ModelError)
    with pytest.raises(RunError, match="No such model"):
        await text_of(agent.stream("go"))


async def test_output_is_typed_and_an_invalid_answer_goes_back(serve):
    server = serve('{"refunded": "perhaps"}', '{"refunded": true}')
    assert (await Agent(server.model(), output=Resolution).run("go")).value == Resolution(refunded=True)
    assert "refunded" in server.requests[1]["messages"][-1]["content"]


async def test_invalid_answers_are_bounded(serve):
    server = serve(lambda _: "no")
    with pytest.raises(RunError, match="max_output_attempts"):
        await Agent(server.model(), output=list[int]).run("go")
    assert len(server.requests) == 3


async def test_deps_reach_tools_and_instructions(serve):
    def whoami(ctx: AgentContext[str]) -> str:
        return ctx.deps

    server = serve(call("whoami"), "done")
    await Agent(server.model(), instructions=lambda ctx: f"Serve {ctx.deps}.", tools=[whoami]).run("go", deps="Ada")
    assert said(server.requests[1])[0] == ("system", "Serve Ada.")
    assert results(server.requests[1]) == ["Ada"]


@pytest.mark.parametrize(
    ("given", "sent"), [(["a", "b"], "a\nb"), ({"a": 1}, '{"a":1}'), (Resolution(refunded=True), '{"refunded":true}')]
)
async def test_inputs_that_convert_without_guessing(serve, given, sent):
    server = serve("ok")
    await Agent(server.model()).run(given)
    assert said(server.requests[0]) == [("user", sent)]


async def test_an_empty_input_is_still_a_valid_request(serve):
    assert (await Agent(serve("ok").model()).run(AgentInput.empty())).value == "ok"


async def test_cancelling_the_caller_stops_the_tool(serve):
    gate = Gate()
    task = asyncio.create_task(Agent(serve(call("wait")).model(), tools=[gate.wait]).run("go"))
    await gate.entered.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert gate.cancelled


async def test_leaving_a_stream_hangs_up_on_the_model(serve):
    server = serve(Reply("a b", hold=threading.Event()))
    async for event in Agent(server.model()).stream("go"):
        if event.event_type == "text_delta":
            break
    await until(lambda: server.abandoned)


async def test_a_given_context_can_interrupt_and_observe(serve):
    gate, context = Gate(), AgentContext("mine")
    events = context.subscribe("tool_started")
    task = asyncio.create_task(Agent(serve(call("wait")).model(), tools=[gate.wait]).run("go", context=context))
    await gate.entered.wait()
    threading.Thread(target=context.trigger_interrupt).start()
    assert (await task).status == "interrupted"
    assert (await events.recv()).data.name == "wait"


def test_run_sync_carries_context_variables(serve):
    who = contextvars.ContextVar("who")
    who.set("Ada")
    agent = Agent(serve(call("me"), "ok").model(), tools=[tool(lambda: who.get(), name="me")])
    assert agent.run_sync("go").tools_used[0].output == "Ada"


async def test_run_sync_works_inside_a_running_loop_and_inside_itself(serve):
    server = serve(call("ask"), "inner", "outer")

    async def ask() -> str:
        return Agent(server.model()).run_sync("go").value

    output = Agent(server.model(), tools=[ask]).run_sync("go")
    assert (output.tools_used[0].output, output.value) == ("inner", "outer")


def test_an_agent_is_frozen_and_has_one_config(serve):
    agent = Agent[str, int](AgentConfig(model := serve().model(), "low"))
    assert (agent.model, agent.thinking_level, agent.config) == (model, "low", AgentConfig(model, "low"))
    with pytest.raises(FrozenInstanceError):
        agent.name = "other"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"tools": [add, add]}, "used twice"),
        ({"tools": add}, "must be a list"),
        ({"tools": [3]}, "A tool is a function"),
        ({"tools": [tool(add, name="final_answer")]}, "perdure's own"),
        ({"tools": [Agent("openai:x")]}, "as_tool"),
        ({"limits": {"max_turns": 3}}, "Limits"),
        ({"instructions": ["a"]}, "instructions must be"),
        ({"output": threading.Thread}, "output= takes"),
        ({"thinking_level": "lots"}, "thinking_level must be"),
        ({"name": ""}, "name must be"),
    ],
)
def test_a_wrong_definition_is_refused_at_once(settings, problem):
    with pytest.raises(ConfigError, match=problem):
        Agent("openai:x", **settings)


async def test_wrong_options_are_refused(serve):
    agent = Agent(serve().model())
    with pytest.raises(ConfigError, match="runtime="):
        await agent.run("go", key="k")
    with pytest.raises(TypeError, match="not dependencies"):
        await agent.run("go", dependencies=1)
    with pytest.raises(ConfigError, match="max_turns"):
        Limits(max_turns=0)


def test_importing_perdure_loads_nothing_heavy_or_bound_to_linux():
    program = "import sys, perdure; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {"pydantic", "rich", "aiohttp", "typer", "griffe", "genai_prices", "resource", "termios", "pty"}
    assert not loaded & {"cronsim", "jsonschema", "yaml", "pydantic_monty", "botocore", "google.auth", "psycopg"}


async def test_a_copy_keeps_what_is_not_replaced(serve):
    agent = Agent("openai:x", name="first", instructions="Be brief.", tools=[add], output=Resolution)
    server = serve(call("add", a=1, b=1), '{"refunded": true}')
    copy = agent.replace(model=server.model(), name="second")
    assert (await copy.run("go")).value == Resolution(refunded=True)
    assert (agent.name, copy.name, copy.instructions, results(server.requests[1])) == (
        "first",
        "second",
        "Be brief.",
        ["2"],
    )


async def test_an_output_model_of_the_users_keeps_both_renderings(serve):
    class Weather(ToolOutputModel):
        def handle_console(self):
            return "Sunny"

        def handle_api(self):
            return {"sky": "clear"}

    agent = Agent(serve(call("look"), "ok").model(), tools=[tool(lambda: Weather(), name="look")])
    (output,) = [event.data.output async for event in agent.stream("go") if event.event_type == "tool_finished"]
    assert (output.renderable().plain, output.handle_api()) == ("Sunny", {"sky": "clear"})
