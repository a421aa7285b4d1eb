"""What a session's state says at each moment of a run."""

import asyncio
import dataclasses
import itertools
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import (
    Agent,
    AgentConfig,
    AgentState,
    ConversationState,
    ReasoningStepType,
    RunError,
    Runtime,
    RuntimeState,
    StopReason,
    TokenSource,
    TokenUsage,
    ToolResult,
    tool,
)
from tests.support.chat_server import Failure, Reply, call

IDLE = {"state": AgentState.READY, "streamed": None, "pending": set(), "error": None}
WORKING = IDLE | {"state": AgentState.EXECUTING}


def moment(session):
    state, conversation = session.runtime_state, session.conversation
    assert state.is_streaming is (state.stream_message is not None)
    assert state.messages == conversation.messages == list(session.snapshot().messages)
    assert conversation.is_complete() is (conversation.stop_reason is not None)
    return {
        "state": session.state,
        "streamed": state.stream_message and state.stream_message.text,
        "pending": state.pending_tool_calls,
        "error": state.error,
        "turn": (conversation.iteration, conversation.stop_reason),
        "results": [result.content for result in conversation.tool_results],
    }


async def until(events, event_type):
    async for event in events:
        if event.event_type == event_type:
            return event.data
    raise AssertionError(f"no {event_type}")


async def moves(subscription):
    subscription.close()
    changes = [event.data async for event in subscription]
    assert all(change.previous.can_transition_to(change.state) for change in changes)
    assert all(one.state == following.previous for one, following in itertools.pairwise(changes))
    return [change.state.kind for change in changes]


def echo(text: str) -> str:
    return text


async def test_each_moment_of_a_run_with_two_calls(serve, runtime):
    first, second, gates = threading.Event(), threading.Event(), {"a": asyncio.Event(), "b": asyncio.Event()}

    async def wait(gate: str) -> str:
        await gates[gate].wait()
        return gate.upper()

    calls = [call("wait", gate="a"), call("wait", gate="b")]
    server = serve(Reply("Looking", calls, hold=first), Reply("Found", hold=second))
    session = await runtime.session(Agent(server.model(), tools=[wait]))
    assert moment(session) == IDLE | {"turn": (0, None), "results": []}

    events = aiter(await session.send("Go"))
    await until(events, "text_delta")
    assert moment(session) == WORKING | {"streamed": "Looking", "turn": (0, None), "results": []}
    assert [message.role for message in session.conversation.messages] == ["user"]

    first.set()
    a, b = [(await until(events, "tool_started")).call_id for _ in calls]
    assert moment(session) == WORKING | {"pending": {a, b}, "turn": (1, StopReason.TOOL_USE), "results": []}

    gates["b"].set()
    await until(events, "tool_finished")
    assert moment(session) == WORKING | {"pending": {a}, "turn": (1, StopReason.TOOL_USE), "results": ["B"]}

    gates["a"].set()
    await until(events, "text_delta")
    assert moment(session) == WORKING | {"streamed": "Found", "turn": (1, StopReason.TOOL_USE), "results": ["B", "A"]}

    second.set()
    await until(events, "run_ended")
    assert moment(session) == IDLE | {"turn": (2, StopReason.STOP), "results": ["B", "A"]}
    assert session.conversation.tool_results[0] == ToolResult(b, "B")


async def test_a_retry_discards_what_was_streamed(serve, runtime):
    server = serve(Reply("Wrong", cut=True), Reply("Right", hold=threading.Event()))
    session = await runtime.session(Agent(server.model()))
    events = aiter(await session.send("Go"))
    await until(events, "model_retry")
    assert moment(session) == WORKING | {"streamed": "", "turn": (0, None), "results": []}
    await until(events, "text_delta")
    assert moment(session)["streamed"] == "Right"


async def test_a_failure_sets_the_error_and_the_next_run_clears_it(serve, runtime):
    session = await runtime.session(Agent(serve(Failure(400, "No good"), Reply("Ok", hold=threading.Event())).model()))
    changes = session.context.subscribe("state_changed")
    with pytest.raises(RunError, match="No good") as failure:
        await (await session.send("Go")).output()
    assert moment(session) == IDLE | {"error": str(failure.value), "turn": (0, StopReason.ERROR), "results": []}
    assert await moves(changes) == ["Executing", "Ready"]
    await until(await session.send("Again"), "text_delta")
    assert moment(session) == WORKING | {"streamed": "Ok", "turn": (0, None), "results": []}


