"""`session.call`: one tool call, made once for its key."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.engine.core.scope import Caller
from perdure.engine.flows.single_call import SingleCall
from perdure.engine.flows.steps import tool_of
from perdure.engine.sessions import requests
from perdure.engine.sessions.host import Handle, Host
from perdure.engine.sessions.owner import SessionOwner
from perdure.ports.store import NewSession, Query, SessionInfo
from perdure.tools.base import Tool
from perdure.types.settings import ContextConfig
from perdure.types.text import new_id


def _id_of(session_id: str, key: str) -> str:
    return f"{session_id}/step:{key}"


async def call_once(handle: Handle, tool: Tool | Callable[..., Any], arguments: dict[str, Any], key: str) -> Any:
    outer, program = await handle.here(), SingleCall(tool_of(tool), arguments, key)
    info = SessionInfo(_id_of(outer.id, key), program.name, "new", {"idempotency_key": new_id("call")}, outer.id)
    owner = await handle.hosts.here().open(info.id, NewSession(info))
    program.step.idempotency_key = owner.info.metadata["idempotency_key"]

    run = owner.log.state.run
    attempt = int(run.id) if run else 1
    if run and not run.is_active and not owner.log.state.calls:
        if (result := await program.result(owner.log)) and program.is_final(result):
            return program.value(result)
        attempt += 1

    caller = Caller(program, context=_context(handle, outer, str(attempt)), step_of=outer.id)
    waiter = requests.expect_run(owner, str(attempt), caller)
    waiter.takes_over = True
    outer.steps.add(owner)
    try:
        async with requests.attended(owner, waiter):
            await requests.send(owner, waiter, program.prompt(), retry=True)
            await waiter.wait()
    finally:
        if not owner.callers:
            outer.steps.discard(owner)
    if waiter.cause is not None:
        raise waiter.cause
    return program.value(await program.result(owner.log))


def _context(handle: Handle, outer: SessionOwner, run_id: str) -> AgentContext[Any]:
    """It has values and an interrupt of its own, and the session's `deps` and tracing."""
    caller = handle.caller
    parent = (caller and caller.context) or outer.live.context
    settings = (caller and caller.program.context_config) or parent.config
    context = AgentContext(run_id, outer.id, deps=parent.deps if caller is None or caller.deps is None else caller.deps)
    config = ContextConfig(enable_tracing=parent.config.enable_tracing or settings.enable_tracing)
    context.internal = replace(context.internal, parent=parent, config=config)
    return context


async def interrupt_calls(host: Host, outer: SessionOwner) -> None:
    """Those under way in this process are stopped at once, and any others through their inboxes."""

    async def interrupt_others(ours: set[str]) -> None:
        due = await host.store.sessions(Query(parent=outer.id, due_by=2**62, limit=2**31 - 1))
        ids = [info.id for info in due if info.id.startswith(_id_of(outer.id, "")) and info.id not in ours]
        await asyncio.gather(*map(requests.interrupt, [await host.open(one) for one in ids]))

    others = [] if host.services.is_closing else [interrupt_others({step.id for step in outer.steps})]
    await asyncio.gather(*map(requests.interrupt, outer.steps), *others)
