"""A history stays valid and append-only, whichever providers made it."""

import json
from itertools import pairwise, permutations

import pytest
from msgspec.structs import replace

from perdure import Agent, AgentContext, AgentInput, Hooks, Message, RunError, Runtime, tool
from perdure.models import Fallback, ModelRequest, ToolSpec
from perdure.outputs import MediaOutputModel
from tests.models.common import PNG, SUMS, add, calls_run, reply_of
from tests.support.strict import HISTORY, PROTOCOLS, Say, error
from tests.support.strict_rules import RULES, UNSIGNED, without_cache_marks
from tests.support.strict_types import Refused, check_types

PAIRS = list(permutations(PROTOCOLS, 2))
THINK_AND_ADD = Say("Adding.", SUMS.calls, "I should add.")
ROUGH_CALLS = Say(calls=[("screenshot", {}), ("nothing", {}), ("no.such tool", {}), ("add", {"a": "x"})], thought="Go.")


def screenshot() -> MediaOutputModel:
    return MediaOutputModel.from_bytes(PNG)


def nothing() -> str:
    return ""


@tool(approval=True)
def wait_here() -> str:
    return "approved"


def agent_on(model, **settings):
    tools = [add, screenshot, nothing, wait_here]
    return Agent(model, **{"instructions": "Be brief.", "tools": tools, "thinking_level": "low"} | settings)


async def ask(session, prompt):
    return await (await session.send(prompt)).output()


@pytest.mark.parametrize("first, second", PAIRS)
async def test_a_session_moves_between_providers_in_mid_tool_loop_and_back(server, first, second):
    server.script(THINK_AND_ADD, ROUGH_CALLS, Say("Four.", thought="So."), Say(calls=[("wait_here", {})], thought="?"))
    server.script(THINK_AND_ADD, Say("From the second.", thought="Mine."), THINK_AND_ADD, Say("From the first."))
    async with Runtime() as runtime:
        session = await runtime.session(agent_on(server.model(first)))
        await ask(session, AgentInput.binary(PNG))
        assert (await ask(session, "Again.")).status == "paused"
        async with session.edit() as draft:
            draft.model = server.model(second)
        await session.approve(session.pending[0].id)
        assert (await (await session.resume()).output()).to_text() == "From the second."
        async with session.edit() as draft:
            draft.model = server.model(first)
        assert (await ask(session, "And back.")).to_text() == "From the first."
    assert [exchange.protocol for exchange in server.exchanges] == [first] * 4 + [second] * 2 + [first] * 2
    assert all(said in json.dumps(server.exchanges[4].history) for said in ("Adding.", "Four.", "approved"))


@pytest.mark.parametrize("first, second", PAIRS)
async def test_a_fallback_takes_over_for_one_turn_of_a_tool_loop(server, first, second):
    server.script(THINK_AND_ADD, error(503, "Down"), THINK_AND_ADD, THINK_AND_ADD)
    output = await agent_on(Fallback(server.model(first), server.model(second))).run("Add.")
    assert len(calls_run(output)) == 6
    assert [exchange.protocol for exchange in server.exchanges] == [first, first, second, first, first]


async def test_each_request_is_a_prefix_of_the_next_even_after_a_restart(server, protocol, tmp_path):
    server.script(THINK_AND_ADD, ROUGH_CALLS, SUMS, Say("Four.", thought="So."), THINK_AND_ADD, Say("Again."))
    server.script(THINK_AND_ADD)
    for prompt in (AgentInput.binary(PNG), "Again.", "Once more."):
        async with Runtime(f"sqlite:///{tmp_path}/agents.db") as runtime:
            session = await runtime.session(agent_on(server.model(protocol)), "s")
            await session.steer("Mind the signs.")
            await ask(session, prompt)
    assert len(server.exchanges) == 8
    field = HISTORY[protocol]
    for before, after in pairwise(without_cache_marks(exchange.body) for exchange in server.exchanges):
        old, new = before[field], after[field]
        assert len(new) > len(old)
        assert json.dumps(before) == json.dumps(after | {field: new[: len(old)]})  # the order of keys counts too


def thoughts_in(exchange):
    blocks = [block for message in exchange.history for block in message["content"]]
    return [block.get("thinking", "redacted") for block in blocks if "thinking" in block["type"]]


@pytest.mark.parametrize("change", ["prompt", "tools", "trim"])
async def test_signed_thinking_goes_back_in_order_until_what_it_follows_changes(server, change):
    server.script(THINK_AND_ADD, Say("Four.", thought="So."), Say("Yes."), Say("New.", thought="Anew."))
    async with Runtime() as runtime:
        session = await runtime.session(agent_on(server.model("anthropic")))
        await ask(session, "Add.")
        await ask(session, "Sure?")
        assert thoughts_in(server.last) == ["I should add.", "redacted", "So.", "redacted"]
        async with session.edit():
            state = session.runtime_state
            if change == "prompt":
                state.set_system_prompt("Be long.")
            elif change == "tools":
                state.set_tools([tool(add)])
            else:
                state.replace_messages(list(state.messages)[1:])
        await ask(session, "Now?")
        assert thoughts_in(server.last) == []
        await ask(session, "And now?")
        assert thoughts_in(server.last) == ["Anew.", "redacted"]


