"""The leases, reservations and offers that this process has, each for as long as the event loop that took it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeVar

from perdure.journal.entries import Entry, RunEnded
from perdure.ports.store import Lease, Reservation

K = TypeVar("K")
T = TypeVar("T")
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
        self._by_loop: dict[asyncio.AbstractEventLoop, set[Hold]] = {}
        self._by_run: dict[tuple[str, str], set[Hold]] = {}  # the reservations
        self._letting_go: set[Hold] = set()  # whose write is under way
        self._ended: dict[Hold, bool] = {}  # whether it was let go, and did not die with its loop

    def __bool__(self) -> bool:
        return bool(self._live or self._letting_go or self._ended)

    def __contains__(self, hold: Hold) -> bool:
        return hold in self._live or hold in self._ended

    def is_live(self, hold: Hold) -> bool:
        return (loop := self._live.get(hold)) is not None and not loop.is_closed()

    def was_let_go(self, hold: Hold) -> bool:
        with self._lock:
            return hold in self._letting_go or self._ended.get(hold, False)

    def add(self, hold: Hold, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            self._remove(hold)
            self._live[hold] = loop
            self._by_loop.setdefault(loop, set()).add(hold)
            if hold.kind == "reservation":
                self._by_run.setdefault((hold.session_id, hold.run_id), set()).add(hold)

    async def take(self, hold: Hold, write: Callable[[], Awaitable[T]]) -> T:
        """`write` answers whether it was given. It counts as held meanwhile, so it can be ended with no answer."""
        was_live = self.is_live(hold)
        self.add(hold, asyncio.get_running_loop())
        if not (answer := await write()) and not was_live:
            with self._lock:
                self._remove(hold)
        return answer

    @contextmanager
    def letting_go(self, hold: Hold) -> Iterator[None]:
        """It ends here and now. If the block, which tells the database, fails, it is left to `ended`."""
        with self._lock:
            self._remove(hold)
            self._letting_go.add(hold)
        try:
            yield
        except BaseException:
            self.give_up(hold)
            raise
        finally:
            self._letting_go.discard(hold)

    def give_up(self, hold: Hold) -> None:
        """End it, and leave it to `ended`."""
        with self._lock:
            self._remove(hold)
            self._ended[hold] = True

    def ended(self) -> dict[Hold, bool]:
        """Those that the database may still show, each with whether it was let go. Tell it, then `forget` them."""
        with self._lock:
            for hold in [hold for loop, holds in self._by_loop.items() if loop.is_closed() for hold in holds]:
                self._remove(hold)
                self._ended[hold] = False
            return dict(self._ended)

    def forget(self, hold: Hold) -> None:
        with self._lock:
            self._ended.pop(hold, None)

    def forget_reservations(self, session_id: str, run_ids: Iterable[str]) -> None:
        """The database has dropped them, so releasing them needs no write."""
        for run_id in run_ids:
            with self._lock:
                for hold in list(self._by_run.get((session_id, run_id), ())):
                    self._remove(hold)

    def _remove(self, hold: Hold) -> None:
        self._ended.pop(hold, None)
        if (loop := self._live.pop(hold, None)) is not None:
            _discard(self._by_loop, loop, hold)
            _discard(self._by_run, (hold.session_id, hold.run_id), hold)


def _discard(groups: dict[K, set[Hold]], key: K, hold: Hold) -> None:
    if group := groups.get(key):
        group.discard(hold)
        if not group:
            del groups[key]
