"""Several real processes on one session, and real kills."""

import asyncio
import os
import signal
import threading
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest
from pydantic import BaseModel

from perdure import Agent, AgentContext, Allow, Hooks, Runtime, SessionError, ToolError, UnknownOutcomeError, tool
from perdure.events import ApprovalDecided, ModelReplied, RunStarted, ToolFinished
from perdure.models import OpenAIChat
from tests.guarantees.helpers import entries, forever, outcomes, said, until
from tests.guarantees.peers import Peer, die, report
from tests.guarantees.shop import Ledger
from tests.support.chat_server import Reply, call


class World(NamedTuple):
    """All that a process needs to make the same agent as the others."""

    store: str
    model_url: str
    ledger: Ledger

    def tool(self, then=None, **options):
        """`then` is what happens in this process just after the effect."""

        async def pay(ctx: AgentContext, amount: int, currency: str = "EUR") -> str:
            self.ledger.add("paid", amount, ctx.idempotency_key)
            if then == "die":
                die()
            if then == "hang":
                report("paying")
                await forever()
            if then == "linger":
                report("paying")
                await until(lambda: self.ledger.lines("go on"))
            return f"paid {amount}"

        return tool(pay, **options)

    def agent(self, then=None, settings=None, **options):
        model = OpenAIChat("model", base_url=self.model_url, api_key="dummy-key")
        return Agent(model, tools=[self.tool(then, **options)], **(settings or {}))

    @property
    def paid(self):
        return [amount for amount, _ in self.ledger.lines("paid")]

    @property
    def keys(self):
        return {key for _, key in self.ledger.lines("paid")}


@pytest.fixture
def start():
    with ExitStack() as peers:
        yield lambda *arguments: peers.enter_context(closing(Peer(*arguments)))


@pytest.fixture
def world_of(serve, store_url, tmp_path):
    def make(*script):
        server = serve(*script)
        return World(store_url, server.url, Ledger(tmp_path / "ledger")), server

    return make


def pays_once(body):
    return said(body, "tool")[-1] if said(body, "tool") else call("pay", amount=5)


async def run_to_the_end(world, then=None, options=None):
    async with Runtime(world.store) as runtime:
        output = await world.agent(then, **(options or {})).run("Pay", runtime=runtime, session="s", key="first")
        return output.status, output.to_text()


# Crashes


async def test_a_call_that_was_killed_is_unknown_and_its_repeat_waits_for_a_person(world_of, start):
    again = call("pay", currency="EUR", amount="5")  # the same once it is validated
    world, server = world_of(call("pay", amount=5), call("pay", amount=6), again, "Done", again, "Done")
    await start(run_to_the_end, world, "die").killed()
    async with Runtime(world.store) as runtime:
        easy_going = world.agent(settings={"hooks": Hooks(before_tool=lambda ctx, call: Allow())})
        session = await runtime.session(easy_going, "s", approve=lambda _: True)

        assert (await (await session.resume()).output()).status == "paused"
        assert said(server.requests[1], "tool")[0].startswith("Outcome unknown")
        assert (world.paid, session.pending[0].is_repeat) == ([5, 6], True)

        await session.approve(session.pending[0].id)
        await (await session.resume()).output()
        assert (await (await session.send("Once more")).output()).status == "finished"  # that doubt is settled
        assert world.paid == [5, 6, 5, 5]


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_on_sqlite_a_dead_owners_lease_is_free_at_once(world_of, start, store):
    world, _ = world_of(pays_once)
    owner = start(run_to_the_end, world, "hang")
    await owner.next()
    assert await store.acquire("s") is None
    owner.kill()
    await owner.killed()
    assert await store.acquire("s") is not None


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("finding", ["an answer", "nothing", "an error", "a hang"])
async def test_reconcile_settles_a_killed_call(world_of, start, finding):
    async def look(ctx: AgentContext, amount: int):
        assert {ctx.idempotency_key} == world.keys
        if finding == "an error":
            raise OSError("The bank is down")
        return {"an answer": f"card 4242 paid {amount}"}.get(finding) if finding != "a hang" else await forever()

    world, _ = world_of(pays_once)
    await start(run_to_the_end, world, "die").killed()
    redact = Hooks(after_tool=lambda ctx, call, output: output.handle_model().replace("4242", "****"))
    timeout = 0.05 if finding == "a hang" else None
    _, text = await run_to_the_end(world, None, {"reconcile": look, "timeout": timeout, "settings": {"hooks": redact}})

    assert text == "card **** paid 5" if finding == "an answer" else text.startswith("Outcome unknown")
    assert world.paid == [5]


