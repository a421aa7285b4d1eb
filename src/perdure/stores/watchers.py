"""Who in this process wants to hear of changes to which session."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from perdure.ports.store import Change

Notify = Callable[[Change], None]


class Watchers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_session: dict[str, dict[Notify, asyncio.AbstractEventLoop]] = {}

    def add(self, session_id: str, notify: Notify) -> Callable[[], None]:
        def remove() -> None:
            with self._lock:
                watchers = {key: loop for key, loop in self._by_session.pop(session_id, {}).items() if key != notify}
                if watchers:
                    self._by_session[session_id] = watchers

        with self._lock:  # copied, so that `notify` can go through it without the lock
            self._by_session[session_id] = {**self._by_session.get(session_id, {}), notify: asyncio.get_running_loop()}
        return remove

    def __bool__(self) -> bool:
        return bool(self._by_session)

    def session_ids(self) -> list[str]:
        with self._lock:
            return list(self._by_session)

    def notify(self, session_id: str, change: Change) -> None:
        """Safe from any thread."""
        with self._lock:
            watchers = self._by_session.get(session_id, {})
        for notify, loop in watchers.items():
            if loop is asyncio._get_running_loop():
                notify(change)
            else:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(notify, change)
