"""Any sequence of sends, steers, interrupts, decisions, edits, trims, forks, compactions and crashes.

Nothing waits between two steps unless the machine chooses to, so they strike runs at all stages. The server refuses
an invalid history. At the end every session must still answer, and its journal must agree with what happened outside.
"""

import asyncio
import json
import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from perdure import (
    Agent,
    AgentContext,
    ContextConfig,
    Limits,
    Message,
    NotFoundError,
    RunError,
    Runtime,
    SessionError,
    StoreError,
    ToolCallPart,
    events,
    tool,
)
from perdure.stores import open_store
from tests.guarantees.faults import Faulty
from tests.guarantees.helpers import entries, said
from tests.support.chat_server import Call, Failure, Reply, call

PROBE = "Are you there?"
EXPLORES = int(os.environ.get("PERDURE_SEQUENCES", 0))  # this many new sequences, in place of the few seeded ones
_numbers = count()


def erratic_model(body):
    """It does what the request's size tells it to, so that a failing sequence can be played again."""
    last = body["messages"][-1]
    if not body.get("tools") or any(PROBE in text for text in said(body, "user")):
        return "Yes"
    chance = random.Random(len(json.dumps(body)))
    if last["role"] == "tool" and chance.random() < 0.5:
        return Reply("That is all for now", delay=0.001)
    names = [one["function"]["name"] for one in body["tools"]]
    calls = [
        call(name, task="Help") if name == "helper" else call(name, amount=chance.randrange(3))
        for name in chance.choices(names, k=chance.randint(1, 3))
    ]
    odd = [
        Reply(reasoning="Hm"),
        Reply(calls=[*calls, Call("pay", '{"amou')], finish="length"),
        Reply(calls=[call("no_such_tool"), *calls]),
        Reply("Cut off", calls, cut=True),
        Failure(400, "No"),
    ]
    return chance.choice(odd) if chance.random() < 0.2 else Reply("Let me see", calls, "Thinking", delay=0.001)


EDITS = {
    "drop the first": lambda messages, at: messages[at:],
    "drop the last": lambda messages, at: messages[:at],
    "drop one": lambda messages, at: messages[:at] + messages[at + 1 :],
    "reverse": lambda messages, at: messages[::-1],
    "repeat some": lambda messages, at: messages + messages[at:],
    "add a prompt": lambda messages, at: [*messages[:at], Message.user("Also"), *messages[at:]],
    "add an empty prompt": lambda messages, at: [*messages, Message.user("")],
    "add a stray result": lambda messages, at: [*messages[:at], Message.tool_result("stray", "?"), *messages[at:]],
    "add a stray call": lambda messages, at: [*messages, Message("assistant", (ToolCallPart("stray", "pay", "["),))],
}


