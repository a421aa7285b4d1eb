"""A workflow as a program: replay its function, carry out the new steps, and park when only waits are left."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec

from perdure.engine.calls.admission import Admission, admit
from perdure.engine.calls.executor import Executor
from perdure.engine.core.scope import Program, RunScope
from perdure.engine.flows.flow import Flow
from perdure.engine.flows.replay import ASYNCIO_TIMER, Replay
from perdure.engine.flows.suspended import Suspended
from perdure.journal import entries as e
from perdure.journal.records import read_records
from perdure.journal.transcript import OpenCall, parse_arguments
from perdure.tools.base import Arguments
from perdure.tools.schema import schema_of, validate_arguments
from perdure.tools.signature import Signature, read_docstring
from perdure.tools.stored import BYTES_AS_BASE64, StoredType, stored_type, to_stored
from perdure.types.errors import AgentError, ConfigError, ToolError, describe
from perdure.types.input import AgentInput
from perdure.types.jsonable import compact_json, is_record, with_defaults
from perdure.types.messages import Message
from perdure.types.settings import ContextConfig, Limits

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_IN_PLACE_MS = 10_000  # one of asyncio's own timers that is up this soon is waited for without parking
_UNWANTED = "the workflow no longer waited for it"


class WorkflowProgram(Program):
    kind = "workflow"

    def __init__(
        self,
        function: Callable[..., Awaitable[Any]],
        name: str,
        aliases: tuple[str, ...],
        limits: Limits,
        context_config: ContextConfig | None,
    ) -> None:
        self.function, self.name, self.aliases = function, name, aliases
        self.limits, self.context_config = limits, context_config
        self.parse_answer = lambda answer: self._result_type.parse(answer)
        self._suspended = Suspended()
        self._signature = Signature(partial(function, None))
        self._descriptions = read_docstring(function)[1]

    @cached_property
    def _arguments(self) -> "TypeAdapter[dict[str, Any]]":
        try:
            return self._signature.arguments_adapter(self._descriptions, **BYTES_AS_BASE64)
        except Exception as error:
            problem = describe(error).splitlines()[0]
            raise ConfigError(
                f"The parameters of the workflow {self.name} cannot be stored: {problem} "
                "Pass what is not data through flow.deps."
            ) from None

    @cached_property
    def _result_type(self) -> StoredType:
        return stored_type(self._signature.return_type())

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return schema_of(self._arguments)

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        """Defaults are stored with the prompt, so that a fresh one, such as the time, is the same in every replay."""
        settled = validate_arguments(self._arguments, arguments).json
        return Arguments(settled, Message.user(compact_json(with_defaults(arguments, settled))))

    def arguments_of(self, prompt: Message) -> dict[str, Any]:
        values: dict[str, Any] = validate_arguments(self._arguments, msgspec.json.decode(prompt.text)).value
        return values

    def prompt(self, input: object) -> Message:
        given = input.value if isinstance(input, AgentInput) else input
        try:
            given = parse_arguments(given) if isinstance(given, str) else {} if given is None else given
            if not (isinstance(given, Mapping) or is_record(given)):
                raise ValueError(f"it was given a {type(given).__name__}")
            message: Message = self.validate(to_stored(given, f"An argument of {self.name}")).value
            return message
        except ConfigError:
            raise
        except (ToolError, ValueError) as error:
            names = ", ".join(self._signature.parameters) or "none"
            problem = f"The workflow {self.name} takes a mapping of its arguments ({names}): {error}"
            raise ConfigError(problem) from None

    async def advance(self, scope: RunScope) -> e.Ending | None:
        first_new = scope.state.head + 1
        while True:
            await scope.commit()
            replay, ending = self._suspended.take(scope) or await self._replay(scope, first_new), None
            try:
                ending = await _Stretch(replay).run()
            finally:
                if not (isinstance(ending, e.RunPaused | e.RunWaiting) and self._suspended.keep(replay)):
                    replay.close()
                    await replay.resources.aclose()
            if ending is not None or scope.must_yield:
                return ending

    async def _replay(self, scope: RunScope, first_new: int) -> Replay:
        log, start = scope.log, scope.run.start
        entries = log.kept(start, log.stored) or [numbered async for numbered in log.entries(start, log.stored)]
        prompt, records = e.message_at(entries[0][1], 0), read_records(entries)
        try:
            positional, keywords = self._signature.bind(scope.ctx, self.arguments_of(prompt))
        except (ToolError, ValueError) as error:
            raise AgentError(
                f"The run's stored arguments do not fit the present parameters of {self.name}: {error}. "
                "Give each new parameter a default, and resume the run."
            ) from None
        replay = Replay(scope, records, [record for record in records if record.opened_at >= first_new])
        replay.start(self._answer(Flow(replay), positional, keywords))
        return replay

    async def _answer(self, flow: Flow[Any], positional: list[Any], keywords: dict[str, Any]) -> str:
        value = await self.function(flow, *positional, **keywords)
        if inspect.iscoroutine(value):
            value.close()
            raise ConfigError(f"The workflow {self.name} returned a step without waiting for it. Add `await`.")
        answer = compact_json(to_stored(value, f"The result of {self.name}"))
        try:
            self._result_type.parse(answer)
        except ToolError as error:
            raise ConfigError(f"The result of {self.name} does not fit its return type: {error}") from None
        return answer


class _Stretch:
    """One replay, and the new steps that follow it."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self._function, self._scope = replay, replay.task, replay.scope
        self._calls = Executor(self._scope, self)

    async def admit(self, call: OpenCall) -> Admission:
        tool = self.replay.open[call.part.id].tool
        assert tool is not None
        return await admit(self._scope, call, tool)

    def fit(self, result: e.ToolFinished) -> e.ToolFinished:
        self.replay.ended(result.call_id, result, self._scope.state.head + 1)
        return result

    async def run(self) -> e.Ending | None:
        """None: it must yield, or be replayed afresh."""
        scope, replay = self._scope, self.replay
        async with self._calls as calls:
            try:
                while True:
                    await self._run_function()
                    if scope.services.replays_every_step and replay.results_given and not calls.running:
                        return None
                    if self._function.done():
                        return await self._finish()
                    await calls.start()
                    if calls.error is not None and not calls.running:
                        raise calls.error
                    if calls.running and not replay.has_results:
                        if not await self._take_arrivals():
                            await calls.wait()
                    elif not (replay.has_results or await self._take_arrivals()):
                        if scope.must_yield:
                            return None
                        if await self._may_park():
                            return scope.park()
            except Exception as error:  # the calls under way finish, so that a retry finds their results
                calls.error = error
                while calls.running and not scope.log.is_broken:
                    await scope.commit()
                    await calls.wait(heeds_deadlines=False)
                raise

    async def _run_function(self) -> None:
        replay, calls = self.replay, self._calls
        if replay.has_results:
            await self._scope.save_staged()  # so that the function cannot lose a result, even by killing its process
        await replay.catch_up()
        calls.add(call for call in replay.to_start if not call.is_waiting)
        cancelled, replay.to_start, replay.to_cancel = replay.to_cancel, [], []
        if cancelled:
            await calls.cancel(cancelled, _UNWANTED)

    async def _take_arrivals(self) -> bool:
        """Says whether the function or a call can now go on."""
        scope, replay, calls = self._scope, self.replay, self._calls
        has_news = await scope.take_inbox(calls_are_running=bool(calls.running))
        for ending in scope.end_waits() if scope.state.waits else ():
            has_news = True
            replay.ended(ending.wait_id, ending, scope.state.head)
            await replay.catch_up()
            if self._function.done():
                break
        if has_news and not scope.must_yield:
            calls.add(call for call in calls.ready_calls() if call.part.id in replay.open)
        return has_news or (calls.has_queued and not calls.running)

    async def _may_park(self) -> bool:
        scope, state = self._scope, self._scope.state
        unwanted_calls, unwanted_waits = self.replay.unwanted()
        for wait_id in unwanted_waits:
            scope.log.stage(ending := e.WaitEnded(wait_id, "cancelled"))
            self.replay.ended(wait_id, ending, state.head)
        await self._calls.cancel(list(unwanted_calls), _UNWANTED)
        if await scope.ask_approver():
            return False
        soon = self.replay.now_ms() + _IN_PLACE_MS
        timers = (wait for wait in state.waits.values() if wait.name.startswith(ASYNCIO_TIMER) and wait.kind == "timer")
        if self.replay.open and not any((wait.deadline or 0) <= soon for wait in timers):
            return True
        await scope.commit()
        scope.timer.stop()
        await self._calls.wait()
        scope.timer.start()
        return False

    async def _finish(self) -> e.RunEnded:
        scope = self._scope
        if self._function.cancelled():
            raise AgentError("The workflow raised CancelledError, though nothing had stopped it")
        answer: str = self._function.result()
        await self._calls.cancel(list(scope.state.calls.values()), "the workflow had ended")
        for wait_id in list(scope.state.waits):
            scope.log.stage(e.WaitEnded(wait_id, "cancelled"))
        return e.RunEnded(scope.run_id, "finished", answer=answer)
