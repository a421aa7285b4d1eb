"""`session.edit()` and the message limit."""

import asyncio
import contextvars
import threading

import pytest

from perdure import Agent, AgentConfig, ConfigError, Message, RunError, Runtime, SessionError, StopReason
from tests.support.chat_server import Failure, Reply, call


def echo(text: str) -> str:
    return text


def shout(text: str) -> str:
    return text.upper()


def texts(session):
    return [message.text for message in session.conversation.messages]


def sent(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


async def ask(session, prompt="Go"):
    return await (await session.send(prompt)).output()


@pytest.fixture
def server(serve):
    return serve(lambda _: "Ok")


@pytest.fixture
def agent(server):
    return Agent(server.model(), instructions="Be brief", tools=[echo])


@pytest.fixture
async def session(runtime, agent):
    session = await runtime.session(agent, "chat")
    await ask(session, "First")
    return session


@pytest.fixture
async def reopen(tmp_path):
    async with Runtime(f"sqlite:///{tmp_path}/agents.db") as other:
        yield lambda agent: other.session(agent, "chat")


CHANGES = """
conversation.add_user_message("x")
conversation.add_assistant_message("x")
conversation.add_tool_result("id", "x")
conversation.increment_iteration()
conversation.set_stop_reason(StopReason.LENGTH)
conversation.record_usage(1, 1)
conversation.record_provider_turn(1, 1)
conversation.replace_messages([])
conversation.clone_from(conversation.default())
conversation.clear()
conversation.messages.pop()
conversation.tool_results.clear()
conversation.messages = []
conversation.total_tokens = 0
state.set_system_prompt("x")
state.set_tools([])
state.add_message(Message.user("x"))
state.set_max_messages(1)
state.replace_messages([])
state.clear_messages()
state.clone_from(state.default())
state.reset()
state.set_streaming(True)
state.tools.clear()
state.pending_tool_calls.add("id")
state.error = "x"
session.config = AgentConfig("openai-chat:other")
""".strip().splitlines()


async def test_outside_an_edit_every_change_is_refused_with_the_remedy(session):
    before = session.snapshot(), session.conversation.clone()
    names = globals() | {"session": session, "conversation": session.conversation, "state": session.runtime_state}
    for change in CHANGES:
        with pytest.raises(SessionError, match=r"async with session\.edit\(\)"):
            exec(change, names)
    assert (session.snapshot(), session.conversation) == before


async def test_both_states_are_one_history_inside_an_edit_and_after_a_restart(session, server, agent, reopen):
    state = session.runtime_state
    async with session.edit() as draft:
        session.conversation.add_user_message("A")
        state.add_message(Message.assistant("B"))
        draft.conversation.add_user_message("C")
        del draft.runtime_state.messages[1]
        state.set_system_prompt("Be kind")
        assert (texts(session), state.message_count()) == (["First", "A", "B", "C"], 4)
    await ask(await reopen(agent))
    assert sent(server) == ["Be kind", "First", "A", "B", "C", "Go"]


async def test_nobody_else_sees_a_draft_and_an_exception_drops_it(session):
    with pytest.raises(KeyError):
        async with session.edit():
            session.conversation.clear()
            assert (texts(session), contextvars.Context().run(texts, session)) == ([], ["First", "Ok"])
            raise KeyError
    assert texts(session) == ["First", "Ok"]


async def test_an_edit_is_one_entry_even_if_nested_and_none_if_it_changes_nothing(session):
    async with session.edit():
        session.runtime_state.replace_messages(session.conversation.messages)
    async with session.edit():
        session.conversation.add_user_message("A")
        async with session.edit():
            session.runtime_state.set_max_messages(9)
    assert [event.event_type async for event in session.events()].count("edited") == 1
    assert (texts(session)[-1], session.runtime_state.get_max_messages()) == ("A", 9)


async def test_tools_can_be_swapped(serve, runtime):
    server = serve([call("shout", text="a"), call("echo", text="a")], "Done")
    session = await runtime.session(Agent(server.model(), tools=[echo]))
    async with session.edit():
        session.runtime_state.set_tools([shout])
    assert [one.name for one in session.runtime_state.tools] == ["shout"]
    assert {use.name: use.output for use in (await ask(session)).tools_used} == {"shout": "A", "echo": None}
    assert [one["function"]["name"] for one in server.requests[0]["tools"]] == ["shout"]


async def test_the_model_and_thinking_level_change_for_one_session_only(session, server, agent, runtime):
    async with session.edit():
        session.config = AgentConfig(other := server.model("other"), "high")
        assert session.config.thinking_level == "high"
    await ask(session)
    assert (session.snapshot().model, session.snapshot().thinking_level) == (other, "high")
    async with session.edit() as draft:
        draft.thinking_level = None
    await ask(session)
    await ask(await runtime.session(agent))
    asked = [(body["model"], body.get("reasoning_effort")) for body in server.requests[1:]]
    assert asked == [("other", "high"), ("other", None), ("test-model", None)]


async def test_a_model_given_by_name_outlasts_a_restart(session, server, agent, reopen, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    async with session.edit() as draft:
        draft.model = "openai-chat:other"
    await ask(await reopen(agent))
    assert server.requests[-1]["model"] == "other"


async def test_clear_forgets_the_accounts_while_reset_keeps_them(serve, runtime):
    session = await runtime.session(Agent(serve(Reply("Ok", usage=(9, 1)), Failure(400)).model(), instructions="Hi"))
    await ask(session)
    with pytest.raises(RunError):
        await ask(session)
    state, conversation = session.runtime_state, session.conversation
    async with session.edit():
        state.reset()
    assert (state.messages, state.error, state.system_prompt, conversation.total_tokens) == ([], None, "Hi", 10)
    async with session.edit():
        conversation.clear()
    assert conversation == conversation.default()


async def test_an_edit_during_a_reply_lands_at_the_turn_boundary_and_keeps_that_turn(serve, runtime):
    hold = threading.Event()
    server = serve("Old answer", Reply("Calling", [call("echo", text="result")], hold=hold), "Done")
    session = await runtime.session(Agent(server.model(), tools=[echo]))
    await ask(session, "Old question")
    run = await session.send("New question")
    await session.context.subscribe("text_delta").recv()
    async with session.edit():
        session.conversation.replace_messages(session.conversation.messages[2:])
        session.runtime_state.set_system_prompt("Changed")
    assert (texts(session)[0], session.runtime_state.system_prompt) == ("Old question", "")
    hold.set()
    await run.output()
    assert sent(server) == ["Changed", "New question", "Calling", "result"]


async def test_a_tool_can_edit_its_own_session(serve, runtime):
    async def switch() -> None:
        async with session.edit():
            session.runtime_state.set_system_prompt("Switched")

    server = serve(call("switch"), "Done")
    session = await runtime.session(Agent(server.model(), tools=[switch]))
    await ask(session)
    assert sent(server)[0] == "Switched"


async def test_edits_side_by_side_each_add_their_message(session):
    async def add(text):
        async with session.edit():
            await asyncio.sleep(0.01)
            session.conversation.add_user_message(text)

    await asyncio.gather(add("A"), add("B"))
    assert sorted(texts(session)[2:]) == ["A", "B"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("draft.runtime_state.add_message('hello')", "must be Message objects"),
        ("draft.runtime_state.set_tools([echo, echo])", "used twice"),
        ("draft.runtime_state.set_system_prompt(5)", "cannot be stored"),
        ("draft.runtime_state.max_messages = -1", "max_messages"),
        ("draft.conversation.iteration = 'many'", "cannot be stored"),
        ("draft.conversation.total_tokens = 2**70", "total_tokens"),
        ("draft.conversation.input_tokens = -5", "input_tokens"),
        ("draft.thinking_level = 'extreme'", "thinking_level must be one of"),
        ("draft.model = 'nobody:model'", "nobody"),
        ("draft.runtime_state.set_streaming(True)", "is_streaming"),
        ("draft.runtime_state.error = 'Invented'", "error"),
    ],
)
async def test_a_wrong_edit_is_refused_whole_and_the_session_goes_on(session, change, message):
    with pytest.raises(ConfigError, match=message):
        async with session.edit() as draft:
            draft.conversation.add_user_message("Lost")
            exec(change, globals() | {"draft": draft})
    await ask(session)
    assert texts(session) == ["First", "Ok", "Go", "Ok"]


@pytest.mark.parametrize("limit", [1, 2, 3, 4, 5])
async def test_any_limit_holds_exactly_with_valid_requests_and_a_whole_journal(serve, runtime, reopen, limit):
    counts = []

    def count() -> None:
        counts.append(session.runtime_state.message_count())

    agent = Agent(serve(*[[call("count"), call("count")]] * 3, "Done").model(), tools=[count])
    session = await runtime.session(agent, "chat")
    async with session.edit():
        session.runtime_state.set_max_messages(limit)
    output = await ask(session)
    assert (output.value, len(output.tools_used), max(counts)) == ("Done", 6, limit)
    stored = [event.data.message async for event in session.events() if hasattr(event.data, "message")]
    assert len(stored) == 11
    assert session.conversation.messages == (await reopen(agent)).conversation.messages == stored[-limit:]


async def test_lowering_the_limit_drops_at_once_and_raising_it_brings_nothing_back(session):
    for limit in (1, 0):
        async with session.edit():
            session.runtime_state.set_max_messages(limit)
        assert texts(session) == ["Ok"]


async def test_tool_results_follow_compaction(serve, runtime):
    server = serve(*[call("echo", text=f"{n} " * 200) for n in range(4)], "Done", "A summary")
    session = await runtime.session(Agent(server.model(context_window=50_000), tools=[echo]))
    await ask(session)
    assert len(session.conversation.tool_results) == 4
    await session.compact()
    assert [result.content[0] for result in session.conversation.tool_results] == ["3"]
    assert session.conversation.stop_reason is StopReason.STOP
