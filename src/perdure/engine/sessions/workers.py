"""What a session's owner needs to know of workers, when it waits for a run that it cannot run itself."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from perdure.engine.core.live import Live
from perdure.engine.core.log import Log
from perdure.journal.entries import Entry
from perdure.ports.store import Store
from perdure.types.errors import AgentError, SessionError

_RECHECK_SECONDS = 5


class Relay(Protocol):
    """Brings a session's live events from the worker that runs it."""

    def listen(self) -> Callable[[], None]:
        """Returns what stops that."""
        ...

    async def ready(self) -> None:
        """Wait until `listen` is in effect."""
        ...

    def publish(self, entry: Entry, publish: Callable[[], None]) -> None:
        """Put a stored entry in its place among the live events."""
        ...


class Workers(Protocol):
    run_everything: bool  # so that a sender only stores its prompt, and follows

    async def until_none_has(self, program: str, patience: float) -> AgentError:
        """Wait until no worker has had this agent for so many seconds, and give the error that says so."""
        ...

    def relay(self, log: Log, live: Live) -> Relay | None: ...


class StoreWorkers(Workers):
    """Those that need only the store."""

    run_everything = False

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, float] = {}

    async def until_none_has(self, program: str, patience: float) -> AgentError:
        since = time.monotonic()
        while True:
            if time.monotonic() - self._seen.get(program, -_RECHECK_SECONDS) >= _RECHECK_SECONDS:
                self._seen |= dict.fromkeys(await self._store.offered(), time.monotonic())
            if time.monotonic() - self._seen.get(program, -_RECHECK_SECONDS) < _RECHECK_SECONDS:
                await asyncio.sleep(_RECHECK_SECONDS)
                since = time.monotonic()
            elif time.monotonic() - since >= patience:
                return SessionError(nobody_has(program))
            else:
                await asyncio.sleep(0.5)

    def relay(self, log: Log, live: Live) -> None:
        return None


def nobody_has(program: str) -> str:
    return (
        f"The session's next run needs the agent or workflow {program!r}, and no worker has it. Resume the session "
        "with it, start a worker with `perdure worker --agent MODULE:NAME`, or interrupt that run."
    )
