"""Whatever bytes come, the framer and the readers give a storable reply or a `ModelError`."""

import json
import random
import re
from contextlib import suppress
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import Message, ModelError
from perdure.models import ModelRequest, ToolSpec
from perdure.models.failures import classify
from perdure.models.sse import Framer
from tests.models.common import ANSWER, SUMS
from tests.support.strict import MODELS, PROTOCOLS, Say
from tests.support.strict_replies import REPLIES

ROUNDS = 1500
ODD_VALUES = [None, True, 0, -1, 1.5, 10**30, 1e308, float("nan"), "", "x", "\0", "\ud800", [], [None], ["x"], [[]], {}]
ODD_VALUES += [
    [{}],
    {"type": "text"},
    {"type": []},
    {"text": 5},
    [{"type": "thinking", "thinking": [5]}],
    {"\udc00": 1},
]
FIELDS = """type index id name text delta content message error usage thinking signature citation citations item output
    status arguments input parts args refusal summary reasoning reasoning_details extra_content audio data phase
    encrypted_content thoughtSignature functionCall finish_reason incomplete_details x_groq""".split()  # noqa: SIM905


def frame_by_the_standard(data):
    events, lines = [], []
    for line in re.split(rb"\r\n|\r|\n", data) + [b""]:  # noqa: RUF005
        if line == b"data" or line.startswith(b"data:"):
            lines.append(line[5:].removeprefix(b" "))
        elif not line and lines:
            events.append(b"\n".join(lines))
            lines = []
    return events


def framed(data, cuts):
    framer, edges = Framer(), [0, *sorted(cut for cut in cuts if 0 < cut < len(data)), len(data)]
    return [event for start, end in pairwise(edges) for event in framer.feed(data[start:end])] + framer.close()


PIECES = st.sampled_from([b"data:", b"data: ", b"data", b"\n", b"\r", b"\r\n", b":", b" ", b"{", "é\u2028".encode()])


@given(st.lists(PIECES | st.binary(max_size=3), min_size=10, max_size=60), st.sets(st.integers(1, 150)))
def test_the_framer_keeps_to_the_standard_wherever_the_reads_fall(pieces, cuts):
    data = b":\n" + b"".join(pieces)
    assert framed(data, cuts) == framed(data, range(len(data))) == frame_by_the_standard(data)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutate(events, chance):
    for _ in range(chance.randint(1, 3)):
        place = chance.choice(list(containers(events)))
        odd = json.loads(json.dumps(chance.choice([*ODD_VALUES, chance.choice(list(containers(events)))])))
        keys = list(place) if isinstance(place, dict) else range(len(place))
        if keys and (move := chance.random()) < 0.65:
            if move < 0.15:
                del place[chance.choice(keys)]
            else:
                place[chance.choice(keys)] = odd
        elif isinstance(place, dict):
            place[chance.choice(FIELDS)] = odd
        else:
            place.insert(chance.randint(0, len(place)), odd)
    return events


def damage(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randint(0, 4)] = chance.randbytes(chance.randint(0, 3))
    return bytes(data)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_mutated_reply_is_read_or_refused_and_can_be_stored_and_sent_back(protocol):
    kind, name, _ = MODELS[protocol]
    model, chance, prompt, tools = kind(name), random.Random(protocol), Message.user("Hi"), [ToolSpec("add", "", {})]
    body = {"messages": [], "include": ["reasoning.encrypted_content"]}
    sample = json.dumps(REPLIES[protocol](Say(ANSWER, SUMS.calls, "Hm."), body, 0))
    read = 0
    for round in range(ROUNDS):
        events, whole = json.loads(sample)
        if round % 3:
            lines = (b"[DONE]" if one == "[DONE]" else json.dumps(one).encode() for one in mutate(events, chance))
            data = b"".join(b"data: %b\n\n" % line for line in lines)
        else:
            data = json.dumps(mutate(whole, chance)).encode()
        data = data if round % 5 else damage(data, chance)

        writer = model.writer(request := ModelRequest([prompt], tools=tools), frozenset())
        writer.write(request)
        reader, reply = writer.reader(), None
        with suppress(ModelError):
            reader.feed(framed(data, [chance.randrange(len(data) + 1)]))
            reply = reader.reply()
        assert all(type(delta.text) is str and delta.text.encode() for delta in reader.deltas), data
        if reply:
            read += 1
            stored = msgspec.json.encode(reply.message)
            assert not re.search(rb"(?<!\\)\\u0000", stored), data
            assert msgspec.json.decode(stored, type=Message) == reply.message, data
            json.loads(writer.write(ModelRequest([prompt, reply.message, prompt], tools=tools)))
    assert ROUNDS / 10 < read < ROUNDS * 9 / 10


JSON = st.recursive(
    st.sampled_from(ODD_VALUES),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from([*FIELDS[7:9], "code", "metadata", "raw"]), inner),
    max_leaves=8,
)


WAITS = st.sampled_from(["", "9" * 400, "1e9", "٣", "Mon, 99 Jan 99999 25:61:61 GMT", "1 Jan 0 0:0 +9999", ","])


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()), st.integers(400, 599), WAITS)
def test_any_error_body_is_classified(body, status, wait):
    assert classify(body, status, {"retry-after": wait}).status == status


@pytest.mark.parametrize("depth", [300, 900, 990, 100_000])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_deep_nesting(protocol, depth):
    data = b'{"error":' * depth + b"1" + b"}" * depth
    assert classify(data, 500).kind == "server"
    kind, name, _ = MODELS[protocol]
    with pytest.raises(ModelError):
        kind(name).writer(ModelRequest([]), frozenset()).reader().feed([data])
