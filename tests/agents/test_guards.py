import asyncio

import pytest
from pydantic import BaseModel

from perdure import Agent, AgentInput, Deny, Hooks, ReasoningPart, RunError, Runtime, handoff, tool
from perdure.testing import ReplayError, ScriptedModel, call, replay
from tests.agents.common import read_by, shown, stored


def screen(ctx, text):
    if "SECRET" in str(text):
        return Deny("it holds a secret")
    return text.replace("4242", "****") if isinstance(text, str) and "4242" in text else None


def guarded(*replies, **settings):
    return Agent(ScriptedModel(*replies), hooks=Hooks(on_input=screen, on_output=screen), **settings)


async def failure_of(run):
    events = []
    with pytest.raises(RunError) as caught:
        async for event in run:
            events.append(event)
    return str(caught.value), shown(events) + repr(caught.value.output.to_dict())


async def test_a_denied_prompt_reaches_no_model_ever(store_url):
    agent = guarded()
    async with Runtime(store_url) as runtime:
        session = await runtime.session(agent, "s")
        for _ in range(2):
            with pytest.raises(RunError, match="The guard screen denied the input: it holds a secret"):
                await agent.run("SECRET", runtime=runtime, session="s", key="k")
        with pytest.raises(RunError, match="denied the input"):
            await (await session.resume()).output()
        await session.fork(0, id="fork")
    unguarded = Agent(ScriptedModel("a", "b"))
    async with Runtime(store_url) as runtime:
        for session_id in ("s", "fork"):
            await (await runtime.session(unguarded, session_id)).run("hello")
    assert agent.model.requests == []
    assert [[one.text for one in request.messages] for request in unguarded.model.requests] == [["hello"]] * 2


async def test_a_replaced_input_keeps_its_media_and_is_checked_once(runtime):
    seen = []
    hooks = [Hooks(on_input=screen), Hooks(on_input=lambda ctx, text: seen.append((text, len(text.media))))]
    session = await runtime.session(agent := Agent(ScriptedModel("a", "b"), hooks=hooks))
    picture = {"type": "image_url", "url": "https://example.com/a.png"}
    await session.run(AgentInput.multimodal([{"type": "text", "content": "card 4242"}, picture]))
    await session.run("next")
    assert seen == [("card ****", 1), ("next", 0)]
    assert "4242" not in read_by(agent.model)
    assert len(agent.model.requests[1].messages[0].parts) == 2


async def test_denied_steering_is_dropped_and_the_answer_before_it_stands(runtime):
    async def answer(request):
        await session.steer("SECRET")
        return "Answer."

    session = await runtime.session(agent := guarded(answer, "Next."))
    await session.steer("SECRET, while idle")
    assert (await session.run("go")).value == "Answer."
    await session.steer("card 4242")
    await session.run("more")
    assert [one.text for one in agent.model.requests[1].messages] == ["go", "Answer.", "card ****", "more"]
    assert [one.guard for one in await stored(session, "input_denied")] == ["screen"] * 2


@pytest.mark.parametrize("how", ["raises", "is interrupted"])
@pytest.mark.parametrize("then", ["prompt", "compaction"])
async def test_an_input_that_no_guard_got_to_judge_is_judged_before_the_next_request(runtime, how, then):
    entered = asyncio.Event()

    async def flaky(ctx, text):
        if text == "SECRET" and not entered.is_set():
            entered.set()
            await (asyncio.Event().wait() if how == "is interrupted" else 1 / 0)
        return screen(ctx, text)

    session = await runtime.session(agent := Agent(ScriptedModel(*["word " * 40] * 6), hooks=Hooks(on_input=flaky)))
    for _ in range(3):
        await session.run("hello")
    run = await session.send("SECRET")
    await entered.wait()
    await session.interrupt()
    await asyncio.gather(run.output(), return_exceptions=True)
    await (session.compact() if then == "compaction" else session.run("hello"))
    assert len(agent.model.requests) == 4
    assert "SECRET" not in read_by(agent.model) + repr(session.conversation.messages)


async def test_a_denied_answer_is_not_streamed_stored_or_returned(runtime):
    session = await runtime.session(agent := guarded([ReasoningPart("SECRET, hm"), "It is SECRET."], "Card 4242."))
    error, everything = await failure_of(await session.send("go"))
    assert error == "The guard screen denied the answer: it holds a secret"
    assert "SECRET" not in everything + await session.export()

    run = await session.resume()
    events = [event async for event in run]
    assert [event.data.text for event in events if event.event_type == "text_delta"] == ["Card ****."]
    assert (await run.output()).value == "Card ****."
    assert "4242" not in await session.export()
    assert agent.model.requests[0].messages == agent.model.requests[1].messages


class Note(BaseModel):
    text: str


