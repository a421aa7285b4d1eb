import json
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Agent, Compaction, ConfigError, NotFoundError, RunError, Runtime, tool
from perdure.testing import ScriptedModel, call
from tests.operations.conftest import says, scripted
from tests.support.chat_server import Reply
from tests.support.needs import ROOT


async def test_a_later_success_does_not_hide_a_failure(runtime):
    agent = scripted(ValueError("no luck"), says(), says(), says())
    with pytest.raises(RunError):
        await agent.run("Go", runtime=runtime, session="s", metadata={"tenant": "a"})
    for session in ("s", "t", "u"):
        await agent.run("Go", runtime=runtime, session=session)
    (failed,) = await runtime.runs(status="failed", since=timedelta(days=1), agent="clerk", metadata={"tenant": "a"})
    assert (failed.session_id, failed.error) == ("s", "ValueError: no luck")
    assert [run.session_id async for run in runtime.runs(limit=1)] == ["u", "t", "s", "s"]
    assert await runtime.runs(until=3600) == await runtime.runs(since=datetime.now(UTC) + timedelta(hours=1)) == []


async def test_sub_agents_and_summaries_count_once_and_a_fork_s_past_not_at_all(runtime):
    helper = scripted(says(tokens=100), name="helper")
    compaction = Compaction(model=ScriptedModel(says("Summary", 1000), context_window=100_000), keep_turns=1)
    agent = scripted(
        call("helper", task="Help"), says(), says(), says(), tools=[helper.as_tool()], compaction=compaction
    )
    session = await runtime.session(agent, "s", metadata={"tenant": "a"})
    await session.run("Go " * 200)
    await session.run("Again")
    await session.compact()
    await (await session.fork()).run("Go on")
    await runtime.import_session(await session.export(), id="copy")
    (row,) = await runtime.usage(group_by="tenant", since=timedelta(days=1))
    assert (row.group, row.input_tokens, row.cost) == ("a", 1130, 1.25)
    assert [(row.group, row.input_tokens) for row in await runtime.usage(group_by="agent")] == [
        ("clerk", 1030),
        ("helper", 100),
    ]


async def test_a_failed_attempt_counts_if_the_provider_has_counted_it(runtime, serve):
    server = serve(Reply("No", finish="content_filter", usage=(70, 2)))
    with pytest.raises(RunError):
        await Agent(server.model()).run("Go", runtime=runtime)
    (row,), (run,) = await runtime.usage(group_by="model"), await runtime.runs()
    assert (row.group, row.input_tokens, row.output_tokens, row.cost) == ("openai-chat:test-model", 70, 2, None)
    assert (run.status, run.input_tokens) == ("failed", 70)


async def test_a_purge_leaves_waiting_work_alone_unless_told(runtime):
    agent = scripted(says(), says(), call("refund"), tools=[tool(lambda: "", name="refund", approval=True)])
    for session, tenant in (("done", "a"), ("other", "b"), ("paused", "a")):
        await agent.run("Go", runtime=runtime, session=session, metadata={"tenant": tenant})
    await runtime.start(agent, "Later", session="queued", metadata={"tenant": "a"})
    spent, ours = await runtime.usage(group_by="tenant"), {"metadata": {"tenant": "a"}}
    assert await runtime.purge(older_than=timedelta(days=90)) == []
    assert await runtime.purge(older_than=0, dry_run=True) == ["done", "other"]
    assert await runtime.purge(older_than=0, **ours) == ["done"]
    with pytest.raises(NotFoundError):
        await runtime.open("done")
    assert await runtime.purge(older_than=0, unfinished=True, **ours) == ["paused", "queued"]
    assert await runtime.usage(group_by="tenant") == spent


