"""The list of runs, with the prompt of each."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends

from perdure.journal.entries import RunStarted, run_key
from perdure.server.access import Checked
from perdure.server.digests import title_of
from perdure.server.operations import RunPage, list_runs
from perdure.types.errors import NotFoundError

router = APIRouter()


@router.get("/runs")
async def titled_runs(access: Checked, page: Annotated[RunPage, Depends(list_runs)]) -> dict[str, Any]:
    runs = []
    for run in page.runs:
        with suppress(NotFoundError):  # deleted a moment ago
            _, prompt = await access.service.store.find(run.session_id, run_key(run.run_id)) or (None, None)
            runs.append(run.model_dump() | {"title": title_of(prompt) if type(prompt) is RunStarted else ""})
    return {"runs": runs, "next": page.next}
