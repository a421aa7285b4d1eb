"""Running a workflow's function against its journal: recorded steps get their results, and new ones are recorded."""

import asyncio
import copy
import heapq
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from typing import Any

from msgspec.structs import replace

from perdure.engine.calls.children import ProgramTool
from perdure.engine.core.event_loop import WorkflowLoop
from perdure.engine.core.limits import limit_reached
from perdure.engine.core.scope import RunScope
from perdure.engine.flows.steps import error_of_step
from perdure.journal import entries as e
from perdure.journal.cuts import head_and_tail
from perdure.journal.records import Name, Record, Unclaimed, id_of, identity
from perdure.journal.transcript import OpenCall
from perdure.tools.base import Tool, without_prose
from perdure.types.errors import AgentError, ConfigError, ToolError
from perdure.types.jsonable import compact_json
from perdure.types.output import AgentOutput, RunError
from perdure.types.text import new_id
from perdure.types.time import to_datetime

ASYNCIO_TIMER = "asyncio("
_HAVE_EFFECTS = ("call", "run", "question")
# One parking, and what may come before the next stretch. A second resumption would be that of another process.
_BETWEEN_STRETCHES = (e.RunPaused, e.RunWaiting, e.RunResumed, e.WaitEnded, e.ApprovalDecided, e.ValuesChanged)
_RESULTS_AT_A_TIME = 500  # after which other runs get a turn
_MEND = "Nothing has been run twice. Mend the workflow's code, and resume the run."
_logger = logging.getLogger("perdure")


class Step:
    """One that the function has asked for."""

    __slots__ = ("asked", "future", "read", "recorded", "tool")
    future: asyncio.Future[Any]

    def __init__(
        self,
        asked: e.StepStarted | e.WaitStarted,
        read: Callable[[Any], Any] | None = None,
        tool: Tool | None = None,
    ) -> None:
        self.asked, self.read, self.tool = asked, read, tool
        self.recorded = asked  # which differs if it has taken a record


