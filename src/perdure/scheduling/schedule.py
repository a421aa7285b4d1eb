"""`Schedule`: a run that is started again and again, each time in a session of its own."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable
from datetime import tzinfo
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from perdure.engine.core.scope import Program, Runnable
from perdure.engine.core.services import Clock, Services
from perdure.engine.sessions.host import new_session
from perdure.journal.entries import RunStarted, run_key
from perdure.ports.scheduling import Plan, Ticks
from perdure.ports.store import NewSession, SessionInfo, Store
from perdure.scheduling.timing import Timing, from_stored, latest_tick, stored_form, timing_of
from perdure.types.errors import AgentError, ConfigError, NotFoundError
from perdure.types.jsonable import jsonable
from perdure.types.text import new_id, require_name
from perdure.types.time import Duration, to_datetime
from perdure.types.wire import json_object

_RETRY_SECONDS = 2
_LONGEST_NAME = 200  # which leaves room for the time in a session's id
_logger = logging.getLogger("perdure")


class Schedule:
    """Give it to a worker or a server. Each tick starts one run, however many of those have it.

    Args:
        when: A cron expression such as `"0 3 * * *"`, or an interval.
        agent: The agent or workflow to run, with `input`.
        timezone: The one in which the cron expression is read, such as `"Europe/Oslo"`, or its `ZoneInfo`.
        name: What the store knows it by. By default it is made from the other arguments, and changes with them.
        metadata: For each tick's session, which also gets the schedule's name under `"schedule"`.
    """

    def __init__(
        self,
        when: str | Duration,
        agent: Runnable[Any, Any],
        input: object = None,
        *,
        timezone: str | tzinfo = "UTC",
        name: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        timing = timing_of(when, str(timezone) if isinstance(timezone, tzinfo) else timezone)
        if not isinstance(agent, Runnable):
            raise ConfigError(f"A schedule takes its times, an agent or a workflow, and an input; not {agent!r}")
        message, metadata = agent.internal.prompt(input), json_object(metadata or {}, "metadata")
        if name is None:
            # A workflow's prompt has its defaults filled in, and one that is made afresh differs between workers.
            given = jsonable(input) if agent.internal.kind == "workflow" else message
            digest = hashlib.sha256(msgspec.json.encode([str(timing), given, metadata], order="sorted"))
            name = f"{agent.name[:100]}-{digest.hexdigest()[:8]}"
        self.name = require_name(name, "A schedule's name", _LONGEST_NAME)
        self.agent = agent
        metadata = json_object({"schedule": name} | metadata, "metadata")
        self.internal = Timetable(name, timing, agent.internal, input, metadata)

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: {self.internal.timing}>"


class Timetable(Struct, frozen=True):
    """A schedule, as workers and servers keep it."""

    name: str
    timing: Timing
    program: Program
    input: object
    metadata: dict[str, Any]

    @property
    def plan(self) -> Plan:
        return Plan(self.program.name, *stored_form(self.timing), self.metadata)

    async def keep(self, services: Services) -> None:
        """Fire each tick as it comes, until it is cancelled."""
        is_first = True
        while True:
            now = services.clock.now_ms()
            try:
                await self.catch_up(services.store, now, is_first)
            except AgentError as error:
                _logger.warning("The schedule %r is held up, and will be tried again: %s", self.name, error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                is_first = False
                await _sleep_until(services.clock, self.timing.after(now))

    async def catch_up(self, store: Store, now: int, is_first: bool = False) -> None:
        """Fire the latest tick that no worker has dealt with. A schedule that is new to the store has missed none."""
        name, plan = self.name, self.plan
        if (before := (await store.ticks(name)).get(name)) is None:
            await store.tick(name, None, Ticks(plan, now))
            return
        move = partial(store.tick, name, before.through_ms)
        last = None if before.fired_ms is None else session_of_tick(name, before.fired_ms)
        tick = latest_tick(self.timing, before.through_ms, now)
        if tick and is_first and from_stored(before.plan.when, before.plan.timezone).after(before.through_ms) > now:
            await move(Ticks(plan, now, before.fired_ms))  # its times have changed, and none of the old was missed
        elif tick is None:
            if before.plan != plan:
                await move(Ticks(plan, before.through_ms, before.fired_ms))
        elif last is None or not await _is_unfinished(store, last):
            await move(Ticks(plan, tick, tick), self._session(tick))
        elif await move(Ticks(plan, tick, before.fired_ms)):
            _logger.warning("The schedule %r passes a tick over, since session %r is unfinished", name, last)

    def _session(self, tick_ms: int) -> NewSession:
        program = self.program
        prompt = RunStarted(new_id(), program.name, program.prompt(self.input), program.kind == "workflow", at=tick_ms)
        info = SessionInfo(session_of_tick(self.name, tick_ms), program.name, metadata=self.metadata)
        return new_session(info, inbox={run_key(prompt.run_id): prompt})


def session_of_tick(schedule: str, tick_ms: int) -> str:
    fraction = f".{tick_ms % 1000:03}" if tick_ms % 1000 else ""
    return f"{schedule}-{to_datetime(tick_ms):%Y%m%dT%H%M%S}{fraction}Z"


def checked_schedules(given: Iterable[Schedule]) -> list[Schedule]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise ConfigError("schedules takes a list, such as schedules=[nightly]")
    found: dict[str, Schedule] = {}
    for one in given:
        if not isinstance(one, Schedule):
            raise ConfigError(f"schedules takes Schedule objects, not {one!r}")
        if found.setdefault(one.name, one).internal != one.internal:
            raise ConfigError(f"Two schedules have the same name, {one.name!r}. Give each its own, with name=.")
    return list(found.values())


async def _is_unfinished(store: Store, session_id: str) -> bool:
    try:
        return (await store.tail(session_id, None)).due is not None
    except NotFoundError:
        return False


async def _sleep_until(clock: Clock, ms: int) -> None:
    while clock.now_ms() < ms:
        cancel = clock.call_at(ms, (rung := asyncio.Event()).set)
        try:
            await rung.wait()
        finally:
            cancel()
