"""Running a reply's calls, side by side. A start is stored before its call runs, and a result as soon as it comes."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from perdure.context.bus import wake
from perdure.context.signal import Signal
from perdure.engine.budget import check_before_call
from perdure.engine.gate import CRASH, Cleared, clear
from perdure.engine.results import capped, error_of, result_of
from perdure.engine.values import stage_values
from perdure.hooks import ToolCall
from perdure.journal.entries import ApprovalRequested, ToolFinished, ToolStarted
from perdure.journal.steps import not_run, outcome_unknown, without_result
from perdure.journal.transcript import OpenCall
from perdure.tools.base import Delegate
from perdure.tools.threads import call_user

if TYPE_CHECKING:
    from perdure.engine.execution import Execution

_GRACE = 0.03  # seconds for a cancelled call to clean up, or to give its result after all
_DELEGATE_GRACE = 2.0
_logger = logging.getLogger("perdure")


class Unfinished(Struct):
    """What a delegate gives in place of a result."""

    requests: list[ApprovalRequested]
    error: Exception | None = None  # of the store


class _Flight:
    """A call that has been let go."""

    def __init__(self, execution: Execution, cleared: Cleared, landed: Callable[[_Flight], None]) -> None:
        self.cleared = cleared
        self.timed_out = self._is_cancelled = False
        self._execution = execution
        self._started = time.monotonic()
        self._landed = landed
        self._timer: asyncio.TimerHandle | None = None
        self._ctx = execution.ctx._derive(idempotency_key=cleared.call.part.id)
        loop = asyncio.get_running_loop()
        if (timeout := cleared.tool.timeout) is not None:  # a signal of its own, so that only this call is told
            self._ctx._signal = Signal(execution.ctx._signal)
            self._timer = loop.call_later(timeout, self._time_out)
        self.task = loop.create_task(execution.tracer.tool_call(cleared, self._run))

    async def _run(self) -> ToolFinished | Unfinished:
        try:
            result = await (self._reconcile() if self.cleared.only_reconciles else self._call())
            self._stop_timer()
            if result is None:
                return outcome_unknown(self.cleared.call, CRASH)
            if isinstance(result, ToolFinished) and self._execution.agent.hooks.after_tool:
                return await self._after_hook(result)
            return result
        finally:
            self._landed(self)

    async def _call(self) -> ToolFinished | Unfinished:
        cleared = self.cleared
        try:
            value = await cleared.tool.run(self._ctx, cleared.arguments.value)
        except (Exception, SystemExit) as error:
            if self._is_cancelled:  # it was cut off, whatever it calls that
                raise asyncio.CancelledError from error
            return error_of(cleared.call, error)
        return value if isinstance(cleared.tool, Delegate) else result_of(cleared.call, value)

    async def _reconcile(self) -> ToolFinished | None:
        cleared = self.cleared
        try:
            answer = await cleared.tool.reconcile(self._ctx, cleared.arguments.value)
        except (Exception, SystemExit):
            _logger.exception("The reconcile function of %s failed", cleared.tool.name)
            return None
        return None if answer is None else result_of(cleared.call, answer)

    async def _after_hook(self, result: ToolFinished) -> ToolFinished:
        call, hook = self.cleared.call, self._execution.agent.hooks.after_tool
        assert hook is not None
        try:
            shown = ToolCall(call.part.id, call.part.name, self.cleared.arguments.json)
            if (value := await call_user(hook, self._ctx, shown, result.output)) is None:
                return result
            changed = result_of(call, value)
        except Exception as error:  # the hook may be there to redact, so the result is withheld
            changed = error_of(call, error, "The tool ran, but the after_tool hook failed. ")
        outcome = result.outcome if result.outcome == "unknown" else changed.outcome
        return replace(
            changed, outcome=outcome, usage=result.usage, tool_calls=result.tool_calls, unknown=result.unknown
        )

    def _time_out(self) -> None:
        self.timed_out = True
        self._ctx._signal.set_alone()
        self.cancel()
        self._landed(self)

    def cancel(self) -> None:
        if not self._is_cancelled:  # a second time would cut its clean-up short
            self._is_cancelled = True
            self.task.cancel()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def result(self, why_none: str) -> ToolFinished | Unfinished:
        self._stop_timer()
        if self._timer is not None:
            self._ctx._signal.detach()
        if self.timed_out:
            result = without_result(self.cleared.call, f"it timed out after {self.cleared.tool.timeout:g} s")
        elif not self.task.done() or self.task.cancelled():
            result = without_result(self.cleared.call, why_none)
        elif isinstance(given := self.task.result(), Unfinished):
            return given
        else:
            result = given
        if note := self.cleared.note:
            result = replace(result, content=note + result.content, is_json=False)
        return replace(result, duration_ms=round((time.monotonic() - self._started) * 1000))


class _Batch:
    def __init__(self, execution: Execution, calls: list[OpenCall]) -> None:
        self._execution = execution
        self._waiting = deque(calls)
        self._starting: list[Cleared] = []  # their starts are staged, but they have not been let go
        self._flying: set[_Flight] = set()
        self._landed: list[_Flight] = []
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None

    async def run(self) -> None:
        self._execution.cancel_calls = self._cancel
        try:
            while self._flying or self._waiting:
                await self._start_more()
                if self._flying and not self._landed:
                    self._waiter = asyncio.get_running_loop().create_future()
                    await self._waiter
                while self._landed:
                    self._record(self._landed.pop(0), "it was cancelled")
        except BaseException:
            await self._abandon()
            raise
        finally:
            self._execution.cancel_calls = None
        if self._error is not None:
            raise self._error

    async def _start_more(self) -> None:
        execution = self._execution
        try:
            await self._clear_more()
        except Exception as error:  # a limit or a hook: the calls under way still finish
            self._error = error
            self._waiting.clear()
        if self._starting or self._flying:
            await execution.commit()
        for cleared in self._starting:
            self._flying.add(_Flight(execution, cleared, self._land))
        self._starting = []

    async def _clear_more(self) -> None:
        execution, cleared = self._execution, list[Cleared]()
        room = execution.agent.limits.max_parallel_calls - len(self._flying)
        if execution.must_hand_over or self._error is not None:
            self._waiting.clear()
        while self._waiting and len(cleared) < room:
            match await clear(execution, self._waiting.popleft()):
                case Cleared() as one:
                    cleared.append(one)
                case ToolFinished() as result:
                    self._stage_result(result)
                case request:
                    execution.log.stage(request)
        for one in cleared:  # with no wait between a start and its commit, in which a crash would make it unknown
            if one.call.started is None:
                check_before_call(execution)
            if one.call.started is None or not (one.only_reconciles or isinstance(one.tool, Delegate)):
                start = ToolStarted(one.call.part.id, one.tool.name, one.arguments.json, one.tool.repeatable)
                execution.log.stage(start)
            self._starting.append(one)

    def _land(self, flight: _Flight) -> None:
        self._landed.append(flight)
        if self._waiter is not None:
            wake(self._waiter)

    def _record(self, flight: _Flight, why_none: str) -> None:
        if flight not in self._flying:
            return
        self._flying.remove(flight)
        match flight.result(why_none):
            case Unfinished(requests, error):
                for request in requests:
                    self._execution.log.stage(request)
                if error is not None:
                    self._execution.log.is_broken = True
                    raise error
            case result:
                self._stage_result(result)

    def _stage_result(self, result: ToolFinished) -> None:
        execution = self._execution
        stage_values(execution)
        execution.log.stage(capped(execution, result))
        execution.children.pop(result.call_id, None)

    def _cancel(self) -> None:
        for flight in self._flying:
            flight.cancel()

    async def _abandon(self) -> None:
        """Cancel what is running. After an interrupt each call gets a result; otherwise this is as good as a crash."""
        execution, flights = self._execution, list(self._flying)
        is_interrupt = execution.is_stopping and not execution.log.is_broken
        self._cancel()
        delegates = [flight.task for flight in flights if isinstance(flight.cleared.tool, Delegate)]
        for tasks, grace in (([flight.task for flight in flights], _GRACE), (delegates, _DELEGATE_GRACE)):
            if tasks:
                with suppress(asyncio.CancelledError):
                    await asyncio.wait(tasks, timeout=grace)
        if is_interrupt:
            why = "the run was interrupted"  # a delegate with no result stays open: its own journal tells its story
            for flight in flights:
                if flight.task not in delegates or (flight.task.done() and not flight.task.cancelled()):
                    self._record(flight, why)
            for cleared in self._starting:
                if not isinstance(cleared.tool, Delegate):
                    has_run = cleared.only_reconciles or cleared.call.starts > 1
                    self._stage_result((without_result if has_run else not_run)(cleared.call, why))


async def run_calls(execution: Execution, calls: list[OpenCall]) -> None:
    await _Batch(execution, calls).run()
