"""Chromium drives the parts of the inspector that span sessions, and workflows."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from typing import Literal

from playwright.sync_api import expect
from pydantic import BaseModel, Field

from perdure import Agent, Deny, Flow, Hooks, Runtime, Schedule, ToolError, background, handoff, testing, workflow
from perdure.server import AgentServer
from perdure.toolsets import CodeMode
from tests.operations.conftest import Bank, crash_in_payment, says, scripted
from tests.server.browser import MARKUP, page, sign_in, status, type_in
from tests.server.conftest import TOKEN, cause, eventually, refund, running
from tests.support.chat_server import Failure, Reply, call

__all__ = ["page"]


class Address(BaseModel):
    postcode: str = Field(pattern=r"^\d{4}$")


class Payout(BaseModel):
    method: Literal["card", "voucher"]
    account: int
    address: Address
    notify: bool = True
    on: date | None = None
    channels: list[Literal["mail", "text"]] = []
    lines: list[int] = []


@workflow
async def claim(flow: Flow, order: str) -> Payout:
    """Settle a claim."""
    payout = await flow.ask(f"How is {order} paid?", Payout, timeout=timedelta(days=2, minutes=30))
    await flow.call(refund, order)
    await flow.receive("paid", int, timeout=timedelta(hours=3, seconds=59))
    await flow.receive("filed")
    return payout


async def wire(cents: int) -> str:
    """Send money."""
    await asyncio.Event().wait()


def test_a_workflow_is_started_answered_and_signalled_from_forms(start, page):
    client = start(claim)
    sign_in(page, client.url)
    page.get_by_label("order").fill("A17")
    page.get_by_role("button", name="Start").click()
    question = page.locator(".wait", has_text="How is A17 paid?")
    expect(question.locator(".left")).to_have_text("2 d left")
    question.get_by_label("voucher").check()
    question.get_by_label("text").check()
    for name, value in {"account": str(2**60 + 1), "postcode": "12", "lines": "[1, 2]"}.items():
        question.get_by_label(name).fill(value)
    question.get_by_role("button", name="Answer").click()
    expect(question.get_by_role("alert")).to_contain_text("address.postcode")
    question.get_by_label("postcode").fill("0150")
    question.get_by_role("button", name="Answer").click()
    expect(question).to_contain_text("answered by operator")

    page.get_by_role("button", name="Approve").click()
    expect(status(page)).to_have_text("waiting")
    expect(page.locator(".timeline .label")).to_have_text(["How is A17 paid?", "Approval", "refund", "paid"])
    expect(page.locator(".timeline .left")).to_have_text("3 h left")
    page.get_by_role("button", name="Send a signal…").click()
    type_in(page, "filed")  # before it is waited for
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_text("Send it from here").click()
    page.get_by_label("Value").fill("7")
    page.keyboard.press("Enter")
    expect(status(page)).to_have_text("finished")
    expect(page.locator(".wait", has_text="filed")).to_contain_text("received")
    [run] = client.ok("GET", "/v1/runs")["runs"]
    assert client.ok("GET", f"/v1/sessions/{run['session_id']}/runs/{run['run_id']}")["output"] == {
        "method": "voucher",
        "account": 2**60 + 1,
        "address": {"postcode": "0150"},
        "notify": True,
        "on": None,
        "channels": ["text"],
        "lines": [1, 2],
    }


def test_all_that_needs_a_person_is_in_one_place(serve, start, page):
    @workflow
    async def check(flow: Flow) -> bool:
        return await flow.ask(MARKUP, bool)

    model = serve(call("refund", order="A1"), call("refund", order="B2"), call("wire", cents=900), Failure(400, "No"))
    client = start(Agent(model.model(), name="shop", tools=[refund, wire]), check)
    mine, theirs, wired, failed = (client.create(agent="shop") for _ in range(4))
    client.say(mine, "Refund A1")
    [elsewhere] = client.say(theirs, "Refund B2")["pending"]
    client.say(wired, "Wire it", wait=0)
    eventually(lambda: client.stored(wired)[-1:] and client.stored(wired)[-1]["event_type"] == "tool_started")
    client.ok("POST", f"{wired}/interrupt")
    client.say(failed, "Fail")
    model.script = lambda _: "Done."
    assert client.say(failed, "A later success")["status"] == "finished"
    sign_in(page, client.url)
    expect(page).to_have_title("(4) perdure")
    page.keyboard.press("u")

    def card(words):
        return page.locator(".card", has_text=words)

    card("Refund A1").get_by_label("Reason").fill("half written")
    asked = client.say(asking := client.create(agent="check"), {})
    client.ok("POST", f"{theirs}/calls/{elsewhere['id']}/deny")
    expect(card("Refund B2")).to_contain_text("dealt with")
    expect(page.locator(".card").last).to_contain_text(MARKUP)
    expect(card("Refund A1").get_by_label("Reason")).to_have_value("half written")
    card("Refund A1").get_by_role("button", name="Approve").dblclick()
    expect(card("Refund A1").locator(".badge")).to_have_text("approved")
    page.get_by_label("No", exact=True).check()
    page.get_by_role("button", name="Answer", exact=True).click()
    expect(card("Wire it")).to_contain_text("900")
    card("Wire it").get_by_label("What it returned").fill("receipt 5")
    card("Wire it").get_by_role("button", name="It took effect").click()
    expect(page.locator("#needed")).to_have_text("1")
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)  # a later run has taken its place
    assert client.outcome(asking, asked)["output"] is False

    card("Wire it").get_by_role("link").click()
    expect(page.locator(".call:focus")).to_contain_text("operator found that it took effectreceipt 5")
    page.get_by_role("link", name="Runs").click()
    page.get_by_label("Status of runs").select_option("failed")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody").get_by_role("link", name="Fail").click()
    expect(page.locator(".failure")).to_be_focused()
    page.keyboard.press("u")
    page.get_by_role("button", name="Mark failures as seen").click()
    expect(page.locator("#needed")).to_be_empty()


def test_search_requests_failures_forks_and_spend(serve, start, page):
    def find(order: str) -> str:
        """Find an order."""
        if order.startswith("bad"):
            raise ToolError("No such order")
        return "It is in Ørsta"

    calls = [call("find", order=order) for order in ("bad1", "A17", "bad2")]
    model = serve(*(Reply(calls=[one], usage=(1000, 100)) for one in calls), Reply("Found.", usage=(2000, 0)))
    client = start(Agent(model.model("gpt-4o"), instructions="Be brief.", tools=[find]))
    client.say(session := client.create(metadata={"tenant": "acme"}), "Where is it?")
    for _ in range(51):
        client.create()
    sign_in(page, client.url)
    page.keyboard.press("/")
    page.keyboard.insert_text("in ørsta")
    expect(page.locator("#sessions mark")).to_have_text(["in Ørsta"])
    page.keyboard.press("Enter")
    expect(page.locator(".call:focus .gist")).to_have_text("order: A17")
    for order in ("bad1", "bad2", "bad1"):
        page.keyboard.press("f")
        expect(page.locator(".call:focus .gist")).to_have_text(f"order: {order}")

    expect(page.locator(".message > header", has_text="turn 2")).to_contain_text("$0.0035")
    page.get_by_role("button", name="Request of turn 2").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".tiles dd:not(.hint)")).to_contain_text(["1,000", "100", "$0.0035"])
    expect(dialog).to_contain_text("Rebuilt")
    expect(dialog.locator(".sent > b")).to_have_text(
        ["find", "instructions", "user", "assistant", "tool", "and its reply"]
    )
    page.keyboard.press("Escape")

    page.get_by_role("button", name="Fork from turn 1").click()
    page.locator(".note", has_text="Forked here from").get_by_role("link").click()
    expect(page).to_have_url(re.compile(session.rpartition("/")[2]))
    expect(page.locator(".message:focus")).to_contain_text("turn 1")

    page.get_by_role("link", name="Spend").click()
    page.get_by_label("Group by").select_option("tenant")
    expect(page.locator("tbody td")).to_have_text(["acme", "", "4", "5k", "300", "$0.0155"])  # the fork adds nothing
    expect(page.locator(".bars .series-0")).to_have_count(1)
    page.locator("tbody").get_by_role("link", name="acme").click()
    expect(page.locator("tbody a")).to_have_text(["Where is it?"])


def test_markdown_is_drawn_and_can_load_run_or_hide_nothing(serve, start, page):
    reply = (
        "# Title\n\n3. **bold**\n4. `<b>`\n\n| a |\n|--:|\n| 1 |\n\n```python\npass\n```\n\n"
        "[bank.example](https://elsewhere.example/x) ![alt](https://pictures.invalid/a.png) [b](JaVaScRiPt:hit=1) "
        f"[c](data:image/png;base64,AA) [d](/v1/sessions) {MARKUP} <!-- comment -->\n\n[hidden]: /secret\n\n"
        f"{'*' * 3000}deep{'*' * 3000}\n\nThe end"
    )
    client = start(Agent(serve(Reply(reply, hold=(hold := threading.Event()))).model()))
    client.say(session := client.create(), "Write", wait=0)
    sign_in(page, client.url, session)
    expect(page.locator(".streaming h1")).to_have_text("Title")
    hold.set()
    drawn = page.locator(".prose.markdown")
    expect(drawn.locator("ol[start='3'] li > *")).to_have_text(["bold", "<b>"])
    expect(drawn.locator("td")).to_have_css("text-align", "right")
    expect(drawn.locator("pre .keyword")).to_have_text("pass")
    expect(drawn.locator("a")).to_have_attribute("href", "https://elsewhere.example/x")
    for words in ("bank.example (elsewhere.example)", "a.png", MARKUP, "<!-- comment -->", "[hidden]: /secret", "deep"):
        expect(drawn).to_contain_text(words)
    assert page.locator("#view :is(script, img, iframe)").count() == 0


def test_every_page_says_when_the_server_cannot_be_reached(store, page):
    with running(AgentServer(runtime=Runtime(store), token=TOKEN)) as url:
        sign_in(page, url)
        page.keyboard.press("u")
        expect(page.get_by_text("Nothing needs you")).to_be_visible()
    expect(page.get_by_text("The server cannot be reached")).to_be_visible()
    with running(AgentServer(runtime=Runtime(store), token=TOKEN), port=int(url.rpartition(":")[2])):
        expect(page.get_by_text("The server cannot be reached")).to_be_hidden()


def test_handoffs_background_calls_and_schedules(serve, start, page):
    @workflow
    async def tidy(flow: Flow) -> str:
        return "tidied"

    script = [call("transfer_to_billing"), [call("refund", order="A17"), call("wire", cents=5)], "Both have started."]
    model = serve(lambda _: script.pop(0) if script else "It is refunded.").model()
    billing = Agent(model, name="billing", tools=[background(refund), background(wire)])
    triage = Agent(model, name="triage", tools=[handoff(billing)])
    client = start(triage, schedules=[Schedule(timedelta(seconds=1), tidy, {})])
    session = client.create(agent="triage")
    assert client.say(session, "Refund A17")["status"] == "finished"
    sign_in(page, client.url, session)
    expect(page.locator(".handoff")).to_have_text("triage handed the conversation to billing")
    expect(page.get_by_label("Message")).to_have_attribute("placeholder", "Message billing")
    expect(page.locator('.call[data-state="background"] > summary .name')).to_have_text(["refund", "wire"])
    expect(page.locator("#needed")).to_have_text("1")  # though the session itself has finished

    tray = page.get_by_role("list", name="In the background")
    tray.get_by_role("button", name="Approve").click()
    expect(page.get_by_text("refund has ended in the background")).to_be_visible()
    expect(page.get_by_text("It is refunded.")).to_be_visible()
    expect(tray.get_by_role("listitem")).to_have_count(1)
    tray.get_by_role("button", name="Cancel").click()
    expect(page.locator('.call .call[data-state="unknown"]')).to_be_visible()  # the same call, in its own session
    expect(page.locator(".banner")).to_contain_text("1 call may or may not")
    page.keyboard.press("u")
    expect(page.locator(".card")).to_contain_text("cents5")
    page.get_by_role("button", name="It did not").click()
    expect(page.locator("#needed")).to_be_empty()

    page.get_by_role("link", name="Schedules").click()
    expect(page.locator("tbody .left")).to_be_visible()
    page.locator("tbody a").click()
    expect(page.locator(".answer")).to_contain_text("tidied")


def test_a_script_is_shown_with_its_calls(serve, start, page):
    script = "for order in ['A1', 'B2']:\n    print(await refund(order=order))"
    client = start(Agent(serve(call("run_code", code=script), "Both.").model(), tools=[CodeMode([refund])]))
    client.say(session := client.create(), "Refund both")
    sign_in(page, client.url, session)
    expect(page.locator(".arguments > pre[data-language=python]")).to_have_text(script)
    for order in ("A1", "B2"):
        page.locator(".approval", has_text=order).get_by_role("button", name="Approve").click()
    expect(page.locator('.nested .call[data-state="ok"] .gist')).to_have_text(["order: A1", "order: B2"])


def test_a_server_with_no_agents_shows_what_workers_do_and_has_them_try_again(serve, start, store, page):
    agent = Agent(serve(Failure(400, "No"), "Mended.").model(), name="shop")
    with Runtime(store) as runtime:
        failing = runtime.run_sync(runtime.start(agent, "Fail", session="failing"))
        runtime.run_sync(runtime.start(agent, "Later", session="later", at=datetime.now(UTC) + timedelta(days=3.01)))
        sign_in(page, start().url, "later")
        expect(page.locator(".queue .left")).to_have_text("3 d left")
        page.keyboard.press("u")
        expect(page.locator(".banner")).to_contain_text("No worker has “shop”, which holds up 1 session")
        start(agent, schedules=[Schedule("0 3 1 1 *", agent, "Sum up", name="yearly")])  # a server is a worker too
        expect(page.locator(".banner")).to_have_count(0)
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("#needed")).to_be_empty()
        assert runtime.run_sync(failing.result(timeout=20)) == "Mended."
        page.get_by_role("link", name="Schedules").click()
        expect(page.locator("tbody")).to_contain_text("yearly")


def test_an_unknown_outcome_in_a_background_agent_is_named_and_settled_where_it_is(start, store, page):
    bank = Bank()
    clerk = scripted(testing.call("pay", cents=900), says(), tools=[bank.pay])
    agent = scripted(testing.call("clerk", task="Pay"), says(), says(), name="shop", tools=[background(clerk)])

    async def send(runtime):
        await (await runtime.session(agent, "s")).run("Go")

    with ThreadPoolExecutor(1) as thread:  # this one has the browser's event loop
        thread.submit(asyncio.run, crash_in_payment(store, bank, send)).result()
    sign_in(page, start(agent).url)
    page.keyboard.press("u")
    expect(page.locator(".card")).to_contain_text(re.compile("pay, called within clerk, may or may not.*900"))
    page.get_by_role("button", name="It took effect").click()
    expect(page.locator("#needed")).to_be_empty()
    page.locator(".card").get_by_role("link").click()
    expect(page.locator(".call .call .call[data-state=settled]")).to_contain_text("900")
    expect(page.locator(".banner")).to_have_count(0)
    assert bank.attempts == 1


def test_a_prompt_that_a_guard_has_denied_is_not_offered_to_be_tried_again(serve, start, page):
    hooks = Hooks(on_input=lambda ctx, text: Deny("No secrets.") if "secret" in text else None)
    client = start(Agent(serve(Failure(400, "No")).model(), hooks=hooks))
    client.say(session := client.create(), "A secret")
    assert cause(client.post(f"{session}/resume")) == (409, "conflict")
    sign_in(page, client.url, session)
    again = page.get_by_role("button", name="Try again")
    expect(page.locator(".failure")).to_contain_text("No secrets.")
    expect(page.locator(".banner")).to_have_text("The last run failed.")
    page.get_by_role("link", name="Needs you").click()
    expect(page.locator(".card")).to_contain_text("No secrets.")
    expect(again).to_have_count(0)
    client.say(session, "Hello")
    page.locator(".card").first.get_by_role("link").click()
    expect(page.locator(".banner").get_by_role("button")).to_have_text("Try again")
