"""`Run`: a handle on the work that one prompt sets off."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, Generic, cast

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

if TYPE_CHECKING:
    from perdure.session import Session

Output = TypeVar("Output", default=str)
_KEPT_UNREAD = 1_000  # events, once it looks as if only the output is wanted


class Run(Generic[Output]):
    """Iterate over it for its events, or await `output()`. The run goes on whether or not anyone does."""

    def __init__(
        self, session: Session[Any, Any], driver: Driver, ticket: RunTicket, feed: Subscription | None
    ) -> None:
        self.id = ticket.run_id
        self.session_id = driver.id
        self._session = session
        self._driver = driver
        self._ticket = ticket
        self._feed = feed  # every event so far, for the first reader

    async def output(self) -> AgentOutput[Output]:
        """Wait until the run finishes, pauses or is interrupted. Raises `RunError` if it fails."""
        await self._come_here()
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
        return await self._session.withdraw(self.id)

    async def __aiter__(self) -> AsyncGenerator[AgentEvent, None]:
        """All of the run's events. A later reader gets the past from the journal, each reply's text in one delta."""
        await self._come_here()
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

    async def _come_here(self) -> None:
        """The run may have been sent from another event loop, which may since have ended."""
        ticket = self._ticket
        if self._driver.host.loop is not asyncio.get_running_loop() and not (ticket.is_done and ticket.error is None):
            driver = await self._session._here()
            self._driver, self._ticket, self._feed = driver, await requests.join(driver, ticket), None

    def __repr__(self) -> str:
        return f"<Run {self.id} of session {self.session_id!r}>"
