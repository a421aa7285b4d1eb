"""Whose background call it is, and how it goes on when its sender has gone, died or failed to write."""

import asyncio
import itertools
import random
import signal
import sys
from contextlib import suppress

import pytest

from perdure import AgentError, Flow, Runtime, background, tool, workflow
from tests.background.shop import Dying, agent_with, outcomes, runs_in, settled, until
from tests.support.needs import ROOT

REFUND = 'refund {"order": "A17"}'


@pytest.fixture
def agent(done):
    @tool(approval=True)
    def refund(ctx, order: str) -> str:
        done.append(ctx.deps)
        return "Refunded."

    return agent_with(background(refund), instructions=lambda ctx: f"Serve {ctx.deps}.")


async def leave_pending(url, agent, **options):
    async with Runtime(url) as runtime:
        await (await runtime.session(agent, "s", metadata={"tenant": "a"}, **options)).run(REFUND)


async def test_a_live_sender_keeps_it_from_workers_and_other_callers(store_url, agent, done):
    async with Runtime(store_url) as ann, Runtime(store_url, deps=lambda *_: "worker") as other, other.worker(agent):
        await (await ann.session(agent, "s", deps="ann")).run(REFUND)
        bobs = await other.session(agent, "s", deps="bob", approve=lambda call: True)
        await bobs.run("Hello")
        await (await bobs.resume()).output()
        await asyncio.sleep(0.1)
        assert done == []
        await bobs.approve(bobs.pending[0].id)
        assert await settled(bobs) == [("ok", "Refunded.")]
    assert done == ["ann"]
    assert agent.model.requests[-1].instructions == "Serve ann."


async def test_a_worker_carries_it_on_with_the_deps_of_the_chat(store_url, agent, done):
    await leave_pending(store_url, agent, deps="ann")
    async with Runtime(store_url) as manager, Runtime(store_url) as reader:
        session = await manager.open("s")
        await session.approve(session.pending[0].id)
        assert (await reader.open("s")).pending == []
        async with Runtime(store_url, deps=lambda *given: given) as other, other.worker(agent):
            assert await settled(session) == [("ok", "Refunded.")]
    assert done == [("s", {"tenant": "a"})]


@pytest.mark.parametrize("way", ["send", "resume", "resume_unfinished"])
async def test_with_no_worker_the_next_caller_carries_it_on(store_url, agent, done, way):
    await leave_pending(store_url, agent)
    async with Runtime(store_url) as runtime:
        session = await runtime.session(agent, "s", deps="bob")
        await session.approve(session.pending[0].id)
        await asyncio.sleep(0.1)
        assert done == []
        if way == "resume_unfinished":
            (run,) = await runtime.resume_unfinished(agent)
            assert (await run.output()).status == "finished"
        else:
            await (session.run("Hello") if way == "send" else session.resume())
        assert await settled(session) == [("ok", "Refunded.")]
    assert done == [None if way == "resume_unfinished" else "bob"]


async def test_another_agent_does_not_act_in_it(store_url, agent, done):
    await leave_pending(store_url, agent)
    async with Runtime(store_url) as runtime:
        session = await runtime.session(agent.replace(name="other"), "s", deps="bob")
        await session.approve(session.pending[0].id)
        await session.run("Hello")
        await session.resume()
        await asyncio.sleep(0.1)
        assert (done, len(session.background)) == ([], 1)
        assert await session.cancel(session.background[0].id)
        assert session.background == []


async def test_beside_a_worker_a_waiting_call_is_only_rows(store_url, done):
    @workflow
    async def follow_up(flow: Flow) -> str:
        await flow.sleep(0.4)
        return "Time to ask."

    agent = agent_with(background(follow_up))
    async with Runtime(store_url) as other, other.worker(agent), Runtime(store_url) as runtime:
        session = await runtime.session(agent, "s")
        await session.run("follow_up")
        (task,), store = session.background, runtime.internal.store
        await until(session, lambda: session.waits)
        await asyncio.sleep(0.1)
        assert (await store.tail(task.session_id, None)).reserved == {}
        assert await settled(session) == [("ok", "Time to ask.")]


