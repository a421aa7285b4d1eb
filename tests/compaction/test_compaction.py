import asyncio
import json
import threading

import msgspec
import pytest

from perdure import Agent, AgentInput, Compaction, Hooks, Limits, Message, RunError, Runtime, SessionError, tool
from perdure.journal.apply import fold
from tests.api.common import add, results, said, until
from tests.support.chat_server import Failure, Reply, call

WORDS = "the quick brown fox jumps over the lazy dog "


def page(n: int) -> str:
    return f"page {n}: " + WORDS * 30


def is_summary(body):
    return "tools" not in body


def reading(turns, summary=lambda body: "They were reading.", talk=""):
    """Asks for pages. With `talk` the replies are long too, so that shortening results is not enough."""
    asked = []

    def script(body):
        if is_summary(body):
            return summary(body)
        asked.append(1)
        return [talk, call("page", n=len(asked))] if len(asked) <= turns else "done"

    return script


async def run_in(server, prompt="Read.", window=4_000, **settings):
    settings = {"tools": [page], "limits": Limits(max_turns=None)} | settings
    session = await Runtime().session(Agent(server.model(context_window=window), **settings))
    return session, await session.send(prompt)


async def stored(session, event_type):
    return [event.data async for event in session.events() if event.event_type == event_type]


async def test_old_results_are_shortened_first_and_stay_readable(serve):
    server = serve(reading(9), window=4_000)
    session, run = await run_in(server)
    events = [event.event_type async for event in run]
    assert [one.strategy for one in await stored(session, "compacted")] == ["shorten"]
    assert events.index("compaction_started") < events.index("compacted")
    assert not any(map(is_summary, server.requests))
    assert "read_result(" in results(server.requests[-1])[0]
    assert results(server.requests[-1])[-1] == page(9)
    assert [used.output for used in (await run.output()).tools_used] == [page(n) for n in range(1, 10)]


async def test_the_task_and_its_steering_outlast_summaries_by_a_cheaper_model(serve):
    server, cheap = serve(reading(40, talk=WORDS * 20), window=4_000), serve(lambda _: Reply("GIST", usage=(1_000, 1)))
    session, run = await run_in(server, instructions="Be good.", compaction=Compaction(model=cheap.model()))
    await session.steer("Mind the gaps.")
    output = await run.output()
    last = said(server.requests[-1])
    assert last[:3] == [("system", "Be good."), ("user", "Read."), ("user", "Mind the gaps.")]
    assert last[3][1].endswith("GIST")
    assert last[-1] == ("tool", page(40))
    assert not any(map(is_summary, server.requests))
    own = sum(map(server.count, server.requests))
    assert output.token_usage.prompt_tokens == session.conversation.input_tokens == own + 1_000 * len(cheap.requests)


async def test_compacting_on_demand_keeps_a_call_that_awaits_approval(serve):
    def script(body):
        if is_summary(body):
            return "GIST"
        return {"pay": call("add", a=1, b=2)}.get(body["messages"][-1]["content"], "ok")

    server = serve(script)
    session, run = await run_in(server, WORDS * 20, tools=[tool(add, approval=True)])
    for prompt in (WORDS * 20, WORDS * 20, "pay"):
        run = await session.send(prompt)
    await run.output()
    before = session.projection.tokens
    await session.compact()
    assert session.projection.tokens < before
    await session.approve(session.pending[0].id)
    assert (await (await session.resume()).output()).value == "ok"
    assert results(server.requests[-1]) == ["3"]
    assert "GIST" in json.dumps(server.requests[-1])


async def test_compacting_an_empty_session_does_nothing(serve):
    session = await Runtime().session(Agent(serve().model()))
    await session.compact()
    assert [event async for event in session.events()] == []


@pytest.mark.parametrize("given", ["MINE", [Message.user("MINE"), Message.tool_result("stray", "x")]])
async def test_the_hook_replaces_the_strategy(serve, given):
    server = serve(reading(30), window=4_000)
    session, run = await run_in(server, hooks=Hooks(compact=lambda ctx, messages: given))
    await run.output()
    assert {one.strategy for one in await stored(session, "compacted")} == {"hook"}
    assert json.dumps(server.requests[-1]).count("MINE") == 1


