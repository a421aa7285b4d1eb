"""Scripts that a model writes, run in the real sandbox."""

import asyncio
import itertools
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from pydantic import BaseModel

from perdure import Agent, ConfigError, Deny, Flow, Hooks, Limits, Runtime, StoreError, events, handoff, tool, workflow
from perdure.outputs import ErrorOutputModel, TextOutputModel
from perdure.testing import ScriptedModel, call, replay
from perdure.toolsets import CodeMode
from tests.background.shop import Dying
from tests.flows.conftest import done, sqlite_url, store_url
from tests.support.needs import ROOT

__all__ = ["done", "sqlite_url", "store_url"]


class Order(BaseModel):
    id: str
    cents: int
    note: str | None = None


@pytest.fixture
def shop(done):
    def lookup(order: str) -> Order:
        """Find an order.

        Args:
            order: Such as A17.
        """
        done.append(f"lookup {order}")
        if order == "none":
            raise KeyError(order)
        return Order(id=order, cents=len(order) * 100)

    @tool(approval=True)
    def refund(ctx, order: str, cents: int = 1) -> str:
        done.append(f"refund {order} {cents} {ctx.deps}")
        return "Refunded."

    return [lookup, refund]


def writes(code, tools, settings=None, **options):
    """An agent that runs this script, and answers with what came of it."""

    def reply(request):
        last = request.messages[-1]
        return last.tool_results[0].content if last.role == "tool" else call("run_code", code=code)

    return Agent(ScriptedModel(*[reply] * 9), tools=[CodeMode(tools, **options)], **settings or {})


async def result_of(code, tools=(), **options):
    return (await writes(code, tools, **options).run("Go")).value


def sandboxes():
    """The Monty processes that this process has started, and that still run."""
    children = (pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split())
    stats = (Path(f"/proc/{pid}/stat").read_text() for pid in children)
    return [stat for stat in stats if "(monty)" in stat and ") Z" not in stat]


async def test_the_model_sees_functions_and_gets_only_what_the_script_keeps(shop):
    agent = writes("orders = [await lookup(id) for id in ('A', 'BB')]\nprint(len(orders))\norders[1]", shop)
    assert (await agent.run("Go")).value == '2\n{"id":"BB","cents":200,"note":null}'
    (offered,) = agent.model.requests[0].tools
    assert offered.name == "run_code"
    assert "async def lookup(order: str) -> {'id': str, 'cents': int, 'note'?: str | None}:" in offered.description
    assert "order: Such as A17." in offered.description
    assert "async def refund(order: str, cents: int = 1) -> str:" in offered.description


async def test_a_loop_variable_may_have_the_name_of_a_builtin():
    code = "[[f'{id}{type}{input}' for id, (type, input) in [(1, 'ab')]], type(1) is int]"
    assert await result_of(code) == '[["1ab"],true]'


async def test_it_can_be_replayed_at_every_step(shop, done):
    async with Runtime() as runtime:
        runtime.internal.services.replays_every_step = True
        session = await runtime.session(writes("sum([(await lookup(one))['cents'] for one in 'ABC'])", shop))
        assert (await session.run("Go")).value == "300"
    assert (len(done), sandboxes()) == (3, [])


async def test_gathered_calls_run_side_by_side():
    barrier = asyncio.Barrier(3)

    async def meet(n: int) -> int:
        await asyncio.wait_for(barrier.wait(), 10)
        return n

    code = """
        import asyncio
        async def twice(n):
            return await meet(n) + await meet(n * 10)
        await asyncio.gather(*[twice(n) for n in (1, 2, 3)])
    """
    assert await result_of(code, [meet]) == "[11,22,33]"


async def test_a_script_that_pauses_goes_on_in_another_runtime(store_url, shop, done):
    code = """
        import datetime, random, time
        luck = f"{random.random()} {datetime.datetime.now()} {time.time()}"
        await lookup(luck)
        print(await refund("A17", cents="5"))
        await lookup(luck)
    """
    agent = writes(code, shop)
    async with Runtime(store_url) as runtime:
        session = await runtime.session(agent, "s", deps="shop")
        assert (await session.run("Go")).status == "paused"
        (pending,) = session.pending
        assert (pending.name, pending.arguments) == ("refund", {"order": "A17", "cents": 5})
        assert sandboxes() == []
    async with Runtime(store_url) as runtime:
        session = await runtime.session(agent, "s", deps="shop")
        await session.approve(pending.id, arguments={"order": "A17", "cents": 4})
        assert (await (await session.resume()).output()).value.startswith("Refunded.\n")
        assert len(await replay(agent, session)) == 1
    assert done == [done[0], "refund A17 4 shop", done[0]]


