"""The `Session` API, with the work done elsewhere."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import psycopg
import pytest
from pydantic import BaseModel
from temporalio import activity

from perdure import Agent, AgentContext, AgentEvent, ContextConfig, Deny, Hooks, RunError, Runtime, handoff, tool
from perdure.cluster.poller import Poller
from perdure.cluster.workflow import FIRST_SLICE
from perdure.events import SubagentEvent, TextDelta
from perdure.stores.postgres import notifier
from tests.cluster import history
from tests.stores.helpers import eventually
from tests.support.chat_server import Failure, Reply, call
from tests.support.postgres import sql


@tool(approval=True)
def refund(order: str) -> str:
    return f"refunded {order}"


def note(ctx: AgentContext, text: str) -> str:
    ctx.emit_event(AgentEvent("progress", {"done": "½"}))
    return text


def outline(event):
    if isinstance(event.data, SubagentEvent):
        return "within", outline(event.data.event)
    plain = event.seq is None and event.event_type != "model_started"
    return event.event_type, type(event.data), event.source, event.seq, event.data if plain else None


async def test_a_sender_gets_the_events_that_it_would_from_a_local_run(cluster, serve):
    script = [
        Reply("Let me see.", [call("note", text="a")], reasoning="Hm"),
        call("helper", task="Help"),
        "Helped, 日本 🙂 " + "x" * 20_000,
        "All is well now.",
    ]
    model = serve(*script, *script).model()
    agent = Agent(model, tools=[note, Agent(model, name="helper").as_tool()])
    async with Runtime() as local:
        expected = [outline(event) async for event in await (await local.session(agent)).send("Go")]
    session = await cluster.session(agent)
    assert [outline(event) async for event in await session.send("Go")] == expected
    assert (session.status, session.conversation.messages[-1].text) == ("finished", "All is well now.")


async def test_text_arrives_while_the_model_writes_and_an_interrupt_keeps_it(cluster, serve):
    server = serve(Reply("One two three", hold=threading.Event()), "Again")
    session = await cluster.session(Agent(server.model()))
    run, text = await session.send("Count"), ""
    async for event in run:
        if isinstance(event.data, TextDelta) and (text := text + event.data.text) == "One two three":
            assert session.runtime_state.is_streaming
            await session.interrupt()
    assert ((await run.output()).status, text) == ("interrupted", "One two three")
    assert not session.runtime_state.is_streaming
    assert (await (await session.send("More")).output()).value == "Again"


async def test_a_follower_in_a_third_process_gets_live_text_too(cluster, serve):
    agent = Agent(serve(Reply("One two", hold=(hold := threading.Event()))).model())
    session = await cluster.session(agent)
    watched = await (await cluster.sender()).open("s")

    async def first_text():
        return await anext(one.data.text async for one in watched.events(follow=True) if type(one.data) is TextDelta)

    following = asyncio.create_task(first_text())
    await eventually(lambda: "s" in watched.internal.hosts.store._listeners)
    await watched.internal.hosts.store.sync_listeners()
    run = await session.send("Count")
    assert await asyncio.wait_for(following, 20) == "One"
    hold.set()
    await run.output()


async def test_steering_reaches_the_next_turn_and_prompts_are_served_in_order(cluster, serve):
    server = serve(Reply(calls=[call("note", text="a")], hold=(hold := threading.Event())), "first", "second")
    session = await cluster.session(Agent(server.model(), tools=[note]))
    first, second = await session.send("One"), await session.send("Two")
    await eventually(lambda: server.requests)
    await session.steer("Be brief")
    hold.set()
    assert [(await run.output()).value for run in (first, second)] == ["first", "second"]
    assert server.requests[1]["messages"][-1]["content"] == "Be brief"


async def test_a_paused_session_has_no_workflow_and_no_lease(cluster, serve):
    class Answer(BaseModel):
        done: bool

    server = serve(call("refund", order="A17"), '{"done": true}')
    session = await cluster.session(agent := Agent(server.model(), tools=[refund], output=Answer))
    assert (await (await session.send("Refund")).output()).status == "paused"
    await eventually(lambda: history.has_ended(cluster.temporal, history.workflow_id(cluster.store, "agent", "s")))
    assert sql(cluster.store, "SELECT epoch FROM sessions") == [(None,)]
    assert (await (await session.resume()).output()).status == "paused"

    elsewhere = await (await cluster.sender()).session(agent, "s")
    await elsewhere.approve(elsewhere.pending[0].id)
    assert (await (await elsewhere.resume()).output()).value == Answer(done=True)
    assert server.requests[1]["messages"][-1]["content"] == "refunded A17"


async def test_an_approve_function_decides_in_the_sender(cluster, serve):
    server = serve([call("refund", order="A"), call("refund", order="B")], call("refund", order="C"))
    await cluster.worker(agent := Agent(server.model(), tools=[refund]))
    verdicts = {"A": True, "B": Deny("Too late"), "C": None}
    output = await agent.run(
        "Go", runtime=await cluster.sender(), approve=lambda one: verdicts.pop(one.arguments["order"])
    )
    assert (output.status, verdicts) == ("paused", {})
    first, second = (message["content"] for message in server.requests[1]["messages"][-2:])
    assert first == "refunded A" and "Too late" in second


async def test_interrupting_a_paused_run_lets_the_next_prompt_through(cluster, serve):
    cluster.store = cluster.store.replace("lease_seconds=2", "lease_seconds=600")  # so that no sweep helps
    session = await cluster.session(Agent(serve(call("refund", order="A"), "next").model(), tools=[refund]))
    await (await session.send("Refund")).output()
    queued = await session.send("Then this")
    await asyncio.sleep(0.3)
    await eventually(lambda: history.has_ended(cluster.temporal, history.workflow_id(cluster.store, "agent", "s")))
    await (await (await cluster.sender()).open("s")).interrupt()
    assert (await queued.output()).value == "next"


async def test_a_failed_run_raises_and_can_be_retried(cluster, serve):
    session = await cluster.session(Agent(serve(Failure(400, "No thanks"), "Yes").model()))
    with pytest.raises(RunError, match="No thanks"):
        await (await session.send("Go", key="k")).output()
    assert (await (await session.resume()).output()).value == "Yes"
    assert (await (await session.send("Go", key="k")).output()).value == "Yes"


async def test_edits_and_steps_need_no_worker(cluster, serve):
    session = await (await cluster.sender()).session(Agent(serve().model()), "s")
    async with session.edit():
        session.runtime_state.set_system_prompt("Be kind")
    assert session.runtime_state.system_prompt == "Be kind"
    assert await session.call(note, {"text": "here"}, key="k") == "here"


async def test_a_worker_enters_its_own_deps(cluster, serve):
    log = []

    @asynccontextmanager
    async def deps(session_id, metadata):
        yield f"{session_id} of {metadata['tenant']}"
        log.append("left")

    def whose(ctx: AgentContext[str]) -> str:
        log.append(ctx.deps)
        return "ok"

    await cluster.worker(agent := Agent(serve(call("whose"), "Done").model(), tools=[whose]), deps=deps)
    session = await (await cluster.sender()).session(agent, "s", deps="the sender's", metadata={"tenant": "acme"})
    await (await session.send("Go")).output()
    assert log == ["s of acme", "left"]


async def test_each_prompt_goes_to_a_worker_with_its_agent(cluster, serve):
    cluster.store = cluster.store.replace("lease_seconds=2", "lease_seconds=600")
    hold = threading.Event()
    writer = Agent(serve(Reply("draft", hold=hold)).model(), name="writer")
    critic = Agent(serve("review").model(), name="critic")
    await cluster.worker(writer)
    await cluster.worker(critic)
    runtime = await cluster.sender()
    runs = [await (await runtime.session(agent, "s" * 200)).send("Go") for agent in (writer, critic)]
    await asyncio.sleep(0.5)
    hold.set()
    assert [(await run.output()).value for run in runs] == ["draft", "review"]


async def test_a_worker_keeps_to_its_limit_and_slices_share_it_out(cluster, serve):
    order, busy = [], set()

    async def work(ctx: AgentContext) -> str:
        busy.add(ctx.session_id)
        await asyncio.sleep(0.15)
        order.append(sorted(busy))
        busy.remove(ctx.session_id)
        return "ok"

    agent = Agent(serve(lambda body: call("work") if len(body["messages"]) < 8 else "Done").model(), tools=[work])
    runtime = await cluster.sender()
    runs = [await (await runtime.session(agent, name)).send("Go") for name in "ab"]
    await cluster.worker(agent, max_runs=1, slice_seconds=0.2)
    assert [(await run.output()).value for run in runs] == ["Done"] * 2
    assert sorted(order) == [["a"]] * 4 + [["b"]] * 4
    assert order[:4] != [order[0]] * 4


async def test_a_timeout_longer_than_a_slice_still_ends_a_run(cluster, serve):
    server = serve(lambda _: Reply("On", [call("note", text="a")], delay=0.1))
    agent = Agent(server.model(), tools=[note], context_config=ContextConfig(timeout_ms=800))
    await cluster.worker(agent, slice_seconds=0.2)
    with pytest.raises(RunError, match="timeout_ms"):
        await agent.run("Go", runtime=await cluster.sender())


async def test_a_sender_may_leave_at_once(cluster, serve):
    cluster.store = cluster.store.replace("lease_seconds=2", "lease_seconds=600")
    await cluster.worker(agent := Agent(serve("Done").model()))
    async with Runtime(cluster.store, temporal=cluster.temporal) as runtime:
        await (await runtime.session(agent, "s")).send("Go")
    await eventually(lambda: sql(cluster.store, "SELECT status FROM sessions") == [("finished",)])


async def test_work_that_a_process_without_temporal_has_stored_is_found(cluster, serve):
    await cluster.worker(agent := Agent(serve("Found").model()))
    async with Runtime(cluster.store) as plain:
        await plain.start(agent, "Go", session="s")
    await eventually(lambda: sql(cluster.store, "SELECT status FROM sessions") == [("finished",)])


SYNC_PROGRAM = """
import os, sys
from perdure import Agent, Runtime
runtime, agent = Runtime(sys.argv[1], temporal=sys.argv[2]), Agent("openai-chat:test-model")
print(agent.run_sync("Go", runtime=runtime).value, flush=True)
if os.fork():
    os.wait()
