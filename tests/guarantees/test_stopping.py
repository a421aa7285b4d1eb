"""An interrupt reaches whatever the run is waiting for, and waiting costs a run nothing."""

import asyncio
import os
import threading
import time

import pytest

from perdure import Agent, AgentContext, Hooks, Limits, Message, RunError, Runtime, tool
from perdure.events import RunResumed
from perdure.journal.entries import Interrupt
from perdure.workspace import workspace_tools
from tests.guarantees.faults import Faulty
from tests.guarantees.helpers import entries, forever, outcomes, said, until
from tests.support.chat_server import Failure, Reply, call

on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
WAITS = ["deps", "instructions", "before_model", "before_tool", "predicate", "approve", "after_tool", "compact"]


@pytest.mark.parametrize("place", WAITS)
async def test_an_interrupt_cancels_any_function_of_the_users(serve, place):
    waiting, cancelled = asyncio.Event(), asyncio.Event()

    def function(name, value=None):
        async def wait(*_):
            if name == place and not waiting.is_set():
                waiting.set()
                try:
                    await forever()
                finally:
                    cancelled.set()
            return value

        return wait

    async def predicate():
        return await function("predicate", True)()

    server = serve(lambda body: call("act") if body["messages"][-1]["content"] == "Go" else "Fine")
    agent = Agent(
        server.model(context_window=2_000),
        instructions=function("instructions", "Help"),
        tools=[tool(lambda: "done", name="act", approval=predicate)],
        hooks=Hooks(**{name: function(name) for name in ("before_model", "before_tool", "after_tool", "compact")}),
    )
    history = [Message.user("Old " * 2_000), Message.assistant("Yes")] * 3 if place == "compact" else None
    async with Runtime(deps=function("deps")) as runtime:
        session = await runtime.session(agent, approve=function("approve", True), history=history)
        run = await session.send("Go")
        await waiting.wait()
        await session.interrupt()

        assert (cancelled.is_set(), (await run.output()).status) == (True, "interrupted")
        assert (await (await session.send("Next")).output()).value == "Fine"


async def test_an_interrupt_ends_a_retry_wait(serve):
    server = serve(Failure(503, retry_after=50), "Fine")
    async with Runtime() as runtime, asyncio.timeout(30):
        session = await runtime.session(Agent(server.model()))
        async for event in (run := await session.send("Go")):
            if event.event_type == "model_retry":
                await session.interrupt()

        assert ((await run.output()).status, len(server.requests)) == ("interrupted", 1)


async def test_a_thread_is_told_and_left_behind_and_its_late_result_is_not_stored(serve):
    started, told, may_end = threading.Event(), threading.Event(), threading.Event()

    def block(ctx: AgentContext) -> str:
        started.set()
        may_end.wait()
        if ctx.is_interrupted():  # even though the session has gone on to another run
            told.set()
        return "late"

    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve(call("block"), "Fine").model(), tools=[block]))
        await session.send("Go")
        await until(started.is_set)
        await session.interrupt()
        assert (await (await session.send("Next")).output()).value == "Fine"
        may_end.set()
        await until(told.is_set)

        assert await outcomes(session) == [("block", "unknown")]


async def test_a_tool_that_ignores_cancellation_does_not_hold_the_run(serve):
    started, may_end = asyncio.Event(), asyncio.Event()

    async def deaf() -> str:
        started.set()
        try:
            await forever()
        except asyncio.CancelledError:
            await may_end.wait()
        return "late"

    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve(call("deaf")).model(), tools=[deaf]))
        run = await session.send("Go")
        await started.wait()
        await session.interrupt()

        assert ((await run.output()).status, await outcomes(session)) == ("interrupted", [("deaf", "unknown")])
        may_end.set()


async def test_a_tool_that_fails_while_it_is_cancelled_has_an_unknown_outcome(serve):
    started = asyncio.Event()

    async def pay() -> str:
        started.set()
        try:
            return await forever()
        except asyncio.CancelledError:
            raise ConnectionError("The request was aborted") from None

    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve(call("pay")).model(), tools=[pay]))
        await session.send("Go")
        await started.wait()
        await session.interrupt()

        assert await outcomes(session) == [("pay", "unknown")]


