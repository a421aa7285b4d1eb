import asyncio
import json
import os
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from perdure import (
    Agent,
    AgentContext,
    AgentInput,
    ContextConfig,
    Hooks,
    Limits,
    RunError,
    Runtime,
    background,
    handoff,
    tool,
)
from perdure.models import Fallback
from perdure.toolsets import CodeMode
from tests.background.shop import agent_with, settled
from tests.support.chat_server import Failure, Reply, call

ON = ContextConfig(enable_tracing=True)
CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
CONVENTIONAL = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
tracer = trace.get_tracer("application")


class Recorded(InMemorySpanExporter):
    def named(self, name):
        return [span for span in self.get_finished_spans() if span.name == name]

    def one(self, name):
        [span] = self.named(name)
        return span

    def tree(self, parent=None):
        spans = sorted(self.get_finished_spans(), key=lambda span: span.start_time)
        children = [span for span in spans if (span.parent and span.parent.span_id) == parent]
        return [{span.name: below} if (below := self.tree(span.context.span_id)) else span.name for span in children]

    def text(self):
        return "".join(span.to_json() for span in self.get_finished_spans())


@pytest.fixture(scope="session")
def exporter():
    trace.set_tracer_provider(TracerProvider())
    trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(exporter := Recorded()))
    return exporter


@pytest.fixture
def spans(exporter, monkeypatch, caplog):
    monkeypatch.delenv(CONTENT, raising=False)
    exporter.clear()
    yield exporter
    names = {name for span in exporter.get_finished_spans() for name in span.attributes}
    assert {name for name in names if name.startswith("gen_ai.")} <= CONVENTIONAL
    assert not [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")]


def lookup(order: str) -> str:
    """Find an order."""
    with tracer.start_as_current_span(f"select {len(order)}"):
        return f"{order} has shipped"


def explode(order: str) -> str:
    raise KeyError(order)


async def wait() -> None:
    await asyncio.Event().wait()


def outcome(span):
    assert (span.status.status_code is StatusCode.ERROR) is ("error.type" in span.attributes)
    return span.attributes.get("perdure.run.status"), span.attributes.get("error.type")


@pytest.mark.parametrize("how", ["run", "run_sync", "stream"])
async def test_spans_nest_from_the_caller_down_to_a_sub_agents_tool(serve, spans, how):
    script = [call("lookup", order="A"), call("clerk", task="Find BB")], call("lookup", order="BB"), "Found", "Done"
    model = serve(*script).model("m")
    clerk = Agent(model, name="clerk", tools=[lookup], context_config=ContextConfig(max_retries=0))
    agent = Agent(model, name="desk", tools=[lookup, clerk.as_tool()], context_config=ON)
    with tracer.start_as_current_span("request") as request:
        if how == "stream":
            async for _ in agent.stream("Go"):
                assert trace.get_current_span() is request
        else:
            await agent.run("Go") if how == "run" else agent.run_sync("Go")
    below_clerk = {"invoke_agent clerk": ["chat m", {"execute_tool lookup": ["select 2"]}, "chat m"]}
    below_desk = ["chat m", {"execute_tool lookup": ["select 1"]}, {"execute_tool clerk": [below_clerk]}, "chat m"]
    assert spans.tree() == [{"request": [{"invoke_agent desk": below_desk}]}]


async def test_queued_prompts_each_stay_under_their_own_sender(serve, spans):
    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve("One", "Two").model("m"), context_config=ON))
        runs = []
        for name in ("first", "second"):
            with tracer.start_as_current_span(name):
                runs.append(await session.send("Go"))
        await runs[1].output()
    assert spans.tree() == [{name: [{"invoke_agent agent": ["chat m"]}]} for name in ("first", "second")]


async def test_the_attributes(serve, spans):
    server = serve(Reply(calls=[call("lookup", order="A")], usage=(50, 7)), "Done")
    agent = Agent(server.model("m", temperature=0, max_output_tokens=99), name="desk", tools=[lookup])
    async with Runtime() as runtime:
        ctx = AgentContext("job").with_config(ON)
        await agent.run("Go", context=ctx, runtime=runtime, session="ticket-4", key="msg-1")
        call_id = (await runtime.open("ticket-4")).conversation.tool_results[0].tool_call_id
    shared = {"gen_ai.conversation.id": "ticket-4", "gen_ai.agent.name": "desk"}
    run, chat, used = spans.one("invoke_agent desk"), spans.named("chat m")[0], spans.one("execute_tool lookup")
    assert (run.kind, chat.kind, used.kind) == (SpanKind.INTERNAL, SpanKind.CLIENT, SpanKind.INTERNAL)
    assert dict(run.attributes) == shared | {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "openai",
        "gen_ai.output.type": "text",
        "perdure.run.id": "msg-1",
        "perdure.run.status": "finished",
    }
    assert dict(chat.attributes) == shared | {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m",
        "gen_ai.request.stream": True,
        "gen_ai.request.temperature": 0,
        "gen_ai.request.max_tokens": 99,
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 50,
        "gen_ai.usage.output_tokens": 7,
        "server.address": "127.0.0.1",
        "server.port": urlsplit(server.url).port,
    }
    assert dict(used.attributes) == shared | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "lookup",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id,
        "perdure.tool.outcome": "ok",
    }


