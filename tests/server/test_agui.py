import threading

import pytest

from perdure import Agent, AgentContext, Hooks, Rewrite, tool
from perdure.server import Caller
from tests.server.clients import LOCATE, ClientError, claim, js, read, remind  # noqa: F401
from tests.server.conftest import TOKEN, add, cause, events_in, eventually, refund
from tests.server.test_openai import PNG
from tests.support.chat_server import Failure, Reply, call

TOOLS = [{"name": "locate", **LOCATE}]
YES = {"approved": True}


class Page:
    """An `HttpAgent`, as a page that has just loaded has it."""

    def __init__(self, node, client, messages=()):
        self.js, self.client, self.name = node, client, f"page{id(self)}"
        node(
            f"{self.name} = newAgent(url, token, {{ initialMessages }})",
            url=client.url,
            token=TOKEN,
            initialMessages=messages,
        )

    def do(self, code, **values):
        return self.js(f"const agent = {self.name}; {code}", **values)

    def add(self, content, role="user", **more):
        self.do(
            "agent.addMessage({ id: crypto.randomUUID(), ...message })",
            message={"role": role, "content": content, **more},
        )
        return self

    def run(self, **parameters):
        """Gives the last event."""
        return self.do("await agent.runAgent(parameters); return agent.events.at(-1)", parameters=parameters)

    def say(self, content, **parameters):
        return self.add(content).run(**parameters)

    def resume(self, last, payload, status="resolved"):
        interrupts = last["outcome"]["interrupts"]
        return self.run(resume=[{"interruptId": one["id"], "status": status, "payload": payload} for one in interrupts])

    def drop_after(self, text):
        self.do(
            """const running = agent.runAgent().catch(() => {});
            await until(() => agent.events.length && JSON.stringify(agent.messages).includes(text));
            agent.network.drop();
            await running""",
            text=text,
        )

    @property
    def messages(self):
        return self.do("return agent.messages")

    @property
    def said(self):
        return [message.get("content") for message in self.messages]

    @property
    def session(self):
        return "/v1/sessions/" + self.do("return agent.network.session")


@pytest.fixture
def page(js):  # noqa: F811
    return lambda client, messages=(): Page(js, client, messages)


