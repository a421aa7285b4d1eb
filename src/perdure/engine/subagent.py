"""An agent as another agent's tool. It has its own journal, named after the call, so recovery reattaches to it."""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.engine import requests
from perdure.engine.batch import Unfinished
from perdure.engine.budget import lineage
from perdure.engine.closing import SUB_AGENT_RUN, last_word, sub_agent_id
from perdure.engine.definition import Binding, Definition
from perdure.engine.driver import Driver
from perdure.engine.execution import Execution, current
from perdure.engine.reading import report_of
from perdure.engine.results import result_of
from perdure.engine.tickets import RunTicket
from perdure.journal.entries import ApprovalRequested, ToolFinished, decision_key
from perdure.journal.events import SubagentEvent
from perdure.journal.steps import sub_agent_stopped
from perdure.journal.transcript import OpenCall
from perdure.ports.store import NewSession, SessionInfo
from perdure.tools.base import Arguments, Delegate
from perdure.types.errors import LimitError, SessionError, StoreError, ToolError
from perdure.types.event import AgentEvent
from perdure.types.input import AgentInput


class SubAgent(Delegate):
    def __init__(self, agent: Definition, name: str, description: str) -> None:
        self.agent = agent
        self.name = name
        self.description = description

    @property
    def parameters(self) -> dict[str, Any]:
        task = {"type": "string", "description": "What to do, with all that is needed: it sees nothing else."}
        return {"type": "object", "properties": {"task": task}, "required": ["task"]}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        if not isinstance(task := arguments.get("task"), str):
            raise ToolError("task: a string is required")
        return Arguments({"task": task}, task)

    async def run(self, ctx: AgentContext[Any], arguments: str) -> ToolFinished | Unfinished:
        parent = current.get()
        if parent is None:
            raise SessionError("A sub-agent runs only as a tool of another agent; use agent.run to run it alone")
        for depth, ancestor in enumerate(lineage(parent), 1):
            if depth > (most := ancestor.agent.limits.max_depth):
                raise LimitError(f"Sub-agents may be nested only max_depth={most} deep. Do it yourself.", "max_depth")
        call = parent.state.calls[ctx.idempotency_key]
        try:
            child = await self._attach(parent, call, ctx)
            ticket = await _run_child(parent, child, arguments)
            return await self._outcome(parent, call, child, ticket)
        except StoreError as error:
            return Unfinished([], error)
        except SessionError:
            if parent.must_hand_over:
                return Unfinished([])
            raise

    async def _attach(self, parent: Execution, call: OpenCall, ctx: AgentContext[Any]) -> Driver:
        call_id, host = call.part.id, parent.driver.host
        child_id = sub_agent_id(parent.driver.id, call)
        child = await host.open(child_id, NewSession(SessionInfo(child_id, self.agent.name, parent=parent.driver.id)))
        if child.task is not None:  # still letting go of its lease
            await asyncio.wait([child.task])

        def send(event: AgentEvent) -> None:
            wrapped = SubagentEvent(call_id, child_id, event)
            parent.live.send(AgentEvent(wrapped.event_type, wrapped, event.timestamp_ms, event.source))

        child.adopt(ctx.child(call_id), send)
        child.parent, child.binding = parent, Binding(self.agent)
        parent.children[call_id] = child
        pending = {one.id for one in child.log.state.pending}
        for pending_id, approval in call.nested.items():
            if pending_id in pending and approval.decision is not None:
                await requests.post(child, decision_key(pending_id), approval.decision)
        return child

    async def _outcome(
        self, parent: Execution, call: OpenCall, child: Driver, ticket: RunTicket
    ) -> ToolFinished | Unfinished:
        report = await report_of(child, ticket)
        if report.status == "paused":
            asked = [one for one in child.log.state.pending if one.id not in call.nested]
            if asked:
                return Unfinished([ApprovalRequested(one, via=call.part.id) for one in asked])
        output = report.output(None)
        if output.status == "finished":
            result, unknown = result_of(call, output.value), tuple(sorted(child.log.state.unknown))
            return replace(result, usage=output.usage, tool_calls=report.tool_calls, unknown=unknown)
        why = output.content.value if output.is_error() else f"it was {output.status}"
        if child.log.state.calls:
            return await last_word(parent.log.store, parent.driver.id, call, why)
        return sub_agent_stopped(call, why, child.log.state, output.usage)


async def _run_child(parent: Execution, child: Driver, task: str) -> RunTicket:
    assert child.binding is not None
    ticket = requests.expect_run(child, SUB_AGENT_RUN, child.binding)
    try:
        await requests.send(child, ticket, AgentInput.text(task).to_message())
        await ticket.wait()
    except asyncio.CancelledError:
        if not ticket.is_posted or not parent.is_stopping or parent.driver.is_cancelled:
            if child.task is not None:
                child.task.cancel()
            raise
        await ticket.wait()  # it shares the interrupt signal, so it is already stopping
    return ticket
