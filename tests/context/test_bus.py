import asyncio
import gc
import threading
import time
import weakref

from perdure import Agent, AgentContext, AgentEvent, Runtime
from tests.support.chat_server import call


async def drained(subscription):
    subscription.close()
    return [event async for event in subscription]


def test_an_event_is_stamped_and_gains_a_source_as_a_new_value():
    before = time.time() * 1000
    plain = AgentEvent("import_done", {"rows": 12})
    signed = plain.with_source("importer")
    assert (signed.event_type, signed.data, signed.source, plain.source) == (
        "import_done",
        {"rows": 12},
        "importer",
        None,
    )
    assert before - 1 <= signed.timestamp_ms == plain.timestamp_ms <= time.time() * 1000


async def test_a_task_receives_progress_until_the_subscription_closes():
    ctx, seen = AgentContext("job"), []
    progress = ctx.subscribe("progress")

    async def watch():
        while event := await progress.recv():
            seen.append(event.data["done"])

    watcher = asyncio.create_task(watch())
    for done in range(10):
        ctx.emit_event(AgentEvent("progress", {"done": done}))
        ctx.emit_event(AgentEvent("noise"))
        await asyncio.sleep(0)
    progress.close()
    await watcher
    assert seen == list(range(10))


async def test_each_subscriber_in_a_family_gets_each_later_event_once():
    parent = AgentContext("top")
    child = parent.child("below")
    parent.emit_event(AgentEvent("a", "too early"))
    everything, only_a = parent.subscribe("*"), child.subscribe("a")
    for sender, kind in ((child, "a"), (parent, "b"), (parent, "*"), (parent, "a")):
        sender.emit_event(AgentEvent(kind))
    assert [event.event_type for event in await drained(everything)] == ["a", "b", "*", "a"]
    assert [event.event_type for event in await drained(only_a)] == ["a", "a"]


async def test_a_with_block_closes_a_subscription():
    ctx = AgentContext("job")
    with ctx.subscribe() as events:
        ctx.emit_event(AgentEvent("inside"))
    ctx.emit_event(AgentEvent("outside"))
    assert [event.event_type async for event in events] == ["inside"]
    assert await events.recv() is None


async def test_subscribers_agree_on_the_order_of_events_from_many_threads():
    ctx = AgentContext("job")
    first, second = ctx.subscribe(), ctx.subscribe()

    def emit(worker):
        for n in range(500):
            ctx.emit_event(AgentEvent("tick", (worker, n)))

    for worker in range(4):
        threading.Thread(target=emit, args=[worker]).start()
    seen = [(await first.recv()).data for _ in range(2_000)]
    assert seen == [event.data for event in await drained(second)]
    assert sorted(seen, key=lambda data: data[0]) == [(worker, n) for worker in range(4) for n in range(500)]


async def test_a_wait_that_is_given_up_loses_nothing():
    ctx = AgentContext("job")
    events = ctx.subscribe()
    waiting = asyncio.create_task(events.recv())
    await asyncio.sleep(0)
    ctx.emit_event(AgentEvent("only"))
    waiting.cancel()
    await asyncio.wait([waiting])
    assert [event.event_type for event in await drained(events)] == ["only"]


def test_a_dropped_subscription_is_freed_with_its_events():
    class Payload:
        pass

    ctx, payload = AgentContext("job"), Payload()
    subscription = ctx.subscribe()
    ctx.emit_event(AgentEvent("big", payload))
    references = [weakref.ref(subscription), weakref.ref(payload)]
    del subscription, payload
    assert [reference() for reference in references] == [None, None]


async def test_a_waiting_reader_that_nobody_holds_is_not_collected():
    ctx, seen = AgentContext("job"), []

    async def watch():
        seen.append(await ctx.subscribe().recv())

    asyncio.create_task(watch())  # noqa: RUF006 - the point of the test
    await asyncio.sleep(0)
    gc.collect()
    ctx.emit_event(event := AgentEvent("late"))
    await asyncio.sleep(0)
    assert seen == [event]


async def test_a_slow_subscriber_counts_what_it_missed_and_the_run_misses_nothing(serve):
    answer = " ".join(map(str, range(100)))
    async with Runtime() as runtime:
        session = await runtime.session(Agent(serve(answer).model()))
        slow, whole = session.context.subscribe("*", buffer=3), session.context.subscribe("*")
        run = await session.send("Count")
        await run.output()
        assert "".join([event.data.text async for event in run if event.event_type == "text_delta"]) == answer
        kept, everything = await drained(slow), await drained(whole)
    assert (kept, slow.missed, whole.missed) == (everything[-3:], len(everything) - 3, 0)


async def test_a_sync_tools_own_event_takes_its_place_among_the_runs(serve):
    def work(ctx: AgentContext) -> str:
        ctx.emit_event(AgentEvent("halfway", {"percent": 50}))
        return "done"

    ctx = AgentContext("job")
    subscription = ctx.subscribe()
    agent = Agent(serve(call("work"), "Finished").model(), tools=[work])
    streamed = [event.event_type async for event in agent.stream("Go", context=ctx)]
    heard = [event.event_type for event in await drained(subscription)]
    assert streamed == heard
    assert heard[heard.index("tool_started") :][:3] == ["tool_started", "halfway", "tool_finished"]
