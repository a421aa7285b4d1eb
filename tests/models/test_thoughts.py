"""Reasoning that arrives in the text, between tags."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import Agent, Message
from perdure.models import ModelRequest, ReasoningDelta, TextDelta
from perdure.models.thoughts import ThoughtSplitter
from perdure.types.messages import ReasoningPart
from tests.models.common import SUMS, add, reply_of
from tests.support.strict import Say

REPLIES = {  # the reasoning, and the answer
    "<think>Two and two.</think>4": ("Two and two.", "4"),
    "\n<think>\nIs 1 < 2? </thin\n</think>\n\nYes. </think>": ("\nIs 1 < 2? </thin\n", "Yes. </think>"),
    "<think>\n\n</think>\n\n4": ("\n\n", "4"),
    "<think>One.</think>\n<think>Two.</think> 4": ("One.Two.", "4"),
    "[THINK]Hm.[/THINK][4]": ("Hm.", "[4]"),
    "<reasoning>Hm.</reasoning><b>4</b>": ("Hm.", "<b>4</b>"),
    "<think>Never closed </": ("Never closed </", ""),
    "Use <think>these</think> tags.": ("", "Use <think>these</think> tags."),
    "  <thinker>": ("", "  <thinker>"),
    "<thi": ("", "<thi"),
    "End it with </think>\nand go on.": ("", "End it with </think>\nand go on."),
    "```\n</think>\n```": ("", "```\n</think>\n```"),
}


def joined(items, kind):
    return "".join(item.text for item in items if type(item) is kind)


@pytest.mark.parametrize("text", REPLIES)
async def test_what_is_streamed_and_what_is_kept(server, protocol, text):
    server.script(Say(text))
    *deltas, reply = [event async for event in server.model(protocol).stream(ModelRequest([Message.user("Hi")]))]
    thought, answer = REPLIES[text]
    assert (joined(deltas, ReasoningDelta), joined(deltas, TextDelta)) == (thought, answer)
    assert (joined(reply.message.parts, ReasoningPart).strip(), reply.message.text) == (thought.strip(), answer)


@given(st.sampled_from(list(REPLIES)), st.sets(st.integers(0, 60)))
def test_split_anywhere(text, cuts):
    splitter, ends = ThoughtSplitter(ModelRequest([Message.user("Hi")])), sorted({0, *cuts, 99})
    deltas = [delta for start, end in itertools.pairwise(ends) for delta in splitter.feed(text[start:end])]
    deltas += splitter.finish()
    assert (joined(deltas, ReasoningDelta), joined(deltas, TextDelta)) == REPLIES[text]


async def test_a_block_that_the_template_opened(server):
    server.script(Say("Two and two.\n</think>\n\n4"))
    message = (await reply_of(server.model("chat"))).message
    assert (joined(message.parts, ReasoningPart), message.text) == ("Two and two.\n", "4")


async def test_a_tag_that_the_program_asked_for_stays_in_the_answer(server):
    server.script(Say(text := "<thinking>Hm.</thinking><answer>4</answer>"))
    agent = Agent(server.model("anthropic"), instructions="Work in <thinking> tags, then give an <answer>.")
    assert (await agent.run("2 + 2?")).to_text() == text


async def test_a_typed_run_with_a_tool_loop(server, protocol):
    server.script(Say("<think>I should add.</think>", SUMS.calls), Say('<think>Not {"value": 3}.</think>{"value": 4}'))
    assert (await Agent(server.model(protocol), tools=[add], output=int).run("Add.")).value == 4
    assert ("<think>I should add.</think>" in json.dumps(server.last.history)) == (protocol == "chat")
