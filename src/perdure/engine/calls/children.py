"""A sub-agent or a workflow as a tool. It has a session of its own, named after the call, so recovery finds it again.

What that session waits for is lifted into its parent's journal, and so up to the outermost one, where it is seen,
decided and timed. The outcomes are passed back down through each inbox.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.engine.calls.results import exact_result, result_of
from perdure.engine.core.abandon import abandoned_result, child_id
from perdure.engine.core.budgets import BUDGET, is_out_of_budget
from perdure.engine.core.limits import Family
from perdure.engine.core.log import Log
from perdure.engine.core.scope import Caller, Nesting, Program, RunScope
from perdure.journal import entries as e
from perdure.journal.actions import child_stopped
from perdure.journal.events import SubagentEvent
from perdure.journal.report import Report
from perdure.journal.transcript import OpenCall
from perdure.ports.store import SessionInfo
from perdure.tools.base import Tool
from perdure.types.errors import LimitError, SessionError
from perdure.types.event import AgentEvent
from perdure.types.messages import Message

_CHANGES_WHAT_WAITS = (e.WaitStarted, e.WaitEnded, e.ApprovalRequested, e.ToolFinished)


class ProgramTool(Tool):
    """A tool whose calls can stop without a result, and be taken up again. `Arguments.value` is its run's prompt."""

    repeatable = True
    internal: Program

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> Any:
        raise SessionError(f"{self.name} has a session of its own, so it runs only as a tool of an agent, or as a step")


class ChildSession:
    """The parent's side of one call."""

    def __init__(self, scope: RunScope, call: OpenCall, has_news: Callable[[], None]) -> None:
        self._scope, self._call, self._has_news = scope, call, has_news
        self._id = child_id(scope.log.session_id, call)
        self._log: Log | None = None
        self._passed: set[str] = set()

    async def run(self, program: Program, message: Message, ctx: AgentContext[Any]) -> e.ToolFinished | None:
        """Its result, or None if it has parked."""
        scope, call_id, step = self._scope, self._call.part.id, self._call.step
        for depth, ancestor in enumerate(scope.lineage, 1):
            if depth > (most := ancestor.program.limits.max_depth):
                raise LimitError(f"Sub-agents may be nested only max_depth={most} deep. Do it yourself.", "max_depth")
        child = await scope.open_child(SessionInfo(self._id, program.name, parent=scope.log.session_id))
        self._log, family = child.log, scope.budget.family.children.setdefault(call_id, Family(child.log))
        family.log = child.log
        caller = Caller(program, context=ctx.child(call_id), nesting=Nesting(scope, family, self._send))
        await self.pass_down()
        is_retry = (step is not None and step.attempt > 1) or is_out_of_budget(child.log.state)
        report = await child.run_as_child(caller, message, retry=is_retry)
        await self._put_signals_back()
        if is_out_of_budget(child.log.state):  # so is its parent, which keeps the call open for when it is resumed
            raise LimitError(child.log.state.error or "", BUDGET)
        if report.status in ("paused", "waiting"):
            return None
        result = await self._result(report, child.log)
        return (
            replace(result, content=error) if program.explains_failure and (error := child.log.state.error) else result
        )

    def _send(self, event: AgentEvent) -> None:
        wrapped = SubagentEvent(self._call.part.id, self._id, event)
        self._scope.live.send(AgentEvent(wrapped.event_type, wrapped, event.timestamp_ms, event.source))
        if event.seq is not None and isinstance(event.data, _CHANGES_WHAT_WAITS):
            self._has_news()

    async def _result(self, report: Report, log: Log) -> e.ToolFinished:
        call, output = self._call, report.output(None)
        if output.status == "finished":
            result = result_of(call, exact_result(call.part.name, output.value) if call.step else output.value)
            return replace(
                result, usage=output.usage, tool_calls=report.tool_calls, unknown=(*sorted(log.state.unknown),)
            )
        why = output.content.value if output.is_error() else f"it was {output.status}"
        if log.state.calls and call.step is None:  # a step keeps them, since it may be tried again
            return await abandoned_result(self._scope.log, call, why)
        return child_stopped(call, why, log.state, output.usage)

    def lift(self) -> None:
        """Stage what it has begun, or ceased, to wait for."""
        if self._log is None:
            return
        log, call, child = self._scope.log, self._call, self._log.state
        waits, via = log.state.waits, call.part.id
        if child.waits or waits:
            ended = {one.wait_id for one in call.ended_waits}
            for wait in [one for one in child.waits.values() if one.wait_id not in waits and one.wait_id not in ended]:
                log.stage(replace(wait, via=via, continuation=None))
            for wait in [one for one in waits.values() if one.via == via and one.wait_id not in child.waits]:
                log.stage(e.WaitEnded(wait.wait_id, "cancelled"))
        pending = {one.call.id: one for one in child.undecided if child.active_run}
        for one in [one for one in pending.values() if one.call.id not in call.nested]:
            log.stage(e.ApprovalRequested(one.call, via=via, schema=one.request.schema))
        for pending_id in [id for id, one in call.nested.items() if one.decision is None and id not in pending]:
            log.stage(e.ApprovalDecided(pending_id, False, reason="the call is no longer wanted"))

    def _unheard(self) -> list[e.ApprovalDecided | e.WaitEnded]:
        if self._log is None or not self._call.news:
            return []
        child, nested = self._log.state, self._call.nested
        decisions = [nested[one.id].decision for one in child.pending if one.id in nested]
        return [*filter(None, decisions), *(one for one in self._call.ended_waits if one.wait_id in child.waits)]

    @property
    def has_work(self) -> bool:
        """Whether it has stopped without parking, or something came for it just as it parked."""
        run = self._log.state.active_run if self._log else None
        return run is None or not run.is_parked or run.has_news or bool(self._unheard())

    async def pass_down(self) -> None:
        """Tell it of the decisions, answers, signals and deadlines that its parent has stored."""
        for item in self._unheard():
            if self._log is not None and (key := e.key_of(item)) and key not in self._passed:
                await self._log.post(key, item)
                self._passed.add(key)

    async def _put_signals_back(self) -> None:
        """A signal may have been passed down to a wait that lost a race before it arrived. It is kept for the next."""
        log, root = self._scope.log, self._scope.root.log
        for ending in [one for one in self._call.ended_waits if one.outcome == "signalled"]:
            found = await log.store.find(self._id, e.wait_key(ending.wait_id))
            if found and isinstance(found[1], e.WaitEnded) and found[1].outcome == "cancelled":
                signal = e.Signalled(ending.by, f"returned:{ending.wait_id}", ending.value, at=ending.at)
                await root.post(e.signal_key(signal.key), signal)