async def test_a_race_keeps_its_order_in_a_replay(shop):
    async def after(seconds: float) -> float:
        await asyncio.sleep(seconds)
        return seconds

    code = """
        import asyncio
        order = []
        async def note(seconds):
            order.append(await after(seconds))
        await asyncio.gather(note(0.3), note(0.0), note(0.15))
        await refund(str(order))
        order
    """
    asked = []
    output = await writes(code, [after, *shop]).run("Go", approve=lambda call: not asked.append(call.arguments))
    assert output.value == "[0.0,0.15,0.3]"
    assert asked == [{"order": "[0.0, 0.15, 0.3]", "cents": 1}]


async def test_a_script_in_a_code_fence_runs(shop):
    assert await result_of("```python\n(await lookup('A'))['cents']\n```\n", shop) == "100"
    assert "Line 2" in await result_of("```\n1 / 0\n```", shop)


WIDE = """
    import asyncio
    order = []
    async def note(n):
        order.append(await jitter(n))
        if n % 100 == 0:
            order.append(await jitter(-n))
    await asyncio.gather(*[note(n) for n in range(400)])
    await refund(str(order))
    str(order)
"""


async def jitter(n: int) -> int:
    await asyncio.sleep(n * 7 % 11 / 1000)
    return n


async def test_a_wide_gather_keeps_its_order_after_a_restart(shop, sqlite_url):
    async with Runtime(sqlite_url) as runtime:
        session = await runtime.session(writes(WIDE, [jitter, *shop]), "s")
        await session.run("Go")
        [pending] = session.pending
        await session.approve(pending.id)
        assert session.waits == []
    async with Runtime(sqlite_url) as runtime:
        output = await (await (await runtime.session(writes(WIDE, [jitter, *shop]), "s")).resume()).output()
    assert output.value == pending.arguments["order"] and output.value.count(",") == 403


async def test_a_wide_gather_goes_on_with_the_few_results_that_have_come(shop):
    code = """
        import asyncio
        async def first():
            await refund(f"after {await jitter(1)}")
        await asyncio.gather(first(), *[refund(str(n)) for n in range(300)])
    """
    async with Runtime() as runtime:
        session = await runtime.session(writes(code, [jitter, *shop]))
        assert (await session.run("Go")).status == "paused"
        assert len(session.pending) == 301 and session.waits == []


VICTIM = """
import asyncio, os, signal, sys
from perdure import Runtime
from tests.toolsets.test_code_mode import KILLED, writes

def pay(n: int) -> int:
    print(n, flush=True)
    return os.kill(os.getpid(), signal.SIGKILL) if n == 2 else n

asyncio.run(writes(KILLED, [pay]).run("Go", runtime=Runtime(sys.argv[1]), session="s"))
"""
KILLED = """
for n in (1, 2, 3):
    try:
        print(await pay(n))
    except RuntimeError as error:
        print("unknown" in str(error))
"""


async def test_a_script_that_is_killed_goes_on_where_it_stopped(store_url, done):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", VICTIM, store_url, cwd=ROOT, stdout=-1)
    assert ((await process.communicate())[0].split(), process.returncode) == ([b"1", b"2"], -signal.SIGKILL)

    def pay(n: int) -> int:
        done.append(n)
        return n

    async with Runtime(store_url) as runtime:
        session = await runtime.session(writes(KILLED, [pay]), "s")
        assert await (await session.resume()).result(timeout=30) == "1\nTrue\n3"
    assert done == [3]


async def test_each_call_has_the_agents_hooks_and_values(shop, done):
    def before(ctx, call):
        done.append((call.name, call.arguments.get("cents")))
        return Deny("Too much") if call.arguments.get("cents", 0) > 100 else None

    def after(ctx, call, result):
        return "[redacted]" if call.name == "lookup" else None

    def count(ctx) -> int:
        ctx.set("n", ctx.get("n") + 1)
        return ctx.get("n")

    code = "print(await lookup('A'), await count())\nawait refund('A', '500')"
    async with Runtime() as runtime:
        agent = writes(code, [count, *shop], {"hooks": Hooks(before_tool=before, after_tool=after)})
        session = await runtime.session(agent)
        session.context.set("n", 1)
        text = (await session.run("Go")).value
        assert session.context.get("n") == 2
    assert "Too much" in text
    assert "[redacted] 2" in text
    assert done == [("run_code", None), ("lookup", None), "lookup A", ("count", None), ("refund", 500)]


