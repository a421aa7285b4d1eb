"""Any sequence of sends, steers, interrupts, decisions, edits, trims, forks, compactions and crashes.

Nothing waits between two steps unless the machine chooses to, so they strike runs at all stages. The server refuses
an invalid history. Several senders with two agents share each session, from two runtimes that stand for processes.
At the end every session must still answer, and its journal must agree with what happened outside.
"""

import asyncio
import json
import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from perdure import (
    Agent,
    AgentContext,
    AgentError,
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
# Each sender's name is its deps. Ann and Bob share the process that fails and crashes.
AGENT_OF = {"ann": "desk", "bob": "billing", "cat": "desk", "dan": "billing"}
SENDERS = st.sampled_from(list(AGENT_OF))
_numbers = count()


class Effect(NamedTuple):
    agent: str  # whose tool it was
    deps: str
    awaited: dict  # the senders that were then waiting, by their runs' ids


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
        self.effects, self.awaited, self.asked = {}, {}, []
        self.sent, self.steered, self.decided = defaultdict(list), defaultdict(list), {}
        self.delivered = defaultdict(dict)
        self.ids = [f"session-{next(_numbers)}"]

        self.agents = {name: self.agent_called(name) for name in ("desk", "billing")}
        self.elsewhere = Runtime(Faulty(store), grace=0)
        loop.run(self.start_process())

    def agent_called(self, agent):
        def effect(name, seconds, **options):
            async def act(ctx: AgentContext, amount: int) -> str:
                self.ran.append(ctx.idempotency_key)
                self.effects[ctx.idempotency_key] = Effect(agent, ctx.deps, self.live_senders())
                await asyncio.sleep(seconds)
                return "Done. " * 100 * amount

            return tool(act, name=name, **options)

        tools = [effect("pay", 0.01), effect("refund", 0, approval=True), effect("stall", 60, timeout=0.03)]
        tools.append(tool(lambda amount: [amount], name="read", repeatable=True))
        shared = {"limits": Limits(max_turns=4, max_tool_calls=12), "context_config": ContextConfig(max_retries=0)}
        helper = Agent(self.server.model(), name=f"{agent}-helper", tools=tools, **shared).as_tool(name="helper")
        return Agent(self.server.model(context_window=3_000), name=agent, tools=[*tools, helper], **shared)

    def live_senders(self):
        failed = ("ann", "bob") if self.faulty.has_failed else ()
        return {id: sender for id, (sender, task) in self.awaited.items() if not (task.done() or sender in failed)}

    async def open_as(self, sender):
        async def approve(pending):
            self.asked.append((sender, pending.agent))
            return self.decided.setdefault(pending.id, True)

        runtime, agent = self.runtime if sender in ("ann", "bob") else self.elsewhere, self.agents[AGENT_OF[sender]]
        return await runtime.session(agent, self.ids[-1], deps=sender, approve=approve if sender == "dan" else None)

    async def start_process(self):
        self.faulty = Faulty(self.store)
        self.runtime = Runtime(self.faulty, grace=0)
        self.session = await self.open_as("ann")
        self.feed = self.session.context.subscribe(buffer=100_000)

    async def end_process(self):
        self.faulty.is_dead = self.faulty.has_failed = True
        await self.runtime.close()
        self.feed.close()
        self.delivered[self.session.id] |= {event.seq: event.data async for event in self.feed if event.seq}
        self.awaited = {id: one for id, one in self.awaited.items() if one[0] not in ("ann", "bob")}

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

    @initialize(sender=SENDERS)
    def begin(self, sender):
        self.send(sender, 0)
        self.resume(sender, 0.3)

    @rule(sender=SENDERS, seconds=st.sampled_from([0, 0.003, 0.01, 0.03]))
    def send(self, sender, seconds):
        async def wait_for(run):
            with suppress(AgentError):
                await run.output()

        async def work():
            run = await (await self.open_as(sender)).send(prompt := f"Prompt {next(_numbers):08}")
            self.sent[self.session.id].append(prompt)
            self.awaited[run.id] = sender, asyncio.create_task(wait_for(run))
            await asyncio.sleep(seconds)

        self.do(work())

    @rule(agent=st.sampled_from(["desk", "billing"]))
    def look_on(self, agent):
        def approve(pending):
            self.asked.append(("bystander", pending.agent))
            return True

        self.do(self.runtime.session(self.agents[agent], self.session.id, deps="bystander", approve=approve))

    @rule()
    def steer(self):
        async def work():
            await self.session.steer(text := f"Steering {next(_numbers):08}")
            self.steered[self.session.id].append(text)

        self.do(work())

    @rule()
    def interrupt(self):
        self.do(self.session.interrupt())

    @rule(sender=SENDERS, seconds=st.sampled_from([0, 0.01, 0.03, 0.3]))
    def resume(self, sender, seconds):
        """This takes over the run of the other agent."""

        async def work():
            with suppress(SessionError, RunError, TimeoutError):  # the first: there has been no run
                run = await (await self.open_as(sender)).resume()
                await asyncio.wait_for(run.output(), seconds)

        self.do(work())

    @rule(
        verdicts=st.lists(st.booleans(), min_size=1, max_size=4),
        sender=SENDERS,
        seconds=st.sampled_from([None, 0, 0.01, 0.3]),
    )
    def decide(self, verdicts, sender, seconds):
        async def work():
            await self.session.refresh()
            for pending, approves in zip(self.session.pending, verdicts, strict=False):
                with suppress(NotFoundError):  # its run has just ended
                    approves = self.decided.setdefault(pending.id, approves)
                    await (self.session.approve if approves else self.session.deny)(pending.id)

        self.do(work())
        if seconds is not None:
            self.resume(sender, seconds)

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

    @rule(sender=st.sampled_from(["ann", "bob"]), seconds=st.sampled_from([0, 0.003, 0.01]), heir=SENDERS)
    def crash_in_a_run(self, sender, seconds, heir):
        self.send(sender, seconds)
        self.crash()
        self.resume(heir, 0.03)

    @rule(write=st.integers(1, 5), is_written=st.booleans(), is_fatal=st.booleans())
    def fail_soon(self, write, is_written, is_fatal):
        self.faulty.fail_at(write, is_written=is_written, is_fatal=is_fatal)

    def teardown(self):
        self.loop.run(asyncio.wait_for(self.audit(), 60))

    async def audit(self):
        await self.end_process()
        self.awaited = {}
        await self.elsewhere.close()
        journals, runtime = [], Runtime(Faulty(self.store), deps=lambda *_: "worker")
        async with runtime, runtime.worker(*self.agents.values()):
            for session_id in self.ids:
                session = await runtime.session(self.agents["desk"], session_id)
                await self.assert_it_answers(session)
                self.assert_nothing_is_lost(session_id, journal := await entries(session))
                self.assert_each_run_kept_its_agent(journal)
                reopened = await Runtime(Faulty(self.store)).open(session_id)
                assert reopened.conversation.clone() == session.conversation.clone()
                journals += journal
                for child in await runtime.sessions(parent=session_id):
                    assert child.status not in ("running", "paused")
                    journals += await entries(await runtime.open(child.id))
        assert not self.server.invalid

        assert len(self.ran) == len(set(self.ran)), "A call ran twice"
        assert set(self.ran) <= {entry.call_id for entry in journals if isinstance(entry, events.ToolStarted)}
        for effect in self.effects.values():
            assert effect.deps == "worker" or AGENT_OF.get(effect.deps) == effect.agent, "It ran with another's deps"
        assert all(sender == "dan" and agent.startswith("billing") for sender, agent in self.asked)
        asked_as = {}  # a call that is put up again has a new id
        for entry in journals:
            if isinstance(entry, events.ApprovalRequested):
                asked_as[entry.again_for or entry.call.id] = entry.call
            if isinstance(entry, events.ToolStarted) and entry.name == "refund":
                assert self.decided.get((asked := asked_as[entry.call_id]).id), "A call ran without its approval"
                if effect := self.effects.get(entry.call_id):
                    assert asked.agent.startswith(effect.agent), "It ran on the other agent's approval"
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

    def assert_each_run_kept_its_agent(self, journal):
        for entry in journal:
            if isinstance(entry, events.RunStarted):
                run_id, agent = entry.run_id, entry.agent
            elif isinstance(entry, events.RunResumed) and entry.agent not in ("", agent):
                agent = entry.agent
                self.seen["taken over"] += 1
            elif isinstance(entry, events.ToolStarted) and (effect := self.effects.get(entry.call_id)):
                assert effect.agent == agent, "Another agent's tool ran"
                assert effect.deps == effect.awaited.get(run_id, effect.deps), "A live sender's run was another's"
                self.seen["run by its sender" if run_id in effect.awaited else "run for another"] += 1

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
    assert {"taken over", "run by its sender", "run for another"} <= seen.keys()
