import base64
import dataclasses
import datetime
from pathlib import Path

import pytest
from pydantic import BaseModel

from perdure import AgentInput, ConfigError, MediaPart, Message, TextPart

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
PARTS = [{"type": "text", "content": "Describe this image"}, {"type": "image_url", "url": "https://..."}]
SEARCH = {"action": "search", "query": "Rust programming"}

VARIANTS = [  # the input, its text, its JSON and its wire shape
    (AgentInput.text("Hello, agent!"), "Hello, agent!", "Hello, agent!", {"Text": "Hello, agent!"}),
    (AgentInput.texts(["Line 1", "Line 2"]), "Line 1\nLine 2", ["Line 1", "Line 2"], {"Texts": ["Line 1", "Line 2"]}),
    (AgentInput.json(SEARCH), '{"action":"search","query":"Rust programming"}', SEARCH, {"Json": SEARCH}),
    (AgentInput.map({"key1": "é"}), '{"key1":"é"}', {"key1": "é"}, {"Map": {"key1": "é"}}),
    (AgentInput.binary([0x89, 0x50, 0x4E, 0x47]), "\ufffdPNG", {"binary": "iVBORw=="}, {"Binary": [137, 80, 78, 71]}),
    (AgentInput.multimodal(PARTS), "Describe this image\n[image]", {"parts": PARTS}, {"Multimodal": PARTS}),
    (AgentInput.empty(), "", None, "Empty"),
]


@pytest.mark.parametrize(("value", "text", "json", "wire"), VARIANTS, ids=[row[0].kind for row in VARIANTS])
def test_each_variant_converts(value, text, json, wire):
    assert (value.to_text(), value.to_json(), value.to_dict()) == (text, json, wire)
    assert value.as_text() == (text if value.kind == "Text" else None)
    assert value.as_json() == (json if value.kind == "Json" else None)
    assert value.is_empty() == (wire == "Empty")
    assert value.to_message().role == "user"


def test_only_the_default_is_empty():
    assert AgentInput() == AgentInput.empty()
    assert not any(value.is_empty() for value in (AgentInput.text(""), AgentInput.texts([]), AgentInput.json(None)))


def test_an_input_shares_nothing_with_its_caller():
    source = {"tags": ["a"]}
    value = AgentInput.json(source)
    for leak in (source, value.as_json(), value.to_json(), value.value, value.to_dict()["Json"]):
        leak["tags"].append("b")
    assert value.as_json() == {"tags": ["a"]}
    with pytest.raises(AttributeError, match="immutable"):
        value.kind = "Text"
    with pytest.raises(AttributeError, match="immutable"):
        del value.kind


class Order(BaseModel):
    id: str
    due: datetime.date


@dataclasses.dataclass
class Batch:
    orders: list[Order]


ORDER = Order(id="A17", due=datetime.date(2030, 1, 2))


@pytest.mark.parametrize(
    ("plain", "expected"),
    [
        (AgentInput.json(1), AgentInput.json(1)),
        ('{"looks": "like JSON"}', AgentInput.text('{"looks": "like JSON"}')),
        (b"bytes", AgentInput.binary(b"bytes")),
        (bytearray(b"bytes"), AgentInput.binary(b"bytes")),
        (None, AgentInput()),
        (["a", "b"], AgentInput.texts(["a", "b"])),
        ({"a": (1, 2)}, AgentInput.map({"a": [1, 2]})),
        (ORDER, AgentInput.json({"id": "A17", "due": "2030-01-02"})),
        (Batch([ORDER]), AgentInput.json({"orders": [{"id": "A17", "due": "2030-01-02"}]})),
    ],
)
def test_plain_values_convert(plain, expected):
    assert AgentInput.of(plain) == expected


@pytest.mark.parametrize("plain", [42, PARTS, ["a", 1], Path("a.png"), Order, {"a"}, Message.user("hi")], ids=repr)
def test_an_ambiguous_value_is_refused_with_the_constructors(plain):
    with pytest.raises(ConfigError, match=r"AgentInput\.text, .*\.multimodal"):
        AgentInput.of(plain)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AgentInput("hello"), "unknown variant 'hello'"),
        (lambda: AgentInput.text(1), "expected `str`"),
        (lambda: AgentInput.texts("abc"), "expected `array`"),
        (lambda: AgentInput.binary(5), "expected `array`"),
        (lambda: AgentInput.binary([256]), r"Binary\[0\]"),
        (lambda: AgentInput.of({1: "a"}), "keys are strings"),
        (lambda: AgentInput.json({"at": datetime.date.min}), "type date"),
        (lambda: AgentInput.json(float("nan")), "no nan"),
        (lambda: AgentInput.multimodal(PARTS[0]), "expected `array`"),
    ],
)
def test_a_constructor_refuses_the_wrong_value(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.mark.parametrize("plain", [None, "", " \n", [], b"", AgentInput.multimodal([{"type": "text", "text": " "}])])
def test_a_message_is_never_empty(plain):
    assert AgentInput.of(plain).to_message() == Message.user("(no input)")


@pytest.mark.parametrize("plain", ["a\0\ud800", ["a\0\ud800"], {"k": "a\ufffd\ud800"}], ids=["text", "texts", "map"])
def test_unstorable_characters_do_not_reach_the_message(plain):
    assert "a\ufffd\ufffd" in AgentInput.of(plain).to_message().text


def test_binary_is_sent_as_media_or_text_or_refused():
    assert AgentInput.binary(PNG).to_message().parts == (MediaPart("image/png", PNG),)
    assert AgentInput.binary("naïve".encode("utf-16")).to_message() == Message.user("naïve")
    with pytest.raises(ConfigError, match=r"Binary input \(starting 50 4b 03 04\) is not an image"):
        AgentInput.binary(b"PK\x03\x04").to_message()


def test_multimodal_parts_keep_their_order_and_lose_blank_text():
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    parts = [{"type": "image_url", "url": url}, {"type": "text", "content": ""}, {"type": "text", "text": "What?"}]
    assert AgentInput.multimodal(parts).to_message().parts == (MediaPart("image/png", PNG), TextPart("What?"))


def test_an_unknown_part_is_refused_by_name_only_when_sent():
    value = AgentInput.multimodal([PARTS[0], {"type": "hologram"}, 7])
    assert value.to_text() == "Describe this image\n[hologram]\n[part]"
    with pytest.raises(ConfigError, match=r"parts\[1\] has the unknown type 'hologram'"):
        value.to_message()