async def test_a_hook_that_raises_stops_the_script_and_the_model_hears_what_had_run(shop, done):
    def before(ctx, call):
        return {"run_code": None, "lookup": None}[call.name]

    agent = writes("await lookup('A')\nawait refund('A')", shop, {"hooks": Hooks(before_tool=before)})
    assert '- lookup(order="A") returned' in (await agent.run("Go")).value
    assert done == ["lookup A"]


@pytest.mark.parametrize("has_written", [False, True])
async def test_a_failure_at_any_write_repeats_no_call(tmp_path, has_written):
    done = []

    def pay(n: int) -> int:
        done.append(n)
        return n

    agent = writes(KILLED, [pay])
    for nth in itertools.count(1):
        done.clear()
        store = Dying(url := f"sqlite:///{tmp_path}/{nth}.db", nth, has_written=has_written, recovers=False)
        async with Runtime(store, grace=0) as runtime:
            with suppress(StoreError):
                await agent.run("Go", runtime=runtime, session="s", key="k")
        async with Runtime(url) as runtime:
            lines = (await agent.run("Go", runtime=runtime, session="s", key="k")).value.split()
        assert (len(lines), lines.count("True") <= 1, done) == (3, True, sorted(set(done))), nth
        assert {int(line) for line in lines if line != "True"} <= set(done), nth
        if store.left > 0:
            break
        agent = writes(KILLED, [pay])
    assert nth > 10


async def test_its_calls_count_against_the_runs_limit(shop, done):
    agent = writes("while True:\n    await lookup('A')", shop, {"limits": Limits(max_tool_calls=4)})
    text = (await agent.run("Go")).value
    assert len(done) == 3
    assert "max_tool_calls" in text
    assert text.count("- lookup") == 3


async def test_an_error_comes_with_its_line_and_the_calls_that_had_run(shop):
    text = await result_of("order = await lookup('A17')\nprint('so far')\norder['price']", shop)
    assert "Line 3" in text
    assert "KeyError" in text
    assert "so far" in text
    assert '- lookup(order="A17") returned {"id":"A17"' in text


async def test_after_a_failure_calls_under_way_finish_and_none_is_left_pending(shop, done):
    async def slow() -> str:
        await asyncio.sleep(0.2)
        return "late"

    text = await result_of("import asyncio\nawait asyncio.gather(slow(), lookup('none'), refund('A'))", [slow, *shop])
    assert '- slow() returned "late"' in text
    assert '- lookup(order="none") failed: KeyError' in text
    assert "- refund" not in text
    assert done == ["lookup none"]


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("def (", "SyntaxError"),
        ("await lookpu('A')", "The tools are: lookup, refund"),
        ("await lookup('A', 'B')", "takes order, each once"),
        ("await lookup()", "invalid arguments"),
        ("\nlookup('A')", "Line 2: the call of lookup was never awaited"),
        ("async def main():\n    await lookup('A')\nmain()", "never awaited"),
        ("import time\ntime.sleep(3600)", "may sleep for"),
        ("x = 'a' * 10**9", "MemoryError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("x = [1]\nfor _ in range(40): x = [x, x]\nx", "is too large"),
        ("x = [1]\nfor _ in range(40): x = [x, x]\nawait lookup(x)", "is too large"),
        ("x = []\nfor _ in range(99): x = [x]\nx", "nested more than"),
        ("'x' * 3_000_000", "is too large"),
        ("import time\nwhile True: time.time()", "at most 1000 times"),
        ("10 ** 5000", "too large"),
        ("import socket", "No module named"),
        ("import subprocess", "No module named"),
        ("import os\nos.environ['SHOP_SECRET']", "not supported"),
    ],
)
async def test_a_script_that_will_not_do_is_told_why(shop, done, code, said, monkeypatch):
    monkeypatch.setenv("SHOP_SECRET", "hunter2")
    text = await result_of(code, shop)
    assert said in text
    assert text.endswith("No call had run.")
    assert done == []


async def test_it_has_no_files(tmp_path):
    (path := tmp_path / "secret").write_text("hunter2")
    for code in (f"open({str(path)!r}).read()", f"import pathlib\npathlib.Path({str(path)!r}).write_text('x')"):
        assert "PermissionError" in await result_of(code)
    assert path.read_text() == "hunter2"


