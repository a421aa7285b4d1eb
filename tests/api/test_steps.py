import asyncio
import datetime

import pytest
from pydantic import BaseModel, Field, SecretStr

from perdure import Agent, AgentContext, Runtime, ToolError, UnknownOutcomeError, tool
from perdure.outputs import TextOutputModel
from tests.api.common import Gate, add


class Receipt(BaseModel):
    day: datetime.date


@pytest.fixture
async def session(serve, runtime):
    return await runtime.session(Agent(serve().model()), "job", deps="shop")


async def test_a_step_runs_once_and_keeps_its_type_across_a_restart(serve, url):
    seen = []

    @tool(approval=True)
    async def book(ctx: AgentContext, receipt: Receipt) -> Receipt:
        seen.append((ctx.deps, ctx.session_id))
        return receipt

    receipt = Receipt(day=datetime.date(2030, 1, 2))
    for _ in range(2):
        async with Runtime(url, deps=lambda session_id, _: f"for {session_id}") as runtime:
            session = await runtime.session(Agent(serve().model()), "job")
            calls = (session.call(book, {"receipt": receipt}, key="k") for _ in range(3))
            assert await asyncio.gather(*calls) == [receipt] * 3
            assert (session.conversation.messages, len(await runtime.sessions())) == ([], 1)
    assert seen == [("for job", "job")]


@pytest.mark.parametrize(
    "value", [None, "3", 3, "", {"a": [1]}, "x" * 200_000, TextOutputModel(content="hi")], ids=type
)
async def test_a_result_comes_back_as_it_was(session, value):
    assert [await session.call(tool(lambda: value, name="give"), key="k") for _ in range(2)] == [value, value]


async def test_steps_run_side_by_side(session):
    everyone = asyncio.Barrier(5)

    async def meet(n: int) -> int:
        await everyone.wait()
        return n

    assert await asyncio.gather(*(session.call(meet, {"n": n}, key=str(n)) for n in range(5))) == list(range(5))


@pytest.mark.parametrize(("repeatable", "runs"), [(False, 1), (True, 2)])
async def test_only_a_repeatable_step_runs_again_after_an_error(session, repeatable, runs):
    keys = []

    @tool(repeatable=repeatable)
    def flaky(ctx):
        keys.append(ctx.idempotency_key)
        raise OSError("down")

    for _ in range(2):
        with pytest.raises(ToolError, match="down"):
            await session.call(flaky, key="k")
    assert (len(keys), len(set(keys))) == (runs, 1)


async def test_bad_arguments_do_not_use_up_the_key(session):
    with pytest.raises(ToolError, match="b: "):
        await session.call(add, {"a": 1}, key="k")
    assert await session.call(add, {"a": 1, "b": 2}, key="k") == 3


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
async def test_a_stopped_step_has_an_unknown_outcome(session, how):
    gate = Gate()
    task = asyncio.create_task(session.call(gate.wait, key="k"))
    await gate.entered.wait()
    task.cancel() if how == "cancel" else await session.interrupt()
    await asyncio.gather(task, return_exceptions=True)
    assert gate.cancelled
    gate.opened.set()
    with pytest.raises(UnknownOutcomeError):
        await session.call(gate.wait, key="k")


class Account(BaseModel):
    user_id: int = Field(alias="userId")


async def test_objects_reach_a_step_and_come_back_unchanged(session):
    def upload(data: bytes, account: Account, token: SecretStr) -> tuple[bytes, Account, int]:
        return data, account, len(token.get_secret_value())

    arguments = {"data": b"\xff\xfe\0", "account": Account(userId=7), "token": SecretStr("hunter2")}
    for _ in range(2):
        assert await session.call(upload, arguments, key="k") == (b"\xff\xfe\0", Account(userId=7), 7)
    assert "hunter2" not in await session.export()


async def test_a_step_goes_on_while_anyone_waits_for_it(session):
    gate = Gate()
    first, second = (asyncio.create_task(session.call(gate.wait, key="k")) for _ in range(2))
    await gate.entered.wait()
    first.cancel()
    await asyncio.wait([first])
    gate.opened.set()
    assert await second == "waited"
