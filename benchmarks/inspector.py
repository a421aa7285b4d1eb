"""Times the inspector in Chromium, on a store of many sessions and one long one.

    python benchmarks/inspector.py [--sessions 10000] [--turns 1000] [--store URL]

The journals are written straight into the store, spread over 30 days. Each time is from the key or click until the page
shows the result, with `perdure serve` in another process.
"""

import argparse
import asyncio
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from perdure.engine.sessions.host import new_session
from perdure.journal import entries as e
from perdure.ports.store import SessionInfo
from perdure.stores import open_store
from perdure.types.messages import Message, StopReason, TextPart, ToolCallPart, Usage

DAY_MS = 86_400_000
TENANTS = ["acme", "globex", "initech", "hooli", "stark", "wayne", "wonka", "tyrell", "soylent"]
ASKED = ["Where is order {}?", "Change the address of order {}", "Order {} came damaged", "Cancel order {}"]
REPLY = "Order **{}** has left the warehouse.\n\n- Carrier: `postnord`\n- Due: tomorrow\n\n" + "More words. " * 20


def journal(chance, number, turns, at):
    """Each run is a call and an answer."""
    model = chance.choice(["openai:gpt-4o", "openai:gpt-4o-mini"])
    for run in range(turns // 2):
        order, call, at = f"N{number}x{run}", f"call_{run}", at + 5_000
        usage = Usage(chance.randrange(900, 4000) + 40 * run, chance.randrange(20, 300), model=model)
        asking = Message("assistant", (TextPart("I will look."), ToolCallPart(call, "find", f'{{"order":"{order}"}}')))
        yield e.RunStarted(f"r{run}", "support", Message.user(chance.choice(ASKED).format(order)), at=at)
        yield e.ModelReplied(asking, StopReason.TOOL_USE, usage, 600, usage.input_tokens, at=at + 600)
        yield e.ToolStarted(call, "find", {"order": order}, at=at + 600)
        outcome = "error" if run % 100 == 50 else "ok"
        yield e.ToolFinished(call, "find", f"parcel-{order} " + "shipped " * 50, outcome, 200, at=at + 800)
        answer = Message.assistant(REPLY.format(order))
        yield e.ModelReplied(answer, StopReason.STOP, usage, 900, usage.input_tokens, at=at + 1700)
        yield e.RunEnded(f"r{run}", "finished", at=at + 1700)


async def fill(url, sessions, turns):
    store, chance, now = open_store(url), random.Random(1), int(time.time() * 1000)

    def session(id, number, turns, at):
        metadata = {"tenant": chance.choices(TENANTS, [1 / place for place in range(1, 10)])[0]}
        info = SessionInfo(id, "support", metadata=metadata, created_ms=at, updated_ms=at)
        return new_session(info, list(journal(chance, number, turns, at)))

    times = sorted(now - DAY_MS // 8 - int(chance.triangular(0, 30, 0) * DAY_MS) for _ in range(sessions))
    for start in range(0, sessions, 500):
        await store.create([session(f"s{n}", n, 2, times[n]) for n in range(start, min(start + 500, sessions))])
    await store.create([session("long", sessions, turns, now - DAY_MS // 8)])
    await store.close()


@contextmanager
def timed(what):
    start = time.monotonic()
    yield
    print(f"{what:<48}{time.monotonic() - start:6.2f} s")


def measure(page, url, turns):
    page.goto(url)
    page.get_by_label("Token").fill("benchmark")
    with timed("Sign in, and list the sessions"):
        page.keyboard.press("Enter")
        page.wait_for_selector("#sessions li:nth-child(50)")
    for what, phrase in (("Search: the oldest session's tool result", "PARCEL-N0x0"), ("Search: no match", "absent")):
        with timed(what):
            page.locator("#search").fill(phrase)
            page.wait_for_selector(f"#list-state:text('{'Nothing' if phrase == 'absent' else '1 session'}')")
    for name, part in (("Runs", "tbody tr"), ("Spend", ".bars")):
        with timed(f"Open {name}"):
            page.get_by_role("link", name=name).click()
            page.wait_for_selector(part)
    with timed(f"Open {turns} turns"):
        page.evaluate("location.hash = 'long'")
        page.wait_for_selector(f"[aria-label='Request of turn {turns}']")
        page.wait_for_selector(".markdown li")
    with timed("Show the last turn's request"):
        page.locator(f"[aria-label='Request of turn {turns}']").click()
        page.wait_for_selector(".rebuilt")
    page.keyboard.press("Escape")
    with timed("Go to the first failed call"):
        page.keyboard.press("f")
        expect(page.locator(".call:focus")).to_be_in_viewport()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=1_000)
    parser.add_argument("--store", help="an empty one; by default a new SQLite file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = options.store or f"sqlite:///{folder}/store.db"
        asyncio.run(fill(store, options.sessions, options.turns))
        command = [sys.executable, "-m", "perdure", "serve", "--port", "0", "--store", store]
        server = subprocess.Popen(command, env=os.environ | {"PERDURE_TOKEN": "benchmark"}, stderr=subprocess.PIPE)
        try:
            url = re.search(r"http\S+", server.stderr.readline().decode())[0]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                measure(browser.new_page(), url, options.turns)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
