"""Running calls side by side. A start is stored before its call runs, and a result as soon as it comes."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol, Self

from msgspec.structs import replace

from perdure.engine.calls.admission import Admission, Admitted
from perdure.engine.calls.asking import AskingCall
from perdure.engine.calls.children import ProgramTool
from perdure.engine.calls.running import RunningCall, RunningProgram
from perdure.engine.core.abandon import abandoned_result
from perdure.engine.core.scope import RunScope
from perdure.journal.actions import not_run, ready_calls, without_result
from perdure.journal.entries import ToolFinished, ToolStarted, WaitStarted
from perdure.journal.transcript import OpenCall
from perdure.types.errors import StoreError


class CallSource(Protocol):
    """What differs between an agent's calls and a workflow's."""

    async def admit(self, call: OpenCall) -> Admission | WaitStarted: ...

    def fit(self, result: ToolFinished) -> ToolFinished:
        """Called just before a result is staged, which it may change."""
        ...


class Executor:
    """Use it with `async with`, which deals with the calls that are under way when the run is stopped."""

    def __init__(self, scope: RunScope, source: CallSource) -> None:
        self.running: dict[str, RunningCall] = {}
        self.parked: dict[str, int] = {}  # as `ready_calls` takes it
        self.error: BaseException | None = None  # of a limit or a hook: the calls under way finish, and no more start
        self._scope, self._source = scope, source
        self._queued: dict[str, OpenCall] = {}
        self._starting: list[Admitted] = []  # their starts are staged, but they do not run yet
        self._ended: deque[RunningCall] = deque()
        self._children: set[RunningProgram] = set()
        self._asking: set[AskingCall] = set()

    async def __aenter__(self) -> Self:
        self._scope.cancel_calls = self._cancel_all
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            if (self.running or self._starting) and raised is not GeneratorExit:  # as when its loop has been closed
                await self._abandon()
        finally:
            self._scope.cancel_calls = None

    @property
    def has_queued(self) -> bool:
        return bool(self._queued)

    def add(self, calls: Iterable[OpenCall]) -> None:
        self._queued.update({call.part.id: call for call in calls if call.part.id not in self.running})

    def ready_calls(self) -> list[OpenCall]:
        return ready_calls(self._scope.state, self.parked)

    async def run(self, calls: list[OpenCall]) -> None:
        """Until each of these has a result, or waits."""
        scope = self._scope
        self.add(calls)
        while self.running or self._queued:
            await self.start()
            if self.running:
                await self.wait()
            if self._children or (self.running and (scope.state.waits or scope.state.background)):  # waits go on
                await scope.take_inbox(calls_are_running=True)
                for _ in scope.end_waits():
                    pass
                self.add(self.ready_calls())
        if self.error is not None:
            raise self.error

    async def start(self) -> None:
        """Start as many of the queued calls as may run at once."""
        scope = self._scope
        try:
            await self._admit_more()
        except (Exception, SystemExit) as error:
            self.error = error
            self._queued.clear()
        if self._starting or self.running:
            await scope.commit()
        for admitted in self._starting:
            plain = AskingCall if admitted.tool.asks_questions else RunningCall
            kind = RunningProgram if isinstance(admitted.tool, ProgramTool) else plain
            self.running[admitted.call.part.id] = running = kind(scope, admitted, self._has_ended)
            if isinstance(running, RunningProgram):
                self._children.add(running)
            elif isinstance(running, AskingCall):
                self._asking.add(running)
        self._starting = []
        for asking in self._asking:
            asking.give_replies()
        for one in list(self._children):
            await one.child.pass_down()

    async def _admit_more(self) -> None:
        scope, admitted, queued = self._scope, list[Admitted](), self._queued
        room = scope.program.limits.max_parallel_calls - len(self.running)
        if scope.must_yield or self.error is not None:
            queued.clear()
        while queued and len(admitted) < room:
            match await self._source.admit(queued.pop(next(iter(queued)))):
                case Admitted() as one:
                    admitted.append(one)
                case ToolFinished() as result:
                    self._stage_result(result)
                case request:
                    scope.log.stage(request)
        for one in admitted:  # with no wait between a start and its commit, in which a crash would make it unknown
            if one.call.started is None and not one.call.paused_for:
                scope.budget.check_before_call()
            if one.call.started is None or not (one.only_reconciles or isinstance(one.tool, ProgramTool)):
                scope.log.stage(ToolStarted(one.call.part.id, one.tool.name, one.arguments.json, one.tool.repeatable))
            self._starting.append(one)

    def _has_ended(self, running: RunningCall) -> None:
        self._ended.append(running)
        self._scope.wake()

    async def wait(self, *, heeds_deadlines: bool = True) -> None:
        """Wait until something happens, and stage what came of it."""
        scope = self._scope
        if not self._ended:
            has_deadlines = scope.parent is None and (scope.state.waits or self._children or scope.run.is_workflow)
            await scope.sleep(scope.next_deadline() if has_deadlines and heeds_deadlines else None)
        while self._ended:
            self._record(self._ended.popleft(), "it was cancelled")
        for one in self._children:
            one.child.lift()
        for asking in self._asking:
            asking.stage_waits()

    def _record(self, running: RunningCall, why_none: str) -> None:
        call = running.call
        if self.running.get(call.part.id) is not running:
            return
        del self.running[call.part.id]
        self._children.discard(running)
        if isinstance(running, AskingCall):
            self._asking.discard(running)
            running.stage_waits(has_ended=True)
        if (result := running.result(why_none)) is not None:
            self._stage_result(result)
        elif isinstance(running.failure, StoreError):
            self._scope.log.is_broken = True
            raise running.failure
        elif running.child is not None and running.failure is None:
            running.child.lift()
            if running.child.has_work:
                self.add([call])
            else:
                self.parked[call.part.id] = call.news
        self.error = self.error or running.failure

    def _stage_result(self, result: ToolFinished) -> None:
        scope = self._scope
        if (step := scope.state.calls[result.call_id].step) is not None and any(step.counted):
            replies, calls = step.counted
            result = replace(result, usage=result.usage[replies:], tool_calls=max(0, result.tool_calls - calls))
        scope.stage_values()
        scope.log.stage(self._source.fit(result))
        scope.budget.family.children.pop(result.call_id, None)

    async def cancel(self, calls: list[OpenCall], why: str) -> None:
        """Give each of these a result now, whether it is running, queued or waiting."""
        await self._stop([self.running[call.part.id] for call in calls if call.part.id in self.running], why)
        for call in calls:
            self._queued.pop(call.part.id, None)
            if call.part.id in self._scope.state.calls:
                self._stage_result(await abandoned_result(self._scope.log, call, why))

    def _cancel_all(self) -> None:
        for running in self.running.values():
            running.cancel()

    async def _stop(self, calls: list[RunningCall], why: str | None) -> None:
        """Without `why`, nothing is recorded."""
        for running in calls:
            running.cancel()
        try:
            for grace in sorted({running.grace for running in calls}):
                await asyncio.wait([running.task for running in calls if running.grace >= grace], timeout=grace)
        finally:
            for running in calls:
                if running.child is not None:
                    running.task.cancel()
        for running in calls if why else ():
            self._record(running, why or "")

    async def _abandon(self) -> None:
        """After an interrupt each call gets a result. Otherwise this is as good as a crash."""
        why = "the run was interrupted" if self._scope.is_settling else None
        if why is None:
            for one in self._children:
                one.task.cancel()
        with suppress(asyncio.CancelledError):
            await self._stop([one for one in self.running.values() if why or one.child is None], why)
            if why is None and self._children:
                await asyncio.wait([one.task for one in self._children], timeout=RunningProgram.grace)
        for admitted in self._starting if why else ():
            if not isinstance(admitted.tool, ProgramTool):
                has_run = admitted.only_reconciles or admitted.call.starts > 1
                self._stage_result((without_result if has_run else not_run)(admitted.call, why or ""))
