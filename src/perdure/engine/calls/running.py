"""One call, from the moment that its start is stored until it has a result."""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from perdure.context.context import derive
from perdure.context.signal import Signal
from perdure.engine.calls.admission import CRASH, Admitted
from perdure.engine.calls.children import ChildSession, ProgramTool
from perdure.engine.calls.results import error_of, result_of
from perdure.engine.core.budgets import BUDGET
from perdure.engine.core.scope import RunScope
from perdure.engine.core.tracing import log_tool_error
from perdure.hooks import ToolCall
from perdure.journal.actions import outcome_unknown, without_result
from perdure.journal.entries import ToolFinished
from perdure.tools.threads import call_user
from perdure.types.errors import LimitError, SessionError, StoreError

_logger = logging.getLogger("perdure")


class RunningCall:
    grace = 0.03  # seconds for a cancelled call to clean up, or to give its result after all

    def __init__(self, scope: RunScope, admitted: Admitted, ended: Callable[["RunningCall"], None]) -> None:
        self.call, self.admitted = admitted.call, admitted
        self.failure: BaseException | None = None  # which is the run's, and not only this call's
        self.child: ChildSession | None = None
        self._scope, self._ended = scope, ended
        self._timed_out = self._is_cancelled = False
        self._started = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        tool, loop = admitted.tool, asyncio.get_running_loop()
        self._ctx = scope.context_of(self.call.part.id)
        self._signal: Signal | None = None  # of its own, if it can be stopped alone
        if tool.timeout is not None or self.call.step is not None or isinstance(tool, ProgramTool):
            self._signal = Signal(scope.signal)
            self._ctx = derive(self._ctx, signal=self._signal)
        self._start_timer()
        self.task = loop.create_task(
            scope.tracer.tool_call(tool, self.call.part.id, admitted.arguments.json, self._run)
        )

    async def _run(self) -> ToolFinished | None:
        try:
            result = await (self._reconcile() if self.admitted.only_reconciles else self._call())
            self._stop_timer()
            if result and self._scope.program.hooks.after_tool:
                result = await self._after_hook(result)
            finish = self.admitted.finish
            return await finish(result) if finish and result and not result.is_error else result
        finally:
            self._ended(self)

    async def _call(self) -> ToolFinished | None:
        try:
            value = await self.admitted.tool.run(self._ctx, self.admitted.arguments.value)
        except (Exception, SystemExit) as error:
            return self._error(error)
        return self._result_of(value)

    def _result_of(self, value: object) -> ToolFinished | None:
        return result_of(self.call, value)

    def _error(self, error: BaseException) -> ToolFinished:
        if self._is_cancelled:  # it was cut off, whatever it calls that
            raise asyncio.CancelledError from error
        log_tool_error(self._scope.log.session_id, self.call.part.id, self.call.part.name, error)
        return error_of(self.call, error)

    async def _reconcile(self) -> ToolFinished:
        try:
            answer = await self.admitted.tool.reconcile(self._ctx, self.admitted.arguments.value)
        except (Exception, SystemExit):
            _logger.exception("The reconcile function of %s failed", self.admitted.tool.name)
            answer = None
        return outcome_unknown(self.call, CRASH) if answer is None else result_of(self.call, answer)

    async def _after_hook(self, result: ToolFinished) -> ToolFinished:
        call, hook = self.call, self._scope.program.hooks.after_tool
        assert hook is not None
        if self.admitted.only_reconciles and result.outcome == "unknown":
            return result
        try:
            shown = ToolCall(call.part.id, call.part.name, self.admitted.arguments.json)
            if (value := await call_user(hook, self._ctx, shown, result.output)) is None:
                return result
            changed = result_of(call, value)
        except (Exception, SystemExit) as error:  # the hook may be there to redact, so the result is withheld
            log_tool_error(self._scope.log.session_id, call.part.id, "after_tool", error)
            changed = error_of(call, error, "The tool ran, but the after_tool hook failed. ")
            self.failure = error if isinstance(error, SystemExit) else None
        outcome = result.outcome if result.outcome == "unknown" else changed.outcome
        kept = {name: getattr(result, name) for name in ("usage", "tool_calls", "unknown", "found")}
        return replace(changed, outcome=outcome, **kept)

    def _time_out(self) -> None:
        self._timed_out = True
        self.cancel()
        self._ended(self)

    def cancel(self) -> None:
        if not self._is_cancelled:  # a second time would cut its clean-up short
            self._is_cancelled = True
            self.task.cancel()
            if self._signal is not None:
                self._signal.set_alone()

    def _start_timer(self) -> None:
        if (timeout := self.admitted.tool.timeout) is not None:
            self._timer = asyncio.get_running_loop().call_later(timeout, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def result(self, why_none: str) -> ToolFinished | None:
        """None for a call that has paused to ask, or whose own session tells its story and has not ended."""
        self._stop_timer()
        if self._signal is not None:
            self._signal.detach()
        if self._timed_out:
            result = without_result(self.call, f"it timed out after {self.admitted.tool.timeout:g} s")
        elif self.task.done() and not self.task.cancelled():
            if (given := self.task.result()) is None:
                return None
            result = given
        elif self.child is not None:
            return None
        else:
            result = without_result(self.call, why_none)
        if note := self.admitted.note:
            result = replace(result, content=note + result.content, is_json=False)
        return replace(result, duration_ms=round((time.monotonic() - self._started) * 1000))


class RunningProgram(RunningCall):
    """A call to a sub-agent or a workflow."""

    grace = 2.0
    child: ChildSession

    def __init__(self, scope: RunScope, admitted: Admitted, ended: Callable[[RunningCall], None]) -> None:
        super().__init__(scope, admitted, ended)
        self.child = ChildSession(scope, admitted.call, scope.wake)

    async def _call(self) -> ToolFinished | None:
        tool = self.admitted.tool
        assert isinstance(tool, ProgramTool)
        try:
            return await self.child.run(tool.internal, self.admitted.arguments.value, self._ctx)
        except Exception as error:
            is_budget = isinstance(error, LimitError) and error.limit == BUDGET
            if is_budget or isinstance(error, StoreError):  # not the call's failure: a later stretch carries it on
                self.failure = error
            elif not (isinstance(error, SessionError) and self._scope.must_yield):
                return self._error(error)
            return None

    def cancel(self) -> None:
        """Its session is interrupted, and settles its own calls, unless this is to be as good as a crash."""
        assert self._signal is not None
        if (stop := self._scope.stop) is not None and stop.reason == "abort":
            self.task.cancel()
        else:
            self._signal.set_alone()
