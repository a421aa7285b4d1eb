"""What the engine's other features look like through each front end."""

import random
import sys
import threading

import pytest

from perdure import (
    Agent,
    Budget,
    Compaction,
    Deny,
    Hooks,
    Limits,
    Runtime,
    UnknownOutcomeError,
    background,
    handoff,
    tool,
)
from perdure.mcp import MCPServer
from perdure.server import AgentServer, kept_threads
from perdure.server.thread import Thread
from perdure.toolsets import CodeMode, ToolSearch
from tests.mcp.test_elicitation import ASKING_PEER
from tests.server import test_agui, test_ai_sdk
from tests.server.clients import LOCATE, claim, js, read  # noqa: F401
from tests.server.conftest import TOKEN, Client, add, eventually, refund, running
from tests.server.test_openai import HI, TOOLS, answered, complete, sdk
from tests.support.chat_server import Reply, call


class AgUi(test_agui.Page):
    def edit(self, old, new):
        self.do(
            """const at = agent.messages.findIndex((one) => one.content == old);
            agent.setMessages([...agent.messages.slice(0, at), { ...agent.messages[at], content }])""",
            old=old,
            content=new,
        )
        self.run()

    def reconnect(self):
        self.run()

    def regenerate(self):
        self.do("agent.setMessages(agent.messages.slice(0, agent.messages.findLastIndex((m) => m.role == 'user') + 1))")
        self.run()

    def answer(self, value):
        self.resume(self.do("return agent.events.at(-1)"), value)

    @property
    def tasks(self):
        return self.do("return agent.events.find((one) => one.name == 'background')?.value.tasks")

    @property
    def texts(self):
        return [one["content"] for one in self.messages if one["role"] != "tool" and one.get("content")]


class AiSdk(test_ai_sdk.Page):
    def edit(self, old, new):
        message_id = next(one["id"] for one in self.messages if one["parts"][0].get("text") == old)
        self.do("chat.sendMessage(message)", message={"text": new, "messageId": message_id})

    def reconnect(self):
        self.do("chat.resumeStream()")

    def regenerate(self):
        self.do("chat.regenerate()")

    def answer(self, value):
        for part in [one for one in self.parts if one["type"] == "dynamic-tool" and one["state"] == "input-available"]:
            self.do(
                "chat.addToolOutput({ tool: 'question', toolCallId, output })",
                toolCallId=part["toolCallId"],
                output=value,
            )

    @property
    def tasks(self):
        return self.get("chat.data.splice(0).find((one) => one.type == 'data-background')?.data.tasks")

    @property
    def texts(self):
        return [part["text"] for part in self.parts if part["type"] == "text"]


@pytest.fixture(params=[AgUi, AiSdk])
def page(request, js):  # noqa: F811
    return lambda client: request.param(js, client)


def test_a_denied_answer_is_never_shown_and_a_replaced_one_is(serve, start, page):
    def screen(ctx, text):
        return Deny("Not for users") if "secret" in text else text.replace("4242", "…")

    model = serve(Reply("The secret is 7.", reasoning="A secret."), "Card 4242.")
    ours = page(start(Agent(model.model(), hooks=Hooks(on_output=screen))))
    assert "Not for users" in str(ours.say("Tell"))
    ours.say("Which card?")
    assert ours.texts == ["Tell", "Which card?", "Card …."] and "secret" not in str(ours.messages)


def test_going_back_does_not_bring_back_what_a_guard_took_out(serve, start, page):
    def screen(ctx, text):
        return Deny("Rude") if "fool" in text else text.replace("4242", "…")

    model = serve("1", "2")
    client = start(Agent(model.model(), hooks=Hooks(on_input=screen)))
    ours, held = page(client), [("a", "You fool"), ("b", "Card 4242")]
    if isinstance(ours, AgUi):
        ours.do("agent.setMessages(held)", held=[{"id": id, "role": "user", "content": text} for id, text in held])
    else:
        held = [{"id": id, "role": "user", "parts": [{"type": "text", "text": text}]} for id, text in held]
        ours.get("chat.messages = held", held=held)
    ours.say("Again 4242")
    ours.edit("Again 4242", "Thanks")
    assert read(model) == ["Card …", "Thanks"]


def test_another_reply_to_a_run_that_has_reached_its_budget_repeats_no_call(serve, store, page):
    cap, paid = {"ann": 1}, []
    model = serve(lambda body: Reply(calls=[call("pay")], usage=(10, 2)) if len(body["messages"]) == 1 else "Paid.")
    agent = Agent(model.model(), tools=[tool(lambda: paid.append(1), name="pay", description="Pay.")])
    runtime = Runtime(store, budgets=[Budget("owner", tokens=cap.get, per="month")])
    with running(AgentServer(agent, runtime=runtime, authenticate=lambda _: "ann")) as url, Client(url) as client:
        ours = page(client)
        assert "budget" in str(ours.say("Pay"))
        ours.regenerate()
        cap.clear()
        ours.regenerate()
        assert (ours.texts, paid) == (["Pay", "Paid."], [1])


