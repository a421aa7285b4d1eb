"""What the engine's other features look like through each front end."""

import random
import threading

import pytest

from perdure import Agent, Compaction, Deny, Hooks, Limits, background, handoff, tool
from perdure.toolsets import ToolSearch
from tests.server import test_agui, test_ai_sdk
from tests.server.clients import LOCATE, claim, js, read  # noqa: F401
from tests.server.conftest import TOKEN, add, eventually, refund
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

    @property
    def texts(self):
        return [one["content"] for one in self.messages if one["role"] != "tool" and one.get("content")]


class AiSdk(test_ai_sdk.Page):
    def edit(self, old, new):
        message_id = next(one["id"] for one in self.messages if one["parts"][0].get("text") == old)
        self.do("chat.sendMessage(message)", message={"text": new, "messageId": message_id})

    def reconnect(self):
        self.do("chat.resumeStream()")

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
