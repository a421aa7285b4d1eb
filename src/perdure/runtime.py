"""`Runtime`: the store and the limits that sessions share."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Generator, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.context.context import derive
from perdure.editing import opening_entries
from perdure.engine.core.scope import Caller, Deps, Output, Program, Runnable
from perdure.engine.core.services import DepsFactory, Services
from perdure.engine.sessions import requests
from perdure.engine.sessions.host import Handle, Host, Hosts, new_session
from perdure.hooks import Approver
from perdure.journal.entries import RunStarted, SessionStatus
from perdure.operations import Moment, RunListing, period, purge, require_page_size, run_query, usage_query
from perdure.ports.operations import RunInfoStatus, UsageRow
from perdure.ports.scheduling import QueueInfo
from perdure.ports.store import Query, SessionInfo, Store
from perdure.run import Run, resume
from perdure.scheduling.schedule import Schedule
from perdure.scheduling.slices import InProcess
from perdure.scheduling.worker import Settings, Worker, programs_by_name
from perdure.session import Session
from perdure.stores import open_store
from perdure.types.budget import Budget, checked_budgets
from perdure.types.conversation import ConversationState
from perdure.types.errors import AgentError, ConfigError, NotFoundError
from perdure.types.messages import Message
from perdure.types.metadata import checked_filter, checked_metadata
from perdure.types.settings import require_kind, require_number
from perdure.types.text import id_or_new, require_name
from perdure.types.time import time_ms

if TYPE_CHECKING:
    from perdure.cluster import Temporal

T = TypeVar("T")
_logger = logging.getLogger("perdure")


class Runtime:
    """It connects when it is first used, and may be used from several threads and after a fork.

    Args:
        store: `sqlite:///FILE` or `postgresql://…`. By default sessions are kept in memory.
        temporal: `HOST:PORT` or a `perdure.cluster.Temporal`. Runs are then handed to workers.
        deps: Called with a session's id and metadata for each execution that was given no `deps`. It returns them,
            or an awaitable or a context manager that gives them.
        max_runs: How many runs may work at once on one event loop. The rest wait.
        grace: Seconds that `close` gives the steps that are under way.
        budgets: Caps on what sessions with the same metadata value may spend.
    """

    def __init__(
        self,
        store: str | Store | None = None,
        *,
        temporal: str | Temporal | None = None,
        deps: DepsFactory | None = None,
        max_runs: int | None = None,
        grace: float = 10,
        budgets: Sequence[Budget] = (),
    ) -> None:
        if deps is not None and not callable(deps):
            raise ConfigError(
                "Runtime(deps=) takes a function of a session's id and metadata; a value goes to session()"
            )
        if not (store is None or isinstance(store, str) or hasattr(store, "append")):
            raise ConfigError(f"A store is a URL such as 'sqlite:///agents.db', not a {type(store).__name__}")
        require_number("max_runs", max_runs)
        require_number("grace", grace, inclusive=True)
        opened = open_store(store) if store is None or isinstance(store, str) else store
        self._temporal, workers = None, None
        if temporal is not None:
            from perdure.cluster.sending import TemporalWorkers
            from perdure.cluster.settings import settings_of, shared

            self._temporal = settings_of(temporal)
            workers = partial(TemporalWorkers, self._temporal, shared(opened))
        services = Services(opened, deps=deps, max_runs=max_runs, budgets=checked_budgets(budgets))
        self.internal = Hosts(services, workers, grace)

    async def session(
        self,
        agent: Runnable[Output, Deps],
        id: str | None = None,
        *,
        deps: Deps | None = None,
        approve: Approver | None = None,
        metadata: dict[str, Any] | None = None,
        history: ConversationState | Sequence[Message] | None = None,
        context: AgentContext[Deps] | None = None,
    ) -> Session[Output, Deps]:
        """Open a session, or create it. `metadata` and `history` count only when it is created."""
        if not isinstance(agent, Runnable):
            raise ConfigError("runtime.session takes an agent and then an id; runtime.open(id) needs no agent")
        if not (approve is None or callable(approve)):
            raise ConfigError("approve takes a function of the call, such as `lambda call: True`")
        require_kind("context", context, AgentContext)
        info = SessionInfo(id_or_new(id), agent.name, metadata=checked_metadata(metadata or {}))
        owner = await self.internal.here().open(info.id, new_session(info, opening_entries(history)))
        if context is not None:
            context = derive(context, json_only=True)
            context.session_id = context.session_id or owner.id
        caller = Caller(agent.internal, deps, approve, context)
        caller.see_values(owner.live.context.internal.values)
        return Session(Handle(self.internal, owner, caller), agent)

    async def open(self, id: str) -> Session[Any, Any]:
        """An existing session without its agent: enough for everything but running it."""
        owner = await self.internal.here().open(require_name(id, "A session's id", 4_000))
        return Session(Handle(self.internal, owner, None), None)

    async def start(
        self,
        agent: Runnable[Output, Any],
        input: object = None,
        *,
        session: str | None = None,
        key: str | None = None,
        at: datetime | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Run[Output]:
        """Store a run for a worker to take, no earlier than `at`. Nothing is run here.

        The same key in the same session gives the same run. `metadata` counts only when the session is created.
        """
        if not isinstance(agent, Runnable):
            raise ConfigError(f"runtime.start takes an agent or a workflow and then its input, not {agent!r}")
        if key is not None and session is None:
            raise ConfigError("A key belongs to a session, so give session= with it")
        host, program, run_id = self.internal.here(), agent.internal, requests.run_id_for(key)
        prompt = RunStarted(
            run_id,
            program.name,
            program.prompt(input),
            is_workflow=program.kind == "workflow",
            not_before=None if at is None else time_ms("at", at),
            at=host.services.clock.now_ms(),
        )
        info = SessionInfo(id_or_new(session), program.name, metadata=checked_metadata(metadata or {}))
        await host.enqueue(info, prompt)
        return Run(self.internal, info.id, run_id, Caller(program))

    def worker(
        self,
        *agents: Runnable[Any, Any],
        schedules: Sequence[Schedule] = (),
        max_runs: int = 100,
        share_by: str | None = None,
        slice_seconds: float = 60,
    ) -> Worker:
        """Inside its `async with`, this process takes whatever is due for these agents and workflows.

        Args:
            schedules: It starts their runs, and has their agents too.
            max_runs: How many sessions it works on at once. Under Temporal, that many for each agent.
            share_by: A metadata key, such as `"tenant"`. A free place goes to the value that holds the fewest.
            slice_seconds: After so long, a session finishes its step and gives its place to one that has waited.
        """
        hosts = self.internal
        settings = Settings(max_runs, share_by, slice_seconds, hosts.grace)
        if self._temporal is None:
            return Worker(agents, schedules, settings, hosts.here, InProcess)
        from perdure.cluster.dispatch import ThroughTemporal

        dispatcher = partial(ThroughTemporal, self._temporal, settings)
        return Worker(agents, schedules, settings, lambda: Host(hosts.here().services), dispatcher)

    async def queues(self) -> list[QueueInfo]:
        """For each agent and workflow, how many sessions are due with nobody at work, and how many workers have it."""
        return await self.internal.here().store.queues(self.internal.services.clock.now_ms())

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
        require_page_size(limit)
        for name, value in (("agent", agent), ("parent", parent), ("after", after)):
            if value is not None:
                require_name(value, name, 4_000)
        return Listing(self, Query(status, checked_filter(metadata or None), agent, parent, after=after, limit=limit))

    def runs(
        self,
        *,
        status: RunInfoStatus | None = None,
        agent: str | None = None,
        metadata: dict[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        unknown: bool = False,
        after: str | None = None,
        limit: int = 100,
    ) -> RunListing:
        """By their last change of status, the latest first. Await it for one page, or iterate over all of them.

        Args:
            since: A time, or how long ago. So is `until`.
            unknown: Only those with an unknown outcome that nobody has settled.
            after: The `cursor` of the last run of the page before.
        """
        between = period(self.internal.services.clock.now_ms(), since, until)
        query = run_query(status, agent, metadata, between, unknown, after, limit)
        return RunListing(lambda page: self.internal.here().store.runs(page), query)

    async def usage(
        self,
        *,
        group_by: str | None = None,
        metadata: dict[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> list[UsageRow]:
        """What has been spent, by "agent", "model", "day" or a metadata key. With no `group_by`, one row."""
        host = self.internal.here()
        return await host.store.usage(
            usage_query(group_by, metadata, period(host.services.clock.now_ms(), since, until))
        )

    async def purge(
        self,
        *,
        older_than: Moment,
        metadata: dict[str, Any] | None = None,
        unfinished: bool = False,
        dry_run: bool = False,
    ) -> list[str]:
        """Delete the sessions that have been idle for so long, with their sub-agents and media. Returns their ids.

        Args:
            unfinished: Also those that are paused, waiting, queued or crashed.
        """
        host = self.internal.here()
        purged = await purge(host.store, host.services.clock.now_ms(), older_than, metadata, unfinished, dry_run)
        for session_id in () if dry_run else purged:
            host.services.edits.pop(session_id, None)
        return purged

    async def resume_unfinished(self, *agents: Runnable[Any, Any]) -> list[Run[Any]]:
        """Carry on every run of these agents that is due now: crashed, approved, signalled or queued.

        Call it once at start-up, if no worker has them. A session that cannot be read is logged and left.
        """
        programs, runs = programs_by_name(agents, "resume_unfinished"), list[Run[Any]]()
        now = self.internal.services.clock.now_ms()
        for info in [one async for one in Listing(self, Query(due_by=now, programs=list(programs)))]:
            try:
                runs += await self._resume_due(info, programs)
            except NotFoundError:  # deleted since
                continue
            except AgentError as error:
                _logger.error("Session %r cannot be resumed: %s", info.id, error)
        return runs

    async def _resume_due(self, info: SessionInfo, programs: dict[str, Program]) -> list[Run[Any]]:
        """The session's next run. The prompts that are queued behind it are served too."""
        owner = await self.internal.here().owner_of(info)
        inbox, now = await owner.log.catch_up(), owner.services.clock.now_ms()
        if (due := owner.log.due) is None or not due.has_come(now) or due.program not in programs:
            return []
        queued = [one for one in inbox.items.values() if isinstance(one, RunStarted) and (one.not_before or 0) <= now]
        wanted = {due.run_id: due.program} | {one.run_id: one.agent for one in queued if one.agent in programs}
        runs: list[Run[Any]] = [
            await resume(self.internal, owner, run_id, Caller(programs[name]), retry=run_id == due.run_id)
            for run_id, name in wanted.items()
        ]
        return runs[:1]

    async def delete(self, id: str) -> None:
        """Remove a session with its sub-agents, steps and media. A running one must be interrupted first."""
        await self.internal.here().delete(require_name(id, "A session's id", 4_000))

    async def import_session(self, data: str | bytes, *, id: str | None = None) -> Session[Any, Any]:
        """Store what `Session.export` wrote, under its own id or a new one, and open it without an agent."""
        from perdure.engine.sessions.transfer import parse_export

        if not isinstance(data, str | bytes):
            raise ConfigError(f"import_session takes an export's text or bytes, not a {type(data).__name__}; read it")
        owner = await self.internal.here().add(parse_export(data, None if id is None else id_or_new(id)))
        return Session(Handle(self.internal, owner, None), None)

    def run_sync(self, work: Awaitable[T]) -> T:
        """Wait for any of perdure's awaitables from sync code. Runs go on in the background between calls."""
        from perdure.engine.background_loop import run_blocking

        return run_blocking(work)

    async def close(self) -> None:
        """Take no more prompts, let current steps finish, and release the leases. What is left can be resumed."""
        await self.internal.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        self.internal.is_closed = False
        return self

    def __exit__(self, *_: object) -> None:
        self.run_sync(self.close())


class Listing:
    """What `Runtime.sessions` returns."""

    def __init__(self, runtime: Runtime, query: Query) -> None:
        self._runtime = runtime
        self._query = query

    async def _page(self, query: Query) -> list[SessionInfo]:
        return await self._runtime.internal.here().store.sessions(query)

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