async def run_with_secrets(serve):
    calls = [call("lookup", order="SECRET-1"), call("explode", order="SECRET-2")]
    server = serve(Failure(503, "SECRET-3"), Reply("SECRET-4", calls, "SECRET-5"), Failure(400, "SECRET-6"))
    agent = Agent(server.model("m"), instructions="SECRET-7", tools=[lookup, explode], context_config=ON)
    image = {"type": "image_url", "url": "https://example.com/a.png?signature=SIGNED"}
    with pytest.raises(RunError):
        await agent.run(AgentInput.multimodal([{"type": "text", "content": "SECRET-8"}, image]))


@pytest.mark.parametrize("setting", ["", "false", "NO_CONTENT", "EVENT_ONLY"])
async def test_content_is_left_out_even_of_errors(serve, spans, monkeypatch, setting):
    monkeypatch.setenv(CONTENT, setting)
    await run_with_secrets(serve)
    assert "SECRET" not in spans.text() and "dummy-key" not in spans.text()
    assert outcome(spans.one("execute_tool explode")) == (None, "KeyError")
    assert outcome(spans.one("invoke_agent agent")) == ("failed", "request")
    retried, refused = spans.named("chat m")
    assert (outcome(retried), outcome(refused)) == ((None, None), (None, "request"))
    assert [(event.name, event.attributes["error.type"]) for event in retried.events] == [("perdure.retry", "server")]


@pytest.mark.parametrize("setting", ["true", "SPAN_ONLY"])
async def test_content_is_recorded_on_request(serve, spans, monkeypatch, setting):
    monkeypatch.setenv(CONTENT, setting)
    await run_with_secrets(serve)
    first, second = (span.attributes for span in spans.named("chat m"))
    [answer] = json.loads(first["gen_ai.output.messages"])
    assert answer["finish_reason"] == "tool_call"
    assert [part["type"] for part in answer["parts"]] == ["reasoning", "text", "tool_call", "tool_call"]
    assert answer["parts"][2]["arguments"] == {"order": "SECRET-1"}
    assert json.loads(first["gen_ai.system_instructions"]) == [{"type": "text", "content": "SECRET-7"}]
    assert json.loads(first["gen_ai.tool.definitions"])[0]["description"] == "Find an order."
    prompt, reply, result, _ = json.loads(second["gen_ai.input.messages"])
    assert prompt["parts"] == [{"type": "text", "content": "SECRET-8"}, {"type": "media", "mime_type": "image/png"}]
    response = {"type": "tool_call_response", "id": reply["parts"][2]["id"], "response": "SECRET-1 has shipped"}
    assert result == {"role": "tool", "parts": [response]}
    used = spans.one("execute_tool lookup").attributes
    assert used["gen_ai.tool.call.arguments"] == '{"order":"SECRET-1"}'
    assert used["gen_ai.tool.call.result"] == "SECRET-1 has shipped"
    assert "SECRET-2" in spans.one("execute_tool explode").status.description
    assert "SIGNED" not in spans.text() and "dummy-key" not in spans.text()


async def test_a_pause_ends_one_span_and_resuming_starts_another_for_the_same_run(serve, spans):
    model = serve(call("lookup", order="A"), "Done").model("m")
    async with Runtime() as runtime:
        session = await runtime.session(Agent(model, tools=[tool(lookup, approval=True)], context_config=ON))
        await (await session.send("Go", key="one")).output()
        await session.approve(session.pending[0].id)
        await (await session.resume()).output()
    runs = spans.named("invoke_agent agent")
    assert [outcome(run) for run in runs] == [("paused", None), ("finished", None)]
    assert {run.attributes["perdure.run.id"] for run in runs} == {"one"}


@pytest.mark.parametrize(
    ("stuck", "event"), [(Reply("Hm", hold=threading.Event()), "text_delta"), (call("wait"), "tool_started")]
)
async def test_an_interrupt_ends_every_span_and_is_no_error(serve, spans, stuck, event):
    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve(stuck).model("m"), tools=[wait], context_config=ON))
        under_way = session.context.subscribe(event)
        await session.send("Go")
        await under_way.recv()
        await asyncio.sleep(0.02)
        await session.interrupt()
    *_, inner, run = spans.get_finished_spans()
    assert (outcome(run), outcome(inner), inner.attributes["perdure.cancelled"]) == (
        ("interrupted", None),
        (None, None),
        True,
    )


