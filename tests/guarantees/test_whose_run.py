"""A run keeps its agent, and no bystander's `deps` or approver acts in it."""

import asyncio
import gc
import logging
import sys
import threading
import uuid
from contextlib import suppress

import pytest
from pydantic import Field

from perdure import (
    Agent,
    AgentContext,
    ConfigError,
    Hooks,
    RunError,
    Runtime,
    SessionError,
    ToolError,
    UnknownOutcomeError,
    tool,
    workflow,
)
from perdure.events import RunResumed
from perdure.testing import ScriptedModel, call
from tests.guarantees.faults import Faulty
from tests.guarantees.helpers import entries, outcomes, until
from tests.guarantees.peers import die
from tests.guarantees.world import pays_once
from tests.stores.helpers import sql
from tests.support.chat_server import Reply


def pay_once(request):
    return "Done" if request.messages[-1].role == "tool" else call("pay", amount=5)


def paying_model():
    return ScriptedModel(*[pay_once] * 100)


def payer(name, paid, *, approval=True, before=None, **settings):
    async def pay(ctx: AgentContext, amount: int) -> str:
        if before:
            await before()
        paid.append((name, ctx.deps))
        return "paid"

    return Agent(paying_model(), name=name, tools=[tool(pay, approval=approval)], **settings)


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def runtime(any_store_url):
    async with Runtime(any_store_url) as opened:
        yield opened


async def approved(runtime, agent, **options):
    """A session whose run has paused and been approved, and whose sender is gone."""
    session = await runtime.session(agent, "s", **options)
    assert (await session.run("Pay")).status == "paused"
    await session.approve(session.pending[0].id)
    return session


@pytest.mark.parametrize("by", ["resume_unfinished", "a worker", "a prompt"])
async def test_the_agent_that_the_run_names_carries_it_on(runtime, paid, by):
    first, second = payer("a", paid, approval=False), payer("b", paid)
    await runtime.session(first, "s")
    session = await approved(runtime, second)
    await runtime.session(first, "s")
    if by == "resume_unfinished":
        assert await runtime.resume_unfinished(first) == []
        await (await runtime.resume_unfinished(first, second))[0].output()
    elif by == "a worker":
        async with runtime.worker(first, second):
            await until(lambda: paid)
    else:
        await session.run("Again")
    assert paid == [("b", None)]


@pytest.mark.parametrize(("store_url", "is_decided"), [("sqlite", False), ("postgresql", True)], indirect=["store_url"])
async def test_a_caller_with_another_agent_is_told_which_is_needed(store_url, paid, is_decided):
    desk, billing = payer("desk", paid, approval=False), payer("billing", paid)
    async with Runtime(store_url) as runtime:
        session = await runtime.session(billing, "s")
        await session.run("Pay")
        if is_decided:
            await session.approve(session.pending[0].id)
        with pytest.raises(SessionError, match="'billing'"):
            await desk.run("Hello", runtime=runtime, session="s")
        assert paid == []

        for pending in session.pending:
            await session.approve(pending.id)
        await (await session.resume()).result()
        await desk.run("Hello", runtime=runtime, session="s")
    assert paid == [("billing", None), ("desk", None)]


async def test_an_alias_serves_a_rename(runtime, paid):
    await approved(runtime, payer("old", paid))
    (run,) = await runtime.resume_unfinished(payer("new", paid, aliases=["old"]))
    assert (await run.result(), paid) == ("Done", [("new", None)])


async def test_two_agents_of_one_name_are_refused(runtime, paid):
    twins = payer("a", paid), payer("b", paid, aliases=["a"])
    with pytest.raises(ConfigError, match="same name, 'a'"):
        await runtime.resume_unfinished(*twins)
    with pytest.raises(ConfigError, match="same name, 'a'"):
        runtime.worker(*twins)


async def test_resuming_with_another_agent_takes_over_and_asks_again(runtime, paid):
    await approved(runtime, payer("b", paid))
    session = await runtime.session(payer("a", paid, approval=False), "s")
    assert ((await (await session.resume()).output()).status, paid) == ("paused", [])
    assert [entry.agent for entry in await entries(session, RunResumed)] == ["a"]
    await session.approve(session.pending[0].id)
    assert (await (await session.resume()).result(), paid) == ("Done", [("a", None)])


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_approver_that_takes_over_is_asked_only_about_its_own_agents_calls(runtime, paid, is_nested):
    def agent(name):
        helper = payer(name, paid)
        asker = Agent(model, name=f"{name}-desk", tools=[helper.as_tool(name="helper")])
        return asker if is_nested else helper

    asked, model = [], ScriptedModel(call("helper", task="Pay"), "Done")
    assert (await agent("b").run("Pay", runtime=runtime, session="s")).status == "paused"
    session = await runtime.session(agent("a"), "s", approve=lambda pending: asked.append(pending.agent) or True)
    assert (await (await session.resume()).result(), asked, paid) == ("Done", ["a"], [("a", None)])


