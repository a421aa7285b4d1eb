"""Whole runs on PostgreSQL with no Temporal, and sessions that move between stores."""

import asyncio
import threading

import pytest

from perdure import Agent, AgentInput, Runtime, StoreError, tool
from perdure.events import RunEnded
from perdure.stores.memory import MemoryStore
from tests.stores.helpers import eventually, new, prompt
from tests.support.chat_server import Reply, call
from tests.support.postgres import Postgres

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


async def test_a_restart_in_the_middle_of_a_call_only_delays_the_run(serve):
    async def pay() -> str:
        server.stop()
        asyncio.get_running_loop().call_later(1.5, server.start)
        return "paid"

    with Postgres() as server:
        async with Runtime(f"{server.new_database()}?lease_seconds=1") as runtime:
            output = await Agent(serve(call("pay"), "Done").model(), tools=[pay]).run("Pay", runtime=runtime)
    assert (output.value, [(used.name, used.success) for used in output.tools_used]) == ("Done", [("pay", True)])


@pytest.mark.parametrize("ending", ["waited out", "closed"])
async def test_a_database_that_stays_away_ends_the_wait_and_runs_no_call(serve, ending):
    paid, hold = [], threading.Event()

    def pay() -> str:
        paid.append(1)
        return "paid"

    model = serve(Reply(calls=[call("pay")], hold=hold), call("pay"), "Done")
    agent = Agent(model.model(), tools=[pay])
    with Postgres() as server:
        url = f"{server.new_database()}?lease_seconds=0.5&wait_seconds={1 if ending == 'waited out' else 3600}"
        async with Runtime(url, grace=0.3) as runtime:
            run = await (await runtime.session(agent, "s")).send("Pay")
            await eventually(lambda: model.requests)
            server.stop()
            hold.set()
            if ending == "waited out":
                with pytest.raises(StoreError, match="Nothing stored is lost"):
                    await run.output()
        assert paid == []
        server.start()
        async with Runtime(url) as runtime:
            assert (await (await (await runtime.session(agent, "s")).resume()).output()).value == "Done"
    assert paid == [1]


async def test_processes_that_all_resume_at_start_up_run_each_session_once(serve, postgres_url):
    hold = threading.Event()
    server = serve(lambda body: Reply(body["messages"][-1]["content"], hold=hold))
    agent = Agent(server.model())
    async with Runtime(postgres_url, grace=0) as leaving:
        for name in "abcd":
            await (await leaving.session(agent, name)).send(name)
        await eventually(lambda: len(server.requests) == 4)
    async with Runtime(postgres_url) as one, Runtime(postgres_url) as other:
        found = await asyncio.gather(one.resume_unfinished(agent), other.resume_unfinished(agent))
        hold.set()
        assert [sorted([(await run.output()).value for run in runs]) for runs in found] == [list("abcd")] * 2
    assert len(server.requests) == 8


@pytest.mark.parametrize("direction", [1, -1], ids=["to-postgresql", "to-sqlite"])
async def test_a_paused_session_moves_whole_and_carries_on(serve, sqlite_url, postgres_url, direction):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    server = serve(call("helper", task="Pay"), call("pay"), "Paid", "Done", "Next")
    agent = Agent(server.model(), tools=[Agent(server.model(), name="helper", tools=[pay]).as_tool()])
    source, target = (sqlite_url, postgres_url)[::direction]
    async with Runtime(source) as old, Runtime(target) as new:
        session = await old.session(agent, "s", metadata={"team": "a"})
        await session.call(pay, key="step")
        await (await session.send(AgentInput.binary(PNG))).output()
        await session.send("Queued", key="queued")
        await new.import_session(exported := await session.export())
        moved = await new.session(agent, "s")
        assert await moved.export() == exported
        assert [info.id for info in await new.sessions(status="paused", metadata={"team": "a"})] == ["s"]
        await moved.approve(moved.pending[0].id)
        assert (await (await moved.resume()).output()).value == "Done"
        assert (await (await moved.send("Queued", key="queued")).output()).value == "Next"
    assert server.requests[3]["messages"][0] == server.requests[0]["messages"][0]


@pytest.mark.parametrize("again", [lambda session: session.send("Go", key="2"), lambda session: session.resume()])
async def test_a_run_that_is_asked_for_while_its_end_is_being_stored_comes_back_whole(serve, again):
    is_ending, may_end = asyncio.Event(), asyncio.Event()

    class Slow(MemoryStore):
        async def append(self, lease, commit):
            if any(type(entry) is RunEnded and entry.run_id == "2" for entry in commit.entries):
                is_ending.set()
                await may_end.wait()
            return await super().append(lease, commit)

    await (store := Slow()).create([new("s", inbox={"run:1": prompt("1"), "run:2": prompt("2")})])
    async with Runtime(store) as runtime:
        session = await runtime.session(Agent(serve("first", "second").model()), "s")
        await session.resume()  # and the second prompt is served after it, with nobody waiting
        await is_ending.wait()
        run = await again(session)
        may_end.set()
        assert (await run.output()).value == "second"