print(agent.run_sync("Go", runtime=runtime).value, flush=True)
"""


async def test_sync_code_can_send_before_and_after_a_fork_and_never_close(cluster, serve):
    await cluster.worker(Agent((server := serve("first", "child", "parent")).model()))
    command = [sys.executable, "-W", "ignore", "-c", SYNC_PROGRAM, cluster.store, cluster.temporal]
    options = {"capture_output": True, "text": True, "timeout": 60, "env": os.environ | server.environment}
    done = await asyncio.to_thread(subprocess.run, command, **options)
    assert (done.stdout.split(), done.stderr, done.returncode) == (["first", "child", "parent"], "", 0)


async def test_a_worker_of_the_first_agent_carries_a_handoff_on_and_holds_back_a_guarded_answer(cluster, serve):
    model = serve(call("transfer_to_billing"), call("refund", order="A17"), "Card 4242.", "Later.").model()
    hooks = Hooks(on_output=lambda ctx, text: text.replace("4242", "****"))
    billing = Agent(model, name="billing", tools=[refund], hooks=hooks)
    session = await cluster.session(Agent(model, name="triage", tools=[handoff(billing)]), approve=lambda call: True)
    for expected in ("Card ****.", "Later."):
        deltas = [event async for event in await session.send("go") if isinstance(event.data, TextDelta)]
        assert [(event.source, event.data.text) for event in deltas] == [("billing", expected)]


async def test_a_first_slice_that_is_slow_to_start_still_needs_no_second(cluster, serve, monkeypatch):
    take_first_slice = Poller._first_slice

    @activity.defn(name=FIRST_SLICE)
    async def late(self, session_id: str) -> bool:
        await asyncio.sleep(0.2)
        return await take_first_slice(self, session_id)

    monkeypatch.setattr(Poller, "_first_slice", late)
    monkeypatch.setattr("perdure.cluster.dispatch._EAGER_SECONDS", 0)
    session = await cluster.session(Agent(serve("Done").model()))
    assert (await session.run("Go")).value == "Done"
    workflow = history.workflow_id(cluster.store, "agent", "s")
    await eventually(lambda: history.has_ended(cluster.temporal, workflow))
    [events] = await history.histories(cluster.temporal, workflow)
    assert not any(event.HasField("activity_task_scheduled_event_attributes") for event in events)


async def test_text_that_nobody_follows_is_not_notified(cluster, serve):
    await cluster.worker(agent := Agent(serve("unfollowed", "followed").model()))
    sender = await cluster.sender()
    async with await psycopg.AsyncConnection.connect(cluster.store.partition("?")[0], autocommit=True) as bystander:
        await bystander.execute(f'LISTEN "{notifier._channel(notifier._LIVE, "s")}"')
        await sender.start(agent, "One", session="s")
        await eventually(lambda: sql(cluster.store, "SELECT status FROM sessions") == [("finished",)])
        await (await sender.session(agent, "s")).run("Two")
        heard = "".join([notice.payload async for notice in bystander.notifies(timeout=0.3)])
    assert '"followed"' in heard and "unfollowed" not in heard
