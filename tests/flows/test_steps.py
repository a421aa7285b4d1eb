"""A workflow from its first step to its result."""

import asyncio
import datetime as dt

import pytest
from pydantic import BaseModel

from perdure import Agent, ConfigError, Flow, RunError, Runtime, SessionError, ToolError, tool, workflow
from perdure.testing import ScriptedModel, call


class Card(BaseModel):
    last4: str


async def test_a_claim_goes_through_every_kind_of_step(store_url, done):
    @tool(approval=True)
    def refund(ctx, order: str, cents: int = 1) -> Card:
        done.append((order, cents, ctx.deps))
        return Card(last4="0")

    assessor = Agent(ScriptedModel('{"value": 500}'), name="assessor", output=int)

    @workflow
    async def claim(flow: Flow, order: str) -> str:
        cents = await flow.run(assessor, f"Assess {order}")
        card = await flow.ask("Which card?", Card, timeout=dt.timedelta(days=1))
        assert await flow.call(refund, order, cents=cents) == Card(last4="0")
        receipt = await flow.receive("paid", int, timeout=3600)
        await flow.sleep(0.3)
        return f"{card.last4} {receipt} {(await flow.now()).tzinfo} {flow.session_id}"

    async def go_on():
        async with Runtime(store_url) as runtime:
            session = await runtime.session(claim, "s", deps="shop")
            return (await session.run({"order": "A17"}, key="k")).status

    async with Runtime(store_url) as other:
        assert await go_on() == "paused"
        session = await other.open("s")
        (question,) = session.waits
        with pytest.raises(ConfigError, match="last4"):
            await session.answer(question.id, {"last4": 4242})
        await session.answer(question.id, {"last4": "4242"}, by="ann")
        with pytest.raises(SessionError, match="already answered by ann"):
            await session.answer(question.id, {"last4": "1111"})
        assert await go_on() == "paused"
        await session.refresh()
        await session.approve(session.pending[0].id)
        assert await go_on() == "waiting"
        assert [info.id for info in await other.sessions(status="waiting")] == ["s"]
        await session.signal("paid", 7, key="hook")
        run = await (await other.session(claim, "s", deps="shop")).resume()
        assert await run.result(timeout=30) == "4242 7 UTC s"
    assert done == [("A17", 500, "shop")]


