"""`Runtime`: the store and the limits that sessions share."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.editing import opening_entries
from perdure.engine import requests
from perdure.engine.definition import Approver, Binding, Definition
from perdure.engine.driver import Driver
from perdure.engine.host import DepsFactory, Host, new_session
from perdure.journal.entries import Entry, SessionStatus
from perdure.ports.model import Model
from perdure.ports.store import NewSession, Query, SessionInfo, Store
from perdure.run import Output, Run
from perdure.session import Deps, Session
from perdure.stores import open_store
from perdure.tools.base import Tool
from perdure.types.conversation import ConversationState
from perdure.types.errors import ConfigError, SessionError
from perdure.types.messages import Message
from perdure.types.settings import require_kind, require_number
from perdure.types.text import require_name
from perdure.types.wire import json_object

if TYPE_CHECKING:
    from perdure.agent import Agent
    from perdure.cluster import Temporal

T = TypeVar("T")
MAX_PAGE = 10_000


class Runtime:
    """It connects when it is first used, and may be used from several threads and after a fork.

    Args:
        store: `sqlite:///FILE` or `postgresql://…`. By default sessions are kept in memory.
        temporal: `HOST:PORT` or a `perdure.cluster.Temporal`. Runs are then handed to workers.
        deps: Called with a session's id and metadata for each execution that was given no `deps`. It returns them,
            or an awaitable or a context manager that gives them.
        max_runs: How many runs may work at once on one event loop. The rest wait.
        grace: Seconds that `close` gives the steps that are under way.
    """

    def __init__(
        self,
        store: str | Store | None = None,
        *,
        temporal: str | Temporal | None = None,
        deps: DepsFactory | None = None,
        max_runs: int | None = None,
        grace: float = 10,
    ) -> None:
        if deps is not None and not callable(deps):
            raise ConfigError(
                "Runtime(deps=) takes a function of a session's id and metadata; a value goes to session()"
            )
        if not (store is None or isinstance(store, str) or hasattr(store, "append")):
            raise ConfigError(f"A store is a URL such as 'sqlite:///agents.db', not a {type(store).__name__}")
        require_number("max_runs", max_runs)
        require_number("grace", grace, inclusive=True)
        self._store = open_store(store) if store is None or isinstance(store, str) else store
        self._deps, self._max_runs, self._grace = deps, max_runs, grace
        self._new_host: Callable[..., Host] = Host
        if temporal is not None:
            from perdure.cluster.dispatch import dispatchers

            self._new_host = dispatchers(self._store, temporal)
        self._hosts: dict[asyncio.AbstractEventLoop, Host] = {}
        self._objects: dict[str, tuple[dict[str, Model], dict[str, Tool]]] = {}  # that edits have given, by session
        self._is_closed = False
        self._keeps_sessions = True  # False for the one that a run with no runtime makes for itself

    async def session(
        self,
        agent: Agent[Output, Deps],
        id: str | None = None,
        *,
        deps: Deps | None = None,
        approve: Approver | None = None,
        metadata: dict[str, Any] | None = None,
        history: ConversationState | Sequence[Message] | None = None,
        context: AgentContext[Deps] | None = None,
    ) -> Session[Output, Deps]:
        """Open a session, or create it. `metadata` and `history` count only when it is created."""
        if not isinstance(agent, Definition):
            raise ConfigError("runtime.session takes an agent and then an id; runtime.open(id) needs no agent")
        if not (approve is None or callable(approve)):
            raise ConfigError("approve takes a function of the call, such as `lambda call: True`")
        require_kind("context", context, AgentContext)
        info = SessionInfo(_id_or_new(id), agent.name, metadata=json_object(metadata or {}, "metadata"))
        driver = await self._host().open(info.id, new_session(info, opening_entries(history)))
        self._share_objects(driver)
        if context is not None:
            driver.adopt(context)
        driver.binding = binding = Binding(agent, deps, approve)
        return Session(self, driver, binding)

    async def open(self, id: str) -> Session[Any, Any]:
        """An existing session without its agent: enough to read, steer, decide, interrupt, edit, fork and export."""
        return Session(self, await self._host().open(require_name(id, "A session's id", 4_000)), None)

    def sessions(
        self,
        *,
        status: SessionStatus | None = None,
        metadata: dict[str, Any] | None = None,
        agent: str | None = None,
        parent: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Listing:
        """Newest first. Await it for one page of `limit`, which starts `after` an id, or iterate over all of them."""
        if status not in (None, *(statuses := get_args(SessionStatus))):
            raise ConfigError(f"status must be one of {', '.join(statuses)}, not {status!r}")
        if type(limit) is not int or not 0 < limit <= MAX_PAGE:
            raise ConfigError(f"limit must be from 1 to {MAX_PAGE}, not {limit!r}; use `async for` to get them all")
        for name, value in (("agent", agent), ("parent", parent), ("after", after)):
            if value is not None:
                require_name(value, name, 4_000)
        return Listing(self, Query(status, json_object(metadata or {}, "metadata"), agent, parent, False, after, limit))

    async def resume_unfinished(self, *agents: Agent[Any, Any]) -> list[Run[Any]]:
        """Carry on every crashed, approved or queued run of these agents. Call it once at start-up."""
        runs = []
        for agent in agents:
            async for info in Listing(self, Query(agent=agent.name, unfinished=True)):
                with suppress(SessionError):  # deleted since, or all that waits in it is an edit
                    runs.append(await (await self.session(agent, info.id))._resume(retry=False))
        return runs

    async def delete(self, id: str) -> None:
        """Remove a session with its sub-agents, steps and media. A running one must be interrupted first."""
        await self._host().delete(require_name(id, "A session's id", 4_000))
        self._objects.pop(id, None)

    async def import_session(self, data: str | bytes, *, id: str | None = None) -> Session[Any, Any]:
        """Store what `Session.export` wrote, under its own id or a new one, and open it without an agent."""
        from perdure.engine.transfer import parse_export

        if not isinstance(data, str | bytes):
            raise ConfigError(f"import_session takes an export's text or bytes, not a {type(data).__name__}; read it")
        sessions = parse_export(data, None if id is None else _id_or_new(id))
        return Session(self, await self._add(sessions), None)

    def run_sync(self, work: Awaitable[T]) -> T:
        """Wait for any of perdure's awaitables from sync code. Runs go on in the background between calls."""
        from perdure.engine.portal import run_blocking

        return run_blocking(work)

    async def close(self) -> None:
        """Take no more prompts, let current steps finish, and release the leases. What is left can be resumed."""
        self._is_closed = True
        hosts, self._hosts = [host for host in self._hosts.values() if host.is_alive], {}
        try:
            await asyncio.gather(*(host.close_from_anywhere(self._grace) for host in hosts))
        finally:
            await self._store.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        self._is_closed = False
        return self

    def __exit__(self, *_: object) -> None:
        self.run_sync(self.close())

    def _host(self) -> Host:
        loop = asyncio.get_running_loop()
        if (host := self._hosts.get(loop)) is None or host.pid != os.getpid():
            if self._is_closed:
                raise SessionError("The runtime is closed. Use its sessions inside `async with Runtime(…)`.")
            for other in list(self._hosts.values()):
                if not other.is_alive:
                    self._hosts.pop(other.loop, None)
            host = self._new_host(self._store, is_stored=self._keeps_sessions, deps=self._deps, max_runs=self._max_runs)
            self._hosts[loop] = host
        return host

    def _share_objects(self, driver: Driver) -> None:
        """An edit's models and tools cannot be stored, and must outlast a driver, which goes when nobody holds it."""
        bench = driver.workbench
        if bench.models or bench.tools or driver.id in self._objects:
            models, tools = self._objects.setdefault(driver.id, ({}, {}))
            models.update(bench.models)
            tools.update(bench.tools)
            bench.models, bench.tools = models, tools

    async def _create(self, id: str | None, agent: str, metadata: dict[str, Any], entries: Sequence[Entry]) -> Driver:
        return await self._add([new_session(SessionInfo(_id_or_new(id), agent, metadata=metadata), entries)])

    async def _add(self, sessions: Sequence[NewSession]) -> Driver:
        host, session_id = self._host(), sessions[0].info.id
        if not await self._store.create(sessions):
            raise SessionError(f"There is already a session {session_id!r}; give another id, or delete that one")
        return await host.open(session_id)


class Listing:
    """What `Runtime.sessions` returns."""

    def __init__(self, runtime: Runtime, query: Query) -> None:
        self._runtime = runtime
        self._query = query

    async def _page(self, query: Query) -> list[SessionInfo]:
        return await self._runtime._host().store.sessions(query)

    def __await__(self) -> Generator[Any, None, list[SessionInfo]]:
        return self._page(self._query).__await__()

    async def __aiter__(self) -> AsyncIterator[SessionInfo]:
        page = await self._page(self._query)
        while page:  # the next page is read first, since the reader may delete the session that it starts after
            following = (
                await self._page(replace(self._query, after=page[-1].id)) if len(page) == self._query.limit else []
            )
            for info in page:
                yield info
            page = following


def _id_or_new(id: str | None) -> str:
    return requests.new_id() if id is None else require_name(id, "A session's id")
