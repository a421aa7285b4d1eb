"""What is served, and what a workflow waits for: answers and signals."""

from typing import Annotated

from fastapi import APIRouter, Depends

from perdure.server import schemas
from perdure.server.access import Checked
from perdure.server.describe import session_of, waits_of
from perdure.server.schemas import IdempotencyKey, InPath
from perdure.server.work import AnySession
from perdure.workflows import Workflow

router = APIRouter(tags=["workflows"])


@router.get("/agents")
async def list_agents(access: Checked) -> schemas.ServedList:
    """The agents and workflows that this server has."""
    found = []
    for one in access.service.agents.values():
        found.append(served := schemas.Served(name=one.name, aliases=list(one.internal.aliases), kind="agent"))
        if isinstance(one, Workflow):
            served.kind, served.description, served.parameters = "workflow", one.description, one.parameters
    return schemas.ServedList(agents=found)


@router.get("/sessions/{session}/waits")
async def list_waits(access: Checked, session: InPath) -> schemas.WaitList:
    """The questions, signals and timers that the run waits for, those of nested workflows included."""
    return schemas.WaitList(waits=waits_of(await access.open(session)))


async def _to_answer(access: Checked, session: InPath) -> AnySession:
    return await access.open(session, "approves")


async def _to_signal(access: Checked, session: InPath) -> AnySession:
    await access.info(session, "approves")  # a workflow acts on "paid" as it does on an approval
    return await access.open(session, "changes")


@router.post("/sessions/{session}/waits/{call}/answer")
async def answer(
    access: Checked, opened: Annotated[AnySession, Depends(_to_answer)], call: InPath, body: schemas.Answer
) -> schemas.Session:
    """Answer the question with this id, and carry the run on. The caller is recorded as the one who answered."""
    await opened.answer(call, body.value, by=access.caller.name)
    await access.service.work.carry_on(opened)
    return await session_of(access.service, opened)


@router.post("/sessions/{session}/signals", status_code=202)
async def signal(
    access: Checked,
    opened: Annotated[AnySession, Depends(_to_signal)],
    body: schemas.Signal,
    key: IdempotencyKey = None,
) -> schemas.Session:
    """Send a signal, which is kept until a workflow in the session receives it."""
    await opened.signal(body.name, body.value, key=key)
    await access.service.work.carry_on(opened)
    return await session_of(access.service, opened)