async def test_a_race_keeps_its_winner_and_the_loser_takes_no_signal(runtime):
    @workflow
    async def race(flow: Flow) -> list:
        tasks = [asyncio.create_task(flow.receive(name)) for name in "ab"]
        (won,), (lost,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        lost.cancel()
        await flow.receive("go")
        return [won.result(), await flow.receive("a")]

    session = await runtime.session(race)
    await session.signal("b", "first")
    await asyncio.sleep(0.002)
    await session.signal("a", "second")
    run = await session.send({})
    assert (await run.output()).status == "waiting"
    await session.signal("go")
    assert await run.result() == ["first", "second"]


async def test_asyncios_own_timeouts_are_replayed(runtime, done):
    async def slow() -> None:
        done.append("began")
        await asyncio.Event().wait()

    @workflow
    async def hurried(flow: Flow) -> str:
        try:
            async with asyncio.timeout(0.2):
                await flow.call(slow)
        except TimeoutError:
            return "late " + await flow.receive("go", str)

    session = await runtime.session(hurried)
    run = await session.send({})
    assert (await run.output()).status == "waiting"
    await session.signal("go", "again")
    assert (await run.result(), done) == ("late again", ["began"])


async def test_parking_starts_no_step_from_a_finally_and_waits_for_calls(runtime, done):
    async def work(name: str) -> None:
        await asyncio.sleep(0.05)
        done.append(name)

    @workflow
    async def tidy(flow: Flow) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(flow.receive("go"))
                tasks.create_task(flow.call(work, "beside"))
        finally:
            await flow.call(work, "tidied")

    session = await runtime.session(tidy)
    run = await session.send({})
    assert ((await run.output()).status, done) == ("waiting", ["beside"])
    await session.signal("go")
    assert (await run.result(), done) == (None, ["beside", "tidied"])


async def test_the_waits_of_a_workflow_deep_inside_an_agent_are_the_outermost_sessions(runtime):
    @workflow
    async def inner(flow: Flow, n: int) -> str:
        return f"{await flow.ask('Why?')} {await flow.receive('n', int) + n} {flow.session_id}"

    @workflow
    async def outer(flow: Flow) -> str:
        await flow.sleep(0.01)
        return await flow.run(inner, {"n": 1})

    session = await runtime.session(Agent(ScriptedModel(call("outer"), "Done"), tools=[outer]), "s")
    run = await session.send("Go")
    result = asyncio.create_task(run.result())
    while not (questions := [wait for wait in session.waits if wait.kind == "question"]):
        await asyncio.sleep(0.01)
    await session.signal("n", 2)
    await session.answer(questions[0].id, "because")
    assert await result == "Done"
    assert (await run.output()).tools_used[0].output == "because 3 s"


async def test_a_signal_reaches_a_nested_workflow_whose_call_is_under_way(runtime):
    async def forever() -> None:
        await session.signal("stop")
        await asyncio.Event().wait()

    @workflow
    async def inner(flow: Flow) -> str:
        tasks = [asyncio.create_task(one) for one in (flow.call(forever), flow.receive("stop"))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return "stopped"

    @workflow
    async def outer(flow: Flow) -> str:
        return await flow.run(inner)

    session = await runtime.session(outer)
    assert await (await session.send({})).result(timeout=20) == "stopped"


async def test_with_no_store_a_run_sleeps_in_place():
    @workflow
    async def nap(flow: Flow) -> str:
        await flow.sleep(0.05)
        with pytest.raises(TimeoutError):
            await flow.receive("never", timeout=0.01)
        return "rested"

    assert (await nap.run({})).value == "rested"
    assert (await Agent(ScriptedModel(call("nap"), "Done"), tools=[nap]).run("Go")).value == "Done"


async def test_resuming_a_failed_run_tries_its_last_step_again_only_if_that_is_safe(runtime, done):
    def flaky(name: str) -> str:
        done.append(name)
        if done.count(name) == 1:
            raise OSError("down")
        return name

    @workflow
    async def job(flow: Flow) -> str:
        with pytest.raises(ToolError, match="down"):
            await flow.call(tool(flaky, repeatable=True), "caught")
        await flow.call(tool(flaky, repeatable=True), "safe")
        return await flow.call(tool(flaky, name="unsafe"), "unsafe")

    session = await runtime.session(job)
    for go in (session.send({}), session.resume(), session.resume()):
        with pytest.raises(RunError, match="down"):
            await (await go).result()
    assert done == ["caught", "safe", "safe", "unsafe"]


async def test_a_worker_takes_queued_runs_timers_and_signals(runtime):
    @workflow
    async def job(flow: Flow, n: int) -> int:
        await flow.sleep(0.05)
        return n + await flow.receive("more", int)

    runs = [await runtime.start(job, {"n": n}, session=f"s{n}") for n in range(5)]
    async with runtime.worker(job, max_runs=2):
        for run in runs:
            await (await runtime.open(run.session_id)).signal("more", 10)
        assert [await run.result(timeout=30) for run in runs] == [10, 11, 12, 13, 14]


@pytest.mark.parametrize("disturbance", [None, "another process", "other deps"])
async def test_a_loop_of_waits_is_replayed_only_if_its_run_has_gone_on_elsewhere(sqlite_url, done, disturbance):
    @workflow
    async def tally(flow: Flow) -> list:
        done.append(deps := flow.deps)
        return [sum([await flow.receive("n", int) for _ in range(40)]), deps]

    async with Runtime(sqlite_url) as runtime, Runtime(sqlite_url) as other:
        usual = await runtime.session(tally, "s", deps="first")
        await usual.run({})
        for n in range(40):
            session = usual
            if (n, disturbance) == (30, "another process"):
                session = await other.session(tally, "s", deps="first")
            elif n >= 30 and disturbance == "other deps":
                session = await runtime.session(tally, "s", deps="second")
            await session.signal("n", n)
            output = await (await session.resume()).output()
    assert output.value == [780, "second" if disturbance == "other deps" else "first"]
    assert len(done) == {None: 20, "another process": 22, "other deps": 21}[disturbance]