async def test_instructions_over_the_threshold_still_run_if_they_fit(serve):
    server = serve(reading(6), window=8_000)
    _, run = await run_in(server, window=8_000, instructions=WORDS * 600)
    assert (await run.output()).value == "done"
    assert len(server.requests) < 20


@pytest.mark.parametrize("large", ["instructions", "prompt"])
async def test_what_can_never_fit_is_a_clear_error(serve, large):
    server = serve(reading(0), window=4_000)
    _, run = await run_in(server, **{large: WORDS * 500})
    with pytest.raises(RunError, match="larger window"):
        await run.output()
    assert len(server.requests) <= 2


async def test_a_prompt_that_never_fitted_does_not_break_the_session(serve):
    server = serve(reading(0), window=4_000)
    session, run = await run_in(server, WORDS * 2_000)
    with pytest.raises(RunError):
        await run.output()
    assert (await (await session.send("Hello")).output()).value == "done"


async def test_a_summary_that_runs_on_is_cut(serve):
    server = serve(reading(30, lambda _: WORDS * 2_000, WORDS * 20), window=4_000)
    _, run = await run_in(server)
    assert ((await run.output()).value, server.overflows) == ("done", 0)


@pytest.mark.parametrize("failure", [Failure(500), Failure(400, "prompt is too long"), ""])
async def test_a_summariser_that_fails_loses_nothing(serve, failure):
    answers = [failure]
    server = serve(reading(20, lambda _: answers[-1], WORDS * 20), window=4_000)
    session, run = await run_in(server)
    with pytest.raises(RunError, match="could not be summarised"):
        await run.output()
    assert sum(map(is_summary, server.requests)) <= 5
    assert session.conversation.messages[1].tool_calls[0].arguments == '{"n": 1}'
    answers.append("GIST")
    assert (await (await session.resume()).output()).value == "done"


async def test_a_summariser_with_a_smaller_window_works_in_pieces(serve):
    small = serve(lambda _: "GIST", window=1_000)
    _, run = await run_in(serve(reading(20, talk=WORDS * 20), window=4_000), compaction=Compaction(model=small.model()))
    assert (await run.output()).value == "done"
    assert any("Summary so far:\nGIST" in body["messages"][-1]["content"] for body in small.requests)


async def test_a_server_that_refuses_everything_as_too_long_ends_in_an_error(serve):
    script = reading(8)
    server = serve(lambda body: script(body) if len(server.requests) < 8 else Failure(413, "too large"))
    _, run = await run_in(server, window=100_000)
    with pytest.raises(RunError):
        await run.output()
    assert len(server.requests) < 30


async def test_many_parallel_results_are_squeezed_to_fit(serve):
    server = serve([call("page", n=n) for n in range(15)], "done", window=4_000)
    _, run = await run_in(server)
    assert ((await run.output()).value, server.overflows) == ("done", 0)
    assert len(results(server.requests[-1])) == 15


async def test_with_no_usage_the_estimate_still_compacts(serve):
    script = reading(40)

    def silent(body):
        reply = script(body)
        return Reply(reply, usage=(0, 0)) if isinstance(reply, str) else Reply(calls=reply[1:], usage=(0, 0))

    server = serve(silent, window=6_000)
    session, run = await run_in(server)
    assert ((await run.output()).value, server.overflows, session.projection.source) == ("done", 0, "heuristic")


async def test_media_are_not_counted_by_their_bytes(serve):
    image = AgentInput.binary(b"\x89PNG\r\n\x1a\n" + bytes(2_000_000))
    session, run = await run_in(serve("a", "b", count=lambda _: 900), image)
    await (await session.send("more")).output()
    assert (await run.output()).value == "a"
    assert await stored(session, "compacted") == []
    assert session.projection.tokens < 1_500


async def test_tiny_turns_and_a_long_prompt_do_not_inflate_the_next_large_result(serve):
    server = serve(*[call("add", a=1, b=1)] * 20, call("long"), "done")
    long = tool(lambda: WORDS * 400, name="long")
    session, run = await run_in(server, window=100_000, instructions=WORDS * 300, tools=[add, long])
    await run.output()
    last = (await stored(session, "model_replied"))[-1]
    assert last.projected_tokens == pytest.approx(last.usage.input_tokens, rel=0.1)


