"""A model's script as a workflow. Each call that it makes is a step, so a replay takes it to where it had stopped."""

from __future__ import annotations

import asyncio
import re
import textwrap
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Any

from perdure.context.context import derive
from perdure.engine.calls.children import ProgramTool
from perdure.engine.calls.results import exact_result
from perdure.engine.core.abandon import abandon_calls
from perdure.engine.core.budgets import BUDGET
from perdure.engine.core.log import Log, entries_of
from perdure.engine.core.scope import Program, RunScope
from perdure.engine.core.tracing import log_failure
from perdure.engine.flows.flow import Flow
from perdure.engine.flows.program import WorkflowProgram
from perdure.engine.flows.replay import Step
from perdure.engine.flows.steps import ToolStep
from perdure.journal import entries as e
from perdure.journal.cuts import head_and_tail
from perdure.journal.records import read_records
from perdure.tools.base import Arguments, Tool
from perdure.toolsets.script_sandbox import Sandbox, SandboxLimits, ScriptError, plain
from perdure.toolsets.script_stubs import parameter_names
from perdure.types.errors import LimitError, SessionError, StoreError, describe
from perdure.types.jsonable import compact_json
from perdure.types.messages import TextPart
from perdure.types.settings import Limits
from perdure.types.text import clean, new_id

LONGEST_SLEEP, MAX_SLEEP = 10, 60  # seconds at a time, which a workflow waits out without parking, and in all
MAX_CALLS, MAX_OTHER_REQUESTS = 10_000, 1_000
_WIDE, _BATCH_SHARE, _BATCH_SECONDS = 256, 1 / 8, 0.5
_FENCED = re.compile(r"```\w*(\s*?\n.*)```", re.S)  # as some models write a script; its lines keep their numbers
_CALLS_SHOWN = 60
_SHOWN_CHARACTERS = 200  # of a call's arguments, and of its result


class ScriptProgram(WorkflowProgram):
    """It has the hooks and the limits of the agent whose model writes the script."""

    explains_failure = True

    def __init__(self, functions: Mapping[str, Tool], limits: SandboxLimits, agent: Program | None) -> None:
        async def run_code(flow: Flow[Any], code: str) -> str:
            return await _Script(flow, functions, code, limits).run()

        # Named after its agent, so that one who takes the run over is asked for its approvals again.
        name, *aliases = [f"{one}.run_code" for one in (agent.name, *agent.aliases)] if agent else ["run_code"]
        super().__init__(run_code, name, tuple(aliases), agent.limits if agent else Limits(), None)
        self.hooks = agent.hooks if agent else self.hooks

    async def advance(self, scope: RunScope) -> e.Ending | None:
        if scope.parent is not None:  # its tools are the agent's own, and share the agent's values
            values = scope.parent.ctx.internal.values
            values.update(scope.state.values if scope.run.is_recovering else {})
            scope.ctx = derive(scope.ctx, values=values)
        try:
            return await super().advance(scope)
        except ScriptError as error:
            problem, limit = str(error), None
        except LimitError as error:
            if error.limit == BUDGET:
                raise
            problem, limit = f"The script was stopped: the run has reached its limit {error.limit}.", error.limit
        except Exception as error:  # of a hook, say
            if scope.log.is_broken or isinstance(error, StoreError | SessionError):
                raise
            log_failure(scope.log.session_id, scope.run_id, error)
            problem, limit = f"The script was stopped: {describe(error)}", None
        await abandon_calls(scope.log, "the script had failed")
        await scope.commit()
        return e.RunEnded(scope.run_id, "failed", clean(f"{problem}\n\n{await _calls_made(scope.log)}"), limit)


async def _calls_made(log: Log) -> str:
    lines = []
    for record in read_records([one async for one in entries_of(log.store, log.session_id, 1, log.stored)]):
        call, result = record.opening, record.ending
        if isinstance(result, e.ToolFinished) and isinstance(call, e.StepStarted) and _has_run(result):
            arguments = ", ".join(f"{name}={compact_json(value)}" for name, value in call.arguments.items())
            outcome = {"ok": "returned", "error": "failed:"}.get(result.outcome, "is unsettled:")
            lines.append((result.is_error, f"- {call.name}({_short(arguments)}) {outcome} {_short(result.text)}"))
    if not lines:
        return "No call had run."
    shown = [line for place, (is_error, line) in enumerate(lines, 1) if is_error or _is_at_an_end(place, len(lines))]
    left_out = f"\n{len(lines) - len(shown)} more between those have succeeded." * (len(shown) < len(lines))
    return "These calls had already run, so do not make them again unless you mean to:\n" + "\n".join(shown) + left_out


