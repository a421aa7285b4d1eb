import asyncio

import pytest
from pydantic import BaseModel

from perdure import Agent, ConfigError, ContextConfig, Deny, Hooks, Limits, Message, RunError, Runtime, handoff, tool
from perdure.journal import snapshot
from perdure.journal.apply import fold
from perdure.testing import ReplayError, ScriptedModel, call, replay
from perdure.toolsets import ToolSearch
from tests.agents.common import offered, stored

TO_BILLING, TO_TRIAGE = call("transfer_to_billing"), call("transfer_to_triage")


class Desk:
    def __init__(self, first=(), second=(), limits=None, own_limits=None, **options):
        self.done, self.hooked = [], []

        @tool(approval=True)
        def refund(ctx, cents: int) -> str:
            self.done.append((cents, ctx.deps))
            return "refunded"

        def hooks(name):
            return Hooks(before_tool=lambda ctx, call: self.hooked.append((name, call.name)))

        self.billing = Agent(
            ScriptedModel(*second),
            name="billing",
            instructions=lambda ctx: f"Bill for {ctx.deps}.",
            tools=[refund, handoff(lambda: self.triage)],
            hooks=hooks("billing"),
            limits=own_limits,
        )
        self.triage = Agent(
            ScriptedModel(*first),
            name="triage",
            instructions="Sort.",
            tools=[handoff(self.billing, **options), tool(lambda: "noted", name="note", approval=True)],
            hooks=hooks("triage"),
            limits=limits,
        )


async def test_the_run_goes_on_as_the_target_and_later_prompts_stay_with_it(runtime):
    desk = Desk([TO_BILLING, "Back."], [call("refund", cents=5), "Done.", "Still me.", TO_TRIAGE])
    session = await runtime.session(desk.triage, deps="ann", approve=lambda call: call.agent == "billing")
    events = [event async for event in await session.send("Refund")]
    assert desk.done == [(5, "ann")]
    assert set(desk.hooked) == {("triage", "transfer_to_billing"), ("billing", "refund")}
    request = desk.billing.model.requests[0]
    assert (request.instructions, offered(request)) == ("Bill for ann.", ["refund", "transfer_to_triage"])
    assert request.messages[0].text == "Refund"
    sources = [(event.event_type, event.source) for event in events if event.seq]
    assert (sources[0], sources[-1]) == (("run_started", "triage"), ("run_ended", "billing"))
    assert [(event.event_type, event.source) async for event in session.events()] == sources
    assert [one.name for one in session.runtime_state.tools] == ["refund", "transfer_to_triage"]

    assert (await session.run("And?")).value == "Still me."
    assert (await session.run("Something else")).value == "Back."
    assert desk.triage.model.requests[-1].instructions == "Sort."
    assert session.config.model is desk.triage.model


@pytest.mark.parametrize("how", ["first", "target", "unfinished", "worker of first", "worker of target", "both"])
async def test_whoever_reaches_the_target_carries_it_on_after_a_restart(store_url, how):
    async with Runtime(store_url) as runtime:
        session = await runtime.session(Desk([TO_BILLING], [call("refund", cents=5)]).triage, "s")
        assert (await session.run("Refund", key="k")).status == "paused"
    desk = Desk([], ["Done.", "Later."])
    async with Runtime(store_url) as runtime:
        session = await runtime.session(desk.billing if how == "target" else desk.triage, "s")
        with pytest.raises(ConfigError, match="do not fit refund"):
            await session.approve(session.pending[0].id, arguments={"cents": "many"})
        await session.approve(session.pending[0].id)
        if how in ("first", "target"):
            run = await session.resume()
        elif how == "unfinished":
            [run] = await runtime.resume_unfinished(desk.triage)
        else:
            agents = {"worker of first": [desk.triage], "worker of target": [desk.billing]}
            async with runtime.worker(*agents.get(how, [desk.billing, desk.triage])):
                run = await runtime.start(desk.triage, "Refund", session="s", key="k")
                await run.result(10)
        assert (await run.output()).value == "Done."
        assert desk.done == [(5, None)]
        assert (await (await runtime.session(desk.triage, "s")).run("More")).value == "Later."


