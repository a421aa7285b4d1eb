"""Streamed Markdown, whatever a model writes and however it is cut up."""

import os
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.cli.display.markdown import MarkdownProse
from perdure.cli.display.paint import paint
from perdure.cli.streams import Stream

PIECES = [
    "\n", "\n\n", "\r\n", "\r", " ", "    ", "# ", "- ", "2. ", "> ", "```", "```py\n", "|", "\n|-|-|\n", "---",
    "===", "*", "`", "<b>", "[", "]: ", "](", "![", ")", "&#13;", "&#x202e;", "\x1b[2J", "\x9b", "\u2028", "\t",
]  # fmt: skip


class PlainTerminal(Stream):
    file = os.fdopen(os.openpty()[1], "w")
    is_styled = False


def drawn(chunks):
    lines = []
    prose = MarkdownProse(lambda block: lines.extend(paint(block, PlainTerminal("stdout"))))
    for chunk in chunks:
        prose.add(chunk)
        prose.settle()
    prose.end(is_answer=True)
    return "\n".join(lines)


def test_a_block_is_printed_only_once_it_cannot_change():
    text = "Intro\n\n1. one\n\n2. two\n\n```\nfirst\n\nsecond\n```\n\nTitle\n=====\n"
    assert drawn(text).split() == drawn([text]).split() == ["Intro", "1", "one", "2", "two", "first", "second", "Title"]


def test_text_that_rich_would_drop_is_kept():
    for text in ("<div>kept</div>", "[note]: kept", ">" * 40 + " kept", f"| a |\n|-|\n| {'x' * 100}kept |"):
        assert "kept" in "".join(drawn([text]).split())


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*PIECES, "word", "word"]), max_size=25))
def test_no_text_fails_to_draw_or_lets_a_control_through(pieces):
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u202e]", drawn(pieces))
