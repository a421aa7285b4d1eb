"""The schedules that this server keeps."""

from datetime import datetime

from fastapi import APIRouter
from pydantic import BaseModel, Field

from perdure.journal.entries import SessionStatus
from perdure.scheduling.schedule import Timetable
from perdure.server.access import Access, Checked
from perdure.server.callers import has_right
from perdure.types.text import now_ms
from perdure.types.time import to_datetime

router = APIRouter(prefix="/schedules", tags=["schedules"])


class Tick(BaseModel):
    at: datetime
    session_id: str
    status: SessionStatus | None = Field(description="Of its session, or null if that has been deleted.")


class Schedule(BaseModel):
    name: str
    agent: str
    when: str = Field(description="For people: `0 3 * * * (Europe/Oslo)`, or `every 0:05:00`.")
    last: Tick | None = Field(description="The last tick that started a run.")
    next: datetime


class ScheduleList(BaseModel):
    schedules: list[Schedule]


@router.get("")
async def list_schedules(access: Checked) -> ScheduleList:
    """Those whose sessions the caller may see."""
    kept = [one.internal for one in access.service.work.schedules]
    seen = [one for one in kept if has_right(access.caller, "sees", one.metadata)]
    return ScheduleList(schedules=[await _describe(access, one) for one in seen])


async def _describe(access: Access, kept: Timetable) -> Schedule:
    store, last = access.service.store, None
    if (ticks := await store.ticks(kept.name)) and ticks.fired_ms is not None:
        info = await store.info(session_id := kept.session_id(ticks.fired_ms))
        last = Tick(at=to_datetime(ticks.fired_ms), session_id=session_id, status=info.status if info else None)
    upcoming = to_datetime(kept.timing.after(now_ms()))
    return Schedule(name=kept.name, agent=kept.program.name, when=str(kept.timing), last=last, next=upcoming)
