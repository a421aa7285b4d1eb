"""What each group has spent on each day."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from perdure.journal.codec import to_json
from perdure.ports.operations import DAY_MS, UsageQuery, UsageRow
from perdure.server.access import Checked
from perdure.server.callers import required_metadata
from perdure.types.text import require_name

router = APIRouter()
_DRAWN, _LISTED = 6, 200  # groups


@router.get("/spend")
async def spend(access: Checked, group_by: str = "agent", days: Annotated[int, Query(ge=1, le=92)] = 30) -> Response:
    """Each day has the dollars and tokens of the largest groups, in their order, and then those of all the others."""
    seen, store = required_metadata(access.caller, "sees"), access.service.store
    today = access.service.runtime.internal.services.clock.now_ms() // DAY_MS
    first = today - days + 1

    async def rows(start: int, end: int) -> list[UsageRow]:
        query = UsageQuery(require_name(group_by, "group_by"), seen or {}, start * DAY_MS, end * DAY_MS)
        return [] if seen is None else await store.usage(query)

    groups = sorted(await rows(first, today + 1), key=lambda row: -row.known_cost)
    drawn = {to_json(row.group): place for place, row in enumerate(groups[:_DRAWN])}
    series: list[dict[str, Any]] = []
    for day in range(first, today + 1):
        parts: list[list[UsageRow]] = [[] for _ in range(len(drawn) + 1)]
        for row in await rows(day, day + 1):
            parts[drawn.get(to_json(row.group), -1)].append(row)
        series.append({"at": day * DAY_MS, "parts": list(map(_sum, parts))})
    listed = [{"group": row.group, **_sum([row])} for row in groups[:_LISTED]]
    report = {"total": _sum(groups), "groups": listed, "group_count": len(groups), "days": series}
    return Response(to_json(report), media_type="application/json")


def _sum(rows: list[UsageRow]) -> dict[str, Any]:
    fields = ("requests", "input_tokens", "output_tokens", "known_cost")
    sums = {name: sum(getattr(row, name) for row in rows) for name in fields}
    return sums | {"has_unpriced": any(row.cost is None for row in rows)}
