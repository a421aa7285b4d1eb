"""A `RuntimeState` on its own."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import ConfigError, Message, RuntimeState, tool

BLANK = {
    "system_prompt": "",
    "tools": [],
    "messages": [],
    "is_streaming": False,
    "stream_message": None,
    "pending_tool_calls": set(),
    "error": None,
    "max_messages": 0,
}


@tool
def ping() -> str:
    return "pong"


def fields(state):
    return {name: getattr(state, name) for name in BLANK}


def busy():
    state = RuntimeState()
    state.set_system_prompt("Be brief")
    state.set_tools([ping])
    state.set_max_messages(5)
    state.add_message(Message.user("Hello"))
    state.set_streaming(True)
    state.stream_message = Message.assistant("He")
    state.pending_tool_calls.add("call-1")
    state.error = "Overloaded"
    return state


def test_it_starts_blank_and_holds_no_configuration():
    assert fields(RuntimeState()) == fields(RuntimeState.default()) == BLANK
    assert not hasattr(RuntimeState(), "model") and not hasattr(RuntimeState(), "thinking_level")


def test_reset_keeps_the_prompt_the_tools_and_the_limit():
    state = busy()
    state.reset()
    assert fields(state) == BLANK | {"system_prompt": "Be brief", "tools": [ping], "max_messages": 5}


def test_clear_messages_clears_nothing_else():
    state = busy()
    state.clear_messages()
    assert fields(state) == fields(busy()) | {"messages": []}
    assert state.is_streaming is True


def test_every_way_of_copying_gives_an_independent_state():
    original, filled = busy(), RuntimeState(max_messages=1)
    original.add_message(Message.assistant("Hi"))
    before = copy.deepcopy(fields(original) | {"tools": None})
    filled.clone_from(original)
    for twin in (
        original.clone(),
        copy.copy(original),
        copy.deepcopy(original),
        filled,
        RuntimeState(**fields(original)),
    ):
        assert fields(twin) == fields(original)
        twin.tools.clear()
        twin.pending_tool_calls.clear()
        twin.reset()
        assert fields(original) == before | {"tools": [ping]}


MESSAGE = st.text("abc", min_size=1).map(Message.user)


@given(st.lists(MESSAGE | st.integers(0, 4) | st.lists(MESSAGE, max_size=6)))
def test_the_limit_always_drops_exactly_the_oldest(changes):
    state, expected, limit = RuntimeState(), [], 0
    for change in changes:
        if isinstance(change, Message):
            state.add_message(change)
            expected.append(change)
        elif isinstance(change, int):
            state.set_max_messages(limit := change)
        else:
            state.replace_messages(change)
            expected = list(change)
        while 0 < limit < len(expected):
            expected.pop(0)
        assert (state.messages, state.message_count(), state.get_max_messages()) == (expected, len(expected), limit)


@pytest.mark.parametrize("limit", [-1, 2.5, None, "3"])
def test_a_wrong_limit_is_refused(limit):
    state = busy()
    with pytest.raises(ConfigError, match="max_messages must be a whole number"):
        state.set_max_messages(limit)
    assert state.get_max_messages() == 5


@pytest.mark.parametrize("limit", [0, 7])
def test_threads_neither_lose_messages_nor_pass_the_limit(eager_threads, limit):
    state = RuntimeState(max_messages=limit)

    def add(worker):
        for n in range(400):
            state.add_message(Message.user(f"{worker} {n}"))
            assert not limit or max(state.message_count(), len(state.clone().messages)) <= limit

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert len(set(state.messages)) == (limit or 1_600)
