"""Time, signals, answers and expiries."""

import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Agent, ConfigError, Limits, NotFoundError, RunError, SessionError, ToolError, tool, workflow
from perdure.testing import ScriptedModel, SimulatedRuntime, call

DAY = timedelta(days=1)


@pytest.fixture
async def runtime(any_store_url):
    async with SimulatedRuntime(any_store_url) as opened:
        yield opened


def nested(inner, depth):
    async def outer(flow):
        return await flow.run(inner)

    return nested(workflow(outer, name=f"level{depth}"), depth - 1) if depth else inner


at_any_depth = pytest.mark.parametrize("depth", [0, 2])


@at_any_depth
async def test_days_pass_one_timer_at_a_time_and_are_not_work(runtime, depth):
    @workflow(limits=Limits(max_seconds=60))
    async def remind(flow) -> list[int]:
        began, days = await flow.now(), []
        for _ in range(3):
            await flow.sleep(DAY)
            days.append((await flow.now() - began).days)
        return days

    session = await runtime.session(nested(remind, depth))
    run = await session.send({})
    await runtime.advance(2.5 * DAY)
    assert (session.status, [wait.kind for wait in session.waits]) == ("waiting", ["timer"])
    await runtime.advance(DAY)
    assert await run.result() == [1, 2, 3]
    assert (await run.output()).duration_ms < 60_000


@at_any_depth
@pytest.mark.parametrize("is_in_time", [True, False])
async def test_a_signal_against_its_timeout_does_not_depend_on_when_anyone_looks(sqlite_url, depth, is_in_time):
    @workflow
    async def job(flow) -> list:
        try:
            return [await flow.receive("paid", timeout=DAY)]
        except TimeoutError:
            return ["late", await flow.receive("paid")]

    async with SimulatedRuntime(sqlite_url) as runtime:
        await (await runtime.session(nested(job, depth), "s")).run({})
    async with SimulatedRuntime(sqlite_url) as runtime:
        await runtime.advance(DAY / 2 if is_in_time else 2 * DAY)
        await (await runtime.open("s")).signal("paid", 1)
        await runtime.advance(5 * DAY)
        run = await (await runtime.session(nested(job, depth), "s")).resume()
        assert await run.result() == ([1] if is_in_time else ["late", 1])


@at_any_depth
async def test_signals_come_in_order_and_a_key_counts_once(runtime, depth):
    @workflow
    async def job(flow) -> list[int]:
        return [await flow.receive("n", int) for _ in range(3)]

    session = await runtime.session(nested(job, depth))
    for n in (1, 1, "not a number", 2):
        await session.signal("n", n, key=str(n))
    run = await session.send({})
    assert (await run.output()).status == "waiting"
    with pytest.raises(ConfigError, match="not stored"):
        await session.signal("n", "junk")
    for n in (2, 3):
        await session.signal("n", n, key=str(n))
    assert await run.result() == [1, 2, 3]


async def test_a_signal_that_a_nested_race_did_not_use_is_kept(runtime):
    @workflow
    async def race(flow) -> str:
        tasks = [asyncio.create_task(flow.receive(name)) for name in "ab"]
        (won,), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return won.result()

    @workflow
    async def job(flow) -> list:
        return [await flow.run(race), await flow.receive("b")]

    session = await runtime.session(job)
    for name in "ab":
        await session.signal(name, name)
    assert await (await session.send({})).result(timeout=20) == ["a", "b"]


@at_any_depth
async def test_a_question_times_out_and_is_never_put_to_an_approver(runtime, depth):
    @workflow
    async def job(flow) -> str:
        try:
            return await flow.ask("Why?", timeout=DAY)
        except TimeoutError:
            return "nobody said"

    session = await runtime.session(nested(job, depth), approve=lambda _: True)
    assert (await session.run({}, key="k")).status == "paused"
    (question,) = session.waits
    assert (question.name, question.workflow, question.schema) == ("Why?", "job", {"type": "string"})
    await runtime.advance(2 * DAY)
    with pytest.raises(SessionError, match="timed out"):
        await session.answer(question.id, "because")
    assert (await session.run({}, key="k")).value == "nobody said"


@pytest.mark.parametrize("caller", ["agent", "workflow"])
async def test_an_approval_that_expired_unseen_is_a_denial(sqlite_url, done, caller):
    pay = tool(lambda: done.append("paid"), name="pay", approval=True, approval_timeout=DAY)

    @workflow
    async def job(flow) -> str:
        try:
            await flow.call(pay)
        except ToolError as error:
            return str(error)

    agent = Agent(ScriptedModel(call("pay"), lambda request: request.messages[-1].tool_results[0].content), tools=[pay])
    program = agent if caller == "agent" else job
    async with SimulatedRuntime(sqlite_url) as runtime:
        await (session := await runtime.session(program, "s")).run({})
        (pending,) = session.pending
        assert pending.expires_at - pending.raised_at == DAY
    async with SimulatedRuntime(sqlite_url) as runtime:
        await runtime.advance(2 * DAY)
        session = await runtime.session(program, "s")
        assert session.pending == []
        with pytest.raises(SessionError, match="expired"):
            await session.approve(pending.id)
        assert "expired" in await (await session.resume()).result()
    assert done == []


@at_any_depth
async def test_an_interrupt_ends_every_wait(runtime, depth):
    @workflow
    async def job(flow):
        await asyncio.gather(flow.ask("Why?"), flow.sleep(DAY), flow.receive("go"))

    session = await runtime.session(nested(job, depth), "s")
    run = await session.send({})
    await run.output()
    question = session.waits[0]
    with pytest.raises(SessionError, match="fork would take its steps"):
        await session.fork()
    await session.interrupt()
    with pytest.raises(RunError, match="interrupted"):
        await run.result()
    with pytest.raises(NotFoundError):
        await session.answer(question.id, "late")
    assert {info.status for info in (session.info, *await runtime.sessions(parent="s"))} == {"interrupted"}


async def test_a_timeout_of_result_stops_nothing_and_an_export_goes_on(runtime):
    @workflow
    async def job(flow) -> str:
        return await flow.receive("go", str)

    session = await runtime.session(outer := nested(job, 1))
    with pytest.raises(TimeoutError, match="waiting"):
        await (await session.send({})).result(timeout=0.3)
    await session.signal("go", "moved")
    await runtime.import_session(await session.export(), id="copy")
    await runtime.delete(session.id)
    assert await (await (await runtime.session(outer, "copy")).resume()).result() == "moved"


async def test_a_delayed_start_waits_for_its_time_and_holds_up_no_other_prompt(runtime):
    @workflow
    async def job(flow, name: str) -> datetime:
        return await flow.now()

    later = await runtime.start(job, {"name": "later"}, session="s", at=runtime.now + DAY)
    first = await (await (await runtime.session(job, "s")).send({"name": "now"})).result()
    await runtime.advance(2 * DAY)
    assert round((await later.result() - first) / DAY) == 1


@pytest.mark.parametrize("source", [random.random, lambda: str(datetime.now(UTC))])
async def test_a_replay_after_every_step_exposes_code_that_is_not_deterministic(source):
    @workflow
    async def job(flow):
        await flow.call(tool(lambda value: None, name="note"), source())
        await flow.now()

    with pytest.raises(RunError, match="not deterministic"):
        await (await SimulatedRuntime().session(job)).run({})
