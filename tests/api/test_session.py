import asyncio
import threading
from contextlib import aclosing, asynccontextmanager

import pytest

from perdure import Agent, AgentState, ConfigError, NotFoundError, RunError, Runtime, SessionError
from tests.api.common import Gate, add, results, said, text_of, until
from tests.support.chat_server import Failure, Reply, call


def echo(body):
    return f"heard {body['messages'][-1]['content']}"


async def test_a_session_opened_again_remembers(serve, url):
    server = serve(echo)
    for prompt in "ab":
        async with Runtime(url) as runtime:
            await Agent(server.model()).run(prompt, runtime=runtime, session="s")
    assert said(server.requests[1]) == [("user", "a"), ("assistant", "heard a"), ("user", "b")]


async def test_prompts_are_served_in_order_and_each_run_has_its_own_events(serve, runtime):
    session = await runtime.session(Agent(serve(echo).model()))
    runs = [await session.send(str(n)) for n in range(5)]
    assert [await text_of(run) for run in reversed(runs)] == [f"heard {n}" for n in reversed(range(5))]
    assert [message.text for message in session.conversation.messages][::2] == list("01234")


async def test_the_same_key_gives_the_same_run(serve, runtime):
    server = serve(echo)
    session = await runtime.session(Agent(server.model()))
    runs = await asyncio.gather(*(session.send("a", key="k") for _ in range(3)))
    assert [await text_of(run) for run in runs] == ["heard a"] * 3
    await (await session.send("b")).output()
    again = await session.send("different", key="k")
    assert (await text_of(again), (await again.output()).value) == ("heard a", "heard a")
    assert len(server.requests) == 2


async def test_a_second_reader_misses_no_text(serve, runtime):
    hold = threading.Event()
    session = await runtime.session(
        Agent(serve(["First.", call("add", a=1, b=1)], Reply("a b", hold=hold)).model(), tools=[add])
    )
    run = await session.send("go")
    async for event in run:
        if event.event_type == "text_delta" and event.data.text == " b":
            break
    reading = asyncio.create_task(text_of(run))
    await asyncio.sleep(0.01)
    hold.set()
    assert await reading == "First.a b"
    assert (await run.output()).value == "a b"


async def test_events_can_still_be_read_after_the_output(serve, runtime):
    text = " ".join(map(str, range(3_000)))
    run = await (await runtime.session(Agent(serve(text).model()))).send("go")
    await run.output()
    assert await text_of(run) == text


async def test_an_interrupt_keeps_the_text_so_far_and_the_session_usable(serve, runtime):
    server = serve(Reply("Half an", hold=threading.Event()), "next")
    session = await runtime.session(Agent(server.model()))
    run = await session.send("a")
    await until(lambda: (partial := session.runtime_state.stream_message) and partial.text == "Half an")
    await session.interrupt()
    output = await run.output()
    assert (output.status, output.to_text(), session.state) == ("interrupted", "Half an", AgentState.READY)
    assert (await (await session.resume()).output()).status == "interrupted"
    assert (await (await session.send("b")).output()).value == "next"
    assert said(server.requests[1]) == [("user", "a"), ("assistant", "Half an"), ("user", "b")]


async def test_an_interrupt_straight_after_send_stops_that_run_and_an_idle_one_stops_nothing(serve, runtime):
    session = await runtime.session(
        Agent(serve(lambda body: Reply("x", hold=None if "b" in echo(body) else threading.Event())).model())
    )
    run = await session.send("1")
    await session.interrupt()
    assert (await run.output()).status == "interrupted"
    await session.interrupt()
    assert (await (await session.send("b")).output()).status == "finished"


async def test_steering_is_read_at_the_next_boundary(serve, runtime):
    gate, server = Gate(), serve(call("wait"), "done")
    session = await runtime.session(Agent(server.model(), tools=[gate.wait]))
    await session.steer("before")
    run = await session.send("go")
    await gate.entered.wait()
    await session.steer("during")
    gate.opened.set()
    await run.output()
    assert [text for role, text in said(server.requests[1]) if role != "assistant"] == [
        "before",
        "go",
        "waited",
        "during",
    ]


async def test_steering_during_the_last_reply_gets_an_answer(serve, runtime):
    hold = threading.Event()
    server = serve(Reply("first", hold=hold), "second")
    session = await runtime.session(Agent(server.model()))
    run = await session.send("go")
    await until(lambda: server.requests)
    await session.steer("also")
    hold.set()
    assert (await run.output()).value == "second"