async def test_anthropic_cache_marks_follow_the_end_of_the_history(server):
    def marked(exchange):
        return [n for n, message in enumerate(exchange.history) if "cache_control" in message["content"][-1]]

    server.script(SUMS, SUMS, SUMS)
    await agent_on(server.model("anthropic"), thinking_level=None).run("Add.")
    assert [marked(exchange) for exchange in server.exchanges] == [[0], [0, 2], [2, 4], [4, 6]]
    assert "cache_control" in server.last.body["system"][-1]
    await agent_on(server.model("anthropic", cache=False)).run("Add.")
    assert "cache_control" not in json.dumps(server.last.body)


async def test_gemini_signatures_stay_on_their_parts(server):
    server.script(error(503, "Down"), SUMS, SUMS)
    await agent_on(Fallback(server.model("gemini"), server.model("chat"))).run("Add.")
    foreign, own = ([part.get("thoughtSignature") for part in one["parts"]] for one in server.last.history[1::2])
    assert foreign == [UNSIGNED, None]
    assert own[0] not in (None, UNSIGNED) and own[1:] == [None]


async def test_a_reasoning_item_is_kept_or_dropped_with_the_item_after_it(server):
    server.script(THINK_AND_ADD, Say(thought="And nothing came of it.", ending="length"))
    async with Runtime() as runtime:
        session = await runtime.session(agent_on(server.model("responses")))
        await ask(session, "Add.")
        await ask(session, "Well?")
    assert [item["id"] for item in server.last.history if item.get("type") == "reasoning"] == ["rs_thought0"]


async def test_a_tool_name_that_providers_refuse_is_mapped_both_ways(server, protocol):
    async def call_it(exchange):
        [name] = [word for word in json.dumps(exchange.body["tools"]).split('"') if word.startswith("_1_maths")]
        return Say(calls=[(name, {"a": 1, "b": 2})])

    server.script(call_it)
    output = await Agent(server.model(protocol), tools=[tool(name="1.maths/add" + "!" * 70)(add)]).run("Add.")
    assert calls_run(output) == [(1, 2)]


async def test_a_hook_that_rewrites_the_history_is_obeyed(server, protocol):
    def remind(ctx: AgentContext, request):
        return replace(request, messages=[*request.messages, Message.user("Reminder.")])

    server.script(THINK_AND_ADD, THINK_AND_ADD)
    await agent_on(server.model(protocol), hooks=Hooks(before_model=remind)).run("Add.")
    assert [json.dumps(exchange.history).count("Reminder.") for exchange in server.exchanges] == [1, 1, 1]


@pytest.mark.parametrize(
    "protocol, complaint, gone",
    [
        ("anthropic", "messages.1.content.0: Invalid `signature` in `thinking` block", '"signature"'),
        ("responses", "The encrypted content for item rs_1 could not be verified.", '"encrypted_content"'),
        ("chat", "property 'reasoning_content' is unsupported", '"reasoning_content"'),
        ("chat", "Unrecognized request argument supplied: stream_options", '"stream_options"'),
        ("gemini", "Unable to process input image.", '"inlineData"'),
    ],
)
async def test_what_a_provider_will_not_take_back_is_left_out(server, protocol, complaint, gone):
    server.script(ROUGH_CALLS, error(400, complaint), SUMS)
    assert (await agent_on(server.model(protocol)).run("Go.")).to_text() == "Done."
    assert [gone in json.dumps(exchange.body) for exchange in server.exchanges[1:]] == [True, False, False]


async def test_nothing_stays_left_out_if_that_did_not_help(server):
    complaint = "The model is not allowed image input today"
    server.script(ROUGH_CALLS, error(400, complaint), error(400, complaint))
    async with Runtime() as runtime:
        session = await runtime.session(agent_on(server.model("gemini")))
        with pytest.raises(RunError, match=complaint):
            await ask(session, "Go.")
        await (await session.resume()).output()
    assert server.last.body == server.exchanges[1].body


async def test_a_lone_surrogate_anywhere_in_a_request(server, protocol):
    request = ModelRequest([Message.user("Hi \udc80.")], "Be \udc80.", [ToolSpec("add", "Adds \udc80.", {})])
    await reply_of(server.model(protocol), request)
    assert json.dumps(server.last.body).count("\\ufffd") == 3


async def test_the_fakes_are_strict(server, protocol):
    server.script(THINK_AND_ADD)
    await agent_on(server.model(protocol)).run("Add.")
    body, history = server.last.body, server.last.history
    for index in range(2 if protocol == "chat" else 1, len(history)):
        with pytest.raises(Refused):
            RULES[protocol](body | {HISTORY[protocol]: history[:index] + history[index + 1 :]})
    for wrong in ({"surplus": 1}, {HISTORY[protocol]: [history[0] | {"role": 5}]}):
        with pytest.raises(Refused):
            check_types(protocol, body | wrong)
