"""The store's schedules, with their last and next ticks."""

from datetime import datetime, timedelta

from fastapi import APIRouter
from pydantic import BaseModel, Field

from perdure.journal.entries import SessionStatus
from perdure.ports.scheduling import Ticks
from perdure.ports.store import Store
from perdure.scheduling.schedule import session_of_tick
from perdure.scheduling.timing import from_stored
from perdure.server.access import Checked
from perdure.server.callers import has_right
from perdure.types.time import to_datetime

router = APIRouter(prefix="/schedules", tags=["schedules"])
_RETIRED_AFTER = timedelta(days=7)  # with a tick that no worker has taken


class Tick(BaseModel):
    at: datetime
    session_id: str
    status: SessionStatus | None = Field(description="Of its session, or null if that has been deleted.")


class Schedule(BaseModel):
    name: str
    agent: str
    when: str = Field(description="For people: `0 3 * * * (Europe/Oslo)`, or `every 0:05:00`.")
    last: Tick | None = Field(description="The last tick that started a run.")
    next: datetime = Field(description="It stays in the past if no worker has the schedule.")


class ScheduleList(BaseModel):
    schedules: list[Schedule]


@router.get("")
async def list_schedules(access: Checked) -> ScheduleList:
    """Those whose sessions the caller may see, whichever worker or server keeps them."""
    service, now = access.service, access.service.runtime.internal.services.clock.now_ms()
    known = {one.name: Ticks(one.internal.plan, now) for one in service.work.schedules} | await service.store.ticks()
    seen = [name for name in sorted(known) if has_right(access.caller, "sees", known[name].plan.metadata)]
    found = [await _describe(service.store, name, known[name]) for name in seen]
    return ScheduleList(schedules=[one for one in found if to_datetime(now) - one.next < _RETIRED_AFTER])


async def _describe(store: Store, name: str, ticks: Ticks) -> Schedule:
    timing, last = from_stored(ticks.plan.when, ticks.plan.timezone), None
    if ticks.fired_ms is not None:
        info = await store.info(session_id := session_of_tick(name, ticks.fired_ms))
        last = Tick(at=to_datetime(ticks.fired_ms), session_id=session_id, status=info.status if info else None)
    upcoming = to_datetime(timing.after(ticks.through_ms))
    return Schedule(name=name, agent=ticks.plan.agent, when=str(timing), last=last, next=upcoming)
