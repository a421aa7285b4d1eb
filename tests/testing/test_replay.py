"""Sessions are recorded against a loopback server with real tools, and neither may be reached by a replay."""

import asyncio
import itertools
import threading
from contextlib import suppress
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from perdure import (
    Agent,
    AgentContext,
    ConfigError,
    DecodeError,
    Deny,
    Hooks,
    Limits,
    Rewrite,
    RunError,
    Runtime,
    UnknownOutcomeError,
    tool,
)
from perdure.testing import ReplayError, ScriptedModel, replay
from perdure.testing import call as scripted_call
from perdure.toolsets import ToolSearch
from tests.support.chat_server import Failure, Reply, call

effects = []


class Resolution(BaseModel):
    refunded: int


def lookup(ctx: AgentContext, order: str) -> dict:
    effects.append(order)
    ctx.set("order", order)
    return {"order": order, "paid": 40}


@tool(approval=lambda amount: amount > 20)
def refund(order: str, amount: int) -> str:
    effects.append(amount)
    return "Refunded"


def instructions(ctx):
    return f"You handle refunds.\nTicket {ctx.session_id}, order {ctx.get('order')}."


async def settle(run):
    with suppress(RunError):
        return await (await run).output()


@pytest.fixture
async def runtime():
    async with Runtime(grace=0) as runtime:
        yield runtime


@pytest.fixture
def replayed():
    """Replays, and checks that neither the server nor any tool was reached."""

    async def replayed(server, agent, recording, **options):
        before = len(server.requests), len(effects)
        try:
            return await replay(agent, recording, **options)
        finally:
            assert (len(server.requests), len(effects)) == before

    return replayed


@pytest.fixture
async def desk(serve, runtime):
    """Two runs: one with a wrong call, an approval with changes and a denial; and one with a rejected answer."""
    refunds = [call("refund", order="A17", amount=amount) for amount in (40, 5, 99)]
    script = [call("lookup", order="A17"), call("lookup")], refunds, '{"refunded": 35}', "Bye!", '{"refunded": 0}'
    server = serve(*script)
    agent = Agent(server.model(), instructions=instructions, tools=[lookup, refund], output=Resolution)
    session = await runtime.session(agent, "ticket-4")
    await settle(session.send("Refund A17"))
    first, second = session.pending
    await session.approve(first.id, arguments={"order": "A17", "amount": 30})
    await session.deny(second.id, "Too much")
    outputs = [await settle(session.resume()), await settle(session.send("Thanks"))]
    return server, agent, session, outputs


def gist(output):
    used = sorted((use.name, str(use.input), str(use.output), str(use.error)) for use in output.tools_used)
    return output.status, output.content, output.token_usage, used


async def test_an_unchanged_agent_gives_the_same_outputs_from_every_form_of_recording(desk, replayed, tmp_path):
    server, agent, session, outputs = desk
    text, file, from_windows = await session.export(), tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    file.write_text(text)
    from_windows.write_text(text, "utf-16", newline="\r\n")
    for recording in (session, text, text.encode(), file, str(file), from_windows):
        again = await replayed(server, agent, recording)
        assert list(map(gist, again)) == list(map(gist, outputs))
    assert again[0].value == Resolution(refunded=35)
    assert await session.export() == text


def strict_refund(order: str, amount: Annotated[int, Field(ge=10)]) -> str: ...
def lenient_lookup(order: str = "latest") -> dict: ...
def scoped_lookup(order: str, region: str = "EU") -> dict: ...


class Small(BaseModel):
    refunded: Annotated[int, Field(le=10)]


def rewriting(ctx, call):
    return Rewrite({"order": "B1"}) if call.name == "lookup" else None


CHANGES = {
    "instructions": (
        {"instructions": "You handle refunds.\nBe curt."},
        "the instructions:\n  --- recorded\n  +++ now\n  @@ -1,2 +1,2 @@\n   You handle refunds.\n"
        "  -Ticket ticket-4, order None.\n  +Be curt.",
    ),
    "a tool is gone": ({"tools": [refund]}, "recorded: ran\n  now:      was rejected (Not run: there is no tool"),
    "approval is gone": (
        {"tools": [lookup, refund.function]},
        'turn 2, call 1, refund({"order": "A17", "amount": 40}):\n'
        "  recorded: waited for approval\n  now:      did not wait for approval",
    ),
    "approval is new": ({"tools": [tool(lookup, approval=True), refund]}, "now:      waited for approval$"),
    "stricter": (
        {"tools": [lookup, tool(strict_refund, name="refund", approval=lambda amount: amount > 20)]},
        "greater than or equal to 10",
    ),
    "more lenient": ({"tools": [tool(lenient_lookup, name="lookup"), refund]}, "call 2, lookup({}):"),
    "a new default": ({"tools": [tool(scoped_lookup, name="lookup"), refund]}, '{"order":"A17","region":"EU"}'),
    "a hook denies": ({"hooks": Hooks(before_tool=lambda *_: Deny("Closed"))}, "was denied (Not run: the call was"),
    "a hook rewrites": ({"hooks": Hooks(before_tool=rewriting)}, 'now:      ran with {"order":"B1"}'),
    "a hook breaks": ({"hooks": Hooks(before_model=lambda *_: 1 / 0)}, "the run failed (ZeroDivisionError"),
    "a lower limit": (
        {"limits": Limits(max_turns=2)},
        "turn 3:\n  recorded: the model was asked\n  now:      the run r",
    ),
}


