"""Chromium drives the inspector."""

import asyncio
import base64
import threading

from fastapi import FastAPI
from playwright.sync_api import expect

from perdure import Agent, Runtime, tool
from perdure import outputs as out
from perdure.server import AgentServer
from tests.server.browser import MARKUP, page, sign_in, status, type_in
from tests.server.conftest import TOKEN, Client, add, refund, running
from tests.server.test_openai import PNG
from tests.support.chat_server import Reply, call

__all__ = ["page"]


def test_a_run_with_an_approval_by_keyboard_alone(serve, start, page):
    hold = threading.Event()
    model = serve(
        call("refund", order="A17"), Reply("Refunded in full", hold=hold), call("refund", order="B2"), "Left."
    )
    client = start(Agent(model.model("gpt-4o"), name="support", tools=[refund]))
    page.goto(client.url)
    expect(page.get_by_label("Token")).to_be_focused()
    type_in(page, "wrong")
    expect(page.get_by_text("not this server's token")).to_be_visible()
    type_in(page, TOKEN)
    expect(page.get_by_role("heading", name="Start a session")).to_be_visible()

    page.keyboard.press("i")
    type_in(page, "Refund A17")
    expect(page.get_by_role("group", name="Approval of refund")).to_contain_text("A17")
    expect(status(page)).to_have_text("paused")
    for key in ("Escape", "a", "Tab"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Approve")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text("Approved by operator")).to_be_visible()
    expect(page.locator(".streaming")).to_have_text("Refunded in full")
    page.reload()  # in the middle of the reply
    expect(page.locator(".streaming")).to_have_text("Refunded in full")
    hold.set()
    expect(status(page)).to_have_text("finished")
    expect(page.get_by_text("Refunded in full")).to_have_count(1)
    expect(page.locator("#sessions a")).to_contain_text(["tokens · $0.0"])
    expect(page.locator(".timeline .label")).to_have_text(["turn 1", "refund", "turn 2"])
    expect(page.locator(".plot circle.reported")).to_have_count(2)

    page.keyboard.press("i")
    type_in(page, "And B2")
    expect(status(page)).to_have_text("paused")
    for key in ("Escape", "a", "Tab", "Tab", "Tab"):
        page.keyboard.press(key)
    type_in(page, "Out of time")
    expect(page.get_by_text("Denied by operator: Out of time")).to_be_visible()
    expect(page.get_by_text("Left.")).to_be_visible()

    page.get_by_role("button", name="Fork from turn 2").press("Enter")
    expect(page.locator("#sessions a")).to_have_count(2)
    expect(page.get_by_text("Refunded in full")).to_be_visible()
    expect(page.get_by_text("And B2")).to_have_count(0)
    page.keyboard.press("j")
    expect(page.get_by_text("And B2")).to_be_visible()

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_each_output_is_drawn_as_what_it_is_and_text_stays_text(serve, start, page):
    class Odd(out.ToolOutputModel):
        def handle_console(self):
            return ""

        def handle_api(self):
            return {"type": "table", "rows": MARKUP}

    def everything(note: str):
        """Return one output of each kind."""
        return [
            out.CodeOutputModel(content=f"def f(): pass  # {MARKUP}", language="python"),
            out.TableOutputModel(headers=[MARKUP], rows=[[MARKUP], ["1", "2"]]),
            out.FileListOutputModel(items=[out.FileInfo(name="<b>", path="src/deep/<b>", type="file")]),
            out.MediaOutputModel.from_bytes(base64.b64decode(PNG.partition(",")[2]), filename=MARKUP),
            out.MediaOutputModel.from_bytes(MARKUP.encode(), "text/html", "page.html"),
            out.ErrorOutputModel(error_type=MARKUP, message=MARKUP, context={MARKUP: MARKUP}),
            Odd(),
        ]

    @tool(approval=True)
    def pay(account: int, note: str) -> str:
        """Pay."""
        return f"paid {account}"

    model = serve(
        Reply(f"{MARKUP}\n```html\n{MARKUP}\n```", [call("everything", note=MARKUP), call(MARKUP)], reasoning=MARKUP),
        call("pay", account=2**60 + 1, note="safe\u202eevil"),
        "Paid.",
    )
    client = start(Agent(model.model(), tools=[everything, pay]))
    picture = {"type": "image_url", "url": "https://pictures.invalid/a.png"}
    client.say(session := client.create(metadata={MARKUP: MARKUP}), [MARKUP, picture])
    sign_in(page, client.url, session)

    group = page.locator(".group")
    expect(group.locator(".keyword").first).to_have_text("def")
    expect(group.locator("td")).to_have_text([MARKUP, "1", "2"])
    expect(group.locator(".tree span")).to_have_text(["src/deep/", "<b>"])
    expect(group.locator("img")).to_have_js_property("naturalWidth", 1)
    expect(group.locator(".error strong")).to_have_text(MARKUP)
    expect(group.locator("pre.code").last).to_contain_text('"rows"')
    assert page.evaluate("window.hit") is None
    assert page.locator("#view :is(script, img, iframe)").count() == 1
    assert page.locator(".transcript a").get_attribute("href").startswith("data:application/octet-stream")

    expect(page.locator(".approval dd")).to_have_text([str(2**60 + 1), "safe\\u{202e}evil"])
    page.get_by_role("button", name="Edit arguments").click()
    page.get_by_label("Arguments, as JSON").fill(f'{{"account": {2**60 + 3}, "note": ""}}')
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_text(f"paid {2**60 + 3}")).to_be_visible()


