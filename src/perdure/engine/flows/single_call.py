"""`session.call` as a program of one step. It has a session of its own, so such calls can run side by side."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from perdure.context import AgentContext
from perdure.context.questions import Pause
from perdure.engine.calls.admission import Admission, admit, without_tool
from perdure.engine.calls.children import ProgramTool
from perdure.engine.calls.executor import Executor
from perdure.engine.calls.results import exact_result
from perdure.engine.core.log import Log
from perdure.engine.core.scope import Program, RunScope
from perdure.engine.flows.steps import ToolStep, error_of_step, validated, value_of
from perdure.journal.actions import not_run
from perdure.journal.codec import to_json
from perdure.journal.entries import OutcomeSettled, RunEnded, StepStarted, ToolFinished
from perdure.journal.transcript import OpenCall
from perdure.tools.base import Tool
from perdure.types.errors import ConfigError, ToolError
from perdure.types.jsonable import jsonable
from perdure.types.messages import Message
from perdure.types.text import clean_json, new_id


class _KeyedStep(ToolStep):
    """With no approval, and one idempotency key for all attempts. What is not JSON is stored as text."""

    idempotency_key = ""
    error: Exception | None = None

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return False

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> ToolFinished | Pause:
        ctx.idempotency_key = self.idempotency_key
        try:
            return await super().run(ctx, arguments)
        except Exception as error:
            self.error = error
            raise

    async def reconcile(self, ctx: AgentContext[Any], arguments: Any) -> ToolFinished | None:
        ctx.idempotency_key = self.idempotency_key
        return await super().reconcile(ctx, arguments)

    def _stored(self, value: Any) -> Any:
        return jsonable(value)


class SingleCall(Program):
    kind = "call"

    def __init__(self, tool: Tool, arguments: dict[str, Any], key: str) -> None:
        if isinstance(tool, ProgramTool):
            raise ConfigError(
                "An agent or a workflow is made a step with its run(…, runtime=, session=, key=), not with session.call"
            )
        if not isinstance(arguments, Mapping):
            raise ConfigError(f"A step's arguments are a dictionary, by name, not a {type(arguments).__name__}")
        self.name, self._tool, self._key = tool.name, tool, key
        self._written = clean_json(jsonable(arguments))
        self.step = _KeyedStep(tool, validated(tool, arguments, self._written))

    def prompt(self, input: object = None) -> Message:
        return Message.user(to_json(self._written).decode())

    async def advance(self, scope: RunScope) -> RunEnded | None:
        self._scope, state = scope, scope.state
        if not state.calls and await self.result(scope.log) is None:
            scope.log.stage(StepStarted(new_id("call"), "call", self.name, self._written))
        async with Executor(scope, self) as calls:
            await calls.run(calls.ready_calls())
        return None if state.calls else RunEnded(scope.run_id, "finished")

    async def admit(self, call: OpenCall) -> Admission:
        if call.part.name == self.name:
            return await admit(self._scope, call, self.step)
        return await without_tool(self._scope, call) if call.started else not_run(call, "its tool has changed")

    def fit(self, result: ToolFinished) -> ToolFinished:
        return result

    async def result(self, log: Log) -> ToolFinished | None:
        """That of the session's latest attempt."""
        if (run := log.state.run) is None:
            return None
        entries = log.entries(run.start, log.stored)
        found = [entry async for _, entry in entries if isinstance(entry, ToolFinished | OutcomeSettled)]
        return next((one.as_result if isinstance(one, OutcomeSettled) else one for one in reversed(found)), None)

    def is_final(self, result: ToolFinished) -> bool:
        return result.outcome == "ok" or not (self._tool.repeatable or result.outcome == "rejected")

    def value(self, result: ToolFinished | None) -> Any:
        if result is None:
            raise ToolError(f"The step {self._key!r} was stopped before it began. Call it again.")
        if result.outcome != "ok":
            raise error_of_step(
                f"{self._key!r} ({self.name})", result, " A new key runs it again."
            ) from self.step.error
        if not result.is_json and result.api is None:  # format 1 wraps it
            packed = msgspec.json.decode(result.text)
            is_output = "output" in packed
            result = ToolFinished("", "", "", api=packed["output"]) if is_output else exact_result("", packed["value"])
        with suppress(ToolError):  # the function does not keep to its hint
            return value_of(self._tool, result)
        return result.value
