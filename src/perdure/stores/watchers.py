"""Who in this process wants to hear of which session."""

import asyncio
import threading
from asyncio import _get_running_loop as running_loop_or_none
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

from perdure.ports.store import Change

T = TypeVar("T")


class Watchers(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_session: dict[str, dict[Callable[[T], None], asyncio.AbstractEventLoop]] = {}

    def add(self, session_id: str, notify: Callable[[T], None]) -> Callable[[], None]:
        def remove() -> None:
            with self._lock:
                watchers = {key: loop for key, loop in self._by_session.get(session_id, {}).items() if key != notify}
                self._keep(session_id, watchers)

        with self._lock:  # copied, so that `notify` can go through it without the lock
            self._by_session[session_id] = {**self._by_session.get(session_id, {}), notify: asyncio.get_running_loop()}
        return remove

    def __bool__(self) -> bool:
        return bool(self._by_session)

    def __contains__(self, session_id: str) -> bool:
        with self._lock:
            return session_id in self._by_session

    def session_ids(self) -> list[str]:
        with self._lock:
            return list(self._by_session)

    def drop_closed_loops(self) -> list[str]:
        """Nobody will stop the watches of a loop that has closed. Returns the sessions that had any."""
        changed = []
        with self._lock:
            for session_id, watchers in list(self._by_session.items()):
                if any(loop.is_closed() for loop in watchers.values()):
                    self._keep(session_id, {key: loop for key, loop in watchers.items() if not loop.is_closed()})
                    changed.append(session_id)
        return changed

    def _keep(self, session_id: str, watchers: dict[Callable[[T], None], asyncio.AbstractEventLoop]) -> None:
        if watchers:
            self._by_session[session_id] = watchers
        else:
            self._by_session.pop(session_id, None)

    def notify(self, session_id: str, news: T) -> None:
        """Safe from any thread."""
        for notify, loop in self._by_session.get(session_id, {}).items():
            if loop is running_loop_or_none():
                notify(news)
            else:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._deliver, session_id, notify, news)

    def _deliver(self, session_id: str, notify: Callable[[T], None], news: T) -> None:
        with self._lock:
            is_watching = notify in self._by_session.get(session_id, ())
        if is_watching:
            notify(news)


class Versions:
    """Turns readings of each session's head and inbox version into notice of what has changed."""

    def __init__(self, watchers: Watchers[Change]) -> None:
        self._watchers = watchers
        self._seen: Mapping[str, tuple[int, int]] = {}

    def compare(self, session_ids: list[str], found: Mapping[str, tuple[int, int]]) -> None:
        before, self._seen = self._seen, found
        for session_id in session_ids:
            old, new = before.get(session_id), found.get(session_id)
            if old is None or new is None or old[1] != new[1]:
                self._watchers.notify(session_id, "inbox")
            elif old != new:
                self._watchers.notify(session_id, "journal")