async def test_the_first_agents_limits_hold_for_one_who_has_only_the_target(runtime):
    def billing():
        ask = tool(lambda n: "ok", name="ask", approval=lambda n: n == 0)
        return Agent(ScriptedModel(*(call("ask", n=n) for n in range(9))), name="billing", tools=[ask])

    target = billing()
    triage = Agent(ScriptedModel(TO_BILLING), name="triage", tools=[handoff(target)], limits=Limits(max_turns=4))
    await (await runtime.session(triage, "s")).run("go")
    session = await runtime.session(target, "s", approve=lambda call: True)
    with pytest.raises(RunError, match="max_turns=4"):
        await (await session.resume()).output()
    with pytest.raises(RunError, match="max_turns=6"):
        await (await (await runtime.session(triage.replace(limits=Limits(max_turns=6)), "s")).resume()).output()
    assert len(target.model.requests) == 5


@pytest.mark.parametrize("whose", ["limits", "own_limits"])
async def test_a_cycle_ends_at_a_limit_that_spans_the_run(whose):
    desk = Desk([TO_BILLING] * 9, [TO_TRIAGE] * 9, **{whose: Limits(max_tool_calls=3)})
    with pytest.raises(RunError, match="max_tool_calls=3"):
        await desk.triage.run("go")
    assert len(desk.triage.model.requests) + len(desk.billing.model.requests) == 4


@pytest.mark.parametrize("setting", [{"limits": Limits(max_seconds=0.05)}, {"context_config": ContextConfig(50)}])
async def test_a_time_limit_reaches_the_target(setting):
    desk = Desk([TO_BILLING], [lambda request: asyncio.Event().wait()])
    with pytest.raises(RunError, match="timed out"):
        await desk.triage.replace(**setting).run("go")


async def test_it_waits_for_the_replys_other_calls_and_only_the_first_counts(runtime):
    desk = Desk([[TO_BILLING, call("note"), TO_BILLING]], ["Done."])
    session = await runtime.session(desk.triage)
    await session.run("go")
    assert not await stored(session, "handed_off")
    await session.approve(session.pending[0].id)
    output = await (await session.resume()).output()
    assert [one.success for one in output.tools_used] == [True, True, False]
    assert output.value == "Done."
    assert {name for name, _ in desk.hooked} == {"triage"}


async def test_a_denied_or_hidden_handoff_hands_nothing_over():
    denied = Desk([TO_BILLING, "Me."]).triage.replace(hooks=Hooks(before_tool=lambda ctx, call: Deny()))
    hidden = Desk([TO_BILLING, "Me."], when=lambda ctx: False).triage
    assert [(await agent.run("go")).value for agent in (denied, hidden)] == ["Me.", "Me."]
    assert offered(hidden.model.requests[0]) == ["note"]


async def test_a_filtered_history_is_stored(sqlite_url):
    def only_prompts(ctx, messages):
        return [Message.user("Summary."), *(one for one in messages if one.role == "user")]

    async with Runtime(sqlite_url) as runtime:
        await (await runtime.session(Desk([["Hm.", TO_BILLING]], ["Done."], history=only_prompts).triage, "s")).run(
            "go"
        )
    desk = Desk([], ["Again."])
    async with Runtime(sqlite_url) as runtime:
        await (await runtime.session(desk.triage, "s")).run("more")
    assert [one.text for one in desk.billing.model.requests[0].messages] == ["Summary.", "go", "Done.", "more"]


async def test_an_edit_stays_with_the_agent_that_it_was_made_for(runtime):
    desk = Desk([TO_BILLING, "Back."], [TO_TRIAGE])
    session = await runtime.session(desk.triage)
    async with session.edit() as draft:
        draft.runtime_state.system_prompt = "Edited."
        draft.runtime_state.tools = draft.runtime_state.tools[:1]
    await session.run("go")
    there, back = desk.billing.model.requests[0], desk.triage.model.requests[1]
    assert (there.instructions, len(there.tools)) == ("Bill for None.", 2)
    assert (back.instructions, offered(back)) == ("Edited.", ["transfer_to_billing"])


async def test_another_agents_prompt_is_its_own_and_a_deploy_frees_the_conversation(runtime):
    desk = Desk([TO_BILLING], ["Done.", "Still me."])
    await (await runtime.session(desk.triage, "s")).run("go")
    other = Agent(ScriptedModel("Other."), name="other", tools=[handoff(desk.billing)])
    assert (await (await runtime.session(other, "s")).run("go")).value == "Other."
    assert (await (await runtime.session(desk.triage, "s")).run("go")).value == "Still me."
    alone = Agent(ScriptedModel("Alone."), name="triage")
    assert (await (await runtime.session(alone, "s")).run("go")).value == "Alone."


async def test_a_copy_stands_for_its_original_in_a_cycle():
    desk = Desk([], [TO_TRIAGE])
    assert (await desk.triage.replace(ScriptedModel(TO_BILLING, "Copy.")).run("go")).value == "Copy."