@pytest.mark.parametrize(
    ("ask", "complaint"),
    [
        (lambda runtime: runtime.runs(status="new"), "status must be one of"),
        (lambda runtime: runtime.runs(since=datetime(2030, 1, 1)), "aware"),
        (lambda runtime: runtime.runs(after="s"), "cursor"),
        (lambda runtime: runtime.runs(limit=0), "async for"),
        (lambda runtime: runtime.usage(group_by=""), "group_by"),
        (lambda runtime: runtime.usage(since="1d"), "seconds or a timedelta"),
        (lambda runtime: runtime.purge(older_than=None), "seconds or a timedelta"),
        (lambda runtime: runtime.purge(older_than=-1), "from 0 seconds"),
        (lambda runtime: runtime.purge(older_than=0, metadata=""), "dictionary"),
        (lambda runtime: runtime.sessions(metadata=dict.fromkeys(map(str, range(101)))), "101 keys, and may have 100"),
        (lambda runtime: runtime.session(scripted(), metadata=dict.fromkeys(map(str, range(300_000)))), "have 1,000"),
        (lambda runtime: runtime.start(scripted(), "Go", metadata={"a": [[]] * 400_000}), "may take 1,000,000"),
    ],
)
async def test_a_bad_argument_is_named(ask, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await ask(Runtime())


METRICS = """
import asyncio, json, sys
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from datetime import UTC, datetime, timedelta
from perdure import Runtime, tool
from tests.operations.conftest import *

async def main(url):
    metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
    await leave_unknown(url)
    async with Runtime(url) as runtime, Runtime(url) as second:
        agent = scripted(call("refund"), ValueError(), tools=[tool(lambda: "", name="refund", approval=True)])
        await agent.run("Go", runtime=runtime)
        await asyncio.gather(agent.run("Go", runtime=second), return_exceptions=True)
        await runtime.start(agent, "Late", at=datetime.now(UTC) - timedelta(hours=1))
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
            for point in metric.data.data_points:
                kind = point.attributes.get("perdure.status") or point.attributes.get("gen_ai.token.type", "")
                print(json.dumps([f"{metric.name} {kind}".strip(), point.value]))

asyncio.run(main(sys.argv[1]))
"""


def test_metrics_show_what_one_would_page_on(store_url):
    done = subprocess.run([sys.executable, "-c", METRICS, store_url], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = dict(map(json.loads, done.stdout.splitlines()))
    assert 3599 < found.pop("perdure.due.age") < 3700
    assert found == {
        "perdure.sessions.parked paused": 1,
        "perdure.sessions.parked waiting": 0,
        "perdure.outcomes.unsettled": 1,
        "perdure.outcomes.unknown": 1,
        "perdure.runs.ended finished": 1,
        "perdure.runs.ended failed": 1,
        "perdure.tokens input": 10,
        "perdure.tokens output": 0,
    }


NESTED_METRICS = """
import asyncio, json
from collections import Counter
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from perdure import UnknownOutcomeError, background, workflow
from tests.operations.conftest import *

def pay():
    raise UnknownOutcomeError("the bank did not answer")

@workflow
async def claim(flow):
    await flow.call(pay)

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
tools = [claim, background(scripted(says(), name="helper").as_tool())]
scripted(call("claim"), call("helper", task="Go"), "Started", "Done", tools=tools).run_sync("Go")
found = Counter()
for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
    for point in metric.data.data_points:
        found[f"{metric.name} {point.attributes.get('gen_ai.agent.name')}"] += point.value
print(json.dumps(+found))
"""


def test_metrics_count_once_what_a_nested_or_a_background_call_has_done():
    done = subprocess.run([sys.executable, "-c", NESTED_METRICS], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "perdure.outcomes.unknown claim": 1,
        "perdure.tokens helper": 10,
        **{f"perdure.runs.ended {name}": 1 for name in ("clerk", "claim", "helper")},
    }


async def test_an_import_counts_sub_agents_whose_requests_are_alike_to_the_millisecond(runtime):
    helper = scripted(says(), says(), name="helper").as_tool()
    agent = scripted([call("helper", task="One"), call("helper", task="Two")], says(), tools=[helper])
    async with Runtime() as first:
        session = await first.session(agent)
        await session.run("Go")
        exported = re.sub(r'"at":\d+', f'"at":{session.info.created_ms + 60_000}', await session.export())
    for id in ("s", "copy"):
        await runtime.import_session(exported, id=id)
        assert [row.requests for row in await runtime.usage()] == [4]