def _has_run(result: e.ToolFinished) -> bool:
    return result.outcome not in ("rejected", "denied")


def _is_at_an_end(place: int, count: int) -> bool:
    return min(place, count + 1 - place) <= _CALLS_SHOWN // 2


def _short(text: str) -> str:
    return head_and_tail(text, _SHOWN_CHARACTERS).replace("\n", " ")


class _ScriptStep(ToolStep):
    """Its arguments are a model's, so hooks and approvers see them as they are validated, and not as written."""

    def __init__(self, tool: Tool) -> None:
        super().__init__(tool, Arguments({}, None))

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        return self._tool.validate(arguments)

    def _result(self, value: Any) -> e.ToolFinished:
        from perdure.outputs import ErrorOutputModel, ToolOutputModel

        if isinstance(value, ErrorOutputModel):
            return e.ToolFinished("", self.name, _text_of(value), "error")
        if isinstance(value, e.ToolFinished):
            return value
        return exact_result(self.name, _text_of(value) if isinstance(value, ToolOutputModel) else self._stored(value))


def _text_of(output: Any) -> str:
    """What the model would have read."""
    if isinstance(content := output.handle_model(), str):
        return clean(content)
    return "\n".join(part.text if isinstance(part, TextPart) else f"[{part.media_type}]" for part in content)


def _value_of(result: e.ToolFinished) -> Any:
    return result.value if result.api is None else result.text  # the second if a hook has replaced it