class Replay:
    """The function is given one result at a time, in the order of the journal, and runs until it waits again."""

    def __init__(self, scope: RunScope, records: list[Record], must_repeat: list[Record]) -> None:
        """`must_repeat` are records that this very code has made, so any difference shows it is not deterministic."""
        self.scope, self._must_repeat = scope, must_repeat
        self.open: dict[str, Step] = {}  # by id, those that are recorded and have no result yet
        self.to_start: list[OpenCall] = []
        self.to_cancel: list[OpenCall] = []
        self.deps_given: Any = None  # what the function has read from `flow.deps`, and may still hold
        self.has_computed = False  # and so holds resources
        self.results_given = 0  # of steps that ended in this stretch
        self._loop = WorkflowLoop(self._start_timer, self._has_work)
        self._unclaimed, self.count = Unclaimed(records), len(records)
        self._unfinished = {record.id: record for record in records if record.ending is None}
        self.resources = AsyncExitStack()  # what `compute` has opened, until this replay is over
        self._computations: deque[tuple[Callable[[], Awaitable[Any]], asyncio.Future[Any]]] = deque()
        self._asked: list[Step] = []
        self._unmatched: dict[Name, deque[Step]] = {}  # no record has their arguments, but some have their name
        self._cancelled: list[Step] = []
        self._to_reopen: list[Step] = []  # their waits were cancelled when they were recorded
        self._results: list[tuple[int, Step, e.Entry]] = []
        self._first_new = scope.state.head + 1
        self._is_catching_up = False

    def start(self, function: Coroutine[Any, Any, Any]) -> None:
        self.task = self._loop.create_task(function)

    def go_on(self, scope: RunScope, since: list[tuple[int, e.Entry]]) -> bool:
        """Take up a function that was left waiting when its run parked. False if these entries have outdated it."""
        has_other_deps = self.deps_given is not None and self.deps_given is not scope.ctx.deps
        resumptions = sum(type(entry) is e.RunResumed for _, entry in since)
        if has_other_deps or resumptions != 1 or not all(isinstance(entry, _BETWEEN_STRETCHES) for _, entry in since):
            return False
        self.scope = scope
        for seq, entry in since:
            if isinstance(entry, e.WaitEnded):
                self.ended(entry.wait_id, entry, seq)
        self.to_start = [scope.state.calls[step_id] for step_id, step in self.open.items() if step.tool is not None]
        return True

    def close(self) -> None:
        """The function's `finally` and `except` clauses run, but any step that they ask for is cancelled."""
        self._loop.close()
        if self._loop.has_given_up:
            _logger.warning(
                "The workflow %s goes on after it is cancelled, so its memory may not be freed when it parks. "
                "In a loop, catch Exception and not BaseException.",
                self.scope.program.name,
            )

    def now_ms(self) -> int:
        return self.scope.services.clock.now_ms()

    def require_inside(self) -> None:
        if self._loop.has_given_up:  # it would catch an error too, and ask again without end
            return
        if asyncio.get_running_loop() is not self._loop:
            if self._loop.is_closed():
                raise ConfigError(
                    "This flow's run has ended or parked, so it takes no more steps. Use `flow` only inside its "
                    "workflow's function, and await every step there."
                )
            raise ConfigError(
                "A step cannot be started from a tool, since tools are never replayed. Start it in the workflow's "
                "function, or make the tool a workflow."
            )

    def take(self, step: Step) -> asyncio.Future[Any]:
        step.future = future = self._loop.create_future()
        if self._loop.is_closed():  # which cancels it. Raising that here would let a loop that catches it spin.
            return future
        future.add_done_callback(lambda _: self._cancelled.append(step) if future.cancelled() else None)
        self._asked.append(step)
        return future

    def compute(self, work: Callable[[], Awaitable[Any]]) -> asyncio.Future[Any]:
        """For I/O that is no step, since it has no effect and gives the same in every replay. Nothing overtakes it."""
        self.has_computed = True
        self._computations.append((work, future := self._loop.create_future()))
        return future

    async def _run_computation(self) -> None:
        work, future = self._computations.popleft()
        try:
            future.set_result(await work())
        except Exception as error:
            future.set_exception(error)

    def _start_timer(self, seconds: float) -> asyncio.Future[Any]:
        name, deadline = f"{ASYNCIO_TIMER}{seconds:.13g} s)", self.now_ms() + round(min(seconds, 1e10) * 1000)
        return self.take(Step(e.WaitStarted(new_id("wait"), "timer", name, self.scope.program.name, deadline)))

    def _has_work(self) -> None:
        if not self._is_catching_up:  # something outside the workflow has woken one of its tasks
            self.scope.wake()

    def ended(self, step_id: str, ending: e.ToolFinished | e.WaitEnded, seq: int) -> None:
        if (step := self.open.pop(step_id, None)) is not None:
            heapq.heappush(self._results, (seq, step, ending))
        elif record := self._unfinished.pop(step_id, None):  # the function may yet ask for it
            record.ending, record.seq = ending, seq

    @property
    def has_results(self) -> bool:
        return bool(self._results)

    async def catch_up(self) -> None:
        """Run the function as far as the results so far allow."""
        given, self._is_catching_up = 0, True
        while True:
            while not self._loop.run_ready():
                await asyncio.sleep(0)
            if self._computations:
                await self._run_computation()
                continue
            self._note_cancellations()
            if self.task.done():
                break
            self._match()
            if self._results:
                self._give(*heapq.heappop(self._results))
                if (given := given + 1) % _RESULTS_AT_A_TIME == 0:
                    await asyncio.sleep(0)
            elif self._to_reopen:
                self._wait_again(self._to_reopen.pop(0))
            else:
                break
        self._is_catching_up = False
        if self._must_repeat:
            self._check_repeated()

    def _check_repeated(self) -> None:
        records, self._must_repeat = self._must_repeat, []
        for record in records:
            if record.taken_by is None or identity(record.taken_by) != identity(record.opening):
                now = f"it asks for {_shown(record.taken_by)}" if record.taken_by else "it does not"
                raise AgentError(
                    f"The workflow is not deterministic: it asked for {_shown(record.opening)}, but in a replay {now}. "
                    "Take the time from flow.now(), and anything random or from outside from flow.call."
                )

    def _note_cancellations(self) -> None:
        log = self.scope.log
        while self._cancelled:
            if self.open.pop(step_id := id_of(self._cancelled.pop().recorded), None) is None:
                continue
            if step_id in log.state.waits:
                log.stage(e.WaitEnded(step_id, "cancelled"))
            elif step_id in log.state.calls:
                self.to_cancel.append(log.state.calls[step_id])

    def _under_recorded_name(self, step: Step) -> e.StepStarted | e.WaitStarted:
        """An agent or a workflow that has been renamed finds its records under its aliases."""
        if not (isinstance(step.tool, ProgramTool) and step.tool.internal.aliases):
            return step.asked
        forms = [step.asked, *(replace(step.asked, name=alias) for alias in step.tool.internal.aliases)]
        unclaimed = self._unclaimed
        for find in (unclaimed.exact, unclaimed.lost, lambda key: unclaimed.earliest(key[0])):
            if form := next((form for form in forms if find(identity(form))), None):
                return form
        return step.asked

    def _match(self) -> None:
        """Steps that are asked for together take exact matches first."""
        asked, self._asked, unclaimed = self._asked, [], self._unclaimed
        for step in asked:
            if step.future.cancelled():
                continue
            if not unclaimed:
                self._record(step, step.asked)
                continue
            step.asked = self._under_recorded_name(step)
            if record := unclaimed.exact(key := identity(step.asked)):
                self._claim(step, record, is_exact=True)
            elif (lost := unclaimed.lost(key)) and lost.taken_by and step.asked.kind in _HAVE_EFFECTS:
                raise AgentError(
                    f"The workflow asks for {_shown(step.asked)}, which it has done before, but the record of that "
                    f"has been taken by {_shown(lost.taken_by)}. Give one of the two another name, or put them back "
                    f"in their old order. {_MEND}"
                )
            else:
                self._unmatched.setdefault(key[0], deque()).append(step)
        for name, steps in list(self._unmatched.items()):
            self._match_by_name(name, steps)

    def _match_by_name(self, name: Name, steps: deque[Step]) -> None:
        """A record is left until its turn comes, since a step with its own arguments may yet be asked for."""
        while steps:
            record = self._unclaimed.earliest(name)
            if record and self._results and (record.ending is None or record.seq > self._results[0][0]):
                return
            if (step := steps.popleft()).future.cancelled():
                continue
            if record is None:
                self._record(step, step.asked)
            else:
                self._claim(step, record, is_exact=False)
        del self._unmatched[name]

    def _claim(self, step: Step, record: Record, *, is_exact: bool) -> None:
        self._unclaimed.take(record, step.asked, is_exact=is_exact)
        step.recorded, opening, ending = record.opening, record.opening, record.ending
        if ending is None:
            self._open(step)
        elif isinstance(ending, e.WaitEnded) and ending.outcome == "cancelled":
            self._to_reopen.append(step)
        elif record.was_last and isinstance(opening, e.StepStarted) and _may_run_again(step, ending):
            self._record(step, replace(opening, attempt=opening.attempt + 1, counted=record.counted))
        else:
            heapq.heappush(self._results, (record.seq, step, ending))

    def _record(self, step: Step, opening: e.StepStarted | e.WaitStarted) -> None:
        scope = self.scope
        if self.count >= (most := scope.program.limits.max_steps):
            raise limit_reached("max_steps", most)
        self.count += 1
        step.recorded = opening
        scope.log.stage(opening)
        if opening.kind == "now":
            heapq.heappush(self._results, (scope.state.head, step, replace(opening, at=scope.run.last_at)))
        else:
            self._open(step)

    def _open(self, step: Step) -> None:
        self.open[step_id := id_of(step.recorded)] = step
        if step.tool is not None:
            self.to_start.append(self.scope.state.calls[step_id])
        elif step.read is not None:
            self.scope.root.live.checks[step_id] = step.read

    def _wait_again(self, step: Step) -> None:
        before = step.recorded
        if not step.future.cancelled() and isinstance(before, e.WaitStarted) and isinstance(step.asked, e.WaitStarted):
            self._record(
                step, replace(step.asked, wait_id=new_id("wait"), deadline=before.deadline, again_for=before.wait_id)
            )

    def _give(self, seq: int, step: Step, ending: e.Entry) -> None:
        if step.future.cancelled():
            return
        self.scope.root.live.checks.pop(id_of(step.recorded), None)
        self.results_given += seq >= self._first_new
        if (error := _error_of(step, ending)) is not None:
            step.future.set_exception(error)
            return
        try:
            step.future.set_result(_value_of(step, ending))
        except ToolError as problem:
            if not _has_same_type(step):
                raise AgentError(
                    f"The recorded value of {_shown(step.recorded)} does not fit the type that the step has in the "
                    f"present code: {problem}. {_MEND}"
                ) from None
            session_id = self.scope.root.log.session_id
            _logger.warning(
                "Session %s: a value for %s was not valid, so it waits again", session_id, id_of(step.recorded)
            )
            self._to_reopen.append(step)

    def unwanted(self) -> tuple[Iterable[OpenCall], Iterable[str]]:
        """The calls and waits that an earlier version of the function opened, and that this one has not asked for.

        A call that has started is left out, since the function may yet ask what became of it.
        """
        state = self.scope.state
        calls = [call for call in state.calls.values() if call.part.id not in self.open and not call.started]
        return calls, [id for id, wait in state.waits.items() if wait.via is None and id not in self.open]


