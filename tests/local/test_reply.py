import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.models import ReasoningDelta, TextDelta
from perdure.models.local.model import new_calls
from perdure.models.local.reply import ReplyParser
from perdure.types.messages import Message, ToolCallPart

READ = '{"name": "read", "arguments": {"path": "a"}}'
READ_CALL = ("read", '{"path": "a"}')

# What the model writes; then the reasoning, the text and the calls in it.
REPLIES = [
    ("Plain 1 < 2 <tool", "", "Plain 1 < 2 <tool", []),
    (f"<tool_call>[{READ}, {READ}]</tool_call>", "", "", [READ_CALL, READ_CALL]),
    (f"Look.<tool_call>\n{READ}\n</tool_call>\n<tool_call>{READ}</tool_call>", "", "Look.", [READ_CALL, READ_CALL]),
    (f"\n<think>Hm <b></think>\n<tool_call>{READ}", "Hm <b>", "", [READ_CALL]),
    ("<think>Cut sho", "Cut sho", "", []),
    ("Write <think> first.", "", "Write <think> first.", []),
    ('<tool_call>{"name": "read", "parameters": {"path": "a"}}</tool_call>', "", "", [READ_CALL]),
    ('<tool_call>{"name": "read", oops}</tool_call>', "", "", [("read", '{"name": "read", oops}')]),
    (
        '<tool_call>{"name": "w", "arguments": {"t": "</tool_call>"}}</tool_call>',
        "",
        "",
        [("w", '{"t": "</tool_call>"}')],
    ),
]


def parse(pieces, **options):
    parser = ReplyParser(**{"tools": True, **options})
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
    texts = ("".join(delta.text for delta in deltas if isinstance(delta, kind)) for kind in (ReasoningDelta, TextDelta))
    return *texts, [(call.name, call.arguments) for call in parser.calls()]


@pytest.mark.parametrize(("reply", "reasoning", "text", "calls"), REPLIES)
@given(cuts=st.sets(st.integers(0, 120)))
def test_a_reply_reads_the_same_however_it_is_split(reply, reasoning, text, calls, cuts):
    ends = [0, *sorted(cuts), 1000]
    assert parse(reply[start:end] for start, end in pairwise(ends)) == (reasoning, text, calls)
    assert parse(reply) == (reasoning, text, calls)


def test_without_tools_a_call_is_only_text():
    assert parse([f"<tool_call>{READ}"], tools=False) == ("", f"<tool_call>{READ}", [])


def test_a_template_may_open_the_reasoning_itself():
    assert parse(["Hm.</think>Yes."], thinking=True) == ("Hm.", "Yes.", [])


def call(name, **arguments):
    return ToolCallPart("", name, json.dumps(arguments))


@pytest.mark.parametrize(
    ("earlier", "allowed"),
    [("", True), ("a", False), ("ab", True), ("abab", False), ("aaU", True)],
)
def test_calls_that_go_round_in_a_circle_are_dropped(earlier, allowed):
    history = [Message.user("Go.")]
    history += [
        Message.user("Again.") if name == "U" else Message("assistant", (call(name, x=1, y=2),)) for name in earlier
    ]
    asked = call("a", y=2, x=1)
    assert new_calls([asked, asked], history) == ([asked] if allowed else [])
