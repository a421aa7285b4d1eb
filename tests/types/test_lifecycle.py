import itertools

import pytest

from perdure import AgentError, AgentState

STATES = {
    "Created": AgentState.CREATED,
    "Initializing": AgentState.INITIALIZING,
    "Ready": AgentState.READY,
    "Running": AgentState.RUNNING,
    "Executing": AgentState.EXECUTING,
    "Paused": AgentState.PAUSED,
    "Interrupted": AgentState.INTERRUPTED,
    "ShuttingDown": AgentState.SHUTTING_DOWN,
    "Shutdown": AgentState.SHUTDOWN,
    "Failed": AgentState.FAILED,
    "Destroyed": AgentState.DESTROYED,
    "Error": AgentState.error("why"),
}
REACHED_FROM = {
    "Initializing": "Created",
    "Ready": "Initializing Executing Paused Interrupted",
    "Running": "Ready",
    "Executing": "Ready Running Paused",
    "Paused": "Running Executing",
    "Interrupted": "Executing",
    "ShuttingDown": "Ready Running Paused Interrupted",
    "Shutdown": "ShuttingDown",
    "Failed": "Initializing Running Executing",
    "Error": "Initializing Running Executing",
}
ALLOWED = {(source, target) for target, sources in REACHED_FROM.items() for source in sources.split()}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(STATES, repeat=2)))
def test_every_pair_of_states(source, target):
    before, after = STATES[source], STATES[target]
    assert before.can_transition_to(after) == ((source, target) in ALLOWED)
    if (source, target) in ALLOWED:
        assert before.transition_to(after) == after
    else:
        with pytest.raises(AgentError, match=f"from {source}.* to {target}"):
            before.transition_to(after)


def test_there_are_23_transitions():
    assert sum(a.can_transition_to(b) for a, b in itertools.product(STATES.values(), repeat=2)) == 23


def test_active_and_terminal_states():
    assert [name for name, state in STATES.items() if state.is_active()] == ["Ready", "Running", "Executing"]
    assert [name for name, state in STATES.items() if state.is_terminal()] == [
        "Shutdown",
        "Failed",
        "Destroyed",
        "Error",
    ]


def test_states_are_readable_hashable_values():
    assert AgentState() is AgentState.CREATED
    assert len({*STATES.values(), AgentState.error("why"), AgentState.error("another")}) == 13
    assert [str(AgentState.SHUTTING_DOWN), str(STATES["Error"])] == ["ShuttingDown", "Error(why)"]
    assert [eval(repr(state)) for state in STATES.values()] == list(STATES.values())
    assert [state.to_dict() for state in STATES.values()] == [*list(STATES)[:-1], {"Error": "why"}]


def test_match_takes_a_state_apart():
    def explain(state):
        match state:
            case AgentState.READY:
                return "idle"
            case AgentState("Error", reason):
                return reason
        return "other"

    assert [explain(STATES[name]) for name in ("Ready", "Error", "Paused")] == ["idle", "why", "other"]