async def test_limits_and_timeouts_are_errors_by_name(serve, spans):
    model, settings = serve(lambda _: call("wait")).model("m"), {"tools": [tool(wait, timeout=0.01)]}
    with pytest.raises(RunError):
        await Agent(model, name="busy", limits=Limits(max_turns=1), context_config=ON, **settings).run("Go")
    assert outcome(spans.one("execute_tool wait")) == (None, "timeout")
    assert outcome(spans.one("invoke_agent busy")) == ("failed", "max_turns")
    with pytest.raises(RunError):
        await Agent(model, name="slow", tools=[wait], context_config=ContextConfig(50, 0, True)).run("Go")
    assert outcome(spans.one("invoke_agent slow")) == ("failed", "timeout_ms")


async def test_a_fallback_names_the_model_that_answered(serve, spans):
    model = Fallback(serve(Failure(503)).model("first"), serve("Hello").model("second"))
    await Agent(model, context_config=ON).run("Go")
    chat = spans.get_finished_spans()[0]
    assert (chat.attributes["gen_ai.response.model"], len(chat.events)) == ("second", 1)


async def test_a_step_and_a_summary_outside_any_run_are_spans_of_their_own(serve, spans):
    model = serve(lambda _: "Some words " * 50).model("m", context_window=50_000)
    async with Runtime() as runtime:
        session = await runtime.session(Agent(model, context_config=ON), "job")
        for _ in range(4):
            await (await session.send("Go")).output()
        spans.clear()
        with tracer.start_as_current_span("workflow"):
            await session.call(lookup, {"order": "A"}, key="look")
        await session.compact()
    assert spans.tree() == [{"workflow": [{"execute_tool lookup": ["select 1"]}]}, "chat m"]
    assert spans.one("execute_tool lookup").attributes["gen_ai.conversation.id"] == "job"


async def test_when_off_a_tools_own_span_hangs_from_the_caller(serve, spans):
    with tracer.start_as_current_span("request"):
        await Agent(serve(call("lookup", order="A"), "Done").model(), tools=[lookup]).run("Go")
    assert spans.tree() == [{"request": ["select 1"]}]


WITH_AND_WITHOUT = """
import sys
from perdure import Agent, ContextConfig, RunError

Agent("openai-chat:m").run_sync("Go")
print([name for name in sys.modules if "opentelemetry" in name or name.endswith(".spans")])
sys.modules["opentelemetry"] = None
try:
    Agent("openai-chat:m", context_config=ContextConfig(enable_tracing=True)).run_sync("Go")
except RunError as error:
    print(error)
"""


def test_nothing_is_imported_when_off_and_a_missing_extra_is_one_line(serve):
    server = serve("Hello")
    ran = subprocess.run(
        [sys.executable, "-c", WITH_AND_WITHOUT], env=os.environ | server.environment, capture_output=True, text=True
    )
    assert ran.stdout.splitlines() == [
        "[]",
        "ContextConfig(enable_tracing=True) needs the 'otel' extra: pip install 'perdure[otel]'",
    ]
    assert (ran.stderr, len(server.requests)) == ("", 1)


async def test_a_handoff_has_a_span_and_guards_and_conditions_leave_events(serve, spans):
    model, hooks = serve(call("transfer_to_billing"), "SECRET").model(), Hooks(on_output=lambda ctx, text: "Hidden.")
    billing = Agent(model, name="billing", hooks=hooks, tools=[tool(lookup, when=lambda ctx: False)])
    await Agent(model, name="triage", tools=[handoff(billing)], context_config=ON).run("go")
    chat = "chat test-model"
    below = [chat, "execute_tool transfer_to_billing", {"invoke_agent billing": [chat]}]
    assert spans.tree() == [{"invoke_agent triage": below}]
    changed, guard = spans.one("invoke_agent billing").events
    assert (changed.attributes["perdure.withheld"], guard.attributes["perdure.verdict"]) == (("lookup",), "replaced")
    assert "SECRET" not in spans.text()


async def test_a_background_call_and_a_scripts_calls_are_in_the_trace_of_their_run(spans):
    def pay() -> str:
        return "Paid."

    agent = agent_with(background(pay), CodeMode([tool(pay, name="pay_now")]), context_config=ON)
    async with Runtime() as runtime:
        session = await runtime.session(agent, "s")
        await session.run("pay")
        await settled(session)
        await session.run('run_code {"code": "await pay_now()"}')
    first, *_, last = sorted(spans.named("invoke_agent support"), key=lambda span: span.start_time)
    assert spans.one("execute_tool pay").context.trace_id == first.context.trace_id
    assert spans.one("execute_tool pay").attributes["gen_ai.conversation.id"] == "s"
    assert spans.one("execute_tool pay_now").context.trace_id == last.context.trace_id