async def test_a_long_call_does_not_hold_up_another_process(store_url):
    gate = asyncio.Event()

    async def research() -> str:
        await gate.wait()
        return "Found it."

    agent = agent_with(background(research))
    async with Runtime(store_url) as one, Runtime(store_url) as two:
        await (await one.session(agent, "s")).run("research")
        session = await two.session(agent, "s")
        assert await (await session.send("Hi")).result(timeout=10) == "Hello."
        gate.set()
        assert await settled(session) == [("ok", "Found it.")]


VICTIM = """
import asyncio, os, signal, sys
from perdure import Runtime, background
from tests.background.shop import agent_with

async def pay() -> str:
    await asyncio.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)

async def main():
    async with Runtime(sys.argv[1]) as runtime:
        await (await runtime.session(agent_with(background(pay)), "s")).run("pay")
        await asyncio.sleep(30)

asyncio.run(main())
"""


async def test_a_call_that_was_killed_is_not_made_again(store_url, done):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", VICTIM, store_url, cwd=ROOT)
    assert await process.wait() == -signal.SIGKILL

    def pay() -> None:
        done.append("paid")

    async with Runtime(store_url) as runtime, runtime.worker(agent_with(background(pay))):
        assert [outcome for outcome, _ in await settled(await runtime.open("s"))] == ["unknown"]
    assert done == []


@pytest.mark.parametrize(("has_written", "recovers"), [(False, False), (True, False), (True, True)])
async def test_a_failure_at_any_write_loses_and_repeats_nothing(tmp_path, has_written, recovers):
    done = []

    @tool(approval=True)
    def refund(cents: int) -> str:
        done.append(cents)
        return "Refunded."

    @workflow
    async def claim(flow: Flow) -> str:
        return await flow.call(refund, await flow.receive("paid", int))

    agent = agent_with(background(claim))

    async def drive(runtime, has_died=lambda: False):
        session = await runtime.session(agent, "s")
        await session.send("claim", key="k")
        await until(session, lambda: has_died() or session.background or outcomes(session))
        await session.signal("paid", 7, key="hook")
        await until(session, lambda: has_died() or session.pending or outcomes(session))
        for pending in session.pending:
            await session.approve(pending.id)
        await until(session, lambda: has_died() or (outcomes(session) and session.status == "finished"))
        return session

    for nth in itertools.count(1):
        done.clear()
        store = Dying(url := f"sqlite:///{tmp_path}/{nth}.db", nth, has_written=has_written, recovers=recovers)
        async with Runtime(store, grace=0) as runtime:
            with suppress(AgentError):
                await drive(runtime, lambda store=store: store.left <= 0)
        async with Runtime(url) as runtime, runtime.worker(agent):
            session = await drive(runtime)
            ((outcome, text),) = await settled(session)
            assert done == [7] if outcome == "ok" else done in ([], [7]) and "unknown" in text, nth
            assert len(await runs_in(session)) <= 2, nth
            assert not (await runtime.internal.store.tail("s", None)).inbox, nth
        if store.left > 0:
            break
    assert nth > 15


@pytest.mark.parametrize("seed", range(3))
async def test_two_callers_and_a_worker_hear_of_each_call_once(store_url, seed):
    chance, done = random.Random(seed), []

    async def pay(ctx, n: int) -> int:
        await asyncio.sleep(chance.random() / 50)
        done.append((n, ctx.deps))
        return n

    @workflow
    async def claim(flow: Flow, n: int) -> int:
        await flow.receive("go")
        return await flow.call(pay, n)

    agent = agent_with(background(tool(pay, approval=lambda n: n % 2)), background(claim))

    async def customer(session, numbers):
        for n in numbers:
            name = chance.choice(["pay", "claim"])
            await session.run(f'{name} {{"n": {n}}}')
            if name == "claim":
                await session.signal("go")
            await asyncio.sleep(chance.random() / 50)
            await session.refresh()
            for pending in session.pending:
                await session.approve(pending.id)

    async with Runtime(store_url) as one, Runtime(store_url) as two, Runtime(store_url) as third, third.worker(agent):
        ann, bob = await one.session(agent, "s", deps="ann"), await two.session(agent, "s", deps="bob")
        await asyncio.gather(customer(ann, range(6)), customer(bob, range(6, 12)))
        assert sorted(int(text) for _, text in await settled(ann, 12)) == list(range(12))
        assert (ann.background, ann.pending, ann.waits) == ([], [], [])
    assert sorted(done) == [(n, "ann" if n < 6 else "bob") for n in range(12)]
