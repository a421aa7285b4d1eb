"""`Run`: a handle on the work that one prompt sets off."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Generic, cast

from typing_extensions import TypeVar

from perdure.context.bus import Subscription
from perdure.engine import requests
from perdure.engine.driver import Driver
from perdure.engine.reading import entries_of_run, report_of
from perdure.engine.tickets import RunTicket
from perdure.journal.entries import RunEnded
from perdure.journal.events import stored_event, unseen_text
from perdure.types.errors import RunError
from perdure.types.event import AgentEvent
from perdure.types.output import AgentOutput

Output = TypeVar("Output", default=str)
_KEPT_UNREAD = 1_000  # events, once it looks as if only the output is wanted


class Run(Generic[Output]):
    """Iterate over it for its events, or await `output()`. The run goes on whether or not anyone does."""

    def __init__(self, driver: Driver, ticket: RunTicket, feed: Subscription | None) -> None:
        self.id = ticket.run_id
        self.session_id = driver.id
        self._driver = driver
        self._ticket = ticket
        self._feed = feed  # every event so far, for the first reader

    async def output(self) -> AgentOutput[Output]:
        """Wait until the run finishes, pauses or is interrupted. Raises `RunError` if it fails."""
        if self._feed is not None:
            self._feed.buffer = _KEPT_UNREAD
        await self._ticket.wait()
        kind = self._ticket.binding.agent._output
        output = (await report_of(self._driver, self._ticket)).output(kind.parse if kind else None)
        if output.status == "failed":
            raise RunError(output.content.value, output) from self._ticket.cause
        return cast(AgentOutput[Output], output)

    async def withdraw(self) -> bool:
        """Take the prompt back if it is still queued, and say whether it was."""
        return await requests.withdraw(self._driver, self.id)

    async def __aiter__(self) -> AsyncGenerator[AgentEvent, None]:
        """All of the run's events. A later reader gets the past from the journal, each reply's text in one delta."""
        driver, ticket = self._driver, self._ticket
        feed, self._feed = self._feed, None
        if feed is None or feed.missed:
            feed = ticket.feed(driver.live.context._bus)
            opening = driver.live.text_so_far() if ticket.is_flowing else []
            async for seq, entry in entries_of_run(
                driver, self.id, ticket.last if ticket.is_done else driver.log.stored
            ):
                if delta := unseen_text(entry, driver.live.source):
                    yield delta
                yield stored_event(seq, entry, driver.live.source)
            for event in opening:
                yield event
        feed.buffer = None
        while feed._events or await feed._arrival():  # with one reader, this spares a coroutine for each event
            yield feed._events.popleft()
        if ticket.ending is None or (type(ticket.ending) is RunEnded and ticket.ending.status == "failed"):
            await self.output()

    def __repr__(self) -> str:
        return f"<Run {self.id} of session {self.session_id!r}>"
