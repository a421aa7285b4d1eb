"""Replies that are no answer, answers in untidy wrapping, and a model that goes round in circles."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from perdure import Agent, ConfigError, Hooks, Limits, Message, RunError, Runtime, StopReason, tool
from perdure.models import ModelReply
from perdure.testing import ScriptedModel, call, replay
from perdure.types.messages import ReasoningPart


class City(BaseModel):
    name: str
    tags: list[str] = []


class Wish(BaseModel):
    note: str = ""


OSLO = '{"name": "Oslo"}'
CUT_IN_THOUGHT = ModelReply(Message("assistant", (ReasoningPart("Let me"),)), StopReason.LENGTH)


def status(job: str = "a") -> dict[str, str]:
    return {"state": "pending"}


@pytest.mark.parametrize(
    "text",
    [
        f"Here you go: {OSLO}",
        f"{OSLO}\n\nI hope that helps {{you}} [1].",
        f"Sure!\n```JSON\n{OSLO}\n```\nAnything else?",
        f"```json {OSLO}```",
        f"~~~javascript\r\n{OSLO}\r\n",
        f"`{OSLO}`",
        f"<answer>{OSLO}</answer>",
        f"\ufeff{OSLO}",
        f"{OSLO}\n{OSLO}",
        f'For {{"query": "capital"}} it is {OSLO}',
        json.dumps(OSLO),
        f"[{OSLO}]",
        f'{{"City": {OSLO}}}',
        f'```\n{{"final_answer": {{"value": {OSLO}}}}}\n```',
        f'<tool_call>{{"name": "final_answer", "arguments": {OSLO}}}</tool_call>',
        '{"name": "Oslo", "tags": "[]"}',
        '{"name": "Oslo", "tags": null}',
    ],
)
async def test_an_untidy_answer_is_read(text):
    assert (await Agent(ScriptedModel(text), tools=[status], output=City).run("Where?")).value == City(name="Oslo")


@pytest.mark.parametrize(
    "kind, reply, value",
    [
        (list[int], "The numbers are:\n[1, 2]\nDone.", [1, 2]),
        (list[int], '{"numbers": [1, 2]}', [1, 2]),
        (list[int], call("final_answer", value="[1, 2]"), [1, 2]),
        (list[str], '["```", "{}"]', ["```", "{}"]),
        (list[City], f"Two: [{OSLO}, {OSLO}]", [City(name="Oslo")] * 2),
        (int, "```json\n4\n```", 4),
        (int, 'It is {"value": 4}.', 4),
        (int, "<answer>4</answer>", 4),
        (Literal["spam", "ham"], "**spam**", "spam"),
        (Literal["spam", "ham"], "'Spam'.", "spam"),
        (Literal["a", "A"], "A", "A"),
        (bool, "False", False),
        (list[City], f"They are [{OSLO}], I think.", [City(name="Oslo")]),
        (dict[str, list[int]], '{"result": [1]}', {"result": [1]}),
        (Wish, '{"result": {"note": "Tea"}}', Wish(note="Tea")),
        (City, call("final_answer", value={"name": "Oslo"}), City(name="Oslo")),
        (City, '{"name": "```json\\n{\\"name\\": \\"x\\"}\\n```"}', City(name='```json\n{"name": "x"}\n```')),
    ],
)
async def test_untidy_answers_of_other_types(kind, reply, value):
    assert (await Agent(ScriptedModel(reply), output=kind).run("Go.")).value == value


@pytest.mark.parametrize(
    "kind, text",
    [
        (City, f'Either {OSLO} or {{"name": "Rome"}}.'),
        (City, f'```json\n{OSLO}\n```\nOr rather:\n```json\n{{"name": 5}}\n```'),
        (City, f'[{OSLO}, {{"name": "Rome"}}]'),
        (City, f'{{"name": "Norway", "capital": {OSLO}, "tags": ["cut'),
        (City, f'{{"error": {OSLO}}}'),
        (Wish, 'I cannot, since the service said {"code": 500}.'),
        (list[int], "There are none, as [1] shows."),
        (int, "Between 3 and 4."),
        (Literal["spam", "ham"], "not spam"),
        (Literal["ab", "AB"], "Ab"),
        (City, f'It is one of [{OSLO}, {{"name": "Rome"}}].'),
        pytest.param(City, '{"a":' * 100_000, id="deep"),
        pytest.param(City, "<a>``` {:[" * 100_000, id="long"),
    ],
)
async def test_an_answer_without_one_meaning_is_asked_for_again(kind, text):
    with pytest.raises(RunError, match="max_output_attempts"):
        await Agent(ScriptedModel(text), output=kind, limits=Limits(max_output_attempts=1)).run("Go.")


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "status", "arguments": {}}</tool_call>',
        '\n<tool_call>\n{"name": "status"}\n</tool_call>\n<tool_call>\n{"name": "other"}',
        "<tool_call>\n<function=status>\n</function>\n</tool_call>",
        '[TOOL_CALLS][{"name": "status", "arguments": {}}]',
        "[TOOL_CALLS]status[ARGS]{}",
        '<|python_tag|>{"name": "status", "parameters": {}}',
        "<function=status>{}</function>",
        '[status(job="a")]',
        '```tool_code\nprint(default_api.status(job="a"))\n```',
        'functools[{"name": "status", "arguments": {}}]',
        '{"name": "status", "parameters": {}}; {"name": "status", "parameters": {"job": "b"}}',
        '{"tool_calls": [{"type": "function", "function": {"name": "status", "arguments": "{}"}}]}',
        "<｜tool▁calls▁begin｜>status<｜tool▁calls▁end｜>",
        '```json\n{"name": "status", "arguments": {}}\n```',
    ],
)
async def test_a_call_written_as_text_is_an_error_and_the_run_can_be_resumed(text):
    async with Runtime() as runtime:
        session = await runtime.session(Agent(ScriptedModel(text, call("status"), "Pending."), tools=[status]))
        with pytest.raises(RunError, match="no tool parser") as caught:
            await (await session.send("Go.")).output()
        assert not caught.value.output.tools_used
        assert (await (await session.resume()).output()).value == "Pending."


@pytest.mark.parametrize(
    "text, tools",
    [
        ('Write <tool_call>{"name": "status"}</tool_call>', [status]),
        ("<tool_call> is the tag that comes before </tool_call>", [status]),
        ('{"name": "Oslo", "parameters": {}}', [status]),
        ('<tool_call>{"name": "status"}</tool_call>', []),
    ],
)
async def test_an_answer_that_only_looks_like_a_call(text, tools):
    assert (await Agent(ScriptedModel(text), tools=tools).run("Go.")).value == text


async def test_each_empty_reply_after_a_result_is_asked_for_again():
    steps = [step for job in "abcd" for step in (call("status", job=job), "", " \n")]
    agent = Agent(ScriptedModel(*steps, "Pending."), tools=[status])
    async with Runtime() as runtime:
        session = await runtime.session(agent)
        assert (await (await session.send("Go.")).output()).value == "Pending."
        await replay(agent, session)


@pytest.mark.parametrize("replies", [[""], [call("status"), "", "", ""]])
async def test_a_model_with_nothing_to_say_finishes(replies):
    model = ScriptedModel(*replies)
    assert (await Agent(model, tools=[status]).run("Go.")).value == "" and not model.remaining


@pytest.mark.parametrize("output", [{}, {"output": int}])
async def test_a_reply_cut_off_in_thought_never_finishes_a_run(output):
    async with Runtime() as runtime:
        session = await runtime.session(Agent(model := ScriptedModel(*[CUT_IN_THOUGHT] * 4, "4"), **output))
        with pytest.raises(RunError, match="max_output_tokens"):
            await (await session.send("Go.")).output()
        assert len(model.requests) == 3
        assert str((await (await session.resume()).output()).value) == "4"


def told(model):
    """Which results, counted from 1, come with a word about repeating."""
    results = [result for message in model.requests[-1].messages for result in message.tool_results]
    return [number for number, result in enumerate(results, 1) if "same result" in result.content]


@pytest.mark.parametrize(
    "turns, expected",
    [("a a a a", [3, 4]), ("a b a b a b a", [6, 7]), ("a b a c a d a", []), ("aaaa b", []), ("ab ac ad", [5])],
)
async def test_the_model_is_told_when_it_repeats_itself(turns, expected):
    model = ScriptedModel(*([call("status", job=job) for job in turn] for turn in turns.split()), "Done.")
    output = await Agent(model, tools=[status]).run("Go.")
    assert told(model) == expected
    assert all(use.output == {"state": "pending"} for use in output.tools_used)


async def test_a_result_that_changes_or_a_new_prompt_is_no_repeat():
    ticks = iter([1, 2, 3, 3, 3, 3])

    def clock() -> int:
        return next(ticks)

    model = ScriptedModel(*[call("clock")] * 4, "Done.", *[call("clock")] * 2, "Done.")
    async with Runtime() as runtime:
        session = await runtime.session(Agent(model, tools=[clock], limits=Limits(max_identical_calls=3)))
        for _ in range(2):
            await (await session.send("Go.")).output()
    assert told(model) == []


async def test_the_limit_holds_across_pauses_and_a_resumed_run_counts_afresh():
    effects = []

    def ring(bell: str = "front") -> None:
        effects.append(bell)

    model = ScriptedModel(*[call("ring"), call("ring", bell="front")] * 2, "Done.")
    agent = Agent(model, tools=[tool(ring, approval=True)], limits=Limits(max_identical_calls=3))
    async with Runtime() as runtime:
        session = await runtime.session(agent)
        await (await session.send("Go.")).output()
        with pytest.raises(RunError, match=r"max_identical_calls.*ring"):
            while True:
                await session.approve(session.pending[0].id)
                await (await session.resume()).output()
        assert len(effects) == 3
        await (await session.resume()).output()
        await session.approve(session.pending[0].id)
        assert (await (await session.resume()).output()).value == "Done."
    with pytest.raises(ConfigError, match="max_identical_calls"):
        Limits(max_identical_calls=1)


@pytest.mark.parametrize("choice", ["none", "other"])
async def test_a_call_that_tool_choice_rules_out_does_not_run(choice):
    hooks = Hooks(before_model=lambda ctx, request: request.replace(tool_choice=choice))
    agent = Agent(ScriptedModel(call("status"), "Done."), tools=[status, tool(status, name="other")], hooks=hooks)
    assert not [use for use in (await agent.run("Go.")).tools_used if use.success]