def _may_run_again(step: Step, ending: e.Entry) -> bool:
    if not isinstance(ending, e.ToolFinished) or step.tool is None:
        return False
    return ending.outcome == "rejected" or (step.tool.repeatable and ending.outcome != "denied")


def _has_same_type(step: Step) -> bool:
    """If it has, a value that does not fit was sent that way, and is not one that a deploy has made unreadable."""
    if not (isinstance(step.asked, e.WaitStarted) and isinstance(step.recorded, e.WaitStarted)):
        return False
    return bool(without_prose(step.asked.schema) == without_prose(step.recorded.schema))


def _error_of(step: Step, ending: e.Entry) -> Exception | None:
    if isinstance(ending, e.ToolFinished) and ending.is_error:
        error = error_of_step(ending.name, ending)
        is_run = step.asked.kind == "run" and ending.outcome == "error"
        return RunError(str(error), AgentOutput.error(ending.text)) if is_run else error
    if isinstance(ending, e.WaitEnded) and ending.outcome == "expired" and step.asked.kind != "timer":
        return TimeoutError(f"{_shown(step.asked)} has timed out")
    return None


def _value_of(step: Step, ending: e.Entry) -> Any:
    if isinstance(ending, e.WaitEnded):
        return step.read(ending.value) if step.read else copy.deepcopy(ending.value)
    return step.read(ending) if step.read else to_datetime(ending.at)


def _shown(opening: e.StepStarted | e.WaitStarted) -> str:
    if isinstance(opening, e.StepStarted):
        return f"{opening.name}({head_and_tail(compact_json(opening.arguments), 300)})"
    verb = {"question": "ask", "signal": "receive"}.get(opening.kind)
    return f"{verb}({head_and_tail(opening.name, 300)!r})" if verb else opening.name
