"""`session.call`: one tool call with no model.

A step is a session of its own, in which a stand-in for a model asks for the call. So it has the same lease, recovery,
timeout and reconciliation as any other call, and steps can run side by side.
"""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from types import GenericAlias
from typing import Any

import msgspec

from perdure.context import AgentContext
from perdure.engine import requests
from perdure.engine.definition import Binding, Definition
from perdure.engine.driver import Driver
from perdure.engine.log import entries_of
from perdure.hooks import Hooks
from perdure.journal.codec import to_json
from perdure.journal.entries import ToolFinished
from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest
from perdure.ports.store import NewSession, SessionInfo
from perdure.tools.base import Arguments, Delegate, Tool
from perdure.tools.function import FunctionTool
from perdure.types.errors import ConfigError, ToolError, UnknownOutcomeError
from perdure.types.jsonable import jsonable
from perdure.types.messages import Message, StopReason, ToolCallPart, Usage
from perdure.types.settings import AgentConfig, Compaction, Limits
from perdure.types.text import clean_json


class _Asker(Model):
    provider = "step"
    context_window = 2**40

    def __init__(self, tool_name: str) -> None:
        self.name = tool_name

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        if (last := request.messages[-1]).role == "user":
            call = Message("assistant", (ToolCallPart("", self.name, last.text),))
            yield ModelReply(call, StopReason.TOOL_USE, Usage(cost=0.0))
        else:
            yield ModelReply(Message("assistant", ()), usage=Usage(cost=0.0))


class _Step(Tool):
    """The tool with no approval, with one idempotency key for all attempts, and with its result as exact JSON."""

    def __init__(self, tool: Tool, idempotency_key: str, given: Arguments) -> None:
        self.name, self.repeatable, self.timeout = tool.name, tool.repeatable, tool.timeout
        self.error: Exception | None = None
        self._tool = tool
        self._key = idempotency_key
        self._given = given

    @property
    def parameters(self) -> dict[str, Any]:
        return self._tool.parameters

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        """A step that is carried on keeps the arguments that it started with, whatever it is given now."""
        if arguments == self._given.json:
            return self._given
        return Arguments(arguments, self._tool.validate(arguments).value)

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> str:
        try:
            return _pack(await self._tool.run(ctx._derive(idempotency_key=self._key), arguments))
        except Exception as error:
            self.error = error
            raise

    async def reconcile(self, ctx: AgentContext[Any], arguments: Any) -> str | None:
        answer = await self._tool.reconcile(ctx._derive(idempotency_key=self._key), arguments)
        return None if answer is None else _pack(answer)


def _checked(tool: Tool, arguments: dict[str, Any]) -> Arguments:
    """The caller's objects reach the tool as they are, since JSON would change some: bytes, secrets, aliased fields."""
    if not isinstance(arguments, Mapping):
        raise ConfigError(f"A step's arguments are a dictionary, by name, not a {type(arguments).__name__}")
    written = clean_json(jsonable(arguments))
    if isinstance(tool, FunctionTool):
        with suppress(ValueError):
            return Arguments(written, tool._adapter.validate_python(arguments))
    return Arguments(written, tool.validate(written).value)


def _pack(value: Any) -> str:
    from perdure.outputs import ToolOutputModel

    is_output = isinstance(value, ToolOutputModel)
    return to_json({"output": jsonable(value.handle_api())} if is_output else {"value": jsonable(value)}).decode()


def _unpack(tool: Tool, text: str) -> Any:
    """The same value the first time and every later time: what was stored, as the function's return type."""
    from pydantic import TypeAdapter

    from perdure.outputs.wrap import from_api

    stored = msgspec.json.decode(text)
    if "output" in stored:
        return from_api(stored["output"])
    if isinstance(tool, FunctionTool):
        with suppress(Exception):  # a hint that pydantic cannot use, or that the function does not keep to
            one_of: Any = GenericAlias(list, tool.signature.return_type())  # a model would refuse the config
            adapter = TypeAdapter(one_of, config={"val_json_bytes": "base64"})
            return adapter.validate_json(to_json([stored["value"]]), by_name=True)[0]
    return stored["value"]


async def call_step(caller: Driver, binding: Binding | None, tool: Tool, arguments: dict[str, Any], key: str) -> Any:
    if isinstance(tool, Delegate):
        raise ConfigError("An agent is made a step with agent.run(…, runtime=, session=, key=), not with session.call")
    given = _checked(tool, arguments)
    step_id, metadata = requests.step_id(caller, key), {"idempotency_key": f"call_{os.urandom(12).hex()}"}
    driver = await caller.host.open(step_id, NewSession(SessionInfo(step_id, tool.name, "new", metadata, caller.id)))
    driver.caller, driver.live.context.session_id, driver.live.context._parent = caller, caller.id, caller.live.context
    step = _Step(tool, driver.info.metadata["idempotency_key"], given)

    run, result = driver.log.state.run, await _latest_result(driver)
    attempt = int(run.id) if run else 1
    if run and not run.is_active and not driver.log.state.calls:
        if result and (result.outcome == "ok" or not (tool.repeatable or result.outcome == "rejected")):
            return _outcome(tool, key, result, None)
        attempt += 1

    deps = caller.live.context.deps if binding is None or binding.deps is None else binding.deps
    ticket = requests.expect_run(driver, str(attempt), Binding(_definition(step), deps))
    caller.steps.add(driver)
    try:
        async with requests.attended(driver, ticket):
            await requests.send(driver, ticket, Message.user(to_json(given.json).decode()), retry=True)
            await ticket.wait()
    finally:
        caller.steps.discard(driver)
    if ticket.cause is not None:
        raise ticket.cause
    return _outcome(tool, key, await _latest_result(driver), step.error)


def _definition(step: _Step) -> Definition:
    asker = _Asker(step.name)
    return Definition(
        step.name, AgentConfig(asker), "", (step,), Limits(), Hooks(), Compaction(), None, None, lambda _: asker
    )


async def _latest_result(driver: Driver) -> ToolFinished | None:
    if (run := driver.log.state.run) is None:
        return None
    entries = entries_of(driver.host.store, driver.id, run.start, driver.log.stored)
    return next(reversed([entry async for _, entry in entries if type(entry) is ToolFinished]), None)


def _outcome(tool: Tool, key: str, result: ToolFinished | None, cause: Exception | None) -> Any:
    if result is None:
        raise ToolError(f"The step {key!r} was stopped before it began. Call it again.")
    if result.outcome == "ok":
        return _unpack(tool, result.text)
    if result.outcome == "unknown":
        raise UnknownOutcomeError(f"The step {key!r} ({tool.name}): {result.text} A new key runs it again.") from cause
    raise ToolError(f"The step {key!r} ({tool.name}) failed: {result.text}") from cause