async def test_an_interrupt_keeps_the_partial_reply(serve, runtime):
    session = await runtime.session(Agent(serve(Reply("Half", hold=threading.Event())).model()))
    changes = session.context.subscribe("state_changed")
    await until(await session.send("Go"), "text_delta")
    await session.interrupt()
    assert moment(session) == IDLE | {"turn": (1, StopReason.ABORTED), "results": []}
    assert session.conversation.messages[-1].text == "Half"
    await runtime.close()
    assert await moves(changes) == ["Executing", "Interrupted", "Ready", "ShuttingDown", "Shutdown"]


async def test_a_cut_off_reply_and_a_failed_tool_are_not_errors_of_the_run(serve, runtime):
    session = await runtime.session(Agent(serve(call("absent"), Reply("Cut", finish="length")).model()))
    await (await session.send("Go")).output()
    assert (session.runtime_state.error, session.conversation.stop_reason) == (None, StopReason.LENGTH)
    assert [result.is_error for result in session.conversation.tool_results] == [True]


async def test_waiting_for_approval_is_paused_in_any_process(serve, runtime, tmp_path):
    agent = Agent(serve(call("echo", text="hi"), "Done").model(), tools=[tool(echo, approval=True)])
    session = await runtime.session(agent)
    changes = session.context.subscribe("state_changed")
    await (await session.send("Go")).output()
    paused = {"state": AgentState.PAUSED, "pending": {session.pending[0].id}, "turn": (1, StopReason.TOOL_USE)}
    async with Runtime(f"sqlite:///{tmp_path}/agents.db") as other:
        assert moment(await other.open(session.id)) == moment(session) == IDLE | paused | {"results": []}
    await session.approve(session.pending[0].id)
    await (await session.resume()).output()
    assert await moves(changes) == ["Executing", "Paused", "Executing", "Ready"]


async def test_the_session_keeps_totals_and_each_output_covers_its_own_run(serve, runtime):
    looking = Reply("Checking", [call("echo", text="hi")], reasoning="Hmm", usage=(40, 4))
    server = serve(looking, Reply("One", usage=(90, 2)), Reply("Two", usage=(120, 3)), Reply("Three", usage=(0, 0)))
    session = await runtime.session(Agent(server.model(), tools=[echo]))
    conversation = session.conversation  # a view, so it follows
    assert isinstance(conversation, ConversationState) and isinstance(session.runtime_state, RuntimeState)
    first, second = [await (await session.send("Go")).output() for _ in range(2)]

    steps = "Thought Thought Action Observation FinalAnswer".split()  # noqa: SIM905
    assert [step.step_type for step in first.reasoning_steps] == [ReasoningStepType(kind) for kind in steps]
    assert [step.step_number for step in first.reasoning_steps] == [1, 2, 3, 4, 5]
    assert [(use.name, use.input, use.output) for use in first.tools_used] == [("echo", {"text": "hi"}, "hi")]
    assert (first.token_usage, second.token_usage, second.tools_used) == (TokenUsage(130, 6), TokenUsage(120, 3), [])

    sent = ConversationState(conversation.messages[:-1]).estimate_tokens()
    assert (conversation.last_estimate_at_report, conversation.last_estimate_divergence) == (sent, 120 / sent)
    assert (await (await session.send("Go")).output()).token_usage is None
    assert (conversation.input_tokens, conversation.output_tokens, conversation.total_tokens) == (250, 9, 259)
    assert (conversation.current_token_source(), conversation.iteration) == (TokenSource.real(120), 4)
    assert conversation.estimate_tokens() == conversation.clone().estimate_tokens()


async def test_a_session_warns_of_drift_once(serve, runtime, caplog):
    session = await runtime.session(Agent(serve(lambda _: Reply("Ok", usage=(900, 1))).model()))
    with caplog.at_level(logging.WARNING, "perdure"):
        for _ in range(3):
            await (await session.send("Go")).output()
    assert caplog.text.count("drift") == 1


