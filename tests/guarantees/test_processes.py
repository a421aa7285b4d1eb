"""Several real processes on one session."""

import asyncio
import os
import signal
import threading

import pytest

from perdure import Runtime, SessionError
from perdure.events import ApprovalDecided, ModelReplied, RunStarted, ToolFinished
from tests.guarantees.helpers import entries, forever, outcomes, said, until
from tests.guarantees.peers import report
from tests.guarantees.world import pays_once, pipeline, run_to_the_end
from tests.support.chat_server import Reply, call

# One writer


async def send_many(world, sender):
    async with Runtime(world.store) as runtime:
        session, runs = await runtime.session(world.agent(), "s"), []
        for number in range(5):
            runs.append(await session.send(f"{sender} {number}"))
            runs.append(await session.send(f"all {number}", key=f"all {number}"))
        return [(await run.output()).value for run in runs]


async def test_prompts_from_several_processes_are_served_in_order_and_once_each(world_of, start):
    world, server = world_of(lambda body: f"re: {said(body, 'user')[-1]}")
    senders = {name: start(send_many, world, name) for name in "abcd"}
    for name, sender in senders.items():
        assert await sender.next() == [f"re: {who} {number}" for number in range(5) for who in (name, "all")]

    async with Runtime(world.store) as runtime:
        talk = [entry.message.text for entry in await entries(await runtime.open("s"), RunStarted | ModelReplied)]
    prompts = talk[::2]
    assert talk[1::2] == [f"re: {prompt}" for prompt in prompts]
    assert len(prompts) == len(server.requests) == 25
    for name in (*senders, "all"):
        assert [one for one in prompts if one.split()[0] == name] == [f"{name} {number}" for number in range(5)]


async def test_a_waiting_process_takes_over_from_a_killed_one_and_ends_its_run_first(world_of, start):
    world, _ = world_of(call("pay", amount=5), "First", "Second")
    owner = start(run_to_the_end, world, "hang")
    await owner.next()
    async with Runtime(world.store) as runtime:
        session = await runtime.session(world.agent(), "s")
        first, second = await session.resume(), await session.send("Next")
        await asyncio.sleep(0.1)
        assert await outcomes(session) == []
        owner.kill()

        assert [(await run.output()).value for run in (second, first)] == ["Second", "First"]
        assert (await outcomes(session), world.paid) == ([("pay", "unknown")], [5])


async def leave_in_the_middle(world):
    async with Runtime(world.store, grace=60) as runtime:
        await (await runtime.session(world.agent("linger"), "s")).send("Pay")
        await until(lambda: world.ledger.lines("leave"))
        asyncio.get_running_loop().call_later(0.05, world.ledger.add, "go on")
    report("closed")
    await forever()  # so that it is not its exit that frees the lease


async def test_a_waiting_process_takes_over_after_a_clean_close_with_no_unknown_outcome(world_of, start):
    world, server = world_of(pays_once)
    owner = start(leave_in_the_middle, world)
    await owner.next()
    async with Runtime(world.store) as runtime:
        run = await (await runtime.session(world.agent(), "s")).resume()
        world.ledger.add("leave")

        assert ((await run.output()).value, await owner.next()) == ("paid 5", "closed")
        assert (world.paid, len(server.requests)) == ([5], 2)


@pytest.mark.parametrize("store_url", ["postgresql"], indirect=True)
async def test_an_owner_that_froze_and_was_replaced_neither_writes_nor_acts(world_of, start):
    world, server = world_of(lambda body: call("pay", amount=6) if "paid 5" in said(body, "tool") else pays_once(body))
    stale = start(run_to_the_end, world, "linger")
    await stale.next()
    stale.signal(signal.SIGSTOP)
    status, text = await run_to_the_end(world)
    async with Runtime(world.store) as runtime:
        before = await entries(session := await runtime.open("s"))
        world.ledger.add("go on")
        stale.signal(signal.SIGCONT)

        assert await stale.next() == (status, text)
        assert text.startswith("Outcome unknown")
        assert (await entries(session), world.paid, len(server.requests)) == (before, [5], 2)


# Control


async def test_an_interrupt_from_another_process_stops_a_tool(world_of, start):
    world, _ = world_of(pays_once)
    owner = start(run_to_the_end, world, "hang")
    await owner.next()
    async with Runtime(world.store) as runtime:
        await (await runtime.open("s")).interrupt()

        assert (await owner.next())[0] == "interrupted"
        session = await runtime.session(world.agent(), "s")
        assert (await (await session.send("And?")).output()).value.startswith("Outcome unknown")


