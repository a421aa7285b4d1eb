"""Each mistake gets an error that says what to do."""

import asyncio
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from perdure import Agent, ConfigError, Flow, Limits, RunError, Runtime, SessionError, tool, workflow
from perdure.testing import ScriptedModel, SimulatedRuntime, call, replay
from tests.support.needs import ROOT


def echo(value):
    return value


async def from_a_tool(flow):
    async def inner():
        await flow.sleep(1)

    await flow.call(inner)


async def without_await(flow):
    return flow.call(echo, 1)


async def wrong_type(flow) -> int:
    return "many"


def awaiting(step):
    async def job(flow):
        return await step(flow)

    return job


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (awaiting(lambda flow: flow.call(echo, object())), "argument of echo must be JSON.*ctx.deps"),
        (awaiting(lambda flow: flow.call(tool(lambda: object(), name="make"))), "ran, but its result must be JSON"),
        (awaiting(lambda flow: flow.call(echo, float("nan"))), "must be JSON"),
        (awaiting(lambda flow: flow.call(echo, 1, 2)), "echo takes value"),
        (awaiting(lambda flow: flow.call(echo, valeu=1)), "step echo was given invalid arguments: value"),
        (awaiting(lambda flow: flow.call(Agent(ScriptedModel()))), "flow.run"),
        (awaiting(lambda flow: flow.run(echo, {})), "flow.call"),
        (awaiting(lambda flow: flow.sleep(datetime(2030, 1, 1))), "aware"),
        (awaiting(lambda flow: flow.sleep("3d")), "seconds or a timedelta"),
        (awaiting(lambda flow: flow.receive("go", asyncio.Lock)), "not a type that pydantic can validate"),
        (awaiting(lambda _: asyncio.to_thread(print)), "cannot do I/O.*flow.call"),
        (awaiting(lambda _: Agent(ScriptedModel("Hi")).run("Go")), "flow.run"),
        (awaiting(lambda _: Agent(ScriptedModel("Hi")).run_sync("Go")), "flow.run"),
        (awaiting(lambda _: asyncio.sleep(0, object())), "result of job must be JSON"),
        (from_a_tool, "cannot be started from a tool"),
        (without_await, "Add `await`"),
        (wrong_type, "does not fit its return type"),
    ],
)
async def test_a_mistake_inside_a_workflow(function, advice):
    with pytest.raises(RunError, match=advice):
        await workflow(function).run({})


async def test_a_flow_is_of_no_use_after_its_run():
    @workflow
    async def job(flow):
        kept.append(flow)

    kept = []
    await job.run({})
    with pytest.raises(ConfigError, match="has ended or parked"):
        await kept[0].now()


def test_only_an_async_function_with_a_flow_is_a_workflow():
    async def flowless(order: str):
        pass

    with pytest.raises(ConfigError, match="async def"):
        workflow(lambda flow: None)
    with pytest.raises(ConfigError, match="first parameter"):
        workflow(flowless)


async def test_a_method_is_a_workflow_once_it_is_bound():
    class Shop:
        async def job(self, flow, n: int):
            return n

    with pytest.raises(ConfigError, match=r"workflow\(instance.job\)"):
        workflow(Shop.job)
    assert (await workflow(Shop().job).run({"n": 1})).value == 1


def test_a_loop_that_catches_everything_still_parks_and_goes_on():
    program = """
import asyncio, gc, logging
from perdure import Runtime, workflow

@workflow
async def job(flow):
    while True:
        try:
            return await flow.receive("go")
        except BaseException:
            pass

async def main():
    session = await Runtime().session(job)
    print((await session.run({})).status)
    gc.collect()
    await session.signal("go", "sent")
    print(await (await session.resume()).result())

logging.basicConfig()
asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert ended.stdout.split() == ["waiting", "sent"]
    assert "catch Exception and not BaseException" in ended.stderr


@pytest.mark.parametrize("input", [{}, {"n": "x"}, {"n": 1, "more": 2}, "Count", [1], {"n": object()}])
async def test_bad_arguments_are_refused_before_anything_is_stored(input):
    @workflow
    async def job(flow: Flow, n: int):
        pass

    runtime = Runtime()
    with pytest.raises(ConfigError, match="job"):
        await runtime.start(job, input)
    assert await runtime.sessions() == []


async def test_a_loop_of_steps_is_limited_and_can_go_on_under_a_higher_limit():
    async def job(flow):
        return [await flow.call(echo, n) for n in range(5)]

    runtime = Runtime()
    with pytest.raises(RunError, match="max_steps=3"):
        await workflow(job, limits=Limits(max_steps=3)).run({}, runtime=runtime, session="s", key="k")
    assert (await workflow(job).run({}, runtime=runtime, session="s", key="k")).value == [0, 1, 2, 3, 4]


class Invoice(BaseModel):
    total: Decimal = Field(alias="grandTotal")
    pages: bytes = b""


async def test_values_are_the_same_the_first_time_as_in_a_replay(sqlite_url):
    def copy(invoice: Invoice, scan: bytes) -> tuple[Invoice, bytes, set[int]]:
        return invoice, scan, {1}

    @workflow
    async def job(flow, invoice: Invoice, scan: bytes, made: datetime = Field(default_factory=datetime.now)):  # noqa: B008
        seen.append((made, await flow.call(copy, invoice, scan), await flow.call(echo, (1, 2))))
        await flow.now()

    seen, invoice = [], Invoice(grandTotal=Decimal("1.10"))
    async with SimulatedRuntime(sqlite_url) as runtime:
        await job.run({"invoice": invoice, "scan": b"\xff\xfe"}, runtime=runtime)
    assert len(seen) > 1 and seen == [(seen[0][0], (invoice, b"\xff\xfe", {1}), [1, 2])] * len(seen)


async def test_a_function_cannot_change_the_workflows_own_objects():
    def change(invoice: Invoice, notes):
        invoice.total += 1
        notes.append("changed")

    @workflow
    async def job(flow):
        await flow.call(change, invoice := Invoice(grandTotal=1), notes := [])
        return [int(invoice.total), notes]

    assert (await job.run({})).value == [1, []]


async def test_a_function_with_no_named_parameters_is_a_step():
    def join(*words, between=" "):
        return between.join(words)

    @workflow
    async def job(flow):
        seen.append((await flow.call(time.time), await flow.call(join, "a", "b", between="-")))
        await flow.now()

    seen = []
    await job.run({}, runtime=SimulatedRuntime())
    assert len(seen) > 1 and set(seen) == {(seen[0][0], "a-b")}


def test_a_type_checker_follows_steps():
    program = """
