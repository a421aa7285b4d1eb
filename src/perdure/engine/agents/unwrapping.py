"""Finding a typed answer in what a model wrote around it: prose, a code fence, a tag, or more JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from perdure.journal.transcript import ANSWER_TOOL

WRAPPER = "value"  # the property that holds an answer which is not an object

_ENCLOSED = (
    r"(?si)(?:`{3,}|~{3,})(?:[a-z]\w*\s)?(.*?)(?:`{3,}|~{3,}|\Z)|<(answer|final_answer|json|output|result)>(.*?)</\2>"
)
# An object or a list of objects anywhere, but another list only where prose has no brackets of its own.
_JSON_START = r"""(?m)\{\s*["']|(?=\[\s*\{\s*")|(?:^|[:`>])[ \t]*(?=\[\s*(?:[\[\]{"\d-]|true|false|null))"""
_PLAIN_WRAPPERS = (WRAPPER, ANSWER_TOOL, "answer", "result", "response", "output")
_NOT_AN_ANSWER = r"(?i)error|refus|example|schema"
_MAX_PIECES = 16  # a text with more has no one answer
_MAX_WRAPPERS = 3
_decoder = json.JSONDecoder()


def pieces_of_json(text: str) -> list[str]:
    """The whole objects and lists in a text. There are none if one is broken, since its parts must not pass for it."""
    pieces: list[str] = []
    end = 0
    while found := re.compile(_JSON_START).search(text, end):
        start = found.start() if found[0].startswith("{") else found.end()
        try:
            _, end = _decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            return []
        pieces.append(text[start:end])
        if len(pieces) > _MAX_PIECES:
            return []
    return pieces


def enclosed(text: str) -> str:
    """What the one fence or tag of a text holds, or else the text less any emphasis."""
    few_marks = sum(map(text.count, ("<", "```", "~~~"))) <= _MAX_PIECES
    found = [one[1] or one[3] or "" for one in re.finditer(_ENCLOSED, text)] if few_marks else []
    return found[0].strip() if len(found) == 1 else text.strip().strip("`*")


def layers(value: Any, properties: set[str]) -> Iterator[Any]:
    """What a JSON value holds, from the outside in, for as long as it holds only one thing."""
    for _ in range(_MAX_WRAPPERS):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            try:
                value = msgspec.json.decode(value)
            except (ValueError, RecursionError):
                return
        elif isinstance(value, list) and len(value) == 1 and properties:
            [value] = value
        elif not isinstance(value, dict) or value.keys() & properties - {"name"}:
            return
        elif value.get("name") == ANSWER_TOOL and len(value) == 2:  # the call, written out
            value = value.get("arguments", value.get("parameters"))
        elif len(value) == 1 and not value.keys() & properties:
            [(name, value)] = value.items()
            if re.search(_NOT_AN_ANSWER, name) or not (name in _PLAIN_WRAPPERS or isinstance(value, dict | list)):
                return
        else:
            return
        yield value
