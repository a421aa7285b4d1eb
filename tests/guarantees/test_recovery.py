"""A real process is killed inside a call, and another carries on."""

import pytest

from perdure import AgentContext, Allow, Hooks, Runtime, ToolError, UnknownOutcomeError
from tests.guarantees.helpers import forever, said
from tests.guarantees.world import Quote, pays_once, pipeline, run_to_the_end
from tests.support.chat_server import call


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


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_a_killed_step_is_carried_on_with_the_arguments_that_it_started_with(world_of, start):
    world, _ = world_of('{"amount": 9}')
    await start(repeatable_pipeline, world, "die").killed()
    async with Runtime(world.store) as runtime:
        session = await runtime.open("job")
        assert await session.call(world.tool(repeatable=True), {"amount": 10}, key="rest") == "paid 9"
