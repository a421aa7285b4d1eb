"""Workers and servers that stop, freeze and die."""

import asyncio
import os
import random
import signal
import threading

import pytest

from perdure import Agent, Limits, Runtime
from perdure.events import ModelRetry, TextDelta
from tests.cluster import history, shop
from tests.cluster.fleet import Fleet, outcomes, results_in
from tests.stores.helpers import eventually
from tests.support.chat_server import Reply, call
from tests.support.postgres import Postgres, sql
from tests.support.temporal import TemporalServer


async def test_sigterm_lets_a_call_finish_and_hands_the_session_over(cluster, serve, tmp_path):
    server = serve(call("charge", step=0, until="go"), call("charge", step=1), "Done")
    with Fleet(cluster.store, cluster.temporal, server, tmp_path) as fleet:
        first = await fleet.add()
        session = await (await cluster.sender()).session(fleet.agent, "s")
        run = await session.send("Go")
        await eventually(lambda: fleet.effects)
        first.terminate()
        second = await fleet.add()
        await asyncio.sleep(2.5)  # longer than a lease, or than a heartbeat may take
        assert first.poll() is None
        (tmp_path / "go").touch()
        assert (await run.output()).value == "Done"
        await eventually(lambda: first.poll() is not None)
        assert (first.returncode, await outcomes(session)) == (0, ["ok", "ok"])
        assert fleet.effects == [("s", 0, first.pid), ("s", 1, second.pid)]


async def test_a_frozen_worker_writes_nothing_and_starts_nothing_when_it_wakes(cluster, serve, tmp_path):
    finish = threading.Event()

    def script(body):
        step = results_in(body)
        return [call("charge", step=0, until="go"), Reply(calls=[call("charge", step=1)], hold=finish), "Done"][step]

    with Fleet(cluster.store, cluster.temporal, server := serve(script), tmp_path) as fleet:
        frozen = await fleet.add()
        session = await (await cluster.sender()).session(fleet.agent, "s")
        run = await session.send("Go")
        await eventually(lambda: fleet.effects)
        frozen.send_signal(signal.SIGSTOP)
        heir = await fleet.add()
        await eventually(lambda: len(server.requests) == 2, 90)  # the heir has settled the call, and gone on
        journal = sql(cluster.store, "SELECT body FROM entries ORDER BY seq")

        (tmp_path / "go").touch()
        frozen.send_signal(signal.SIGCONT)
        await asyncio.sleep(1)
        frozen.terminate()  # it exits only after its call has returned and it has tried to store the result
        await eventually(lambda: frozen.poll() is not None)
        assert (sql(cluster.store, "SELECT body FROM entries ORDER BY seq"), len(server.requests)) == (journal, 2)

        finish.set()
        assert (await run.output()).value == "Done"
        assert await outcomes(session) == ["unknown", "ok"]
        assert fleet.effects == [("s", 0, frozen.pid), ("s", 1, heir.pid)]


async def test_text_from_a_worker_that_is_lost_is_taken_back(cluster, serve):
    agent = Agent(serve(Reply("A false start", hold=threading.Event()), "The answer").model())
    lost, text = await cluster.worker(agent, grace=0), ""
    async for event in await (await (await cluster.sender()).session(agent)).send("Go"):
        match event.data:
            case ModelRetry():
                text = ""
            case TextDelta(more) if (text := text + more) == "A false start":
                lost.stop()
                await cluster.worker(agent)
    assert text == "The answer"


async def test_a_thousand_turns_leave_little_in_temporal_and_no_content(cluster, serve):
    turns = 0

    def fetch() -> str:
        return "confidential " * 315  # 4 KB

    def script(body):
        nonlocal turns
        server.requests.clear()
        if not body.get("tools"):
            return "A confidential summary"
        return call("fetch") if (turns := turns + 1) < 1000 else "A confidential answer"

    server = serve(script)
    agent = Agent(server.model(context_window=16_000), tools=[fetch], limits=Limits(max_turns=2000))
    await cluster.worker(agent, slice_seconds=0.1)  # hundreds of times as many slices as by default
    session = await (await cluster.sender()).session(agent, "s")
    assert (await (await session.send("A confidential task")).output()).value == "A confidential answer"
    assert await outcomes(session) == ["ok"] * 999

    workflow = history.workflow_id(cluster.store, "agent", "s")
    await eventually(lambda: history.has_ended(cluster.temporal, workflow))
    runs = await history.histories(cluster.temporal, workflow)
    print(f"{len(history.as_bytes(runs))} bytes in {len(runs)} runs of the workflow")
    assert len(runs) > 1 and max(map(len, runs)) < 150
    assert len(history.as_bytes(runs)) < 1_000_000
    assert b"confidential" not in history.as_bytes(runs)