async def stream_to_the_end(world):
    async with Runtime(world.store) as runtime:
        run = await (await runtime.session(world.agent(), "s")).send("Talk")
        async for event in run:
            if event.event_type == "text_delta":
                report()
        return (output := await run.output()).status, output.to_text()


async def test_an_interrupt_from_another_process_closes_the_stream_and_keeps_its_text(world_of, start):
    world, server = world_of(Reply("Well", hold=threading.Event()))
    owner = start(stream_to_the_end, world)
    await owner.next()
    async with Runtime(world.store) as runtime:
        await (await runtime.open("s")).interrupt()

    assert await owner.next() == ("interrupted", "Well")
    await until(lambda: server.abandoned)


async def test_an_interrupt_from_another_process_stops_a_step(world_of, start):
    world, _ = world_of('{"amount": 9}')
    owner = start(pipeline, world, "hang")
    await owner.next()
    async with Runtime(world.store) as runtime:
        await (await runtime.open("job")).interrupt()

    with pytest.raises(Exception, match=r"UnknownOutcomeError.*the run was interrupted"):
        await owner.next()


async def test_steering_from_another_process_is_read_at_the_next_turn(world_of, start):
    world, server = world_of(pays_once)
    owner = start(run_to_the_end, world, "linger")
    await owner.next()
    async with Runtime(world.store) as runtime:
        await (await runtime.open("s")).steer("Be brief")
    world.ledger.add("go on")
    await owner.next()

    assert [message["content"] for message in server.requests[1]["messages"][-2:]] == ["paid 5", "Be brief"]


async def decide(world, call_id, approves, by):
    async with Runtime(world.store) as runtime:
        session = await runtime.open("s")
        try:
            await (session.approve if approves else session.deny)(call_id, by=by)
        except SessionError:
            return False
        return True


async def test_of_conflicting_decisions_from_several_processes_one_stands(world_of, start):
    world, _ = world_of(pays_once)
    assert (await start(run_to_the_end, world, None, {"approval": True}).next())[0] == "paused"
    async with Runtime(world.store) as runtime:
        session = await runtime.session(world.agent(approval=True), "s")
        votes = {"ann": True, "bob": False, "cy": True, "di": False}
        peers = {by: start(decide, world, session.pending[0].id, approves, by) for by, approves in votes.items()}
        stood = {by: await peer.next() for by, peer in peers.items()}
        await (await session.resume()).output()
        (decision,) = await entries(session, ApprovalDecided)

        assert stood == {by: approves == decision.approved for by, approves in votes.items()}
        assert stood[decision.by]
        assert world.paid == [5] * decision.approved
        assert len(await entries(session, ToolFinished)) == 1


async def test_a_prompt_waiting_behind_a_pause_goes_on_when_another_process_approves(world_of, start):
    world, _ = world_of(pays_once)
    async with Runtime(world.store) as runtime:
        session = await runtime.session(world.agent(approval=True), "s")
        await (await session.send("Pay")).output()
        waiting = await session.send("And?")
        assert await start(decide, world, session.pending[0].id, True, "ann").next()

        assert ((await waiting.output()).value, world.paid) == ("paid 5", [5])


def fork_while_running(world):
    """As a server does that has used its runtime before it forks its workers."""
    runtime, agent = Runtime(world.store), world.agent("linger")
    session = runtime.run_sync(runtime.session(agent, "s"))
    run = runtime.run_sync(session.send("Pay"))
    runtime.run_sync(until(lambda: world.paid))
    if (child := os.fork()) == 0:
        try:
            world.ledger.add("child", agent.run_sync("Hi", runtime=runtime, session="other").value)
            queued = runtime.run_sync(session.send("Hi"))
            world.ledger.add("go on")
            world.ledger.add("child", runtime.run_sync(queued.output()).value)
            runtime.run_sync(runtime.close())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return runtime.run_sync(run.output()).value, runtime.run_sync(runtime.run_sync(session.send("Hi")).output()).value


async def test_a_runtime_serves_both_sides_of_a_fork(world_of, start):
    world, server = world_of(lambda body: "Hello" if said(body, "user")[-1] == "Hi" else pays_once(body))
    parent = start(fork_while_running, world)
    await parent.next()

    assert await parent.next() == ("paid 5", "Hello")
    assert (world.ledger.lines("child"), world.paid, len(server.requests)) == ([("Hello",)] * 2, [5], 5)
