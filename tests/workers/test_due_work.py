"""Whatever falls due is taken up, with nobody resuming it. The same programs run on each kind of deployment."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Agent, AgentContext, AgentError, Flow, QueueInfo, ToolError, tool, workflow
from perdure.engine.sessions import callers
from perdure.scheduling import scheduler
from perdure.testing import ScriptedModel, call
from tests.stores.helpers import eventually


@workflow
async def echo(flow: Flow, text: str) -> str:
    return text


@tool(approval=True)
def refund(order: str) -> str:
    return f"refunded {order}"


@tool(approval=True, approval_timeout=0.2)
def hurry() -> str:
    return "in time"


@workflow
async def settle(flow: Flow, order: str) -> list[str]:
    await flow.sleep(0.1)
    return [await flow.receive("paid", str), await flow.ask("Which card?"), await flow.call(refund, order)]


@workflow
async def outer(flow: Flow, order: str) -> list[str]:
    return await flow.run(settle, {"order": order})


def whose(ctx: AgentContext[str]) -> str:
    return ctx.deps


@workflow
async def nap(flow: Flow[str], seconds: float) -> list[str]:
    first = await flow.call(whose)
    await flow.sleep(seconds)
    return [first, await flow.call(whose)]


async def until(runtime, session_id, check):
    """The session, once it passes the check."""

    async def look():
        return check(session := await runtime.open(session_id)) and [session]

    return (await eventually(look))[0]


async def test_start_runs_nothing_and_two_workers_run_each_job_once(deployment):
    ran = []

    def work(n: int) -> None:
        ran.append(n)

    @workflow
    async def job(flow: Flow, n: int) -> int:
        await flow.call(work, n)
        return n

    web = await deployment.runtime()
    runs = [await web.start(job, {"n": n}, session=f"job-{n % 10}", key=str(n)) for n in [*range(20), 0]]
    assert ({one.status for one in await web.sessions()}, ran) == ({"new"}, [])
    for _ in range(2):
        await deployment.worker(job, max_runs=3)
    assert [await run.result(30) for run in runs] == [*range(20), 0]
    assert sorted(ran) == list(range(20))


@pytest.mark.parametrize("program", [settle, outer])
async def test_a_timer_a_signal_an_answer_and_a_decision_each_wake_a_run(deployment, program):
    await deployment.worker(program)
    web = await deployment.runtime()
    await web.start(program, {"order": "A17"}, session="s")
    session = await until(web, "s", lambda one: [wait.kind for wait in one.waits] == ["signal"])
    await session.signal("paid", "receipt")
    session = await until(web, "s", lambda one: [wait.kind for wait in one.waits] == ["question"])
    await session.answer(session.waits[0].id, "visa")
    session = await until(web, "s", lambda one: one.pending)
    await session.approve(session.pending[0].id)
    await until(web, "s", lambda one: one.status == "finished")
    assert await (await (await web.session(program, "s")).resume()).result() == ["receipt", "visa", "refunded A17"]


async def test_a_decision_starts_an_agents_run_after_its_sender_has_gone(deployment):
    model = ScriptedModel(call("refund", order="A17"), "Done")
    await deployment.worker(agent := Agent(model, tools=[refund]))
    async with await deployment.runtime() as sender:
        assert (await agent.run("Refund", runtime=sender, session="s")).status == "paused"
    session = await (web := await deployment.runtime()).open("s")
    await session.approve(session.pending[0].id)
    await until(web, "s", lambda one: one.status == "finished")
    assert model.requests[1].messages[-1].tool_results[0].content == "refunded A17"


async def test_signals_questions_and_approvals_expire_with_nobody_looking(deployment):
    @workflow
    async def impatient(flow: Flow) -> list[str]:
        waits = flow.receive("paid", timeout=0.2), flow.ask("Well?", timeout=0.2), flow.call(hurry)
        return [type(one).__name__ for one in await asyncio.gather(*waits, return_exceptions=True)]

    await deployment.worker(impatient)
    web = await deployment.runtime()
    run = await web.start(impatient)
    await eventually(lambda: web.sessions(status="finished"))
    assert await run.result() == ["TimeoutError", "TimeoutError", ToolError.__name__]


async def test_a_delayed_start_waits_for_its_time_and_holds_up_no_other_prompt(deployment):
    @workflow
    async def clock(flow: Flow) -> datetime:
        return await flow.now()

    await deployment.worker(clock)
    web, at = await deployment.runtime(), datetime.now(UTC) + timedelta(seconds=0.5)
    never = await web.start(clock, session="s", at=at + timedelta(days=1))
    soon = await web.start(clock, session="s", at=at)
    assert await soon.result(30) >= at
    assert await (await web.start(clock, session="s")).result(30) > at
    assert await never.withdraw()


async def test_a_run_stays_with_its_sender_while_that_waits_and_then_goes_to_a_worker(deployment):
    await deployment.worker(nap, deps=lambda *_: "worker")
    sender = await deployment.runtime(temporal=None)  # as a process beside a cluster may be
    sessions = [await sender.session(nap, f"s{n}", deps="sender") for n in range(10)]

    async def result(session):
        return await (await session.send({"seconds": 0.1})).result(30)

    assert await asyncio.gather(*map(result, sessions)) == [["sender", "sender"]] * 10

    assert (await sessions[0].run({"seconds": 0.5}, key="left")).status == "waiting"
    await sender.close()
    run = await (await deployment.runtime()).start(nap, {"seconds": 0.5}, session="s0", key="left")
    assert await run.result(30) == ["sender", "worker"]


async def test_a_renamed_workflow_takes_the_work_of_its_old_name(deployment):
    @workflow(aliases=["echo"])
    async def repeat(flow: Flow, text: str) -> str:
        return text * 2

    run = await (await deployment.runtime()).start(echo, {"text": "a"})
    await deployment.worker(repeat)
    assert await run.result(30) == "aa"


async def test_work_that_no_worker_has_is_listed_logged_and_explained(deployment, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "_SURVEY_SECONDS", 0.05)
    monkeypatch.setattr(callers, "_FIRST_SEARCH", 0)
    monkeypatch.setattr(callers, "_FOLLOWERS_PATIENCE", 0.1)
    if deployment.temporal:
        from perdure.cluster import Temporal

        deployment.temporal = Temporal(deployment.temporal, patience=0.1)
    await deployment.worker(nap)
    web = await deployment.runtime()
    runs = [await web.start(echo, {"text": "late"}) for _ in range(2)]
    assert await web.queues() == [QueueInfo("echo", due=2, workers=0), QueueInfo("nap", due=0, workers=1)]
    await eventually(lambda: "No worker has 'echo', for which 2 sessions are due" in caplog.text)
    with pytest.raises(AgentError, match=r"'echo'.*perdure worker"):
        await runs[0].result(30)
    await deployment.worker(echo)
    await eventually(lambda: web.sessions(status="finished"))
    assert await runs[1].result(30) == "late"
