"""Runs across sessions, usage, unknown outcomes and purging."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from perdure.ports.operations import RunInfoStatus
from perdure.server.access import Checked
from perdure.server.callers import Caller, Right, has_right, required_metadata
from perdure.server.errors import Refusal
from perdure.server.schemas import InPath
from perdure.types.errors import ConfigError
from perdure.types.metadata import checked_filter

router = APIRouter(tags=["operations"])
Filter = Annotated[str, Query(description="A JSON object: each key must have this value.")]
Moment = Annotated[AwareDatetime | None, Query(description="Such as 2030-01-31T12:00:00Z, or Unix time.")]


class UnknownCall(BaseModel):
    id: str
    name: str
    seq: int = Field(description="Of the stored event that has its result.")


class ListedRun(BaseModel):
    session_id: str
    run_id: str
    agent: str
    status: RunInfoStatus
    started_at: datetime
    changed_at: datetime = Field(description="When it came to this status.")
    duration: float | None = Field(description="Seconds from its start to its end, or null until it ends.")
    error: str | None
    limit: str | None = Field(description="The limit that ended it.")
    input_tokens: int
    output_tokens: int
    cost: float | None = Field(description="Dollars, or null if some price is not known.")
    unknown: list[UnknownCall] = Field(description="Its calls whose outcome is unknown, and has not been settled.")
    metadata: dict[str, Any]


class RunPage(BaseModel):
    runs: list[ListedRun]
    next: str | None = Field(description="Give it as `after` for the next page.")


class UsageRow(BaseModel):
    group: Any = Field(description="A metadata value, an agent, a model or a date; null for all that has none.")
    requests: int
    input_tokens: int
    output_tokens: int
    cost: float | None = Field(description="Dollars, or null if some price is not known.")
    known_cost: float = Field(description="Of the requests whose price is known.")


class UsageReport(BaseModel):
    rows: list[UsageRow]


class Settlement(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    happened: bool = Field(description="Whether the call took effect.")
    result: Any = Field(default=None, description="What the tool would have returned, or what you found.")


class PurgeRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    older_than: float = Field(ge=0, description="Seconds for which a session must have been idle.")
    metadata: dict[str, Any] = {}
    unfinished: bool = Field(default=False, description="Also those that are paused, waiting, queued or crashed.")
    dry_run: bool = False


class PurgeReport(BaseModel):
    sessions: list[str] = Field(description="The ids of those that were deleted, or in a dry run would be.")


@router.get("/runs")
async def list_runs(
    access: Checked,
    status: RunInfoStatus | None = None,
    agent: str | None = None,
    metadata: Filter = "{}",
    since: Moment = None,
    until: Moment = None,
    unknown: Annotated[bool, Query(description="Only those with an unknown outcome that is not settled.")] = False,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> RunPage:
    """The runs of the sessions that the caller sees, by their last change of status, the latest first."""
    if (wanted := _narrowed(access.caller, parse_filter(metadata), "sees")) is None:
        return RunPage(runs=[], next=None)
    found = await access.service.runtime.runs(
        status=status,
        agent=agent,
        metadata=wanted,
        since=since,
        until=until,
        unknown=unknown,
        after=after,
        limit=limit + 1,
    )
    runs = [ListedRun.model_validate(run, from_attributes=True) for run in found[:limit]]
    return RunPage(runs=runs, next=found[limit - 1].cursor if len(found) > limit else None)


@router.get("/usage")
async def read_usage(
    access: Checked,
    group_by: Annotated[str | None, Query(description="agent, model, day, or a metadata key.")] = None,
    metadata: Filter = "{}",
    since: Moment = None,
    until: Moment = None,
) -> UsageReport:
    """What has been spent under the metadata that the caller sees, by deleted sessions too."""
    if (wanted := _narrowed(access.caller, parse_filter(metadata), "sees")) is None:
        return UsageReport(rows=[])
    rows = await access.service.runtime.usage(group_by=group_by, metadata=wanted, since=since, until=until)
    return UsageReport(rows=[UsageRow.model_validate(row, from_attributes=True) for row in rows])


async def _to_settle(access: Checked, session: InPath) -> str:
    """A dependency, so that another's session gets 404 whatever the body holds."""
    info = await access.info(session)
    access.require("approves", (await access.outermost(info) or info).metadata)
    return info.id


@router.post("/sessions/{session}/calls/{call}/settle", status_code=204)
async def settle(access: Checked, id: Annotated[str, Depends(_to_settle)], call: InPath, body: Settlement) -> None:
    """Record what became of a call whose outcome is unknown. It takes the right to approve."""
    opened = await access.service.runtime.open(id)
    await opened.settle(call, happened=body.happened, result=body.result, by=access.caller.name)


@router.post("/purge")
async def purge(access: Checked, body: PurgeRequest) -> PurgeReport:
    """Delete the idle sessions that the caller both sees and may change, with their sub-agents and media."""
    if required_metadata(access.caller, "changes") is None:
        raise Refusal(403, "forbidden", f"{access.caller.name} may not delete sessions.")
    if (wanted := _narrowed(access.caller, checked_filter(body.metadata), "sees", "changes")) is None:
        return PurgeReport(sessions=[])
    purged = await access.service.runtime.purge(
        older_than=body.older_than, metadata=wanted, unfinished=body.unfinished, dry_run=body.dry_run
    )
    return PurgeReport(sessions=purged)


def parse_filter(text: str) -> dict[str, Any]:
    try:
        wanted = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise ConfigError('metadata must be a JSON object, such as {"team": "support"}') from None
    return checked_filter(wanted)


def _narrowed(caller: Caller, wanted: dict[str, Any], *rights: Right) -> dict[str, Any] | None:
    """The filter, with what these rights require of a session. None if no session could match."""
    for right in rights:
        wanted = (required_metadata(caller, right) or {}) | wanted
    return wanted if all(has_right(caller, right, wanted) for right in rights) else None