async def test_opening_from_a_snapshot_equals_the_full_fold(serve, tmp_path, monkeypatch):
    url, server = f"sqlite:///{tmp_path}/a.db", serve(reading(400, talk=WORDS * 5))
    agent = Agent(server.model(context_window=4_000), tools=[page], limits=Limits(max_turns=None))
    async with Runtime(url) as runtime:
        await agent.run("Read.", runtime=runtime, session="s")
    async with Runtime(url) as runtime:
        read, real_read = [], runtime.internal.store.read
        monkeypatch.setattr(runtime.internal.store, "read", lambda id, seqs: read.extend(seqs) or real_read(id, seqs))
        session = await runtime.session(agent, "s")
        opened, cost = session.internal.owner.log.state, len(read)
        folded = fold([event.data async for event in session.events()])
    assert cost < 300 < 1_200 < folded.head
    assert msgspec.structs.replace(opened, window=None) == msgspec.structs.replace(folded, window=None)
    assert (opened.window.slots, opened.window.calibration) == (folded.window.slots, folded.window.calibration)
    assert opened.window.project(0) == folded.window.project(0)


def dear_count(body):
    """Counts each character outside ASCII as three tokens, about twice the estimate."""
    text = json.dumps(body, ensure_ascii=False)
    return len(text) // 4 + 3 * sum(not one.isascii() for one in text)


@pytest.mark.parametrize("prompt", [WORDS * 450, "语" * 1_500], ids=["too long", "underestimated"])
async def test_one_refused_prompt_does_not_shrink_the_window_for_good(serve, prompt):
    server = serve(reading(0), count=dear_count, window=4_000)
    session, run = await run_in(server, prompt)
    with pytest.raises(RunError, match="about 4000 tokens"):
        await run.output()
    assert (await (await session.send("Hello")).output()).value == "done"
    assert session.projection.context_window == 4_000


async def test_a_window_is_not_guessed_lower_than_a_request_that_fitted(serve):
    server = serve(lambda _: "ok", count=dear_count, window=4_000)
    session, run = await run_in(server, WORDS * 300, window=100_000)
    await run.output()
    fitted = session.conversation.last_input_tokens
    async with session.edit():
        session.runtime_state.replace_messages([])
    await (await session.send("Hello")).output()
    with pytest.raises(RunError):
        await (await session.send("语" * 1_500)).output()
    assert fitted <= session.projection.context_window <= 4_000


async def test_many_underestimated_results_are_squeezed_further(serve):
    dense = tool(lambda: "语" * 2_000, name="dense")
    server = serve([call("dense")] * 20, "done", count=dear_count, window=8_000)
    session, run = await run_in(server, window=8_000, tools=[dense])
    assert (await run.output()).value == "done"
    assert (len(results(server.requests[-1])), session.projection.context_window) == (20, 8_000)


async def test_a_first_turn_that_can_never_fit_is_summarised(serve):
    script = reading(1, talk=WORDS * 500)
    server = serve(lambda body: "GIST" if is_summary(body) else script(body), window=4_000)
    _, run = await run_in(server)
    assert (await run.output()).value == "done"
    assert "GIST" in json.dumps(server.requests[-1])


async def test_a_summary_is_no_longer_than_its_writer_can_take_in(serve):
    small = serve(lambda _: WORDS * 200, window=1_000)
    compaction = Compaction(model=small.model(context_window=1_000))
    _, run = await run_in(serve(reading(12, talk=WORDS * 100)), window=12_000, compaction=compaction)
    assert ((await run.output()).value, small.overflows) == ("done", 0)
    assert len(small.requests) > 1


async def test_an_interrupt_stops_a_compaction_on_demand(serve):
    server = serve(reading(0, lambda _: Reply("GIST", hold=threading.Event())))
    session, run = await run_in(server, WORDS * 20)
    for _ in range(3):
        run = await session.send(WORDS * 20)
    await run.output()
    compacting = asyncio.create_task(session.compact())
    await until(lambda: is_summary(server.requests[-1]))
    await session.interrupt()
    with pytest.raises(SessionError, match="interrupted"):
        await compacting
    assert len(session.conversation.messages) == 8
    assert (await (await session.send("Hello")).output()).value == "done"