@pytest.mark.parametrize(("changes", "report"), CHANGES.values(), ids=CHANGES)
async def test_a_change_of_behaviour_is_reported_where_it_begins(desk, replayed, changes, report):
    server, agent, session, _ = desk
    with pytest.raises(ReplayError) as difference:
        await replayed(server, agent.replace(**changes), session)
    assert str(difference.value).startswith("Run 1 ('Refund A17') differs at ")
    assert report in f"{difference.value}$"


@pytest.mark.parametrize(
    ("output", "report"), [(Small, "turn 3, the answer"), (str, "now: +the run finished with text")]
)
async def test_a_change_of_the_output_type_is_reported(desk, replayed, output, report):
    server, agent, session, _ = desk
    with pytest.raises(ReplayError, match=report):
        await replayed(server, Agent(agent.model, instructions=instructions, tools=agent.tools, output=output), session)


async def test_what_depends_on_chance_can_be_ignored(serve, runtime, replayed):
    numbers = itertools.count()

    def stamp(number: Annotated[int, Field(default_factory=lambda: next(numbers))]) -> None: ...

    server = serve(call("stamp"), "Done")
    agent = Agent(server.model(), instructions=lambda _: f"It is {next(numbers)} o'clock", tools=[stamp])
    session = await runtime.session(agent)
    await settle(session.send("Go"))
    for ignored, report in (("arguments", "the instructions"), ("instructions", "ran with")):
        with pytest.raises(ReplayError, match=report):
            await replayed(server, agent, session, ignore=[ignored])
    assert (await replayed(server, agent, session, ignore=["instructions", "arguments"]))[0].value == "Done"


async def test_interrupts_failures_retries_and_an_open_pause_replay_as_they_were(serve, runtime, replayed):
    async def hang() -> None:
        effects.append("hang")
        await asyncio.Event().wait()

    big = call("refund", order="A", amount=50)
    script = Reply("Half", hold=threading.Event()), [call("hang"), big], Failure(400), Failure(400), "Retried", big
    server = serve(*script)
    agent = Agent(server.model(), tools=[hang, refund])
    session = await runtime.session(agent)
    for event in ("text_delta", "tool_started"):
        under_way = session.context.subscribe(event)
        await session.send("Go")
        await under_way.recv()
        await session.interrupt()
    for run in (session.send("Fails"), session.send("Fails once"), session.resume(), session.send("Pauses")):
        await settle(run)
    outputs = await replayed(server, agent, session)
    assert [output.status for output in outputs] == ["interrupted", "interrupted", "failed", "finished", "interrupted"]
    assert (outputs[0].to_text(), outputs[3].value) == ("Half", "Retried")
    with pytest.raises(ReplayError, match="recorded: waited for approval"):
        await replayed(server, agent.replace(tools=[hang, refund.function]), session)


async def test_a_limit_that_was_reached_must_be_reached_again(serve, runtime, replayed):
    server = serve(lambda _: [call("lookup", order="A")] * 2)
    agent = Agent(server.model(), tools=[lookup], limits=Limits(max_tool_calls=3))
    session = await runtime.session(agent)
    await settle(session.send("Go"))
    assert (await replayed(server, agent, session))[0].metadata["perdure.limit"] == "max_tool_calls"
    with pytest.raises(ReplayError, match=r"recorded: the run reached max_tool_calls\n.*asked again"):
        await replayed(server, agent.replace(limits=Limits()), session)


async def test_the_repeat_of_an_unknown_outcome_is_still_held(serve, runtime, replayed):
    def pay() -> None:
        effects.append("pay")
        raise UnknownOutcomeError("The line went dead")

    server = serve(call("pay"), call("pay"), "Gave up")
    agent = Agent(server.model(), tools=[pay])
    session = await runtime.session(agent)
    await settle(session.send("Go"))
    await session.deny(session.pending[0].id)
    await settle(session.resume())
    assert (await replayed(server, agent, session))[0].value == "Gave up"
    with pytest.raises(ReplayError, match="turn 2, call 1, pay"):
        await replayed(server, agent.replace(tools=[tool(pay, repeatable=True)]), session)