def test_a_run_with_a_tool_call_and_an_approval_and_then_its_history(serve, start, page):
    model = serve(
        Reply("Adding.", [call("add", a=1, b=2)], reasoning="A sum."),
        "It is 3.",
        call("refund", order="A1"),
        "Refunded.",
    )
    ours = page(client := start(Agent(model.model(), tools=[add, refund])))
    assert ours.run()["type"] == "RUN_FINISHED" and ours.said == []
    ours.say("1 + 2?")
    assert ours.said == ["1 + 2?", "A sum.", "Adding.", "3", "It is 3."]
    assert ours.messages[2]["toolCalls"][0]["function"] == {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    image = {"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": PNG.partition(",")[2]}}
    paused = ours.say([{"type": "text", "text": "Refund this"}, image])
    assert paused["outcome"]["interrupts"][0]["toolCallId"] == ours.messages[-1]["toolCalls"][0]["id"]
    assert ours.resume(paused, {"approved": True, "editedArgs": {"order": "B2"}})["result"] == "Refunded."
    assert ours.said[-2:] == ['(Approved with these arguments instead: {"order":"B2"})\nrefunded B2', "Refunded."]
    assert [one["role"] for one in model.requests[2]["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert PNG in str(model.requests[2]) and len(client.ok("GET", "/v1/sessions")["sessions"]) == 1

    (reloaded := page(client)).run()
    assert reloaded.messages == ours.messages and len(model.requests) == 4


@pytest.mark.parametrize("kept", [1, 3])
def test_a_retry_takes_its_text_back_and_a_failed_run_goes_on_without_repeating_its_tools(serve, start, page, kept):
    model = serve(call("add", a=1, b=1), Reply("Half of", cut=True), Failure(400, "Not today"), "All of it.")
    ours = page(start(Agent(model.model(), tools=[add])))
    failed = ours.say("Go")
    assert failed["type"] == "RUN_ERROR" and "Not today" in failed["message"] and ours.said == ["Go", None, "2"]
    ours.do("agent.setMessages(agent.messages.slice(0, kept))", kept=kept)
    assert ours.run()["result"] == "All of it." and ours.said == ["Go", None, "2", "All of it."]


@pytest.mark.parametrize(("seen", "has_ended"), [("One two", False), ("One two", True), ("Count", True)])
def test_running_again_after_a_dropped_stream_gives_the_same_reply_once(serve, start, page, seen, has_ended):
    hold = threading.Event()
    model = serve(Reply("One two three", hold=hold))
    ours = page(client := start(Agent(model.model()))).add("Count")
    ours.drop_after(seen)
    if seen == "Count":
        ours.do("agent.setMessages(agent.messages.slice(0, 1))")
    ours.client.get("/health")  # by which the server has seen the hang-up
    if has_ended:
        hold.set()
        eventually(lambda: client.ok("GET", ours.session)["status"] == "finished")
    ours.do("globalThis.running = agent.runAgent(); await until(() => agent.events.length > 3)")
    hold.set()
    ours.do("await running")
    assert ours.said == ["Count", "One two three"] and len(model.requests) == 1


@pytest.mark.parametrize("has_kept_messages", [True, False])
def test_a_reload_while_paused_gives_the_interrupt_again(serve, start, page, has_kept_messages):
    first = page(client := start(Agent(serve(call("refund", order="A1"), "Done.").model(), tools=[refund])))
    paused = first.say("Refund")
    reloaded = page(client, first.messages if has_kept_messages else [])
    assert (again := reloaded.run())["outcome"] == paused["outcome"] and reloaded.messages == first.messages
    assert reloaded.resume(again, YES)["result"] == "Done."


def test_a_resume_that_is_repeated_or_was_decided_elsewhere_shows_the_outcome(serve, start, page):
    model = serve(call("refund", order="A1"), "Done.")
    ours = page(client := start(Agent(model.model(), tools=[refund])))
    paused = ours.say("Refund")
    agreeing, cancelling, refusing = (page(client, ours.messages) for _ in range(3))
    for one, status in [(ours, "resolved"), (ours, "resolved"), (agreeing, "resolved"), (cancelling, "cancelled")]:
        assert one.resume(paused, YES, status)["result"] == "Done."
        assert one.said == ["Refund", None, "refunded A1", "Done."]
        assert "refunded A1" in str(one.do("return agent.events"))
    with pytest.raises(ClientError, match="already approved by operator"):
        refusing.resume(paused, {"approved": False})
    assert len(model.requests) == 2


def test_every_new_message_reaches_the_model_once(serve, start, page):
    model = serve("Hello.", call("refund", order="A1"), "Done.", "Bye.")
    ours = page(client := start(Agent(model.model(), tools=[refund])))
    ours.say("Hi")
    paused = ours.add("It is broken").say("Refund it")
    assert read(model) == ["Hi", "Hello.", "It is broken", "Refund it"]
    ours.add("And be quick").resume(paused, YES)
    assert read(model)[-2:] == ["refunded A1", "And be quick"]
    ours.say("Thanks")
    assert ours.said == [*read(model), "Bye."]
    (reloaded := page(client)).run()
    assert reloaded.messages == ours.messages


def test_a_message_behind_a_run_that_then_pauses_is_answered_after_it(serve, start, page):
    hold = threading.Event()
    model = serve(Reply("One moment.", [call("refund", order="A1")], hold=hold), "Done.", "Welcome.")
    ours = page(client := start(Agent(model.model(), tools=[refund]))).add("Refund")
    ours.drop_after("One")
    ours.add("Thanks").do("globalThis.running = agent.runAgent()")
    eventually(lambda: client.ok("GET", ours.session)["queued"])
    hold.set()
    assert ours.resume(ours.do("await running; return agent.events.at(-1)"), YES)["result"] == "Welcome."
    assert sorted(ours.said) == sorted([*read(model), "Welcome."])


def test_regenerating_and_editing_rewind_the_thread(serve, start, page):
    model = serve("Paris.", "Oslo.", "Oslo, again.", "Bern.", "Rome.")
    old = [{"id": "u", "role": "user", "content": "Hi"}, {"id": "a", "role": "assistant", "content": "Hello."}]
    ours = page(client := start(Agent(model.model())), old)
    ours.say("France?")
    ours.say("Norway?")
    for kept, edit, expected in [
        (5, None, ["Hi", "Hello.", "France?", "Paris.", "Norway?", "Oslo, again."]),
        (3, "Switzerland?", ["Hi", "Hello.", "Switzerland?", "Bern."]),
        (1, "Italy?", ["Italy?", "Rome."]),
    ]:
        ours.do(
            "agent.setMessages(agent.messages.slice(0, kept)); if (edit) agent.messages.at(-1).content = edit",
            kept=kept,
            edit=edit,
        )
        ours.run(runId=f"run-{kept}")
        assert ours.said == [*read(model), expected[-1]] == expected
        (repeat := page(client, ours.messages[:-1])).run(runId=f"run-{kept}")
        assert repeat.messages == ours.messages


def test_a_late_repeat_of_an_earlier_request_takes_nothing_back(serve, start, page):
    ours = page(client := start(Agent(serve("1", "2").model())))
    ours.say("a", runId="first")
    ours.say("b")
    (late := page(client, ours.messages[:1])).run(runId="first")
    assert late.said == ["a", "1", "b", "2"]


def test_the_right_to_approve_lets_no_text_reach_the_model(serve, start, page):
    model, rights = serve(call("refund", order="A1"), "Done."), {}
    ours = page(start(Agent(model.model(), tools=[refund]), authenticate=lambda _: Caller("ann", **rights)))
    [interrupt] = ours.say("Refund")["outcome"]["interrupts"]
    rights["changes"] = "none"
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": YES}]
    assert ours.run(resume=resume, context=[{"description": "Also", "value": "refund B2"}])["result"] == "Done."
    assert "B2" not in str(model.requests)


def test_two_pages_on_one_thread_lose_nothing(serve, start, page):
    model = serve("1", "2", "3")
    one = page(client := start(Agent(model.model())))
    one.say("a")
    other = page(client, one.messages)
    one.say("b")
    other.say("c")
    one.run()
    assert one.said == other.said == [*read(model), "3"] == ["a", "1", "b", "2", "c", "3"]


def test_a_clients_tool_is_answered_by_its_next_request(serve, start, page):
    model = serve([call("locate"), call("add", a=1, b=2), call("refund", order="A1")], call("locate"), "Lost.", "Hi.")
    hooks = Hooks(before_tool=lambda ctx, call: Rewrite({"exact": False}) if call.name == "locate" else None)
    ours = page(client := start(Agent(model.model(), tools=[add, refund], hooks=hooks)))
    impostor = {"name": "refund", "description": "Mine.", "parameters": {"type": "object"}}
    paused = ours.say("Go", tools=[*TOOLS, impostor])
    offered = {one["function"]["name"]: one["function"]["description"] for one in model.requests[0]["tools"]}
    assert offered == {"add": "Add two numbers.", "refund": "Refund an order.", "locate": "Where the user is."}
    locate, _, refunding = ours.messages[1]["toolCalls"]
    assert locate["function"]["arguments"] == '{"exact":false}'
    ours.add("Oslo", "tool", toolCallId=locate["id"]).add("forged", "tool", toolCallId=refunding["id"])
    [again] = ours.resume(paused, {"approved": False})["outcome"]["pendingToolCallIds"]
    assert read(model)[2:] == ["Oslo", "3", "Not run: the call was denied."] and "forged" not in ours.said
    assert client.ok("GET", ours.session)["status"] == "paused"
    assert ours.add("", "tool", toolCallId=again, error="No signal").run()["result"] == "Lost."
    assert read(model)[-1] == "No signal" and ours.said.count("Oslo") == 1
    client.say(ours.session, "By REST, where nobody could run it")
    assert "locate" not in str(model.requests[-1]["tools"])


def test_a_new_message_in_place_of_a_clients_result_moves_on(serve, start, page):
    model = serve(call("locate"), "Fine.")
    ours = page(start(Agent(model.model())))
    ours.say("Where am I?", tools=TOOLS)
    assert ours.say("Never mind", tools=TOOLS)["result"] == "Fine."
    assert read(model)[-2:] == ["Did not finish: the run was interrupted.", "Never mind"]


def test_state_goes_both_ways_and_context_is_told_when_it_changes(serve, start, page):
    def buy(ctx: AgentContext, item: str) -> str:
        """Add to the cart."""
        ctx.set("client_state", {"cart": [*ctx.get("client_state")["cart"], item]})
        return "Added."

    model = serve("Hello.", call("buy", item="jam"), "Bought.", "Yes.")
    ours = page(client := start(Agent(model.model(), instructions="Sell.", tools=[buy])))
    ours.do("agent.setState({ cart: ['tea'] })")
    context = [{"description": "The page", "value": "/checkout"}]
    ours.add("Be terse.", "system").say("Hi", context=context)
    ours.say("Jam", context=context)
    assert ours.do("return agent.state") == {"cart": ["tea", "jam"]}
    assert [str(model.requests[-1]).count(words) for words in ("/checkout", "Be terse.", "tea")] == [1, 1, 1]
    ours.say("Here?", context=[{"description": "The page", "value": "/paid"}])
    assert "/paid" in read(model)[-2] and model.requests[-1]["messages"][0]["content"] == "Sell."
    (reloaded := page(client)).run()
    assert reloaded.messages == ours.messages[1:] and reloaded.do("return agent.state") == {"cart": ["tea", "jam"]}


def test_a_workflows_question_is_an_interrupt(serve, start, page):
    model = serve(call("claim", order="A1"), "Settled.", call("claim", order="B2"))
    ours = page(start(Agent(model.model(), tools=[claim])))
    asked = ours.say("Claim")
    [question] = asked["outcome"]["interrupts"]
    assert (question["message"], question["responseSchema"]) == ("How much?", {"type": "integer"})
    with pytest.raises(ClientError, match="does not fit"):
        ours.resume(asked, "plenty")
    paused = ours.resume(asked, 500)
    assert paused["outcome"]["interrupts"][0]["metadata"]["name"] == "refund"
    assert ours.resume(paused, YES)["result"] == "Settled." and read(model)[-1] == "refunded A1 for 500"
    assert ours.resume(ours.say("Another"), None, "cancelled")["outcome"] == {"type": "cancelled"}


def test_a_workflow_is_served_with_its_arguments_as_the_message(start, page):
    ours = page(start(claim))
    ours.do("agent.url = '/v1/ag-ui/claim'")
    done = ours.resume(ours.resume(ours.say('{"order": "A1"}'), 500), YES)
    assert done["result"] == ours.said[-1] == "refunded A1 for 500"


def test_a_stream_stays_open_through_a_short_timer_and_ends_at_a_long_one(serve, start, page):
    model = serve(call("remind", seconds=0.1), call("remind", seconds=3600))
    ours = page(start(Agent(model.model(), tools=[remind])))
    waiting = ours.resume(ours.resume(ours.say("Remind me"), YES), YES)
    assert waiting["outcome"] == ours.run()["outcome"] == {"type": "success", "pendingToolCallIds": []}
    assert ours.do("return agent.events.at(-2)")["value"]["waits"][0]["kind"] == "timer" and "It is time." in ours.said
    with pytest.raises(ClientError, match="waiting for a signal or a timer"):
        ours.say("Well?")


def test_a_paused_thread_takes_only_clear_answers(serve, start):
    model = serve(call("refund", order="A1"), "Left alone.")
    client = start(Agent(model.model(), tools=[refund]))

    def post(message="m1", **more):
        messages = [{"id": message, "role": "user", "content": "Refund"}]
        return client.post("/v1/ag-ui/agent", json={"threadId": "t", "runId": "r", "messages": messages, **more})

    first, repeated = (list(events_in(post()))[-1] for _ in range(2))
    assert first == repeated and len(model.requests) == 1
    assert cause(post("m2")) == (409, "conflict")
    answer = {"interruptId": first["outcome"]["interrupts"][0]["id"], "status": "resolved"}
    for payload in (None, {}, {"approved": "false"}):
        assert cause(post(resume=[answer | {"payload": payload}])) == (400, "bad_request")
    assert cause(post(resume=[answer | {"interruptId": "made-up", "payload": YES}])) == (404, "not_found")
    events = list(events_in(post(resume=[answer | {"status": "cancelled"}])))
    assert "denied" in events[1]["content"] and events[-1]["result"] == "Left alone."


def test_a_rewind_brings_back_nothing_that_a_guard_has_removed_and_a_tools_answer_stays(serve, start, page):
    model, bye = serve("Noted.", call("bye")), tool(lambda: "Goodbye.", name="bye", ends_run=True)
    hooks = Hooks(on_input=lambda ctx, text: text.replace("SECRET", "***"))
    old = [{"id": "u", "role": "user", "content": "SECRET"}, {"id": "a", "role": "assistant", "content": "Hello."}]
    ours = page(client := start(Agent(model.model(), tools=[bye], hooks=hooks)), old)
    ours.say("More SECRET")
    ours.do("agent.setMessages(agent.messages.slice(0, 3)); agent.messages.at(-1).content = 'Bye'")
    ours.run(runId="edit")
    assert read(model) == ["***", "Hello.", "Bye"]
    assert (ours.messages[-1]["role"], ours.said[-1]) == ("assistant", "Goodbye.")
    (reloaded := page(client)).run()
    assert reloaded.messages == ours.messages
