"""A context on its own."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import AgentContext, AgentEvent, ConfigError, ContextConfig


def test_the_two_constructors():
    alone, in_session = AgentContext("job-1"), AgentContext.with_session("job-2", "chat-9")
    assert (alone.execution_id, alone.session_id, alone.parent) == ("job-1", None, None)
    assert (in_session.execution_id, in_session.session_id) == ("job-2", "chat-9")


def test_values_are_kept_listed_and_removed():
    ctx = AgentContext("job")
    ctx.set("customer", "c-17")
    ctx.set("visits", 5)
    assert (ctx.get("customer"), ctx.contains("visits"), ctx.keys()) == ("c-17", True, ["customer", "visits"])
    assert (ctx.remove("visits"), ctx.remove("visits")) == (5, None)
    assert (ctx.get("visits"), ctx.get("visits", 0), ctx.contains("visits")) == (None, 0, False)


def test_keys_can_be_removed_while_they_are_walked():
    ctx = AgentContext("job")
    for key in "abc":
        ctx.set(key, key)
    keys = ctx.keys()
    assert [ctx.remove(key) for key in keys] == ["a", "b", "c"]


def test_a_child_inherits_the_session_and_settings_but_keeps_its_own_values():
    parent = AgentContext.with_session("top", "chat-9").with_config(ContextConfig(max_retries=7))
    parent.set("stage", "live")
    child = parent.child("below")
    child.set("scratch", 1)
    assert (child.execution_id, child.session_id, child.config.max_retries) == ("below", "chat-9", 7)
    assert child.parent is parent
    assert (child.find("stage"), child.get("stage"), child.contains("stage")) == ("live", None, False)
    assert (child.keys(), child.remove("stage"), parent.get("stage")) == (["scratch"], None, "live")
    assert parent.find("scratch") is None


def test_find_takes_the_nearest_value_even_none_and_sees_later_writes():
    top = AgentContext("top")
    middle = top.child("middle")
    bottom = middle.child("bottom")
    top.set("region", "north")
    assert bottom.find("region") == "north"
    middle.set("region", None)
    assert bottom.find("region", "unset") is None
    middle.remove("region")
    assert (bottom.find("region"), bottom.find("other", "unset")) == ("north", "unset")


def test_find_is_not_bounded_by_the_stack():
    ctx = AgentContext("top")
    ctx.set("depth", 0)
    for level in range(1_500):
        ctx = ctx.child(str(level))
    assert ctx.find("depth") == 0


def test_with_config_returns_a_new_context_and_leaves_the_old():
    plain = AgentContext("job")
    plain.set("kept", True)
    tuned = plain.with_config(
        ContextConfig(timeout_ms=8_000, max_retries=5, enable_tracing=True, custom={"verbosity": "high"})
    )
    assert tuned.config == ContextConfig(8_000, 5, True, {"verbosity": "high"})
    assert plain.config == ContextConfig(None, 3, False, {})
    assert (tuned.execution_id, tuned.get("kept")) == ("job", True)


def test_default_settings_are_not_shared_between_contexts():
    AgentContext("one").config.custom["mine"] = 1
    assert AgentContext("two").config.custom == {}


def test_the_interrupt_is_shared_by_a_whole_family_and_can_be_cleared():
    parent = AgentContext("top")
    family = [parent, parent.child("a"), parent.child("b").child("c"), parent.clone()]
    for member in family:
        member.trigger_interrupt()
        assert [one.is_interrupted() for one in family] == [True] * 4
        member.clear_interrupt()
        assert [one.is_interrupted() for one in family] == [False] * 4


async def test_a_clone_in_another_task_stops_a_polling_loop():
    ctx = AgentContext("job")
    twin = ctx.clone()
    asyncio.get_running_loop().call_later(0.01, twin.trigger_interrupt)
    while not ctx.is_interrupted():
        ctx.set("rounds", ctx.get("rounds", 0) + 1)
        await asyncio.sleep(0.001)
    assert twin.get("rounds") >= 1


async def test_an_awaited_interrupt_can_come_from_another_thread():
    ctx = AgentContext("job")
    waiters = [asyncio.create_task(one.wait_for_interrupt()) for one in (ctx, ctx.child("below"))]
    await asyncio.sleep(0)
    assert not any(waiter.done() for waiter in waiters)
    threading.Timer(0.01, ctx.trigger_interrupt).start()
    await asyncio.gather(*waiters, ctx.wait_for_interrupt())


def test_threads_share_the_values_without_losing_any():
    ctx = AgentContext("job")

    def work(worker):
        for n in range(300):
            ctx.set(f"{worker}:{n}", n)
            assert f"{worker}:{n}" in ctx.keys()  # noqa: SIM118 - a context is not a dictionary

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(ctx.keys()) == 1_200


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ctx: ctx.with_config({"max_retries": 1}), "takes a ContextConfig"),
        (lambda ctx: ctx.emit_event("started"), "takes an AgentEvent"),
        (lambda ctx: ctx.subscribe(AgentEvent), "an event's name"),
        (lambda ctx: ctx.subscribe("*", buffer=0), "buffer"),
        (lambda _: ContextConfig(timeout_ms=-1), "timeout_ms"),
        (lambda _: ContextConfig(max_retries=None), "max_retries"),
        (lambda _: ContextConfig(max_retries=1.5), "max_retries"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake(AgentContext("job"))