async def test_a_run_that_awaits_a_decision_is_taken_over_at_once(runtime, paid):
    await payer("b", paid).run("Pay", runtime=runtime, session="s")
    session = await runtime.session(payer("a", paid), "s")
    assert (await (await session.resume()).output()).status == "paused"
    assert [pending.agent for pending in session.pending] == ["a"]
    await session.approve(session.pending[0].id)
    assert (await (await session.resume()).result(), paid) == ("Done", [("a", None)])


async def test_resuming_serves_the_prompts_whose_senders_are_gone_and_no_others(runtime, paid):
    agent = payer("a", paid, approval=False)
    for _ in range(3):
        await runtime.start(agent, "Pay", session="s")
    await runtime.start(payer("b", paid, approval=False), "Pay", session="s")
    await (await runtime.session(agent, "s", deps="resumer")).resume()
    await until(lambda: len(paid) == 3)
    await asyncio.sleep(0.1)
    assert paid == [("a", "resumer")] * 3


async def test_opening_lends_nothing(runtime, paid):
    agent = payer("a", paid)
    user = await runtime.session(agent, "s", deps="user")
    await runtime.session(agent, "s", deps="ADMIN", approve=lambda _: True, context=AgentContext("x", deps="ADMIN"))
    assert (await user.run("Pay")).status == "paused"
    await user.approve(user.pending[0].id)
    assert (await user.run("Pay again")).status == "paused"
    assert paid == [("a", "user")]


@pytest.mark.parametrize("with_worker", [False, True])
async def test_live_senders_each_run_their_own_prompts(store_url, paid, with_worker):
    agent, asked = payer("a", paid, before=lambda: asyncio.sleep(0.02)), []

    async def send(runtime, who):
        session = await runtime.session(agent, "s", deps=who, approve=lambda _: asked.append(who) or True)
        for run in [await session.send(who) for _ in range(3)]:
            await run.result()

    async with Runtime(store_url) as one, Runtime(store_url) as two, Runtime(store_url, deps=lambda *_: "w") as third:
        async with third.worker(agent if with_worker else payer("other", paid)):
            await asyncio.gather(send(one, "ann"), send(two, "bob"))
        prompts = [message.text for message in (await third.open("s")).conversation.messages if message.role == "user"]
    assert prompts == [deps for _, deps in paid] == asked


async def test_a_sender_who_awaits_the_result_keeps_a_paused_run_from_workers(store_url, paid):
    agent = payer("a", paid)
    async with Runtime(store_url) as sender, Runtime(store_url, deps=lambda *_: "worker") as other, other.worker(agent):
        session = await sender.session(agent, "s", deps="sender")
        result = asyncio.create_task((await session.send("Pay")).result())
        await until(lambda: session.pending)
        await (await other.open("s")).approve(session.pending[0].id)
        assert (await result, paid) == ("Done", [("a", "sender")])


def test_callers_with_a_loop_each_both_finish(any_store_url, paid):
    agent, outputs = payer("a", paid, approval=False, before=lambda: asyncio.sleep(0.005)), []

    def ask(runtime, session):
        outputs.append(asyncio.run(agent.run("Pay", runtime=runtime, session=session)).tools_used[0].output)

    with Runtime(any_store_url) as runtime:
        for pair in range(10):
            threads = [threading.Thread(target=ask, args=(runtime, f"s{pair}")) for _ in range(2)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
    assert outputs == ["paid"] * 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_is_closed_in_mid_run_gives_its_lease_up(any_store_url, paid):
    begun = []
    stuck = payer("a", paid, approval=False, before=lambda: begun.append(1) or asyncio.sleep(600))

    async def begin(runtime):
        await (await runtime.session(stuck, "s")).send("Pay")
        await until(lambda: begun)

    async def take_over(runtime):
        session = await runtime.session(payer("a", paid), "s")
        await (await session.resume()).result(timeout=30)
        return await outcomes(session)

    with Runtime(any_store_url) as runtime:
        (loop := asyncio.new_event_loop()).run_until_complete(begin(runtime))
        loop.close()
        assert asyncio.run(take_over(runtime)) == [("pay", "unknown")]
    del runtime, loop
    gc.collect()  # so that what the closed loop has left is not finalised inside another test


@pytest.mark.parametrize(("is_stored_first", "times"), [(False, 1), (True, 1), (True, 3)])
async def test_a_run_that_is_cancelled_while_its_prompt_is_stored_is_withdrawn(store, paid, is_stored_first, times):
    async def cancel(write):
        result = await write() if is_stored_first else None
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0.01)
        return result or await write()

    (faulty := Faulty(store)).at(1, cancel, among=["post"])
    async with Runtime(faulty) as runtime:
        agent = payer("a", paid, approval=False)
        await asyncio.wait([task := asyncio.create_task(agent.run("Pay", runtime=runtime, session="s"))])
        assert (task.cancelled(), await runtime.resume_unfinished(agent), paid) == (True, [], [])