async def test_a_queued_prompt_can_be_withdrawn(serve, runtime):
    gate, server = Gate(), serve(call("wait"), "one", "three")
    session = await runtime.session(Agent(server.model(), tools=[gate.wait]))
    first, second, third = [await session.send(prompt, key=prompt) for prompt in "123"]
    await gate.entered.wait()
    assert (await first.withdraw(), await session.withdraw("2"), await second.withdraw()) == (False, True, False)
    gate.opened.set()
    assert [(await run.output()).status for run in (first, second, third)] == ["finished", "interrupted", "finished"]
    assert ("user", "2") not in said(server.requests[-1])


async def test_a_failed_run_is_retried_without_repeating_its_prompt_or_calls(serve, runtime):
    server = serve(call("add", a=1, b=2), Failure(400), "3")
    session = await runtime.session(Agent(server.model(), tools=[add]))
    with pytest.raises(RunError):
        await (await session.send("go")).output()
    assert (session.status, session.state) == ("failed", AgentState.READY)
    output = await (await session.resume()).output()
    assert (output.value, len(output.tools_used), session.runtime_state.error) == ("3", 1, None)
    assert server.requests[2] == server.requests[1]
    assert (await (await session.resume()).output()).value == "3"


async def test_a_keyed_run_goes_on_after_a_failure_or_a_cancellation_but_not_after_an_interrupt(serve, runtime):
    server = serve(Failure(400), Reply("x", hold=threading.Event()), "done", Reply("y", hold=threading.Event()))
    agent = Agent(server.model())

    def step(key):
        return asyncio.create_task(agent.run("go", runtime=runtime, session="job", key=key))

    with pytest.raises(RunError):
        await step("a")
    cancelled = step("a")
    await until(lambda: len(server.requests) == 2)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    session = await runtime.session(agent, "job")
    assert (await (await session.resume()).output()).status == "interrupted"
    assert [(await step("a")).value for _ in range(2)] == ["done", "done"]

    interrupted = step("b")
    await until(lambda: len(server.requests) == 4)
    await session.interrupt()
    assert [(await task).status for task in (interrupted, step("b"))] == ["interrupted"] * 2


async def test_stored_events_are_replayed_from_a_number_and_then_followed(serve, url):
    agent = Agent(serve(echo).model())
    async with Runtime(url) as writer, Runtime(url) as reader:
        await agent.run("a", runtime=writer, session="s")
        session = await reader.open("s")
        assert [(one.seq, one.event_type) async for one in session.events(1)] == [
            (2, "model_replied"),
            (3, "run_ended"),
        ]
        seqs = []
        async with aclosing(session.events(2, follow=True)) as events:
            async for event in events:
                seqs += filter(None, [event.seq])
                if event.seq == 3:
                    await agent.run("b", runtime=writer, session="s")
                if event.seq == 6:
                    break
    assert seqs == [3, 4, 5, 6]


async def test_the_deps_factory_is_entered_for_each_execution(serve):
    log = []

    @asynccontextmanager
    async def shop(session_id, metadata):
        log.append("open")
        yield f"{session_id} {metadata['tenant']}"
        log.append("close")

    server = serve(lambda _: "ok")
    agent = Agent(server.model(), instructions=lambda ctx: ctx.deps)
    async with Runtime(deps=shop) as runtime:
        await runtime.session(agent, "s", metadata={"tenant": "acme"})
        for deps in (None, None, "own"):
            await agent.run("go", runtime=runtime, session="s", deps=deps)
        changes = [one.data.text async for one in (await runtime.open("s")).events() if hasattr(one.data, "text")]
    assert log == ["open", "close"] * 2
    assert changes == ["s acme", "own"]


async def test_sessions_are_listed_by_status_and_metadata(serve, runtime):
    agent = Agent(serve(echo).model())
    for n in range(7):
        session = await runtime.session(agent, f"s{n}", metadata={"even": n % 2 == 0})
    await (await session.send("go")).output()
    page = await runtime.sessions(metadata={"even": True}, limit=3)
    assert [info.id for info in page] == ["s6", "s4", "s2"]
    assert [info.id for info in await runtime.sessions(metadata={"even": True}, after="s2")] == ["s0"]
    assert [info.id for info in await runtime.sessions(status="finished")] == ["s6"]
    await session.set_metadata({"team": "a"})
    assert (session.metadata, len(await runtime.sessions(metadata={"team": "a"}))) == ({"team": "a"}, 1)
    async for info in runtime.sessions(limit=2):
        await runtime.delete(info.id)
    assert await runtime.sessions() == []


