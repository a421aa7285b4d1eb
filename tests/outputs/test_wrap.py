import collections
import dataclasses
import datetime
import decimal
import enum
import json
import uuid
from pathlib import PurePosixPath
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from perdure import MediaPart, TextPart
from perdure.outputs import CodeOutputModel, ErrorOutputModel, MediaOutputModel, TextOutputModel
from perdure.outputs.wrap import from_api, wrap

PNG = b"\x89PNG\r\n\x1a\n"


class Colour(enum.Enum):
    RED = "red"


class Account(BaseModel):
    extra: Any = None
    key: SecretStr = SecretStr("hunter2")
    note: str = Field("private", exclude=True)


@dataclasses.dataclass
class Link:
    to: Any


class Unprintable:
    def __str__(self):
        raise RuntimeError


class BrokenProxy:
    @property
    def __class__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("plain", "plain"),
        ("a\ud800\0", "a\ufffd\ufffd"),
        (None, "(no output)"),
        (0, "0"),
        (False, "false"),
        (float("inf"), "inf"),
        (Colour.RED, "red"),
        (decimal.Decimal("1.10"), "1.10"),
        (datetime.datetime(2030, 1, 2, 3, 4), "2030-01-02T03:04:00"),
        (PurePosixPath("a/b"), "a/b"),
        ("é".encode("utf-16"), "é"),
        (b"\0\1\2", "application/octet-stream, 3 bytes: not shown, because it is not an image, a PDF, audio or text"),
        ([], "[]"),
        ({"é": (1, None), 2: {10, 9}, (1, 2): {"b", 1}}, '{"é":[1,null],"2":[9,10],"[1,2]":["b",1]}'),
        ({"k\ud800": "\udc00"}, '{"k\ufffd":"\ufffd"}'),
        (collections.Counter("aa").values(), "[2]"),
        (Link(uuid.UUID(int=0)), '{"to":"00000000-0000-0000-0000-000000000000"}'),
        (Account(), '{"extra":null,"key":"**********"}'),
        (Account(extra=Unprintable()), '{"extra":"<Unprintable>","key":"**********"}'),
        ([1, Unprintable()], '[1,"<Unprintable>"]'),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_the_model_reads(value, text):
    assert wrap(value).handle_model() == text


def test_the_fitting_model_is_chosen():
    error = ErrorOutputModel(error_type="Busy", message="later")
    assert wrap(error) is error
    assert wrap("hi") == TextOutputModel(content="hi")
    assert wrap({"a": 1}) == CodeOutputModel(content='{"a":1}', language="json")
    assert wrap(PNG) == MediaOutputModel(media_type="image/png", base64_data="iVBORw0KGgo=")


def test_a_list_of_output_models_keeps_its_media():
    group = wrap(["Before:", wrap(PNG)])
    assert group.handle_model() == [TextPart("Before:"), TextPart("image/png, 8 bytes"), MediaPart("image/png", PNG)]
    assert from_api(group.handle_api()) == group
    assert group.model_dump()["items"][0] == {"content": "Before:"}


def test_a_cycle_is_cut_and_a_shared_value_is_not():
    shared = [1]
    link = Link([shared, shared])
    link.to.append(link)
    assert wrap(link).handle_model() == '{"to":[[1],[1],"<circular reference>"]}'


def test_a_graph_full_of_cycles_gives_text_in_proportion():
    nodes = [Link([]) for _ in range(30)]
    for node in nodes:
        node.to.extend(nodes)
    assert wrap(nodes[0]).handle_model().count('"to"') == 30


def test_extreme_values_do_not_raise():
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert "<nested too deeply>" in wrap(deep).handle_model()
    assert int(wrap(10**5000).handle_model(), 0) == 10**5000
    assert wrap(BrokenProxy()).handle_model() == "<BrokenProxy>"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.lists(JSON))
def test_json_reaches_the_model_unchanged(value):
    assert json.loads(wrap(value).handle_model()) == value


@given(
    st.sampled_from(["text", "code", "file_list", "error", "media", "table", "group", "weather"]) | JSON,
    st.dictionaries(st.sampled_from(["content", "language", "items", "headers", "rows"]), JSON, max_size=2),
)
def test_any_api_dictionary_comes_back_the_same(kind, fields):
    data = {"type": kind, **fields}
    assert from_api(data).handle_api() == data


@pytest.mark.parametrize("data", [{"type": "weather", "sky": "clear"}, {"type": "text", "content": "a", "more": 1}])
def test_a_dictionary_of_someone_elses_model_is_shown_as_json(data):
    assert json.loads(from_api(data).handle_console()) == data