from contextlib import suppress
from datetime import datetime
from typing import assert_type
from perdure import Agent, AgentContext, Flow, Runtime, tool, workflow

@tool(approval=True)
async def refund(ctx: AgentContext[bytes], order: str, cents: int = 0) -> float:
    return 1.0

def look_up(order: str) -> list[str]:
    return [order]

@workflow(name="count")
async def count(flow: Flow[bytes], word: str) -> int:
    assert_type(flow.deps, bytes)
    assert_type(await flow.call(refund, "A17", cents=5), float)
    assert_type(await flow.call(look_up, order="A17"), list[str])
    assert_type(await flow.run(Agent("a:b", output=list[int]), "Go"), list[int])
    assert_type(await flow.ask("Why?"), str)
    assert_type(await flow.receive("paid", float, timeout=3), float)
    assert_type(await flow.now(), datetime)
    await flow.call(look_up, 17)  # type: ignore[call-overload]
    return len(word)

@workflow
async def outer(flow: Flow[bytes]) -> str:
    assert_type(await flow.run(count, {"word": "a"}), int)
    return ""

async def main(runtime: Runtime) -> None:
    assert_type(await (await runtime.start(count, {"word": "a"})).result(), int)
    assert_type((await (await runtime.session(outer, deps=b"")).run({})).value, str)
    Agent("a:b", tools=[count])
"""
    command = [sys.executable, "-m", "mypy", "--strict", "-c", program, "--config-file="]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_a_workflows_session_cannot_be_given_to_replay(runtime):
    @workflow
    async def job(flow: Flow) -> int:
        return await flow.call(one)

    def one() -> int:
        return 1

    session = await runtime.session(job)
    await session.run({})
    with pytest.raises(ConfigError, match="SimulatedRuntime"):
        await replay(job, session)


async def test_a_workflow_cannot_be_steered(runtime):
    @workflow
    async def job(flow: Flow) -> str:
        return await flow.ask("Why?")

    session = await runtime.session(job)
    await session.run({})
    for handle in (session, await runtime.open(session.id)):
        with pytest.raises(SessionError, match="send it a signal"):
            await handle.steer("Hurry")


@pytest.mark.parametrize("place", ["step", "failed step", "tool"])
async def test_a_nested_session_cannot_be_deleted_while_its_parent_would_run_it_again(runtime, done, place):
    def pay() -> None:
        done.append("paid")

    @workflow
    async def inner(flow: Flow) -> str:
        await flow.call(pay)
        if place == "failed step" and "mended" not in done:
            raise ValueError("broken")
        return await flow.ask("Why?")

    @workflow
    async def outer(flow: Flow) -> str:
        return await flow.run(inner, {})

    program = Agent(ScriptedModel(call("inner"), "Done."), tools=[inner]) if place == "tool" else outer
    session = await runtime.session(program)
    with suppress(RunError):
        await session.run({} if program is outer else "Go")
    (part,) = await runtime.sessions(parent=session.id)
    with pytest.raises(SessionError, match="could repeat a call"):
        await runtime.delete(part.id)

    done.append("mended")
    await (await session.resume()).output()
    await session.answer(session.waits[0].id, "Because")
    await (await session.resume()).result()
    assert done.count("paid") == 1
    await runtime.delete(part.id)