async def test_a_repeatable_call_reruns_with_the_same_key(world_of, start):
    world, _ = world_of(pays_once)
    await start(run_to_the_end, world, "die", {"repeatable": True}).killed()

    assert await run_to_the_end(world, None, {"repeatable": True}) == ("finished", "paid 5")
    assert (world.paid, len(world.keys)) == ([5, 5], 1)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_a_repeatable_call_that_kills_its_process_is_given_up(world_of, start):
    world, _ = world_of(pays_once)
    for _ in range(3):
        await start(run_to_the_end, world, "die", {"repeatable": True}).killed()
    _, text = await start(run_to_the_end, world, "die", {"repeatable": True}).next()

    assert "each of 3 attempts" in text
    assert (world.paid, len(world.keys)) == ([5, 5, 5], 1)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("was_repeatable", [False, True])
async def test_a_call_reruns_only_if_it_was_and_still_is_repeatable(world_of, start, was_repeatable):
    world, _ = world_of(pays_once)
    await start(run_to_the_end, world, "die", {"repeatable": was_repeatable}).killed()
    _, text = await run_to_the_end(world, None, {"repeatable": not was_repeatable})

    assert (text.startswith("Outcome unknown"), world.paid) == (True, [5])


class Quote(BaseModel):
    amount: int


async def pipeline(world, then=None, **options):
    async with Runtime(world.store) as runtime:
        agent = world.agent(settings={"output": Quote})
        quote = (await agent.run("Quote", runtime=runtime, session="job", key="quote")).value
        session = await runtime.session(agent, "job")
        deposit = await session.call(world.tool(), {"amount": 1}, key="deposit")
        return quote, deposit, await session.call(world.tool(then, **options), {"amount": quote.amount}, key="rest")


async def test_a_killed_pipeline_repeats_neither_a_run_nor_a_step(world_of, start):
    world, server = world_of('{"amount": 9}')
    await start(pipeline, world, "die").killed()
    for _ in range(2):
        with pytest.raises(UnknownOutcomeError, match="'rest'"):
            await pipeline(world)

    assert (world.paid, len(server.requests)) == ([1, 9], 1)


async def repeatable_pipeline(world, then):
    return await pipeline(world, then, repeatable=True)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_a_killed_step_is_reconciled(world_of, start):
    world, _ = world_of('{"amount": 9}')
    await start(pipeline, world, "die").killed()

    def look(ctx: AgentContext, amount: int):
        return f"found {amount}" if ctx.idempotency_key in world.keys else None

    assert await pipeline(world, reconcile=look) == await pipeline(world) == (Quote(amount=9), "paid 1", "found 9")
    assert world.paid == [1, 9]


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_a_repeatable_step_keeps_its_key_through_all_attempts(world_of, start):
    world, _ = world_of('{"amount": 9}')
    for _ in range(3):
        await start(repeatable_pipeline, world, "die").killed()
    with pytest.raises(ToolError, match="each of 3 attempts"):
        await repeatable_pipeline(world, None)

    assert (await repeatable_pipeline(world, None))[2] == "paid 9"
    assert (world.paid, len(world.keys)) == ([1, 9, 9, 9, 9], 2)


async def test_a_pipeline_that_several_processes_run_at_once_does_each_thing_once(world_of, start):
    world, server = world_of('{"amount": 9}')
    peers = [start(pipeline, world) for _ in range(4)]

    assert [await peer.next() for peer in peers] == [(Quote(amount=9), "paid 1", "paid 9")] * 4
    assert (world.paid, len(server.requests)) == ([1, 9], 1)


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