async def test_a_queued_prompt_is_withdrawn_however_often_its_caller_is_cancelled(store, paid):
    async def cancel_again(write):
        task.cancel()
        await asyncio.sleep(0.01)
        return await write()

    async with Runtime(faulty := Faulty(store)) as runtime:
        session = await runtime.session(agent := payer("a", paid), "s")
        await session.run("Pay")
        task = asyncio.create_task(agent.run("Pay again", runtime=runtime, session="s", key="k"))
        await until(lambda: store.find("s", "run:k"))
        await asyncio.sleep(0.05)
        faulty.at(1, cancel_again, among=["withdraw"])
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), await session.withdraw("k")) == (True, False)


async def test_one_unreadable_session_is_named_and_the_rest_resume(store_url, paid, caplog):
    agent = payer("a", paid, approval=False)
    async with Runtime(store_url) as runtime:
        for name in ("first", "bad", "last"):
            await runtime.start(agent, name, session=name)
        sql(store_url, "UPDATE inbox SET body = '{' WHERE body LIKE '%\"bad\"%'")
        assert [await run.result() for run in await runtime.resume_unfinished(agent)] == ["Done"] * 2
    assert "'bad' cannot be resumed" in caplog.text


async def test_a_run_that_had_deps_spends_no_approval_without_them(runtime, paid):
    agent = payer("a", paid)
    session = await approved(runtime, agent, deps="shop")
    (run,) = await runtime.resume_unfinished(agent)
    with pytest.raises(ConfigError, match="had deps"):
        await run.output()
    assert (await (await session.resume()).result(), paid) == ("Done", [("a", "shop")])


@pytest.mark.parametrize("hook", ["before_model", "before_tool", "after_tool"])
async def test_exiting_in_a_hook_fails_the_run(paid, hook):
    async def leave(*_):
        sys.exit(3)

    with pytest.raises(RunError, match="SystemExit"):
        await payer("a", paid, approval=False, hooks=Hooks(**{hook: leave})).run("Pay")


async def keep_dying(world, where):
    options = {
        "hook": {"settings": {"hooks": Hooks(before_model=lambda *_: die())}},
        "reconcile": {"reconcile": lambda: die()},
        "repeatable": {"repeatable": True},
    }
    async with Runtime(world.store) as runtime:
        try:
            await world.agent("die", **options[where]).run("Pay", runtime=runtime, session="s", key="k")
        except RunError as error:
            return str(error)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("where", ["hook", "reconcile", "repeatable"])
async def test_a_run_that_keeps_killing_its_process_is_given_up(world_of, start, where):
    world, _ = world_of(lambda body: pays_once({"messages": []}))
    for _ in range(5):
        await start(keep_dying, world, where).killed()
    assert "died 5 times in a row" in await start(keep_dying, world, where).next()


async def test_a_prompt_drains_an_inbox_that_is_full_of_steering(paid):
    session = await Runtime().session(Agent(ScriptedModel("Heard")))
    for _ in range(1_000):
        await session.steer("More")
    with pytest.raises(SessionError, match="send it a prompt"):
        await session.steer("More")
    assert (await session.run("Go")).value == "Heard"


@pytest.mark.parametrize(("later", "runs"), [({"description": "In cents."}, True), ({"le": 100}, False)])
async def test_only_a_change_in_what_the_arguments_mean_voids_an_approval(runtime, paid, later, runs):
    def agent(**field):
        def pay(amount: int = Field(**field)) -> None:
            paid.append(amount)

        return Agent(paying_model(), tools=[tool(pay, approval=True)])

    await approved(runtime, agent(description="In cnets."))
    await (await (await runtime.session(agent(**later), "s")).resume()).output()
    assert paid == [5] * runs