async def test_an_interrupt_ends_the_shells_child_processes(serve, tmp_path):
    def is_alive(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        return True

    server = serve(call("shell", command="sleep 100 & echo $! > pid.new; mv pid.new pid; wait"))
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(), tools=workspace_tools(tmp_path)), approve=lambda _: True)
        await session.send("Go")
        await until((tmp_path / "pid").exists)
        pid = int((tmp_path / "pid").read_text())
        assert is_alive(pid)
        await session.interrupt()
        await until(lambda: not is_alive(pid))


@on_sqlite
async def test_an_approved_call_does_not_run_if_an_interrupt_was_stored_before_its_start(serve, store):
    paid, faulty = [], Faulty(store)
    pay = tool(lambda: paid.append(1), name="pay", approval=True)
    async with Runtime(faulty) as runtime:
        session = await runtime.session(Agent(serve(call("pay")).model(), tools=[pay]), "s")
        run = await session.send("Go")
        await run.output()
        await session.approve(session.pending[0].id)

        async def interrupt_first(write):
            await store.post("s", "interrupt:1", Interrupt(run.id))
            return await write()

        faulty.watch = lambda *_: lambda: None  # word of it is slow to come
        faulty.at(2, interrupt_first)  # the first says that the run has resumed
        output = await (await session.resume()).output()

        assert (output.status, paid, await outcomes(session)) == ("interrupted", [], [("pay", "rejected")])


@on_sqlite
async def test_a_tool_is_cancelled_even_while_the_store_holds_up_a_write(serve, store):
    is_held, is_cancelled, faulty = asyncio.Event(), asyncio.Event(), Faulty(store)

    async def slow() -> str:
        try:
            return await forever()
        finally:
            await asyncio.sleep(0)  # a second cancellation would strike here
            is_cancelled.set()

    async def hold(write):
        is_held.set()
        await is_cancelled.wait()
        return await write()

    async def quick() -> str:
        faulty.at(1, hold)
        return "done"

    async with Runtime(faulty, grace=0) as runtime, asyncio.timeout(20):
        session = await runtime.session(Agent(serve([call("slow"), call("quick")]).model(), tools=[slow, quick]))
        run = await session.send("Go")
        await is_held.wait()
        await session.interrupt()

        assert (await run.output()).status == "interrupted"
        assert await outcomes(session) == [("quick", "ok"), ("slow", "unknown")]


@pytest.mark.parametrize("meanwhile", ["steer", "edit"])
async def test_time_spent_crashed_does_not_count_against_the_time_limit(serve, sqlite_url, monkeypatch, meanwhile):
    server = serve(Reply(hold=threading.Event()), "Fine")
    agent = Agent(server.model(), limits=Limits(max_seconds=600))
    async with Runtime(sqlite_url, grace=0) as runtime:
        await (await runtime.session(agent, "s")).send("Go")
        await until(lambda: server.requests)
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 86_400 * 10**9)
    async with Runtime(sqlite_url) as runtime:
        session = await runtime.session(agent, "s")
        if meanwhile == "steer":
            await session.steer("Hurry")
        else:
            async with session.edit() as draft:
                draft.conversation.add_user_message("Hurry")
        output = await (await session.resume()).output()

        assert (await entries(session, RunResumed))[0].at > now() / 1e6 + 80_000_000
        assert (output.value, said(server.requests[-1], "user")) == ("Fine", ["Go", "Hurry"])
        assert output.duration_ms < 600_000


async def test_a_decision_outlasts_a_failure_of_its_run(serve):
    may_fail = asyncio.Event()

    async def before_tool(ctx, call):
        if call.name == "other" and not may_fail.is_set():
            await may_fail.wait()
            raise ConnectionError("The policy server is down")

    tools = [tool(lambda: "paid", name="pay", approval=True), tool(lambda: "done", name="other")]
    server = serve([call("pay"), call("other")], "Fine")
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(), tools=tools, hooks=Hooks(before_tool=before_tool)))
        run = await session.send("Go")
        await session.approve((await until(lambda: session.pending))[0].id)
        may_fail.set()
        with pytest.raises(RunError):
            await run.output()

        assert (await (await session.resume()).output()).value == "Fine"
        assert said(server.requests[-1], "tool") == ["paid", "done"]