async def test_an_endless_script_is_stopped_while_the_event_loop_goes_on():
    running, turns = asyncio.create_task(result_of("while True: pass", max_seconds=0.5)), 0
    while not running.done():
        await asyncio.sleep(0.01)
        turns += bool(sandboxes())
    assert "may compute for at most 0.5 s" in running.result()
    assert turns > 3


async def test_an_interrupt_ends_its_process():
    async with Runtime() as runtime, asyncio.timeout(20):
        session = await runtime.session(writes("while True: pass", [], max_seconds=600))
        run = await session.send("Go")
        while not sandboxes():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        await session.interrupt()
        assert (await run.output()).status == "interrupted"
        while sandboxes():
            await asyncio.sleep(0.01)


async def test_long_output_is_cut_and_odd_values_are_json():
    assert "more characters were printed" in await result_of("for _ in range(3000): print('x' * 99)")
    code = """
        import asyncio, datetime
        from dataclasses import dataclass
        @dataclass
        class Point:
            x: int
        await asyncio.sleep(0.01)
        {1: {"b", "a"}, "at": datetime.date(2026, 1, 2), "p": Point(1), "n": float("nan")}
    """
    assert json.loads(await result_of(code)) == {"1": ["a", "b"], "at": "2026-01-02", "p": {"x": 1}, "n": "nan"}


async def test_toolsets_workflows_agents_and_awkward_names_are_functions():
    class Remote:
        async def list_tools(self):
            return [
                tool(lambda: TextOutputModel(content="text"), name="get-page"),
                tool(lambda: ErrorOutputModel(error_type="Down", message="It is down"), name="import"),
                tool(lambda: 7, name="open"),
            ]

    @workflow
    async def claim(flow: Flow) -> int:
        return await flow.ask("How much?", int)

    clerk = Agent(ScriptedModel("Filed."), name="clerk")
    code = """
        try:
            await import_()
        except RuntimeError as error:
            print("It is down" in str(error))
        [await get_page(), await open(), await clerk("File it"), await claim()]
    """
    async with Runtime() as runtime:
        session = await runtime.session(writes(code, [Remote(), clerk.as_tool(), claim]))
        run = await session.send("Go")
        seen = [event.data.event.data async for event in run if isinstance(event.data, events.SubagentEvent)]
        assert "get-page" in [one.name for one in seen if isinstance(one, events.ToolFinished)]
        await session.answer(session.waits[0].id, 5)
        assert await run.result() == 'True\n["text",7,"Filed.",5]'


async def test_a_tool_that_is_out_of_reach_is_neither_shown_nor_run(done):
    def promote(ctx) -> None:
        ctx.set("is_manager", True)

    wipe = tool(lambda: done.append("wiped"), name="wipe", when=lambda ctx: ctx.get("is_manager"))
    model = ScriptedModel(call("run_code", code="await wipe()"), call("promote"), "Done.")
    await Agent(model, tools=[CodeMode([wipe]), promote]).run("Go")
    shown = ["wipe" in one.description for request in model.requests for one in request.tools if one.name == "run_code"]
    assert (shown, done) == ([False, False, True], [])


def test_what_cannot_work_is_refused_at_once(monkeypatch):
    for one in (handoff(Agent(ScriptedModel())), tool(lambda: 1, name="end", ends_run=True), CodeMode([])):
        with pytest.raises(ConfigError, match="to the agent itself"):
            CodeMode([one])
    with pytest.raises(ConfigError, match="max_seconds"):
        CodeMode([], max_seconds=0)
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(ConfigError, match=r"perdure\[code\]"):
        CodeMode([])


@pytest.mark.parametrize(("aliases", "status"), [([], "paused"), (["first"], "finished")])
async def test_an_agent_that_takes_a_script_over_is_asked_for_its_approvals_again(shop, done, aliases, status):
    async with Runtime() as runtime:
        session = await runtime.session(writes("await refund('A17')", shop, {"name": "first"}), "s")
        await session.run("Go")
        await session.approve(session.pending[0].id)
        session = await runtime.session(writes("", shop, {"name": "second", "aliases": aliases}), "s")
        assert (await (await session.resume()).output()).status == status
        assert [one.agent for one in session.pending] == ["second.run_code"] * (status == "paused")
        assert len(done) == (status == "finished")