def test_going_back_to_before_a_compaction(serve, start, page):
    model = serve(lambda body: f"Noted {len(body['messages'])}.")
    agent = Agent(model.model(context_window=3000), compaction=Compaction(threshold=0.3))
    ours = page(start(agent))
    for text in ("First", "Second", *(f"{word} " * 300 for word in ("long", "more", "most", "last"))):
        ours.say(text)
    assert "Second" not in read(model) and len(ours.texts) == 12
    ours.edit("Second", "Other")
    assert ours.texts[:-1] == read(model) == ["First", "Noted 1.", "Other"]


def test_a_handoff_and_a_tool_that_ends_the_run(serve, start, page):
    @tool(ends_run=True)
    def submit() -> str:
        """Hand it in."""
        return "Submitted."

    model = serve(call("transfer_to_billing"), "Billing here.", call("submit"))
    ours = page(start(Agent(model.model(), tools=[handoff(Agent(model.model(), name="billing", tools=[submit]))])))
    ours.say("Bill?")
    ours.say("Send it")
    assert ours.texts == ["Bill?", "Billing here.", "Send it", "Submitted."]


@pytest.mark.parametrize("history", [None, lambda ctx, messages: messages[-3:]])
def test_going_back_undoes_the_handoffs_since(serve, start, page, history):
    to_billing = call("transfer_to_billing")
    first, second = serve("Hello.", to_billing, "From nine.", to_billing), serve("Billing.", "Paid.", "Due.", "Sent.")
    billing = Agent(second.model(), name="billing")
    ours = page(start(Agent(first.model(), tools=[handoff(billing, history=history)])))
    for text in ("Hi", "Bill?", "Paid?"):
        ours.say(text)
    ours.edit("Paid?", "Due?")
    assert ours.texts[-3:] == ["Billing.", "Due?", "Due."]
    ours.edit("Bill?", "Open?")
    assert ours.texts[:-1] == read(first) == ["Hi", "Hello.", "Open?"]
    ours.say("Bill?")
    assert ours.texts[-3:] == ["From nine.", "Bill?", "Sent."]


def test_a_reconnect_brings_the_reply_to_a_background_call(serve, start, page):
    done = threading.Event()

    def research() -> str:
        """Take a long time."""
        done.wait(20)
        return "Found."

    model = serve(call("research"), "Started.", "It was found.")
    ours = page(client := start(Agent(model.model(), tools=[background(research)])))
    ours.say("Look")
    done.set()
    eventually(lambda: len(model.requests) == 3 and client.ok("GET", "/v1/sessions", status="finished")["sessions"])
    ours.reconnect()
    assert ours.texts == ["Look", "Started.", "It was found."]


def test_going_back_keeps_what_has_been_learnt_of_earlier_calls(serve, start, page):
    done = threading.Event()

    def pay() -> str:
        """Take a long time."""
        done.wait(20)
        raise UnknownOutcomeError("the bank did not answer")

    model = serve(lambda body: call("pay") if body["messages"][-1]["content"] == "Pay" else "Noted.")
    ours = page(client := start(Agent(model.model(), tools=[background(pay)])))
    ours.say("Pay")
    ours.say("Open?")
    done.set()
    [run] = eventually(lambda: client.ok("GET", "/v1/runs", unknown=True, status="finished")["runs"])
    client.ok("POST", f"/v1/sessions/{run['session_id']}/calls/{run['unknown'][0]['id']}/settle", {"happened": True})
    for old, new in [("Open?", "Closed?"), ("Closed?", "When?")]:
        ours.edit(old, new)
        told = " ".join(filter(None, read(model)))
        assert (told.count("did not answer"), told.count("it took effect"), told.count(old)) == (1, 1, 0)
        assert ours.texts == ["Pay", "Noted.", new, "Noted."]
    ours.edit("Pay", "Hi")
    assert read(model) == ["Hi"]


def test_a_background_calls_question_and_approval_are_told_and_hold_nothing_up(serve, start, page):
    model = serve(call("claim", order="A"), "Started.", "From nine.", "Still waiting.", "Settled.")
    ours = page(client := start(Agent(model.model(), tools=[background(claim)])))
    ours.say("Claim")
    [task] = ours.tasks
    session = "/v1/sessions/" + task["session_id"].partition("/")[0]
    eventually(lambda: client.ok("GET", session).get("waits"))
    ours.say("Open?")
    [question] = ours.tasks[0]["waits"]
    client.ok("POST", f"{session}/waits/{question['id']}/answer", {"value": 5})
    eventually(lambda: client.ok("GET", session)["pending"])
    ours.say("Well?")
    [pending] = ours.tasks[0]["pending"]
    client.ok("POST", f"{session}/calls/{pending['id']}/approve", {})
    eventually(lambda: client.get(f"{session}/runs/{task['id']}").json().get("status") == "finished")
    ours.reconnect()
    assert ours.texts[-2:] == ["Still waiting.", "Settled."] and ours.tasks is None


