"""What each turn cost, and what it was asked."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response

from perdure.engine.agents.config import EditedObjects, RequestCache, TurnConfig
from perdure.engine.agents.loop import AgentProgram
from perdure.engine.core.log import entries_of
from perdure.journal.apply import apply
from perdure.journal.codec import to_json
from perdure.journal.entries import ModelReplied
from perdure.journal.history import valid_history
from perdure.journal.transcript import Transcript
from perdure.ports.model import ToolSpec
from perdure.server.access import Checked
from perdure.server.schemas import InPath
from perdure.server.service import Service
from perdure.types.errors import AgentError, NotFoundError
from perdure.types.pricing import cost_of

router = APIRouter(prefix="/sessions/{session}")


@router.get("/costs")
async def costs(access: Checked, session: InPath, after: Annotated[int, Query(ge=0)] = 0) -> dict[int, float | None]:
    """The dollars of each reply after this entry, by its number."""
    info = await access.info(session)
    entries = entries_of(access.service.store, info.id, after + 1, info.entries)
    return {seq: cost_of([entry.usage]) async for seq, entry in entries if type(entry) is ModelReplied}


@router.get("/requests/{seq}")
async def request(access: Checked, session: InPath, seq: int) -> Response:
    """The request behind a reply, rebuilt as the engine builds one. Tools are not stored, so they are today's."""
    info, state = await access.info(session), Transcript()
    async for number, entry in entries_of(access.service.store, info.id, 1, min(seq, info.entries)):
        if number == seq and type(entry) is ModelReplied:
            break
        apply(state, entry)
    else:
        raise NotFoundError(f"Entry {seq} of session {info.id!r} is not a model's reply")
    rebuilt = {
        "instructions": state.system_prompt,
        "messages": valid_history(state.window.messages),
        "tools": _tools(access.service, state),
        "usage": entry.usage,
        "cost": cost_of([entry.usage]),
    }
    return Response(to_json(rebuilt), media_type="application/json")


def _tools(service: Service, state: Transcript) -> tuple[ToolSpec, ...] | None:
    """Without those of toolsets, since listing one may start a server."""
    for served in service.agents.values():
        if state.run and isinstance(program := served.internal.reached.get(state.run.agent), AgentProgram):
            with suppress(AgentError):  # an edit has chosen a model that cannot be had here
                return TurnConfig(program.definition, state, RequestCache(), EditedObjects()).specs
    return None
