"""A deploy under a waiting run."""

import asyncio

import pytest
from pydantic import BaseModel, field_validator

from perdure import Agent, ConfigError, RunError, Runtime, tool, workflow
from perdure.testing import ScriptedModel


@pytest.fixture
def steps(done):
    def named(name, **options):
        async def act(what: str = "") -> str:
            done.append(f"{name}:{what}")
            return f"{name}:{what}"

        return tool(act, name=name, **options)

    return named


@pytest.fixture
async def deploy(sqlite_url):
    """Runs a function until it parks or ends, in a new runtime each time."""

    async def run(function, signal=None, approves=False):
        async with Runtime(sqlite_url) as runtime:
            session = await runtime.session(workflow(function, name="job"), "s")
            if signal:
                await session.signal(signal, "sent")
            for call in session.pending if approves else ():
                await session.approve(call.id)
            output = await (await (session.send({}) if session.status == "new" else session.resume())).output()
            run.session = session
            return output.value if output.status == "finished" else output.status

    return run


async def test_steps_of_other_names_are_added_removed_and_reordered(deploy, steps, done):
    async def old(flow):
        for name in "abc":
            await flow.call(steps(name))
        await flow.receive("go")

    async def new(flow):
        return [await flow.call(steps(name)) for name in "cda"] + [await flow.receive("go")]

    await deploy(old)
    assert await deploy(new, "go") == ["c:", "d:", "a:", "sent"]
    assert done == ["a:", "b:", "c:", "d:"]


async def test_a_step_with_other_arguments_gets_the_recorded_result(deploy, steps, done):
    agent = Agent(ScriptedModel("once"))

    def version(wording):
        async def job(flow):
            return [await flow.call(steps("a"), wording), await flow.run(agent, wording), await flow.receive("go")]

        return job

    await deploy(version("old"))
    assert (await deploy(version("new"), "go"), done) == (["a:old", "once", "sent"], ["a:old"])


async def test_steps_that_are_asked_for_together_take_exact_matches_first(deploy, steps, done):
    def version(*orders):
        async def job(flow):
            results = await asyncio.gather(*(flow.call(steps("pay"), order) for order in orders))
            await flow.receive("go")
            return results

        return job

    await deploy(version("A", "B"))
    assert await deploy(version("new", "B", "A"), "go") == ["pay:new", "pay:B", "pay:A"]
    assert done == ["pay:A", "pay:B", "pay:new"]


async def test_an_effect_whose_record_was_taken_fails_the_run_until_it_is_mended(deploy, steps, done):
    def version(*orders):
        async def job(flow):
            return [await flow.call(steps("pay"), order) for order in orders] + [await flow.receive("go")]

        return job

    await deploy(version("A"))
    with pytest.raises(RunError, match=r'pay\(\{"what":"A"\}\).*taken by pay\(\{"what":"new"\}\)'):
        await deploy(version("new", "A"), "go")
    assert await deploy(version("A", "new")) == ["pay:A", "pay:new", "sent"]
    assert done == ["pay:A", "pay:new"]


async def test_a_value_that_no_longer_fits_fails_the_run_even_if_the_function_catches_everything(deploy):
    def version(kind):
        def count() -> kind:
            return "many"

        async def job(flow):
            try:
                value = await flow.call(count)
            except Exception:
                value = "caught"
            return [value, await flow.receive("go")]

        return job

    await deploy(version(str))
    with pytest.raises(RunError, match=r"count\(.*integer"):
        await deploy(version(int), "go")
    assert await deploy(version(str)) == ["many", "sent"]


async def test_a_removed_step_no_longer_waits_and_never_runs(deploy, steps, done):
    async def old(flow):
        await asyncio.gather(flow.call(steps("pay", approval=True)), flow.ask("Why?"), flow.receive("wake"))

    async def new(flow):
        await flow.receive("go")

    await deploy(old)
    assert await deploy(new, "wake") == "waiting"
    assert (deploy.session.pending, [wait.name for wait in deploy.session.waits]) == ([], ["go"])
    assert (await deploy(new, "go"), done) == (None, [])


async def test_only_the_approved_arguments_run(deploy, steps, done):
    def version(what):
        async def job(flow):
            return await flow.call(steps("pay", approval=True), what)

        return job

    await deploy(version("5"))
    assert (await deploy(version("5000"), approves=True), done) == ("pay:5", ["pay:5"])


async def test_a_step_whose_tool_has_changed_is_asked_about_again(deploy, done):
    def version(unit):
        async def job(flow):
            def pay(amount: int, unit: str = unit) -> None:
                done.append(unit)

            await flow.call(tool(pay, approval=True), 5)

        return job

    await deploy(version("cents"))
    assert (await deploy(version("euros"), approves=True), done) == ("paused", [])
    assert (await deploy(version("euros"), approves=True), done) == (None, ["euros"])


async def test_a_timer_keeps_its_deadline_when_its_duration_changes(deploy):
    def version(days):
        async def job(flow):
            await asyncio.gather(flow.sleep(days * 86_400), flow.receive("wake"))

        return job

    await deploy(version(3))
    (before,) = (wait for wait in deploy.session.waits if wait.kind == "timer")
    await deploy(version(0), "wake")
    assert deploy.session.waits == [before]


class Card(BaseModel):
    last4: str

    @field_validator("last4")
    @classmethod
    def has_four(cls, value):
        assert len(value) == 4
        return value


async def test_an_answer_that_only_the_real_type_can_refuse_is_refused_or_asked_for_again(sqlite_url):
    @workflow
    async def job(flow) -> str:
        return (await flow.ask("Which card?", Card)).last4

    async with Runtime(sqlite_url) as runtime, Runtime(sqlite_url) as other:
        session = await runtime.session(job, "s")
        await session.run({})
        with pytest.raises(ConfigError, match="last4"):
            await session.answer(session.waits[0].id, {"last4": "1"})
        await (await other.open("s")).answer(session.waits[0].id, {"last4": "1"})
        assert (await (await session.resume()).output()).status == "paused"
        await session.answer(session.waits[0].id, Card(last4="4242"))
        assert await (await session.resume()).result() == "4242"


@pytest.mark.parametrize("wording", ["Go", "Reworded"])
async def test_an_agent_or_a_workflow_that_is_renamed_keeps_its_steps_by_an_alias(deploy, steps, done, wording):
    async def inner(flow):
        return [await flow.call(steps("a")), await flow.receive("go")]

    def version(prompt, suffix, aliases):
        agent = Agent(model, name=f"agent{suffix}", aliases=["agent"] * aliases)
        nested = workflow(inner, name=f"inner{suffix}", aliases=["inner"] * aliases)

        async def job(flow):
            return [await flow.run(agent, prompt), await flow.run(nested, {}), await flow.run(agent, "Next")]

        return job

    model = ScriptedModel("first", "second")
    await deploy(version("Go", "", False))
    assert await deploy(version(wording, "2", True), "go") == ["first", ["a:", "sent"], "second"]
    assert done == ["a:"]
