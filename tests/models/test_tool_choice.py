"""`ModelRequest.tool_choice`, on each protocol and where a provider refuses or drops it."""

import json

import pytest

from perdure import Agent, ConfigError, Hooks, Message, tool
from perdure.models import ModelRequest, ToolSpec
from tests.models.common import NO_RETRIES, SUMS, add, calls_run, failure_of, reply_of
from tests.support.strict import Say, error

SPELLINGS = {
    "chat": ["none", "required", {"type": "function", "function": {"name": "add"}}],
    "responses": ["none", "required", {"type": "function", "name": "add"}],
    "anthropic": [{"type": "none"}, {"type": "any"}, {"type": "tool", "name": "add"}],
    "gemini": [{"mode": "NONE"}, {"mode": "ANY"}, {"mode": "ANY", "allowedFunctionNames": ["add"]}],
}
ADD = ToolSpec("add", "Add.", {"type": "object", "properties": {}})


def at_first(choice):
    def choose(ctx, request):
        return request.replace(tool_choice=choice) if request.messages[-1].role == "user" else None

    return Hooks(before_model=choose)


def choice_in(exchange):
    return exchange.body.get("tool_choice") or exchange.body.get("toolConfig", {}).get("functionCallingConfig")


async def test_each_choice_in_each_protocols_terms(server, protocol):
    model, request = server.model(protocol), ModelRequest([Message.user("Hi")], tools=[ADD], thinking_level="high")
    for choice in ("none", "required", "add", "auto"):
        await reply_of(model, request.replace(tool_choice=choice))
    await reply_of(model, request.replace(tools=[], tool_choice="none"))
    assert [choice_in(exchange) for exchange in server.exchanges] == [*SPELLINGS[protocol], None, None]


async def test_a_tool_is_chosen_by_its_own_name_for_one_turn(server, protocol):
    server.script(SUMS)
    tools = [add, tool(add, name="maths.add")]
    await Agent(server.model(protocol), tools=tools, hooks=at_first("maths.add"), thinking_level="low").run("Add.")
    assert "maths_add_" in json.dumps(choice_in(server.exchanges[0])) and choice_in(server.last) is None


async def test_a_choice_that_is_refused_is_put_in_words_and_checked(server, protocol):
    refusal = error(400, 'tool_choice: type "tool" and "any" are not supported for this model.')
    server.script(refusal, Say("I would rather not."), SUMS)
    output = await Agent(server.model(protocol), tools=[add], hooks=at_first("add")).run("Add.")
    assert calls_run(output) == [(0, 1), (1, 2)] and output.to_text() == "Done."
    told = ["calling the tool add" in json.dumps(exchange.history) for exchange in server.exchanges]
    assert told == [False, True, True, False]


@pytest.mark.parametrize("choice, reply", [("none", SUMS), ("required", Say("No."))])
async def test_ollama_which_drops_the_choice_is_held_to_it(server, choice, reply):
    server.script(reply)
    model = server.model("chat", preset="ollama")
    failure = await failure_of(model, tools=[add], hooks=at_first(choice), context_config=NO_RETRIES)
    assert f"tool_choice={choice!r}" in str(failure) and not failure.output.tools_used


@pytest.mark.parametrize("tools, choice", [([ADD], "sum"), ([ADD], None), ([], "required")])
def test_a_choice_that_cannot_be_met_is_refused(tools, choice):
    with pytest.raises(ConfigError, match="tool_choice"):
        ModelRequest([Message.user("Hi")], tools=tools).replace(tool_choice=choice)
