"""Long threads are kept between requests, so that a message costs what is new and not the whole journal."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure.ports.store import SessionInfo, Store
from perdure.server.limits import requester
from perdure.server.thread import Thread

_WORTH_KEEPING = 100  # entries
_MAX_BYTES = 32 << 20  # of the entries of all that are kept


class Threads:
    """A thread changes as it is followed, so one request has it at a time, and another reads its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: OrderedDict[str, Thread] = OrderedDict()
        self._size = 0

    async def for_request(self, info: SessionInfo) -> Thread:
        requester.get().at_end.callback(self._keep, thread := await self._take(info))
        return thread

    @asynccontextmanager
    async def briefly(self, info: SessionInfo) -> AsyncIterator[Thread]:
        thread = await self._take(info)
        try:
            yield thread
        finally:
            self._keep(thread)

    async def _take(self, info: SessionInfo) -> Thread:
        if (thread := self._remove(info.id)) is None or not await self._is_start_of(thread, info):
            thread = Thread(info.id)
        await thread.catch_up(self._store, info)
        return thread

    async def _is_start_of(self, thread: Thread, info: SessionInfo) -> bool:
        """The session may have been deleted, and another made under its id."""
        if thread.state.head > info.entries:
            return False
        return [entry.at for entry in await self._store.read(info.id, [thread.state.head])] == [thread.last_at]

    def _keep(self, thread: Thread) -> None:
        if thread.state.head >= _WORTH_KEEPING and thread.size <= _MAX_BYTES:
            self._remove(thread.session_id)
            self._kept[thread.session_id] = thread
            self._size += thread.size
            while self._size > _MAX_BYTES:
                self._remove(next(iter(self._kept)))

    def _remove(self, session_id: str) -> Thread | None:
        if (thread := self._kept.pop(session_id, None)) is not None:
            self._size -= thread.size
        return thread