async def test_a_running_session_is_not_deleted(serve, runtime):
    gate = Gate()
    session = await runtime.session(Agent(serve(call("wait")).model(), tools=[gate.wait]), "s")
    await session.send("go")
    await gate.entered.wait()
    with pytest.raises(SessionError, match="Interrupt it"):
        await runtime.delete("s")
    await session.interrupt()
    await runtime.delete("s")
    with pytest.raises(NotFoundError):
        await session.send("again")


async def test_max_runs_holds_the_rest_back(serve):
    gate, server = Gate(), serve(lambda body: "done" if results(body) else call("wait"))
    agent = Agent(server.model(), tools=[gate.wait])
    async with Runtime(max_runs=2) as runtime:
        runs = [await (await runtime.session(agent)).send("go") for _ in range(5)]
        await until(lambda: len(server.requests) == 2)
        await asyncio.sleep(0.05)
        assert len(server.requests) == 2
        gate.opened.set()
        assert [(await run.output()).value for run in runs] == ["done"] * 5


async def test_closing_lets_the_step_finish_and_the_next_runtime_carries_on(serve, url):
    gate, server = Gate(), serve(call("wait"), "done", "queued")
    agent = Agent(server.model(), tools=[gate.wait])
    async with Runtime(url) as runtime:
        session = await runtime.session(agent, "s")
        run = await session.send("go")
        await session.send("more")
        await gate.entered.wait()
        asyncio.get_running_loop().call_later(0.02, gate.opened.set)
    assert (len(server.requests), session.state) == (1, AgentState.SHUTDOWN)
    for refused in (run.output(), session.send("late")):
        with pytest.raises(SessionError, match="closed"):
            await refused
    async with Runtime(url) as runtime:
        (run,) = await runtime.resume_unfinished(agent)
        assert (await run.output()).value == "done"
        await until(lambda: len(server.requests) == 3)
    assert results(server.requests[1]) == ["waited"]


def test_sync_code_and_successive_loops_share_a_runtime(serve, url):
    server = serve(echo)
    agent = Agent(server.model())

    async def ask(session, prompt):
        return await (await session.send(prompt)).output()

    with Runtime(url) as runtime:
        assert agent.run_sync("a", runtime=runtime, session="s", key="k").value == "heard a"
        session = asyncio.run(runtime.session(agent, "s"))
        assert asyncio.run(ask(session, "b")).value == "heard b"
        assert runtime.run_sync(ask(session, "c")).value == "heard c"
        assert len(session.conversation.messages) == 6
        assert [info.id for info in runtime.run_sync(runtime.sessions())] == ["s"]


@pytest.mark.parametrize("bad", ["", "a\0b", "a\nb", "\ud800", "x" * 257, 7])
async def test_a_bad_id_or_key_is_refused(serve, runtime, bad):
    agent = Agent(serve().model())
    with pytest.raises(ConfigError, match="id must be"):
        await runtime.session(agent, bad)
    with pytest.raises(ConfigError, match="key must be"):
        await (await runtime.session(agent)).send("go", key=bad)


async def test_misuse_is_explained(serve, runtime):
    agent = Agent(serve().model())
    with pytest.raises(SessionError, match="no run to resume"):
        await (await runtime.session(agent, "s")).resume()
    with pytest.raises(ConfigError, match="without an agent"):
        await (await runtime.open("s")).send("go")
    with pytest.raises(NotFoundError):
        await runtime.open("absent")
    with pytest.raises(ConfigError, match="must be JSON"):
        await runtime.session(agent, metadata={"when": object()})
    for store in ("agents.db", "postgres", "sqlite"):
        with pytest.raises(ConfigError, match="not a store URL"):
            Runtime(store)


async def test_an_earlier_runs_events_stop_at_its_end(serve, runtime):
    session = await runtime.session(Agent(serve(echo).model()))
    await (await session.send("one", key="k")).output()
    async with session.edit():
        session.runtime_state.set_system_prompt("Later.")
    assert [event.event_type async for event in await session.send("one", key="k")][-1] == "run_ended"