async def test_a_sub_agent_may_hand_off_and_pause(runtime):
    desk = Desk([TO_BILLING], [call("refund", cents=5), "Refunded."])
    boss = Agent(ScriptedModel(call("triage", task="go"), "Fine."), name="boss", tools=[desk.triage.as_tool()])
    session = await runtime.session(boss)
    await session.run("go")
    await session.approve(session.pending[0].id, arguments={"cents": 3})
    assert (await (await session.resume()).output()).tools_used[0].output == "Refunded."
    assert desk.done == [(3, None)]


class Answer(BaseModel):
    text: str


class Bill(Answer):
    cents: int


async def test_the_answer_has_the_targets_type():
    billing = Agent(ScriptedModel(Bill(text="t", cents=1)), name="billing", output=Bill)
    for kind in (Answer, Bill | int):
        triage = Agent(ScriptedModel(TO_BILLING), name="triage", output=kind, tools=[handoff(billing)])
    assert (await triage.run("go")).value == Bill(text="t", cents=1)


@pytest.mark.parametrize(("wanted", "given"), [(str, Bill), (Bill, str), (Bill, Answer), (int, int | None)])
async def test_an_unfit_output_is_refused_before_anything_is_stored(runtime, wanted, given):
    billing = Agent(ScriptedModel(), name="billing", output=given)
    with pytest.raises(ConfigError, match="cannot hand off to billing"):
        Agent(ScriptedModel(), output=wanted, tools=[handoff(billing)])
    session = await runtime.session(Agent(ScriptedModel(), output=wanted, tools=[handoff(lambda: billing)]))
    with pytest.raises(ConfigError, match="cannot hand off to billing"):
        await session.send("go")
    assert session.status == "new"


async def test_what_a_worker_could_not_tell_apart_or_find_is_refused(runtime):
    with pytest.raises(ConfigError, match="same name, 'agent'"):
        await Agent(ScriptedModel(), tools=[handoff(Agent(ScriptedModel()))]).run("go")
    with pytest.raises(ConfigError, match="same name, 'billing'"):
        runtime.worker(Desk().triage, Agent(ScriptedModel(), name="billing"))
    with pytest.raises(ConfigError, match="not inside a ToolSearch"):
        ToolSearch([handoff(Desk().billing)])
    with pytest.raises(ConfigError, match="handoff takes an agent"):
        handoff("billing")


async def test_replay_follows_a_handoff_and_sees_a_change_behind_it(runtime):
    desk = Desk([TO_BILLING], [call("refund", cents=5), "Done.", "Later."])
    session = await runtime.session(desk.triage, deps="ann", approve=lambda call: True)
    await session.run("go")
    await session.run("more")
    fresh = Desk()
    assert [one.value for one in await replay(fresh.triage, session, deps="ann")] == ["Done.", "Later."]
    assert fresh.done == []
    with pytest.raises(ReplayError, match="instructions after turn 1"):
        await replay(fresh.triage, session, deps="bob")
    with pytest.raises(ReplayError, match="transfer_to_billing"):
        await replay(fresh.triage.replace(tools=[]), session, deps="ann")


async def test_replay_makes_no_handoff_that_an_interrupt_had_overtaken(runtime):
    async def stop(ctx) -> None:
        await asyncio.gather(session.interrupt(), asyncio.Event().wait())

    triage = Desk([[TO_BILLING, call("stop")], "Still triage."]).triage
    session = await runtime.session(agent := triage.replace(tools=[*triage.tools, stop]))
    assert (await session.run("go")).status == "interrupted"
    await session.run("more")
    assert (await replay(agent, session))[-1].value == "Still triage."


async def test_a_snapshot_keeps_what_handoffs_and_guards_have_left(runtime):
    hooks = Hooks(on_input=lambda ctx, text: Deny("no") if text == "bad" else text.upper())
    desk = Desk([TO_BILLING], ["Done."], history=lambda ctx, messages: [messages[0], Message.user("Summary.")])
    await (await runtime.session(desk.triage.replace(hooks=hooks), "s")).run("go")
    session = await runtime.session(Agent(ScriptedModel(), hooks=hooks), "s")
    await asyncio.gather(session.run("bad"), return_exceptions=True)
    entries = {event.seq: event.data async for event in session.events()}
    state = fold(entries.values())
    restored = snapshot.restore(snapshot.read(snapshot.take(state)), entries)
    assert [one.text for one in restored.window.messages] == ["GO", "Summary.", "Done."]
    assert (restored.holders, restored.run) == ({"triage": "billing"}, state.run)