def test_a_kept_thread_reads_only_what_is_new_and_ends_with_its_session(serve, start, page, monkeypatch):
    monkeypatch.setattr(kept_threads, "_WORTH_KEEPING", 1)
    made = []
    monkeypatch.setattr(kept_threads, "Thread", lambda id: made.append(id) or Thread(id))
    model = serve(lambda body: f"Noted {len(body['messages'])}.")
    ours = page(client := start(Agent(model.model())))
    ours.say("One")
    client.say(session := f"/v1/sessions/{made[0]}", "Elsewhere")
    ours.say("Two")
    assert read(model)[::2] == ["One", "Elsewhere", "Two"] and ours.texts[-1] == "Noted 5." and len(made) == 1

    client.ok("DELETE", session)
    elsewhere = start(Agent(model.model()))
    for text in "abcd":
        page(elsewhere).say(text)
    (afresh := page(client)).reconnect()
    assert afresh.texts[-1] == "Noted 7." and "One" not in afresh.texts


@pytest.mark.parametrize(("protocol", "is_nested"), [("modern", False), ("legacy", False), ("legacy", True)])
def test_an_mcp_servers_questions_are_put_to_the_user(serve, start, page, tmp_path, protocol, is_nested):
    till = MCPServer(sys.executable, ASKING_PEER, tmp_path, protocol=protocol)
    script = "import asyncio\nawait asyncio.gather(pay(order='A'), pay(order='B'))"
    calls = [call("run_code", code=script)] if is_nested else [call("pay", order=order) for order in "AB"]
    model = serve(Reply(calls=calls), "Paid.")
    ours = page(client := start(Agent(model.model(), tools=[CodeMode([till]) if is_nested else till])))
    ours.say("Pay")
    (page(client) if isinstance(ours, AgUi) else ours).reconnect()
    for _ in "AB":  # which may come together
        if ours.texts == ["Pay"]:
            ours.answer({"last4": "4242"})
    assert ours.texts == ["Pay", "Paid."]
    assert sorted((tmp_path / "effects").read_text().splitlines()) == ["paid A", "paid B"]


def test_a_question_that_is_held_open_blocks_new_messages_until_it_is_cancelled(serve, start, js, tmp_path):  # noqa: F811
    model = serve(call("pay", order="A"), "As you wish.")
    client = start(Agent(model.model(), tools=[MCPServer(sys.executable, ASKING_PEER, tmp_path)]))
    last = (ours := AgUi(js, client)).say("Pay")
    request = {"threadId": "thread-1", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Hello?"}]}
    assert client.post("/v1/ag-ui/agent", json=request).status_code == 409
    ours.add("Never mind").resume(last, None, "cancelled")
    assert ours.texts == ["Pay", "Never mind", "As you wish."]


def test_a_clients_tools_follow_a_handoff_and_replace_no_hidden_tool(serve, start):
    model = serve(call("transfer_to_billing"), call("locate"), "In Oslo.")
    hidden = [ToolSearch([refund]), tool(lambda: "", name="wipe", description="Wipe.", when=lambda ctx: False)]
    tools = [*TOOLS, *({"type": "function", "function": {"name": name, **LOCATE}} for name in ("refund", "wipe"))]
    with sdk(start(Agent(model.model(), tools=[handoff(Agent(model.model(), name="billing", tools=hidden))]))) as api:
        messages = answered(HI, complete(api, False, messages=HI, tools=tools), "Oslo")
        assert complete(api, False, messages=messages, tools=tools).choices[0].message.content == "In Oslo."
    assert [one["function"]["name"] for one in model.requests[-1]["tools"]] == ["search_tools", "locate"]
    assert read(model)[-1] == "Oslo"


@pytest.mark.parametrize("user", ["agUi", "aiSdk"])
def test_whatever_a_user_does_the_client_ends_up_with_the_journals_messages(serve, start, js, user):  # noqa: F811
    chance = random.Random(3)
    calls = [
        call("add", a=1, b=2),
        call("locate"),
        call("refund", order="A"),
        call("claim", order="B"),
        call("clerk", task="Go"),
    ]

    def script(body):
        text = f"Word {chance.random()}"
        return Reply(text, chance.sample(calls, chance.choice([0, 0, 1, 2, 3])), delay=0.003)

    clerk = serve(lambda body: "Done." if body["messages"][-1]["role"] == "tool" else call("refund", order="C"))
    tools = [add, refund, claim, Agent(clerk.model(), name="clerk", tools=[refund]).as_tool()]
    client = start(Agent(serve(script).model(), tools=tools, limits=Limits(max_identical_calls=None)))
    settings = {"url": client.url, "token": TOKEN, "locate": LOCATE, "seed": 23_757, "steps": 20}
    held, stored = js(f"return randomUsers.{user}(settings)", settings=settings)
    assert held == stored and held