@pytest.mark.parametrize("give", [lambda text: Note(text=text), lambda text: call("final_answer", text=text)])
async def test_a_typed_answer_is_checked_as_its_value(runtime, give):
    def check(ctx, note):
        return Deny("no") if note.text == "SECRET" else Note(text=note.text.lower())

    agent = Agent(ScriptedModel(give("SECRET"), give("LOUD")), output=Note, hooks=Hooks(on_output=check))
    session = await runtime.session(agent)
    assert "SECRET" not in (await failure_of(await session.send("go")))[1]
    assert (await (await session.resume()).output()).value == Note(text="loud")
    assert "LOUD" not in await session.export()


@pytest.mark.parametrize(
    ("guard", "error"), [(lambda ctx, value: 1 / 0, "ZeroDivisionError"), (lambda ctx, value: True, "must return")]
)
async def test_an_answer_is_withheld_if_its_guard_fails(runtime, guard, error):
    session = await runtime.session(Agent(ScriptedModel("SECRET"), hooks=Hooks(on_output=guard)))
    said, everything = await failure_of(await session.send("go"))
    assert error in said
    assert "SECRET" not in everything


async def test_a_blank_answer_is_checked_too():
    agent = Agent(ScriptedModel(""), hooks=Hooks(on_output=lambda ctx, text: text or "Nothing to say."))
    assert (await agent.run("go")).value == "Nothing to say."


async def test_a_tools_answer_is_checked_before_its_result_is_stored(runtime):
    results = iter(["SECRET", "card 4242"])
    submit = tool(lambda: next(results), name="submit", ends_run=True)
    session = await runtime.session(guarded(call("submit"), call("submit"), tools=[submit]))
    error, everything = await failure_of(await session.send("go"))
    assert "denied the answer" in error
    assert (await (await session.resume()).output()).value == "card ****"
    everything += await session.export()
    assert "SECRET" not in everything and "4242" not in everything


async def test_the_guards_of_a_sub_agent_and_of_a_handoffs_target_act(runtime):
    inner = guarded("SECRET", name="inner")
    first = ScriptedModel(call("inner", task="SECRET"), call("transfer_to_inner"))
    session = await runtime.session(Agent(first, tools=[inner.as_tool(), handoff(inner)]))
    with pytest.raises(RunError, match="denied the answer") as caught:
        await session.run("go")
    assert "denied the input" in caught.value.output.tools_used[0].error
    with pytest.raises(RunError, match="denied the input"):
        await session.run("SECRET again")


async def test_replay_repeats_the_verdicts_and_sees_a_changed_guard(runtime):
    session = await runtime.session(guarded("Card 4242.", "SECRET", "Fine."))
    for prompt in ("SECRET", "card 4242", "tell me", "thanks"):
        await asyncio.gather(session.run(prompt), return_exceptions=True)
    outputs = await replay(guarded(), session)
    assert [one.status for one in outputs] == ["failed", "finished", "failed", "finished"]
    with pytest.raises(ReplayError, match=r"recorded: denied\n  now: +passed"):
        await replay(Agent(ScriptedModel()), session)
    stricter = Hooks(on_input=screen, on_output=lambda ctx, text: Deny("never"))
    with pytest.raises(ReplayError, match="denied the answer: never"):
        await replay(Agent(ScriptedModel(), hooks=stricter), session)


async def test_a_handoff_does_not_get_a_user_past_the_first_agents_input_guard(runtime):
    asked = []

    def shared(ctx, text):
        asked.append(str(text))

    async def answer(request):
        await session.steer("SECRET steering")
        return "Billing, card 4242."

    billing = Agent(ScriptedModel(answer, "Again."), name="billing", hooks=Hooks(on_input=shared))
    triage = guarded(call("transfer_to_billing"), tools=[handoff(billing)])
    session = await runtime.session(triage := triage.replace(hooks=[triage.hooks, Hooks(on_input=shared)]))
    assert (await session.run("go")).value == "Billing, card 4242."  # an answer has only its own agent's guards
    with pytest.raises(RunError, match="The guard screen denied the input"):
        await session.run("SECRET prompt")
    await session.run("card 4242")
    assert "SECRET" not in read_by(billing.model) and billing.model.requests[-1].messages[-1].text == "card ****"
    assert asked == ["go", "card ****"]
    assert [one.status for one in await replay(triage, session)] == ["finished", "failed", "finished"]


async def test_replay_does_not_mind_which_run_came_to_check_the_steering(runtime):
    wait = tool(lambda: "", name="wait", approval=True)
    session = await runtime.session(guarded(call("wait"), "Fine.", "Fine.", tools=[wait]))
    await session.run("go")
    await session.steer("card 4242")
    await session.interrupt()
    await session.run("more")
    queued = [await session.send(text) for text in ("again", "SECRET")]
    await session.steer("my card 4242")
    await asyncio.gather(*(run.output() for run in queued), return_exceptions=True)
    assert len(await replay(guarded(tools=[wait]), session)) == 4
    unmasked = Hooks(on_input=lambda ctx, text: screen(ctx, text) if "SECRET" in text else None)
    with pytest.raises(ReplayError, match="the input 'card 4242'"):
        await replay(Agent(ScriptedModel(), tools=[wait], hooks=unmasked), session)