def test_sub_agents_steering_compaction_and_an_unknown_outcome(serve, start, page):
    async def wire() -> str:
        """Send money."""
        await asyncio.Event().wait()

    def report() -> str:
        """A long text."""
        return "word " * 500

    script = [
        call("clerk", task="Refund it"),
        call("refund", order="A1"),
        "All settled.",
        *[call("report")] * 4,
        call("wire"),
    ]
    model = serve(lambda body: script.pop(0) if body.get("tools") else "A summary.")
    clerk = Agent(model.model(), name="clerk", tools=[refund])
    client = start(Agent(model.model(context_window=2500), tools=[clerk.as_tool(), report, wire]))
    client.say(session := client.create(), "Go")
    sign_in(page, client.url, session)
    expect(page.locator(".nested .call .name")).to_have_text("refund")  # read from the sub-agent's journal

    page.get_by_label("Message").fill("Mind the limit")
    page.get_by_role("button", name="Steer").click()
    expect(page.locator(".queue")).to_contain_text("Mind the limit")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".nested").get_by_text("All settled.")).to_have_count(1)
    expect(page.locator(".message.user", has_text="Steering")).to_contain_text("Mind the limit")

    expect(page.locator('.call[data-state="running"] .name')).to_have_text(["wire"])
    page.keyboard.press("Control+.")
    page.locator(".banner", has_text="1 call may or may not").get_by_role("button").click()
    expect(page.locator('.call[data-state="unknown"]')).to_be_focused()
    expect(status(page)).to_have_text("interrupted")
    compactions = [event for event in client.stored(session) if event["event_type"] == "compacted"]
    assert page.locator(".plot .compaction").count() == len(compactions) > 0
    assert page.locator(".plot .window").count() == 1

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No sessions.")).to_be_visible()


def test_a_mounted_inspector_carries_on_across_a_restart(serve, store, page):
    model = serve(call("add", a=1, b=2), Reply("Lost words", hold=threading.Event()), "It is 3.")
    agent = Agent(model.model(), tools=[add])

    def application():
        agents = AgentServer(agent, runtime=Runtime(store, grace=0), token=TOKEN)
        app = FastAPI(lifespan=agents.lifespan)
        app.mount("/agents", agents)
        return app

    with running(application()) as url, Client(f"{url}/agents") as client:
        client.say(session := client.create(), "1 + 2?", wait=0)
        sign_in(page, client.url, session)
        expect(page.get_by_text("Lost words")).to_be_visible()
    expect(page.get_by_text("The connection is lost")).to_be_visible()
    with running(application(), port=int(url.rpartition(":")[2])):
        expect(page.locator(".transcript .prose")).to_have_text(["1 + 2?", "It is 3."])
        expect(page.locator(".call")).to_have_count(1)
        expect(page.locator(".banner")).to_have_count(0)