async def test_steering_and_edits_come_in_where_they_did(serve, runtime, replayed, monkeypatch):
    def added() -> None:
        effects.append("added")

    hold, seen = threading.Event(), []
    server = serve(Reply("First", hold=hold), "Second", call("added"), "Third")
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    note = Hooks(
        before_model=lambda _, request: seen.append([request.instructions, *(m.text for m in request.messages)])
    )
    agent = Agent(server.model(), hooks=note)
    session = await runtime.session(agent)
    run = await session.send("Go")
    await session.context.subscribe("text_delta").recv()
    await session.steer("And again")
    hold.set()
    await run.output()
    async with session.edit() as draft:
        draft.model = "openai-chat:other"
        draft.runtime_state.set_tools([added])
        draft.runtime_state.set_system_prompt("Edited")
        del draft.conversation.messages[1]
    await settle(session.send("More"))
    assert [output.value for output in await replayed(server, agent, session)] == ["Second", "Third"]
    assert seen[4:] == seen[:4]


async def test_a_long_session_with_cuts_and_compactions_replays(serve, runtime, replayed):
    def dump(n: int) -> str:
        effects.append(n)
        return f"{n} lorem ipsum " * 2_000

    script = iter([*(call("dump", n=n) for n in range(12)), call("read_result", id="5"), "Done"])
    server = serve(lambda body: next(script) if body.get("tools") else "A summary")
    agent = Agent(server.model(context_window=4_000), tools=[dump])
    session = await runtime.session(agent)
    await settle(session.send("Go"))
    assert "compacted" in [event.event_type async for event in session.events()]
    assert (await replayed(server, agent, session))[0].value == "Done"


async def test_a_toolset_is_not_listed_and_after_tool_is_not_applied_twice(serve, runtime, replayed):
    class Remote:
        async def list_tools(self):
            effects.append("listed")
            return [refund]

    calls = [call("refund", order="A", amount=amount) for amount in (1, 50, "wrong")]
    server = serve(calls, "Done")
    agent = Agent(server.model(), tools=[Remote()], hooks=Hooks(after_tool=lambda *_: effects.append("hook") or "Seen"))
    session = await runtime.session(agent, approve=lambda _: True)
    await settle(session.send("Go"))
    [output] = await replayed(server, agent, session)
    assert [use.output for use in output.tools_used].count("Seen") == 2


async def test_a_sub_agent_is_a_recorded_tool_and_can_be_replayed_itself(serve, runtime, replayed):
    server = serve(call("clerk", task="Refund"), call("refund", order="A", amount=50), "Paid", "Done")
    clerk = Agent(server.model(), name="clerk", tools=[refund])
    agent = Agent(server.model(), tools=[clerk.as_tool()])
    session = await runtime.session(agent, approve=lambda _: True)
    recorded = await settle(session.send("Go"))
    assert gist((await replayed(server, agent, session))[0]) == gist(recorded)
    [child] = await runtime.sessions(parent=session.id)
    assert (await replayed(server, clerk, await runtime.open(child.id)))[0].value == "Paid"


async def test_deps_and_values_reach_the_instructions(serve, runtime, replayed):
    def context():
        ctx = AgentContext("job")
        ctx.set("tier", 2)
        return ctx

    server = serve("Done")
    agent = Agent(server.model(), instructions=lambda ctx: f"{ctx.deps} {ctx.get('tier')}")
    session = await runtime.session(agent, deps="shop", context=context())
    await settle(session.send("Go"))
    assert len(await replayed(server, agent, session, deps="shop", context=context())) == 1


async def test_what_cannot_be_replayed_is_refused(serve, runtime):
    agent = Agent(serve().model())
    empty = await runtime.session(agent)
    for recording, options, error, message in (
        (empty, {}, ConfigError, "holds no run"),
        (empty, {"ignore": ["approval"]}, ConfigError, "ignore takes"),
        ({}, {}, ConfigError, "a session, its export or a path"),
        ((await empty.export())[:-15], {}, DecodeError, "export"),
        ("absent.jsonl", {}, FileNotFoundError, r"absent\.jsonl"),
    ):
        with pytest.raises(error, match=message):
            await replay(agent, recording, **options)


async def test_an_approval_that_was_asked_again_is_replayed():
    first = Agent(ScriptedModel(scripted_call("refund", order="A17", amount=40)), name="first", tools=[refund])
    second = first.replace(ScriptedModel("Refunded."), name="second")
    async with Runtime() as runtime:
        await (await runtime.session(first, "s")).run("Refund A17.")
        session = await runtime.session(second, "s")
        await (await session.resume()).output()
        await session.approve(session.pending[0].id)
        await (await session.resume()).output()
        assert [output.value for output in await replay(second, session)] == ["Refunded."]


@pytest.mark.parametrize("approval", [False, True])
async def test_a_toolsets_tool_is_replayed_without_its_defaults_and_validators(approval):
    def pay(amount: float, currency: str = "EUR") -> str:
        return "Paid."

    model = ScriptedModel(scripted_call("search_tools", query="pay"), scripted_call("pay", amount="5"), "Done.")
    hooks = Hooks(before_tool=lambda ctx, call: None if call.name != "pay" or call.arguments["currency"] else Deny(""))
    agent = Agent(model, tools=[ToolSearch([tool(pay, approval=approval)])], hooks=hooks)
    async with Runtime() as runtime:
        session = await runtime.session(agent, approve=lambda call: True)
        await session.run("Pay.")
        assert [output.value for output in await replay(agent, session)] == ["Done."]
