import copy
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import (
    AgentInput,
    AgentOutput,
    AgentState,
    ConversationState,
    DecodeError,
    MediaPart,
    Message,
    OpaquePart,
    OutputContent,
    ReasoningPart,
    ReasoningStep,
    ReasoningStepType,
    StopReason,
    TextPart,
    TokenUsage,
    ToolCallPart,
    ToolResultPart,
    ToolUsage,
)


def nested(leaves, keys):
    return st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)


def constants(cls):
    return st.sampled_from([value for value in vars(cls).values() if isinstance(value, cls)])


def shared_variants(cls):
    return st.one_of(
        constants(cls),
        TEXT.map(cls.text),
        st.lists(TEXT).map(cls.texts),
        JSON.map(cls.json),
        st.binary().map(cls.binary),
    )


TEXT = st.text(max_size=8) | st.sampled_from(["\0", "\ud800", "Empty"])
COUNT = st.integers(0, 2**64 - 1)
SCALARS = st.none() | st.booleans() | st.integers() | TEXT
JSON = nested(SCALARS | st.floats(allow_nan=False, allow_infinity=False), TEXT)
OBJECT = st.dictionaries(TEXT, JSON, max_size=3)
JUNK = nested(SCALARS | st.floats() | st.binary() | st.sets(st.integers()) | st.builds(object), SCALARS)

CONTENTS = shared_variants(OutputContent) | TEXT.map(OutputContent.error)
STEP_TYPES = constants(ReasoningStepType) | TEXT.map(ReasoningStepType.custom)
STEPS = st.builds(ReasoningStep, STEP_TYPES, TEXT, COUNT, COUNT)
TOOLS = st.builds(ToolUsage.succeeded, TEXT, JSON, JSON, COUNT) | st.builds(ToolUsage.failure, TEXT, JSON, TEXT, COUNT)
TOKENS = st.builds(TokenUsage, COUNT, COUNT, st.none() | COUNT)

NATIVE = st.dictionaries(st.text("abc"), nested(st.none() | st.integers() | st.text("aé"), st.text("abc")), max_size=2)
MEDIA = st.builds(MediaPart, TEXT, st.binary(max_size=8), st.none() | TEXT, st.none() | TEXT)
PARTS = st.one_of(
    st.builds(TextPart, TEXT, st.none() | NATIVE),
    st.builds(ReasoningPart, TEXT, st.none() | NATIVE),
    MEDIA,
    st.builds(ToolCallPart, TEXT, TEXT, TEXT, TEXT, st.none() | NATIVE),
    st.builds(ToolResultPart, TEXT, TEXT, st.booleans(), st.lists(MEDIA, max_size=1).map(tuple)),
    st.builds(OpaquePart, NATIVE),
)
MESSAGES = st.builds(
    Message, st.sampled_from(["user", "assistant", "tool"]), st.lists(PARTS, max_size=3), st.text("ab")
)
TOKEN_COUNT = st.integers(0, 2**40)
CHANGES = st.one_of(
    st.tuples(st.sampled_from(["add_user_message", "add_assistant_message"]), TEXT),
    st.tuples(st.just("add_tool_result"), TEXT, TEXT),
    st.tuples(st.sampled_from(["record_usage", "record_provider_turn"]), TOKEN_COUNT, TOKEN_COUNT),
    st.tuples(st.just("set_stop_reason"), st.sampled_from(StopReason)),
    st.tuples(st.just("increment_iteration")),
)


@st.composite
def conversations(draw):
    state = ConversationState(draw(st.lists(MESSAGES, max_size=3)))
    for method, *arguments in draw(st.lists(CHANGES, max_size=6)):
        getattr(state, method)(*arguments)
    return state


VALUES = {
    ConversationState: conversations(),
    AgentInput: shared_variants(AgentInput) | OBJECT.map(AgentInput.map) | st.lists(JSON).map(AgentInput.multimodal),
    OutputContent: CONTENTS,
    AgentState: constants(AgentState) | TEXT.map(AgentState.error),
    ReasoningStepType: STEP_TYPES,
    ReasoningStep: STEPS,
    ToolUsage: TOOLS,
    TokenUsage: TOKENS,
    AgentOutput: st.builds(
        AgentOutput,
        CONTENTS,
        OBJECT,
        st.lists(TOOLS, max_size=2),
        st.lists(STEPS, max_size=2),
        COUNT,
        st.none() | TOKENS,
    ),
}
each_type = pytest.mark.parametrize("cls", VALUES)


