"""The leases, reservations and offers that this process has, each for as long as the event loop that took it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, NamedTuple

from perdure.journal.entries import Entry, RunEnded
from perdure.ports.store import Lease, Reservation

CRASHED = ""  # the epoch of a lease whose holder is gone and never let go


class Hold(NamedTuple):
    kind: Literal["lease", "reservation", "offer"]
    token: str
    session_id: str = ""
    run_id: str = ""


def hold_of(held: Lease | Reservation) -> Hold:
    if isinstance(held, Lease):
        return Hold("lease", held.epoch, held.session_id)
    return Hold("reservation", held.token, held.session_id, held.run_id)


def ended_runs(entries: Iterable[Entry]) -> list[str]:
    return [entry.run_id for entry in entries if type(entry) is RunEnded]


class Holds:
    """Safe from any thread. A hold that has ended is remembered until the database has been told."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live: dict[Hold, asyncio.AbstractEventLoop] = {}
        self._reservations: dict[tuple[str, str], set[Hold]] = {}  # by session and run
        self._ended: dict[Hold, bool] = {}  # whether it was let go, and did not die with its loop

    def __bool__(self) -> bool:
        return bool(self._live or self._ended)

    def __contains__(self, hold: Hold) -> bool:
        return hold in self._live or hold in self._ended

    def add(self, hold: Hold, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            self._live[hold] = loop
            self._ended.pop(hold, None)
            if hold.kind == "reservation":
                self._reservations.setdefault((hold.session_id, hold.run_id), set()).add(hold)

    async def reserve(self, reservation: Reservation, write: Callable[[], Awaitable[bool]]) -> bool:
        """It is held from before the write, so that it can be released even if the write gets no answer."""
        was_live = self.is_live(hold := hold_of(reservation))
        self.add(hold, asyncio.get_running_loop())
        if not (is_written := await write()) and not was_live:
            with self._lock:
                self._remove(hold)
        return is_written

    def is_live(self, hold: Hold) -> bool:
        return (loop := self._live.get(hold)) is not None and not loop.is_closed()

    def was_let_go(self, hold: Hold) -> bool:
        return self._ended.get(hold, False)

    def let_go(self, hold: Hold) -> None:
        with self._lock:
            self._remove(hold)
            self._ended[hold] = True

    def forget(self, hold: Hold) -> None:
        """The database no longer shows this ended hold."""
        with self._lock:
            self._ended.pop(hold, None)

    def forget_reservations(self, session_id: str, run_ids: Iterable[str]) -> None:
        """The database has dropped them, so releasing them needs no write."""
        for run_id in run_ids:
            with self._lock:
                for hold in list(self._reservations.get((session_id, run_id), ())):
                    self._remove(hold)

    def ended(self) -> dict[Hold, bool]:
        """Those that the database may still show, each with whether it was let go."""
        with self._lock:
            if closed := {loop for loop in set(self._live.values()) if loop.is_closed()}:
                for hold in [hold for hold, loop in self._live.items() if loop in closed]:
                    self._remove(hold)
                    self._ended[hold] = False
            return dict(self._ended)

    def _remove(self, hold: Hold) -> None:
        self._live.pop(hold, None)
        if others := self._reservations.get(run := (hold.session_id, hold.run_id)):
            others.discard(hold)
            if not others:
                del self._reservations[run]
