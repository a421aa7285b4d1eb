"""Stores that format 2 wrote, as SQL dumps, and its exports. If this fails, the change needs a migration."""

from datetime import timedelta

import pytest

from perdure import Agent, Deny, Flow, Hooks, Runtime, UnknownOutcomeError, background, handoff, tool, workflow
from perdure.testing import ScriptedModel
from tests.stores.helpers import SAMPLES, eventually, load_sample, sql, types_read_whole

TYPES = {
    *("run_started", "run_resumed", "run_paused", "run_waiting", "run_ended", "handed_off", "input_checked"),
    *("input_denied", "answer_denied", "tools_changed", "instructions_changed", "model_replied", "attempt_failed"),
    *("step_started", "tool_started", "tool_finished", "outcome_settled", "approval_requested", "wait_started"),
    *("wait_ended", "signalled", "background_started", "background_waiting", "background_finished"),
}
paid = []


def pay(order: str) -> str:
    paid.append(order)
    return f"paid {order}"


def wire(order: str) -> str:
    raise UnknownOutcomeError("the bank did not answer")


@tool(approval=True)
def refund(order: str) -> str:
    return f"refunded {order}"


@tool(when=lambda ctx: False)
def close_account() -> None: ...


def screen(ctx, text):
    return Deny("No passwords.") if "password" in text else None


def desk(triage_says=(), billing_says=()):
    tools = [wire, close_account, background(card), background(refund)]
    hooks = Hooks(on_input=screen, on_output=screen)
    billing = Agent(ScriptedModel(*billing_says), name="billing", instructions="Bill.", tools=tools, hooks=hooks)
    return Agent(ScriptedModel(*triage_says), name="triage", tools=[handoff(billing)], hooks=hooks)


@workflow
async def card(flow: Flow) -> int:
    return await flow.ask("Which card?", int)


@workflow
async def claim(flow: Flow, order: str) -> list:
    year, first = (await flow.now()).year, await flow.receive("note", str)
    return [year, first, await flow.call(pay, order), await flow.run(card, {}), await flow.receive("note", str)]


@workflow
async def job(flow: Flow, order: str) -> str:
    receipt = await flow.call(pay, order)
    if flow.deps:
        flow.deps()  # which killed the process that made the sample
    return receipt


@workflow
async def nap(flow: Flow) -> str:
    await flow.sleep(timedelta(minutes=1))
    return "awake"


@pytest.fixture
def sample(store_url):
    return load_sample(store_url, 2)


async def test_every_entry_is_read_with_nothing_dropped(sample):
    assert types_read_whole(sample) == TYPES


async def test_its_runs_usage_and_schedules_are_as_they_were_left(sample):
    async with Runtime(sample) as runtime:
        runs = await runtime.runs(metadata={"team": "süd"})
        assert [run.status for run in runs] == [*["finished"] * 3, "failed", "failed", "finished"]
        (usage,) = [row for row in await runtime.usage(group_by="team") if row.group == "süd"]
        assert (usage.input_tokens, usage.cost) == (107, 0.75)
    assert sql(sample, "SELECT name FROM schedules") == [("nightly",)]


async def test_a_worker_carries_every_session_on(sample):
    await carry_on(sample)


async def test_its_exports_are_imported_and_carry_on(store_url):
    async with Runtime(store_url) as runtime:
        for export in SAMPLES.glob("format-2.*.jsonl"):
            await runtime.import_session(export.read_bytes())
    await carry_on(store_url)


async def carry_on(url):
    paid.clear()
    agent = desk(billing_says=["It is refunded."])
    async with Runtime(url, deps=lambda *_: "") as runtime, runtime.worker(agent, claim, job, nap):
        chat, waiting = await runtime.open("desk"), await runtime.open("claim")
        assert [(task.name, task.status) for task in chat.background] == [("refund", "paused")]
        await chat.approve(chat.pending[0].id)
        await waiting.answer(waiting.waits[0].id, 4242)

        async def have_ended():
            runs = [(await runtime.runs(agent=name))[0] for name in ("claim", "nap")] + await runtime.runs(agent="job")
            await chat.refresh()
            return len(runs) == 4 and {run.status for run in runs} == {"finished"} and not chat.background

        await eventually(have_ended)
        assert await value_of(runtime, claim, "claim", "A17") == [2026, "first", "paid A17", 4242, "second"]
        assert await value_of(runtime, job, "crashed", "B2") == "paid B2"
        assert await value_of(runtime, job, "queued", "C3") == "paid C3"
        assert paid == ["C3"]

        async def has_replied():
            await chat.refresh()
            return chat.status == "finished" and chat.conversation.messages[-1].text == "It is refunded."

        await eventually(has_replied)


async def value_of(runtime, program, session, order):
    return (await program.run({"order": order}, runtime=runtime, session=session, key="k")).value


async def test_an_export_has_the_result_of_a_step_that_a_crash_left_uncommitted(sample):
    paid.clear()
    async with Runtime(sample) as runtime, Runtime(deps=lambda *_: "") as other:
        await other.import_session(await (await runtime.open("crashed")).export())
        assert await value_of(other, job, "crashed", "B2") == "paid B2"
    assert not paid
