"""Following a thread from where it was read until its run ends or parks. A reconnect does nothing else."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import Any

from perdure.engine.sessions import reading
from perdure.journal import entries as e
from perdure.journal.due import next_due
from perdure.run import Run
from perdure.server.describe import background_of
from perdure.server.errors import stopping
from perdure.server.fronts.request import Json
from perdure.server.service import Service
from perdure.server.thread import Item, Thread, id_of
from perdure.server.work import AnySession
from perdure.types.deltas import ModelRetry, ReasoningDelta, TextDelta
from perdure.types.event import AgentEvent
from perdure.types.messages import Message
from perdure.types.output import RunError

PATIENCE_MS = 5_000  # for which a request stays open through timers
_BUFFER = 32
# `ModelRetry` takes back the deltas since the last `Item`. Otherwise they add up to the next one's text.
Update = TextDelta | ReasoningDelta | ModelRetry | Item | e.Entry


class Follower:
    def __init__(self, service: Service, session: AnySession, thread: Thread) -> None:
        self.session, self.thread = session, thread
        self.has_changed = False  # the request has stored something
        self.run_id: str | None = None  # the last run to follow; by default the first that is due
        self.retried: Run[Any] | None = None
        self._service = service
        self._text: list[str] = []
        self._has_reasoned = False

    @property
    def may_have_missed_the_end(self) -> bool:
        """Whether the last stream of the latest run is known to have broken."""
        return self._service.missed.get(self._stream_key(), self.thread.was_cut_off)

    @property
    def has_had_the_end(self) -> bool:
        """Whether this process has streamed all of the latest run."""
        return self._service.missed.get(self._stream_key()) is False and not self.thread.state.active_run

    @property
    def background(self) -> list[Json]:
        """The calls that go on after this stream, as the REST routes show them."""
        return [task.model_dump(mode="json") for task in background_of(self.session)]

    def _stream_key(self, run_id: str | None = None) -> tuple[str, str]:
        return self.session.id, run_id or (self.thread.state.run.id if self.thread.state.run else "")

    async def updates(self) -> AsyncGenerator[Update, None]:
        """When each is given, `thread` has taken it in."""
        if self.thread.has_held_question:  # which another process may have stored since the session was opened
            await self.session.refresh()
        arrivals: asyncio.Queue[AgentEvent | int | Exception] = asyncio.Queue(_BUFFER)
        tasks = [asyncio.create_task(job(arrivals)) for job in (self._listen, self._see_through)]
        last: int | None = None
        self._service.note_stream(self._stream_key(self.run_id), has_missed=True)
        try:
            while (last is None or self.thread.state.head < last) and not self._must_ask():
                arrival = await arrivals.get()
                if isinstance(arrival, Exception):
                    raise arrival
                if isinstance(arrival, int):
                    last = arrival
                    continue
                for update in self._updates_of(arrival):
                    yield update
                if type(arrival.data) is e.RunEnded and arrival.seq and arrival.data.run_id == self.run_id:
                    break
            self._service.note_stream(self._stream_key(), has_missed=False)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _must_ask(self) -> bool:
        """A client can answer only once its stream has ended. What it has just answered is first left to come in."""
        if not self.thread.has_held_question:
            return False
        unanswered = {call.id for call in self.session.pending} | {wait.id for wait in self.session.waits}
        return unanswered.issuperset(map(id_of, self.thread.asks))

    def _updates_of(self, event: AgentEvent) -> Iterator[Update]:
        data = event.data
        if event.seq is None:
            if type(data) is ModelRetry:
                yield from self._take_back(data.error)
            elif isinstance(data, TextDelta | ReasoningDelta) and data.text:
                self._text.append(data.text if type(data) is TextDelta else "")
                self._has_reasoned |= type(data) is ReasoningDelta
                yield data
            return
        if type(data) is e.ModelReplied:
            yield from self._rest_of(Item("", (0, 0), data.message))
        elif type(data) is e.RunEnded and data.final_text:
            yield from self._rest_of(Item("", (0, 0), Message.assistant(data.final_text)))
        elif isinstance(data, e.RunResumed | e.RunEnded):
            yield from self._take_back("the reply was cut off")
        if (item := self.thread.add(data)) is not None:
            yield item
        yield data

    def _rest_of(self, reply: Item) -> Iterator[Update]:
        """Live events can be missed, so the stored reply has the last word."""
        if not (text := reply.message.text).startswith("".join(self._text)):
            yield from self._take_back("a part of the reply was missed")
        if not self._has_reasoned and reply.reasoning:
            yield ReasoningDelta(reply.reasoning)
        if rest := text.removeprefix("".join(self._text)):
            yield TextDelta(rest)
        self._text, self._has_reasoned = [], False

    def _take_back(self, why: str) -> Iterator[Update]:
        if self._text:
            self._text, self._has_reasoned = [], False
            yield ModelRetry(why)

    async def _listen(self, arrivals: asyncio.Queue[Any]) -> None:
        try:
            owner = await self.session.internal.here()
            async with aclosing(reading.follow(owner, self.thread.state.head, with_reasoning=True)) as events:
                async for event in events:
                    await arrivals.put(event)
            await self.session.refresh()  # which says why, if the session has been deleted
            raise stopping()
        except Exception as error:
            await arrivals.put(error)

    async def _see_through(self, arrivals: asyncio.Queue[Any]) -> None:
        try:
            await arrivals.put(await self._until_nothing_is_due())
        except Exception as error:
            await arrivals.put(error)

    async def _until_nothing_is_due(self) -> int:
        """Waits for each run in turn, since a prompt behind one that parks would wait for days. Gives the last seq."""
        log = (await self.session.internal.here()).log
        give_up_at = log.clock.now_ms() + PATIENCE_MS
        if self.retried is not None:
            self.run_id = self.retried.id
            await _stops(self.retried)
        while True:
            inbox = await log.catch_up()
            due, head = next_due(log.state, inbox, now := log.clock.now_ms()), log.state.head
            if due is None or due.at_ms is None:
                return head
            if due.at_ms > now:
                if log.state.needs_person or due.at_ms > give_up_at:
                    return head
                await asyncio.sleep((due.at_ms - now) / 1000)
                continue
            self.run_id = self.run_id or due.run_id
            await _stops(await self._service.work.resume(self.session))
            if log.state.head == head:
                return head


async def _stops(run: Run[Any]) -> None:
    with suppress(RunError):  # the journal tells of it
        await run.output()