class Sessions(RuleBasedStateMachine):
    def __init__(self, loop, store, server, seen):
        super().__init__()
        self.loop, self.store, self.server, self.seen = loop, store, server, seen
        self.ran = []  # the ids of calls with an effect
        self.sent, self.steered, self.decided = defaultdict(list), defaultdict(list), {}
        self.delivered = defaultdict(dict)
        self.ids = [f"session-{next(_numbers)}"]

        def effect(name, seconds, **options):
            async def act(ctx: AgentContext, amount: int) -> str:
                self.ran.append(ctx.idempotency_key)
                await asyncio.sleep(seconds)
                return "Done. " * 100 * amount

            return tool(act, name=name, **options)

        tools = [effect("pay", 0.01), effect("refund", 0, approval=True), effect("stall", 60, timeout=0.03)]
        tools.append(tool(lambda amount: [amount], name="read", repeatable=True))
        shared = {"limits": Limits(max_turns=4, max_tool_calls=12), "context_config": ContextConfig(max_retries=0)}
        helper = Agent(server.model(), name="helper", tools=tools, **shared)
        self.agent = Agent(server.model(context_window=3_000), tools=[*tools, helper.as_tool()], **shared)
        loop.run(self.start_process())

    async def start_process(self):
        self.faulty = Faulty(self.store)
        self.runtime = Runtime(self.faulty, grace=0)
        self.session = await self.runtime.session(self.agent, self.ids[-1])
        self.feed = self.session.context.subscribe(buffer=100_000)

    async def end_process(self):
        self.faulty.is_dead = True
        await self.runtime.close()
        self.feed.close()
        self.delivered[self.session.id] |= {event.seq: event.data async for event in self.feed if event.seq}

    async def restart(self):
        await self.end_process()
        await self.start_process()

    def do(self, work):
        async def step():
            try:
                async with asyncio.timeout(30):
                    await work
            except StoreError:
                assert self.faulty.has_failed
            if self.faulty.is_dead:
                await self.restart()

        self.loop.run(step())

    @initialize()
    def begin(self):
        self.send(0)
        self.resume(0.3)

    @rule(seconds=st.sampled_from([0, 0.003, 0.01, 0.03]))
    def send(self, seconds):
        async def work():
            await self.session.send(prompt := f"Prompt {next(_numbers):08}")
            self.sent[self.session.id].append(prompt)
            await asyncio.sleep(seconds)

        self.do(work())

    @rule()
    def steer(self):
        async def work():
            await self.session.steer(text := f"Steering {next(_numbers):08}")
            self.steered[self.session.id].append(text)

        self.do(work())

    @rule()
    def interrupt(self):
        self.do(self.session.interrupt())

    @rule(seconds=st.sampled_from([0, 0.01, 0.03, 0.3]))
    def resume(self, seconds):
        async def work():
            with suppress(SessionError, RunError, TimeoutError):  # the first: there has been no run
                run = await self.session.resume()
                await asyncio.wait_for(run.output(), seconds)

        self.do(work())

    @rule(verdicts=st.lists(st.booleans(), min_size=1, max_size=4), seconds=st.sampled_from([None, 0, 0.01, 0.3]))
    def decide(self, verdicts, seconds):
        async def work():
            for pending, approves in zip(self.session.pending, verdicts, strict=False):
                with suppress(NotFoundError):  # its run has just ended
                    approves = self.decided.setdefault(pending.id, approves)
                    await (self.session.approve if approves else self.session.deny)(pending.id)

        self.do(work())
        if seconds is not None:
            self.resume(seconds)

    @rule(how=st.sampled_from(list(EDITS)), at=st.integers(0, 12))
    def edit(self, how, at):
        async def work():
            async with self.session.edit() as draft:
                messages = list(draft.conversation.messages)
                draft.conversation.replace_messages(EDITS[how](messages, at % (len(messages) + 1)))

        self.do(work())

    @rule(most=st.sampled_from([0, 1, 2, 3, 7]))
    def trim(self, most):
        async def work():
            async with self.session.edit() as draft:
                draft.runtime_state.set_max_messages(most)

        self.do(work())

    @rule()
    def compact(self):
        self.do(self.session.compact())

    @rule(back=st.none() | st.integers(0, 3))
    def fork(self, back):
        async def work():
            turns = len(await entries(self.session, events.ModelReplied))
            self.ids.append((await self.session.fork(None if back is None else max(0, turns - back))).id)
            await self.restart()

        self.do(work())

    @rule()
    def crash(self):
        self.loop.run(self.restart())

    @rule(write=st.integers(1, 5), is_written=st.booleans(), is_fatal=st.booleans())
    def fail_soon(self, write, is_written, is_fatal):
        self.faulty.fail_at(write, is_written=is_written, is_fatal=is_fatal)

    def teardown(self):
        self.loop.run(asyncio.wait_for(self.audit(), 60))

    async def audit(self):
        await self.end_process()
        journals = []
        async with Runtime(Faulty(self.store)) as runtime:
            for session_id in self.ids:
                session = await runtime.session(self.agent, session_id)
                await self.assert_it_answers(session)
                self.assert_nothing_is_lost(session_id, journal := await entries(session))
                reopened = await Runtime(Faulty(self.store)).open(session_id)
                assert reopened.conversation.clone() == session.conversation.clone()
                journals += journal
                for child in await runtime.sessions(parent=session_id):
                    assert child.status not in ("running", "paused")
                    journals += await entries(await runtime.open(child.id))
        assert not self.server.invalid

        assert len(self.ran) == len(set(self.ran)), "A call ran twice"
        assert set(self.ran) <= {entry.call_id for entry in journals if isinstance(entry, events.ToolStarted)}
        for entry in journals:
            if isinstance(entry, events.ToolStarted) and entry.name == "refund":
                assert self.decided.get(entry.call_id), "A call ran without its approval"
            if isinstance(entry, events.ToolFinished) and entry.outcome == "denied":
                assert entry.call_id not in self.ran
        self.seen.update(getattr(entry, "outcome", entry.event_type) for entry in journals)

    async def assert_it_answers(self, session):
        """All that is crashed or queued is served first, and whatever pauses is interrupted."""
        async with session.edit() as draft:
            draft.runtime_state.set_max_messages(0)
        answer = asyncio.create_task((await session.send(PROBE)).output())
        while not (await asyncio.wait([answer], timeout=0.005))[0]:
            if session.status == "paused":
                await session.interrupt()
        assert answer.result().value == "Yes"

    def assert_nothing_is_lost(self, session_id, journal):
        for kind, given in ((events.RunStarted, self.sent[session_id]), (events.Steered, self.steered[session_id])):
            texts = [entry.message.text for entry in journal if isinstance(entry, kind)]
            assert [text for text in texts if text in given] == given
        for seq, entry in self.delivered[session_id].items():
            assert journal[seq - 1] == entry


def test_no_sequence_breaks_a_session(serve, any_store_url):
    server, seen = serve(erratic_model), Counter()
    with asyncio.Runner() as loop:
        store = open_store(any_store_url)
        try:
            run_state_machine_as_test(
                lambda: Sessions(loop, store, server, seen),
                settings=settings(
                    derandomize=not EXPLORES, max_examples=EXPLORES or 20, stateful_step_count=30, phases=["generate"]
                ),
            )
        finally:
            loop.run(store.close())
    assert {"ok", "unknown", "rejected", "approval_requested", "compacted", "edited", "steered"} <= seen.keys()