class _Script:
    """One replay. The script is given its results in the journal's order, and so takes the same course."""

    def __init__(self, flow: Flow[Any], functions: Mapping[str, Tool], code: str, limits: SandboxLimits) -> None:
        self._flow, self._replay, self._functions = flow, flow.internal, functions
        self._code = textwrap.dedent(fenced[1] if (fenced := _FENCED.fullmatch(code.strip())) else code)
        self._sandbox = Sandbox(self._replay, limits)
        self._unawaited: dict[int, tuple[Tool, dict[str, Any], int]] = {}  # by the sandbox's id; last is the line
        self._started: dict[int, asyncio.Future[Any]] = {}
        self._ended: asyncio.Queue[int] = asyncio.Queue()
        self._slept = 0.0
        self._requests: Counter[bool] = Counter()

    async def run(self) -> str:
        import pydantic_monty as monty

        sandbox = self._sandbox
        state = await sandbox.start(self._code, self._functions)
        while not isinstance(state, monty.MontyComplete):
            if isinstance(state, monty.AsyncFutureSnapshot):
                state = await sandbox.resume(state.resume, await self._next_results(set(state.pending_call_ids)))
                continue
            self._count(state)
            if isinstance(state, monty.AsyncNameLookupSnapshot):
                state = await sandbox.resume(state.resume)
            elif (reply := await self._reply_to(state)) is None:
                state = await sandbox.resume(state.resume_not_handled)
            else:
                state = await sandbox.resume(state.resume, reply)
        return await self._finish(state.output)

    def _count(self, request: Any) -> None:
        """The time that a request takes to answer is not the script's own, so their number is limited."""
        is_call = getattr(request, "function_name", None) in self._functions and not request.is_os_function
        self._requests[is_call] += 1
        if self._requests[is_call] > (most := MAX_CALLS if is_call else MAX_OTHER_REQUESTS):
            what = "call its tools" if is_call else "read the clock, sleep, or ask for what it does not have"
            raise self._sandbox.failure(f"A script may {what} at most {most} times.")

    async def _reply_to(self, call: Any) -> dict[str, Any] | None:
        """None refuses it, as for a file or a variable of the environment."""
        try:
            if call.is_os_function:
                return await self._reply_as_system(call)
            if (tool := self._functions.get(call.function_name)) is None:
                names = ", ".join(name for name, one in self._functions.items() if one.offered_when is None)
                raise NameError(f"name {call.function_name!r} is not defined. The tools are: {names}")
            line = self._code.encode()[: call.position.start].count(b"\n") + 1
            self._unawaited[call.call_id] = tool, _by_name(call, tool), line
            return {"future": ...}
        except (NameError, TypeError, ValueError, TimeoutError) as error:
            return {"exception": error}

    async def _reply_as_system(self, call: Any) -> dict[str, Any] | None:
        """The time is a step, so it is the same in a replay."""
        match call.function_name, call.args:
            case "time.time", _:
                return {"return_value": (await self._flow.now()).timestamp()}
            case "date.today", _:
                return {"return_value": (await self._flow.now()).date()}
            case "datetime.now", (zone,):
                now: datetime = await self._flow.now()
                return {"return_value": now.astimezone(zone) if isinstance(zone, tzinfo) else now.replace(tzinfo=None)}
            case "time.sleep", (seconds,):
                await asyncio.sleep(self._sleep_of(seconds))
                return {"return_value": None}
            case "asyncio.sleep", (seconds,):
                self._follow(call.call_id, asyncio.ensure_future(asyncio.sleep(self._sleep_of(seconds))))
                return {"future": ...}
        return None

    def _sleep_of(self, seconds: float) -> float:
        if not (seconds <= LONGEST_SLEEP and self._slept + seconds <= MAX_SLEEP):
            raise TimeoutError(f"A script may sleep for {LONGEST_SLEEP} s at a time, and {MAX_SLEEP} s in all")
        self._slept += max(0, seconds)
        return seconds

    def _follow(self, call_id: int, step: asyncio.Future[Any]) -> None:
        self._started[call_id] = step
        step.add_done_callback(lambda _: self._ended.put_nowait(call_id))

    async def _next_results(self, awaited: set[int]) -> dict[int, dict[str, Any]]:
        for call_id in [one for one in self._unawaited if one in awaited]:
            tool, arguments, _ = self._unawaited.pop(call_id)
            is_program = isinstance(tool, ProgramTool)
            opening = e.StepStarted(new_id("call"), "run" if is_program else "call", tool.name, arguments)
            self._follow(
                call_id, self._replay.take(Step(opening, _value_of, tool if is_program else _ScriptStep(tool)))
            )
        results = dict([await self._next_result(awaited)])
        # The sandbox lists all that it awaits each time that it stops, so a wide gather gets its results in batches.
        if len(awaited) >= _WIDE and not _has_failure(results):
            with suppress(TimeoutError):
                async with asyncio.timeout(_BATCH_SECONDS):  # a step, so a replay makes the same batches
                    while len(results) < len(awaited) * _BATCH_SHARE and not _has_failure(results):
                        results.update([await self._next_result(awaited)])
        return results

    async def _next_result(self, awaited: set[int]) -> tuple[int, dict[str, Any]]:
        while True:
            if not any(call_id in awaited for call_id in reversed(self._started)):
                raise self._sandbox.failure("The script waits for something that will never come.")
            if (call_id := await self._ended.get()) in awaited:
                break
        if (error := (step := self._started.pop(call_id)).exception()) is not None:
            return call_id, {"exception": RuntimeError(str(error))}
        return call_id, {"return_value": step.result()}

    async def _finish(self, value: Any) -> str:
        """A call that the script has started is seen through, even if the script no longer waits for it."""
        for tool, _, line in self._unawaited.values():
            raise self._sandbox.failure(f"Line {line}: the call of {tool.name} was never awaited, so it has not run.")
        if isinstance(value, str) and value.startswith("<coroutine "):
            raise self._sandbox.failure("The script's last expression was never awaited. Put `await` before it.")
        results = await asyncio.gather(*self._started.values(), return_exceptions=True)
        unseen = [f"[The script had stopped waiting for this.] {one}" for one in results if isinstance(one, Exception)]
        try:
            shown = "" if value is None else plain(value) if isinstance(value, str) else compact_json(plain(value))
        except ValueError as error:
            raise self._sandbox.failure(f"The value of the script's last expression {error}.") from None
        text = "\n".join(filter(None, [self._sandbox.printed, shown, *unseen]))
        return clean(text) or "The script has finished. It printed nothing, and its last line gave no value."


def _has_failure(results: dict[int, dict[str, Any]]) -> bool:
    """A failure ends its batch, so only the last can be one."""
    return "exception" in next(reversed(results.values()))


def _by_name(call: Any, tool: Tool) -> dict[str, Any]:
    names, given, keywords = parameter_names(tool), call.args, call.kwargs
    if len(given) > len(names) or not keywords.keys().isdisjoint(names[: len(given)]):
        raise TypeError(f"{call.function_name}() takes {', '.join(names) or 'no arguments'}, each once")
    try:
        arguments: dict[str, Any] = plain(dict(zip(names, given, strict=False)) | keywords)
    except ValueError as error:
        raise ValueError(f"An argument of {call.function_name}() {error}") from None
    return arguments