@pytest.mark.timeout(400)
async def test_every_session_finishes_while_workers_die_and_both_servers_restart(serve, tmp_path):
    """200 workflows sleep, pay, receive and pay, beside 25 conversations of four payments each.

    CHAOS_SEED picks other moments, CHAOS_AMNESIA restarts Temporal with nothing remembered, and CHAOS_ALONE leaves
    it out.
    """
    orders, sessions, steps, chance = 200, 25, 4, random.Random(os.environ.get("CHAOS_SEED", "1"))

    def script(body):
        step = results_in(body)
        return call("charge", step=step, seconds=0.5) if step < steps else "Done"

    with Postgres() as postgres, TemporalServer(remembers="CHAOS_AMNESIA" not in os.environ) as temporal:
        store = f"{postgres.new_database()}?lease_seconds=4"
        address = None if "CHAOS_ALONE" in os.environ else temporal.address
        with Fleet(store, address, serve(script), tmp_path) as fleet:

            async def kill_a_worker():
                """In the middle of a call."""
                earlier, alive = len(fleet.effects), {one.pid: one for one in fleet.workers if one.poll() is None}
                *_, pid = await eventually(lambda: [one[2] for one in fleet.effects[earlier:] if one[2] in alive], 120)
                alive[pid].kill()
                alive[pid].wait()
                replacements.append(asyncio.create_task(fleet.add("--max-runs=15")))

            async def restart(server):
                await asyncio.gather(*replacements)  # a worker does not start without its servers
                server.stop()
                await asyncio.sleep(2)
                server.start()

            async def converse(runtime, session_id):
                await asyncio.sleep(chance.random() * 10)
                session = await runtime.session(fleet.agent, session_id)
                run = await (
                    session.send("Charge") if address else runtime.start(fleet.agent, "Charge", session=session_id)
                )
                await session.steer("Carefully")
                delivered = [event async for event in run if event.seq]
                assert (await run.output()).value == "Done"
                return delivered

            async def place_order(runtime, session_id):
                """Nobody waits for it, so only the store can wake it. Its signal may come early or late."""
                await asyncio.sleep(chance.random() * 10)
                await runtime.start(shop.order, {"nap": chance.random() * 3, "seconds": 0.3}, session=session_id)
                await asyncio.sleep(chance.random() * 10)
                await (await runtime.open(session_id)).signal("paid", session_id, key="once")

            async def all_finish(runtime):
                await asyncio.gather(*(place_order(runtime, f"o{n}") for n in range(orders)))
                while len(await runtime.sessions(agent="order", status="finished", limit=orders)) < orders:
                    await asyncio.sleep(0.5)

            replacements = []
            await asyncio.gather(*(fleet.add("--max-runs=15") for _ in range(3)))
            async with Runtime(store, temporal=address) as runtime:
                talks = asyncio.gather(all_finish(runtime), *(converse(runtime, f"s{n}") for n in range(sessions)))
                disasters = [
                    lambda: restart(postgres),
                    kill_a_worker,
                    lambda: restart(temporal),
                    kill_a_worker,
                    kill_a_worker,
                ]
                for index, disaster in enumerate(disasters, 1):
                    due = (orders * 2 + sessions * steps) * (index - chance.random()) / 7
                    await eventually(lambda due=due: talks.done() or len(fleet.effects) > due, 120)
                    assert not talks.done(), talks.result()
                    await disaster()
                _, *delivered = await talks
                await asyncio.gather(*replacements)

            effects = [effect[:2] for effect in fleet.effects]
            assert len(effects) == len(set(effects))
            unknown = 0
            async with Runtime(store) as reader:
                for n, seen in enumerate(delivered):
                    stored = [event async for event in (await reader.open(f"s{n}")).events()]
                    assert [event.data for event in seen] == [stored[event.seq - 1].data for event in seen]
                    assert [event.seq for event in seen] == list(range(1, len(seen) + 1))
                    waiting = (await reader.internal.store.tail(f"s{n}", None)).inbox
                    assert sum(event.event_type == "steered" for event in stored) + len(waiting) == 1
                    results = [event.data.outcome for event in stored if event.event_type == "tool_finished"]
                    assert len(results) == steps and set(results) <= {"ok", "unknown"}
                    assert all((f"s{n}", step) in effects for step, result in enumerate(results) if result == "ok")
                    unknown += results.count("unknown")
                for name in (f"o{n}" for n in range(orders)):
                    first, signalled, second = await (await (await reader.session(shop.order, name)).resume()).result()
                    assert signalled == name
                    for step, result in enumerate((first, second)):
                        assert result == "unknown" or (result == f"charged {step}" and (name, step) in effects)
                        unknown += result == "unknown"
            print(f"{len(effects)} effects, {unknown} unknown outcomes")
            assert 0 < unknown <= 3 * 2 * 15  # the kills struck calls, and the restarts cost none beyond them