@each_type
@given(data=st.data())
def test_a_value_survives_json_pickle_and_copy(cls, data):
    value = data.draw(VALUES[cls])
    twins = [
        cls.from_dict(json.loads(json.dumps(value.to_dict(), allow_nan=False))),
        pickle.loads(pickle.dumps(value)),
        copy.copy(value),
        copy.deepcopy(value),
    ]
    assert twins == [value] * 4
    if cls not in (AgentOutput, ToolUsage, ConversationState):
        assert {*twins} == {value}


def damage(data, wire):
    """Replace or remove one place, at any depth."""
    if not wire or not isinstance(wire, dict | list) or data.draw(st.integers(0, 4)) == 4:
        return data.draw(JUNK)
    key = data.draw(st.sampled_from(list(wire) if isinstance(wire, dict) else range(len(wire))))
    if data.draw(st.integers(0, 4)) == 4:
        del wire[key]
    else:
        wire[key] = damage(data, wire[key])
    return wire


@each_type
@settings(max_examples=120)
@given(data=st.data())
def test_damaged_data_is_either_sound_or_a_decode_error(cls, data):
    wire = damage(data, data.draw(VALUES[cls]).to_dict())
    try:
        value = cls.from_dict(wire)
    except DecodeError as error:
        assert error.field
    else:
        assert cls.from_dict(json.loads(json.dumps(value.to_dict(), allow_nan=False))) == value


TOOL = ToolUsage.failure("search", {}, "down", 5).to_dict()
STEP = ReasoningStep(ReasoningStepType.ACTION, "go", 1).to_dict()
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("cls", "wire", "field"),
    [
        (AgentInput, None, "AgentInput"),
        (AgentInput, {"Text": "a", "Json": 1}, "AgentInput"),
        (AgentInput, "Stream", "AgentInput"),
        (AgentInput, "Json", "Json"),
        (AgentInput, {"Empty": 1}, "Empty"),
        (AgentInput, {"Texts": ["a", 1]}, "Texts[1]"),
        (AgentInput, {"Binary": [0, True]}, "Binary[1]"),
        (AgentInput, {"Binary": "iVBORw=="}, "Binary"),
        (AgentInput, {"Json": LOOP}, "Json"),
        (AgentInput, {"Json": 10**5000}, "Json"),
        (AgentInput, {"Map": {10**5000: 1}}, "Map"),
        (AgentState, {"Error": None}, "Error"),
        (AgentState, "ready", "AgentState"),
        (TokenUsage, {"prompt_tokens": -1}, "prompt_tokens"),
        (ToolUsage, TOOL | {"success": 1}, "success"),
        (ToolUsage, {"name": "search"}, "input"),
        (AgentOutput, [], "AgentOutput"),
        (AgentOutput, {}, "content"),
        (AgentOutput, {"content": {"Text": 1}}, "content.Text"),
        *(
            (AgentOutput, {"content": "Empty", **fields}, field)
            for fields, field in [
                ({"duration_ms": "5"}, "duration_ms"),
                ({"duration_ms": False}, "duration_ms"),
                ({"metadata": None}, "metadata"),
                ({"metadata": {"perdure.status": []}}, "metadata.perdure.status"),
                ({"tools_used": [TOOL, TOOL | {"name": 1}]}, "tools_used[1].name"),
                ({"reasoning_steps": [STEP | {"step_type": {"Custom": 1}}]}, "reasoning_steps[0].step_type.Custom"),
                ({"token_usage": {"prompt_tokens": 1}}, "token_usage.completion_tokens"),
            ]
        ),
    ],
)
def test_the_error_names_the_field(cls, wire, field):
    with pytest.raises(DecodeError) as raised:
        cls.from_dict(wire)
    assert raised.value.field == field
    assert str(raised.value).startswith(f"{field}: ")


def test_what_serde_accepts_is_accepted():
    assert AgentState.from_dict({"Ready": None}) is AgentState.READY
    sparse = {"name": "a", "input": None, "success": True, "duration_ms": 0, "added_later": 1}
    assert ToolUsage.from_dict(sparse) == ToolUsage("a", None)


def test_json_is_kept_whole_up_to_the_nesting_limit_and_refused_beyond():
    deepest = json.loads("[" * 100 + "1" + "]" * 100)
    assert AgentInput.from_dict({"Json": deepest}).as_json() == deepest
    assert AgentOutput().with_metadata("deep", deepest).to_dict()["metadata"] == {"deep": deepest}
    with pytest.raises(DecodeError, match="more than 100 levels"):
        AgentInput.from_dict({"Json": [deepest]})


def test_variants_of_different_types_differ():
    assert AgentInput.text("a") != OutputContent.text("a")
    assert AgentState.error("a") != OutputContent.error("a")