async def test_a_conversation_moves_to_another_session_as_json(serve, runtime):
    server = serve(call("echo", text="hi"), "One", "Two")
    agent = Agent(server.model(), tools=[echo])
    source = await runtime.session(agent)
    await (await source.send("Go")).output()
    moved = ConversationState.from_dict(json.loads(json.dumps(source.conversation.to_dict())))
    async with Runtime() as elsewhere:
        session = await elsewhere.session(agent, history=moved)
        assert session.conversation == source.conversation
        await (await session.send("More")).output()
    assert server.requests[2]["messages"][:3] == server.requests[1]["messages"]
    assert (session.conversation.iteration, moved.iteration) == (3, 2)


async def test_a_history_made_by_hand_is_sent_in_a_valid_form(serve):
    history = ConversationState()
    history.add_assistant_message("Welcome")
    history.add_tool_result("no-such-call", "stray")
    assert (await Agent(serve("Hello").model()).run("Hi", history=history)).value == "Hello"


async def test_a_snapshot_is_immutable_and_stays_as_it_was(serve, runtime):
    model = serve("Hello").model()
    session = await runtime.session(Agent(AgentConfig(model, "low"), instructions="Be brief", tools=[echo]))
    snapshot = session.snapshot()
    await (await session.send("Hi")).output()
    assert (snapshot.model, snapshot.thinking_level, snapshot.system_prompt) == (model, "low", "Be brief")
    assert (snapshot.messages, [one.name for one in snapshot.tools]) == ((), ["echo"])
    with pytest.raises(dataclasses.FrozenInstanceError):
        snapshot.error = "changed"


def check(snapshot):
    calls = {part.id for message in snapshot.messages for part in message.tool_calls}
    results = {part.tool_call_id for message in snapshot.messages for part in message.tool_results}
    replies = [message for message in snapshot.messages if message.role == "assistant"]
    assert snapshot.pending_tool_calls == calls - results
    assert snapshot.iteration == len(replies)
    assert snapshot.is_streaming is (snapshot.stream_message is not None)
    assert (snapshot.error is not None) is (snapshot.stop_reason is StopReason.ERROR)
    if snapshot.is_streaming:
        assert snapshot.messages[-1].role != "assistant" and not snapshot.pending_tool_calls
        assert "Working on it".startswith(snapshot.stream_message.text)
    if snapshot.is_streaming or snapshot.pending_tool_calls:
        assert snapshot.state == AgentState.EXECUTING
    if snapshot.stop_reason is StopReason.TOOL_USE:
        assert replies[-1].tool_calls
    # Each edit changes these together.
    assert snapshot.system_prompt == snapshot.thinking_level
    assert snapshot.system_prompt == snapshot.model.name


async def test_every_snapshot_from_another_thread_is_consistent(serve, runtime, eager_threads):
    async def nap(ms: int) -> None:
        await asyncio.sleep(ms / 1000)

    naps = Reply("Working on it", [call("nap", ms=ms) for ms in (3, 0, 1)], delay=0.001)
    script = [naps, Reply("Working on it"), Failure(400), naps, Failure(400)]
    server, is_over = serve(*script * 6), threading.Event()
    agent = Agent(server.model("low"), instructions="low", thinking_level="low", tools=[nap])
    session = await runtime.session(agent)

    def watch():
        kinds = set()
        while not is_over.is_set():
            check(snapshot := session.snapshot())
            kinds.add((snapshot.is_streaming, bool(snapshot.pending_tool_calls), snapshot.error is not None))
        return kinds

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            for level in ["high", "low"] * 3:
                for _ in range(3):
                    await asyncio.gather((await session.send("Go")).output(), return_exceptions=True)
                async with session.edit() as draft:
                    draft.config = AgentConfig(server.model(level), level)
                    draft.runtime_state.set_system_prompt(level)
        finally:
            is_over.set()
    assert watcher.result() >= {(True, False, False), (False, True, False), (False, False, True)}
    assert len(server.requests) == 30
