"""A `ConversationState` on its own. Its round trips are in tests/types."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import ConfigError, ConversationState, DecodeError, Message, StopReason, TokenSource, ToolResult

BLANK = {
    "messages": [],
    "iteration": 0,
    "stop_reason": None,
    "tool_results": [],
    "total_tokens": 0,
    "input_tokens": 0,
    "output_tokens": 0,
    "last_input_tokens": None,
    "last_estimate_at_report": None,
    "last_estimate_divergence": None,
}


def used():
    state = ConversationState()
    state.add_user_message("Where is my parcel?")
    state.add_assistant_message("Let me look.")
    state.add_tool_result("call-1", "In the van")
    state.increment_iteration()
    state.set_stop_reason(StopReason.TOOL_USE)
    state.record_usage(60, 5)
    return state


def test_a_new_a_default_and_a_cleared_state_are_blank():
    cleared = used()
    cleared.clear()
    for state in (ConversationState(), ConversationState.default(), cleared):
        assert {name: getattr(state, name) for name in BLANK} == state.to_dict() == BLANK
        assert (state.estimate_tokens(), state.is_complete()) == (0, False)


def test_a_tool_result_goes_into_both_lists():
    state = used()
    assert [message.role for message in state.messages] == ["user", "assistant", "tool"]
    assert state.tool_results == [ToolResult("call-1", "In the van", is_error=False)]
    assert (state.messages[2].tool_results[0].content, state.iteration) == ("In the van", 1)


@pytest.mark.parametrize("reason", StopReason)
def test_any_stop_reason_makes_it_complete(reason):
    state = ConversationState()
    state.set_stop_reason(reason)
    assert (state.stop_reason, state.is_complete()) == (reason, True)


def test_usage_adds_up_while_the_last_report_is_overwritten():
    state = used()
    state.add_user_message("And now?")
    state.record_usage(input=90, output=7)
    assert (state.input_tokens, state.output_tokens, state.total_tokens) == (150, 12, 162)
    assert (state.last_input_tokens, state.last_estimate_at_report) == (90, state.estimate_tokens())
    assert state.last_estimate_divergence == 90 / state.estimate_tokens()


def test_a_provider_turn_leaves_the_totals_and_has_no_divergence_from_zero():
    state = ConversationState()
    state.record_provider_turn(input_tokens=300, estimate_at_report=200)
    assert (state.last_estimate_divergence, state.total_tokens) == (1.5, 0)
    state.record_provider_turn(300, 0)
    assert state.last_estimate_divergence is None


def test_the_token_source_goes_from_none_to_heuristic_to_real():
    state = ConversationState()
    assert state.current_token_source() == TokenSource.none()
    state.add_user_message("x" * 400)
    assert state.current_token_source() == TokenSource.heuristic(state.estimate_tokens())
    state.record_usage(120, 1)
    state.add_user_message("more")
    assert state.current_token_source() == TokenSource.real(120) != TokenSource.heuristic(120)


def test_drift_above_two_is_warned_of_once_for_each_conversation(caplog):
    state = ConversationState()
    with caplog.at_level(logging.WARNING, "perdure"):
        for reported in (200, 350, 900):
            state.record_provider_turn(reported, 100)
        state.clear()
        state.record_provider_turn(500, 100)
    assert [record.args[0] for record in caplog.records] == [350, 500]


def test_replacing_the_messages_keeps_the_accounts():
    state, summary = used(), [Message.user("In short")]
    state.replace_messages(summary)
    summary.clear()
    assert ([message.text for message in state.messages], state.total_tokens) == (["In short"], 65)


def test_clones_are_independent():
    original, filled = used(), ConversationState([Message.user("old")], iteration=9)
    filled.clone_from(original)
    for twin in (original.clone(), filled):
        assert twin == original
        twin.add_tool_result("call-2", "Delivered")
        twin.record_usage(1, 1)
        assert twin != original == used()


LIST_CHANGES = [
    lambda state, message: state.messages.append(message),
    lambda state, message: state.messages.insert(0, message),
    lambda state, message: state.messages.extend([message, message]),
    lambda state, message: state.messages.__setitem__(slice(1), [message]),
    lambda state, message: state.replace_messages([*state.messages[1:], message]),
    lambda state, message: state.add_assistant_message(message.text),
    lambda state, _: state.messages and state.messages.pop(),
    lambda state, _: state.messages.clear(),
]


@given(st.lists(st.tuples(st.sampled_from(LIST_CHANGES), st.text('aé語\n"').map(Message.user))))
def test_the_running_estimate_is_always_a_quarter_of_the_serialized_bytes(changes):
    state = ConversationState()
    for change, message in changes:
        change(state, message)
        written = [json.dumps(one, separators=(",", ":"), ensure_ascii=False) for one in state.to_dict()["messages"]]
        assert state.estimate_tokens() == len("".join(written).encode()) // 4


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ([], "ConversationState"),
        ({}, "messages"),
        (BLANK | {"iteration": "3"}, "iteration"),
        (BLANK | {"input_tokens": -1}, "input_tokens"),
        (BLANK | {"total_tokens": True}, "total_tokens"),
        (BLANK | {"stop_reason": "Bored"}, "stop_reason"),
        (BLANK | {"last_estimate_divergence": float("nan")}, "last_estimate_divergence"),
        (BLANK | {"tool_results": [{"content": "x"}]}, "tool_results[0].tool_call_id"),
        (BLANK | {"messages": [{"role": "robot", "parts": []}]}, "messages[0].role"),
        (BLANK | {"messages": [{"role": "user", "parts": [{"type": "text", "text": 1}]}]}, "messages[0].parts[0].text"),
        (
            BLANK | {"messages": [{"role": "user", "parts": [{"type": "opaque", "native": {"when": object()}}]}]},
            "messages[0].parts[0].native",
        ),
    ],
)
def test_malformed_data_is_refused_by_field(data, field):
    with pytest.raises(DecodeError) as refusal:
        ConversationState.from_dict(data)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("record_usage", (5, -1), "output must be a whole number"),
        ("record_usage", (None, 1), "input must be a whole number"),
        ("record_provider_turn", (1.5, 1), "input_tokens must be a whole number"),
        ("set_stop_reason", ("done",), "must be a StopReason"),
    ],
)
def test_a_wrong_argument_changes_nothing(method, arguments, message):
    state = used()
    with pytest.raises(ConfigError, match=message):
        getattr(state, method)(*arguments)
    assert state == used()