@pytest.mark.parametrize("is_workflow", [False, True])
async def test_invalid_arguments_do_not_use_up_an_approval(store_url, paid, is_workflow):
    async def job(flow):
        await flow.run(asker, "Pay")
        return "Done"

    asker = payer("a", paid)
    agent = Agent(ScriptedModel(call("a", task="Pay"), "Done"), tools=[asker.as_tool()])
    agent = workflow(job) if is_workflow else agent
    async with Runtime(store_url) as runtime:
        await agent.run({} if is_workflow else "Pay", runtime=runtime, session="s")
    async with Runtime(store_url) as runtime:
        session = await runtime.session(agent, "s")
        with pytest.raises(ConfigError, match="amount"):
            await session.approve(session.pending[0].id, arguments={"amount": "lots"})
        await session.approve(session.pending[0].id, arguments={"amount": 2})
        assert (await (await session.resume()).result(), len(paid)) == ("Done", 1)


@pytest.mark.parametrize("repeatable", [False, True])
async def test_a_sub_agent_that_becomes_a_function_is_asked_about(runtime, paid, repeatable):
    model = ScriptedModel(call("a", task="Pay"), "Done")

    def agent(helper):
        return Agent(model, tools=[helper])

    await approved(runtime, agent(payer("a", paid).as_tool()))
    function = tool(lambda task: paid.append(task), name="a", approval=True, repeatable=repeatable)
    session = await runtime.session(agent(function), "s")
    assert ((await (await session.resume()).output()).status, paid) == ("paused", [])
    await session.approve(session.pending[0].id)
    assert (await (await session.resume()).result(), paid) == ("Done", ["Pay"])


async def test_a_tool_that_a_hook_has_kept_from_the_model_does_not_run(paid):
    hooks = Hooks(before_model=lambda _, request: request.replace(tools=()))
    output = await payer("a", paid, approval=False, hooks=hooks).run("Pay")
    assert ("no tool 'pay'" in output.tools_used[0].error, paid) == (True, [])


async def test_the_deps_factory_gets_the_current_metadata(store_url, paid):
    async with Runtime(store_url, deps=lambda _, metadata: metadata["plan"]) as runtime, Runtime(store_url) as other:
        session = await runtime.session(payer("a", paid, approval=False), "s", metadata={"plan": "gold"})
        await (await other.open("s")).set_metadata({"plan": "free"})
        await session.run("Pay")
    assert paid == [("a", "free")]


@pytest.mark.parametrize(("before", "after"), [(str, int), (int, str), (int, list[int])])
async def test_a_changed_output_type_names_the_session_and_the_key(runtime, before, after):
    await Agent(ScriptedModel('{"value": 1}'), output=before).run("Go", runtime=runtime, session="job", key="count")
    with pytest.raises(ToolError, match="'count' in session 'job'"):
        await Agent(ScriptedModel(), output=after).run("Go", runtime=runtime, session="job", key="count")


async def test_another_agents_text_is_not_given_as_a_typed_value(runtime):
    await Agent(ScriptedModel("One"), name="old").run("Go", runtime=runtime, session="job", key="count")
    with pytest.raises(ToolError, match="'count' in session 'job'"):
        await Agent(ScriptedModel(), output=int).run("Go", runtime=runtime, session="job", key="count")


async def test_a_tools_traceback_is_logged(caplog):
    def pay(amount: int):
        raise KeyError("\x1b[2J")

    with caplog.at_level(logging.WARNING, "perdure"):
        await Agent(paying_model(), tools=[pay]).run("Pay")
    assert "raise KeyError" in caplog.text and "\x1b[2J" not in caplog.text


async def test_a_repeat_is_seen_through_a_fresh_default():
    def pay(amount: int, currency: str = "EUR", ref: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        raise UnknownOutcomeError("no answer")

    model = ScriptedModel(
        call("pay", amount=5), call("pay", amount=5, currency="NOK"), call("pay", amount=5, currency="EUR")
    )
    session = await Runtime().session(Agent(model, tools=[pay]))
    with suppress(RunError):
        await session.run("Pay")
    assert [(one.arguments["currency"], one.is_repeat) for one in session.pending] == [("EUR", True)]


async def test_a_short_session_with_tools_gives_no_drift_warning(serve, paid, caplog):
    await payer("a", paid).replace(serve(Reply("Hi", usage=(600, 1))).model()).run("Hello")
    assert "drift" not in caplog.text
