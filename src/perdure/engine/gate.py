"""Deciding whether a call may run, and with which arguments."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from perdure.engine.answers import OutputType
from perdure.engine.closing import last_word
from perdure.engine.results import result_of
from perdure.hooks import Allow, Ask, Deny, Rewrite, ToolCall, Verdict
from perdure.journal.cuts import head_and_tail
from perdure.journal.entries import ApprovalRequested, PendingCall, ToolFinished
from perdure.journal.repeats import repeated
from perdure.journal.steps import not_run, without_result
from perdure.journal.transcript import Approval, OpenCall, parse_arguments
from perdure.tools.base import Arguments, Delegate, Tool
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, ToolError, describe
from perdure.types.jsonable import jsonable
from perdure.types.text import clean, clean_json
from perdure.types.wire import require_json

if TYPE_CHECKING:
    from perdure.engine.execution import Execution

CRASH = "its process stopped"
_REPEAT = "The same call has started before, and its outcome is unknown."


class Cleared(Struct):
    """A call that may run."""

    call: OpenCall
    tool: Tool
    arguments: Arguments
    note: str = ""  # for the model, before the result
    only_reconciles: bool = False  # it has started before, so its tool is only asked what became of it


async def clear(execution: Execution, call: OpenCall) -> Cleared | ToolFinished | ApprovalRequested:
    tools = execution.setup.tools
    tool = tools.get(call.part.name)
    if call.started is not None:
        return await _recover(execution, call, tool)
    if tool is None:
        return not_run(call, f"there is no tool {call.part.name!r}. The tools are: {', '.join(tools) or 'none'}")
    if call.is_cut:
        return not_run(call, "the reply reached its output limit inside this call. Try again with less")
    try:
        if call.approval is not None:
            return await _as_decided(execution, call, tool, call.approval)
        arguments = _validate(tool, _written_arguments(call))
        if isinstance(tool, OutputType):
            return result_of(call, await tool.run(execution.ctx, arguments.value))
        return await _ask_or_allow(execution, call, tool, arguments)
    except ToolError as error:
        return not_run(call, f"invalid arguments: {head_and_tail(clean(str(error)), 2_000)}")


def _written_arguments(call: OpenCall) -> dict[str, Any]:
    try:
        arguments = parse_arguments(call.part.arguments)
        require_json(arguments, "the JSON")
    except ValueError as error:
        raise ToolError(f"{error}. You wrote: {head_and_tail(call.part.arguments, 500)}") from None
    return clean_json(arguments) if "\\u0000" in call.part.arguments else arguments


def _validate(tool: Tool, arguments: dict[str, Any]) -> Arguments:
    try:
        return tool.validate(arguments)
    except ToolError:
        raise
    except Exception as error:  # a validator of the user's
        raise ToolError(describe(error)) from error


def _validate_again(tool: Tool, call: OpenCall, settled: dict[str, Any]) -> Arguments | None:
    """Arguments that validate to exactly what was approved or started.

    Those are not just validated a second time, since a validator may change a value each time that it sees it, and a
    secret is stored masked. So what was written comes first, and then that with the defaults as they were settled.
    """
    changed = call.approval.decision.arguments if call.approval and call.approval.decision else None
    written = parse_arguments(call.part.arguments) if changed is None else changed
    for candidate in (written, _with_defaults(written, settled), settled):
        with suppress(ToolError):
            if _same((arguments := _validate(tool, candidate)).json, settled):
                return arguments
    return None


def _with_defaults(written: Any, settled: Any) -> Any:
    if isinstance(written, dict) and isinstance(settled, dict):
        return settled | {key: _with_defaults(value, settled.get(key)) for key, value in written.items()}
    if isinstance(written, list) and isinstance(settled, list) and len(written) == len(settled):
        return list(map(_with_defaults, written, settled))
    return written


def _same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return msgspec.json.encode(one, order="sorted") == msgspec.json.encode(other, order="sorted")


async def _verdict(execution: Execution, call: OpenCall, arguments: Arguments) -> Verdict:
    if (hook := execution.agent.hooks.before_tool) is None:
        return None
    await execution.commit()
    shown = ToolCall(call.part.id, call.part.name, copy.deepcopy(arguments.json))
    verdict: Verdict = await call_user(hook, execution.ctx._derive(idempotency_key=call.part.id), shown)
    if not isinstance(verdict, Allow | Deny | Rewrite | Ask | None):
        raise ConfigError(f"before_tool must return Allow, Deny, Rewrite, Ask or None, not {type(verdict).__name__}")
    return verdict


def _denied(call: OpenCall, reason: str) -> ToolFinished:
    return not_run(call, f"the call was denied{reason and f': {clean(reason)}'}".rstrip("."), "denied")


async def _ask_or_allow(
    execution: Execution, call: OpenCall, tool: Tool, arguments: Arguments
) -> Cleared | ToolFinished | ApprovalRequested:
    verdict = await _verdict(execution, call, arguments)
    if isinstance(verdict, Deny):
        return _denied(call, verdict.reason)
    if isinstance(verdict, Rewrite):
        arguments = _validate(tool, jsonable(verdict.arguments))
    is_repeat = not tool.repeatable and _is_repeat(execution, call, arguments)
    must_ask = is_repeat or isinstance(verdict, Ask)
    if not must_ask and (isinstance(verdict, Allow) or not await tool.needs_approval(execution.ctx, arguments.value)):
        return Cleared(call, tool, arguments)
    reason = _REPEAT if is_repeat else clean(verdict.reason) if isinstance(verdict, Ask) else ""
    pending = PendingCall(call.part.id, tool.name, arguments.json, execution.agent.name, reason, is_repeat)
    return ApprovalRequested(pending, tool.version)


def _is_repeat(execution: Execution, call: OpenCall, arguments: Arguments) -> bool:
    """Whether the same call has an unknown outcome, here or in an agent that this one works for."""
    unknown = execution.state.unknown
    if unknown and repeated(unknown, call.part.name, parse_arguments(call.part.arguments), arguments.json):
        return True
    return execution.parent is not None and _is_repeat(execution.parent, call, arguments)


async def _as_decided(execution: Execution, call: OpenCall, tool: Tool, approval: Approval) -> Cleared | ToolFinished:
    decision, request = approval.decision, approval.request
    assert decision is not None
    if not decision.approved:
        return _denied(call, decision.reason)
    arguments, note = None, ""
    if tool.version == request.tool_version:
        if decision.arguments is None:
            arguments = _validate_again(tool, call, request.call.arguments)
        else:
            arguments = _validate(tool, decision.arguments)
            note = f"(Approved with these arguments instead: {msgspec.json.encode(arguments.json).decode()})\n"
    if arguments is None:
        return not_run(call, "the tool has changed since this call was put up for approval. Call it again")
    if isinstance(verdict := await _verdict(execution, call, arguments), Deny):  # a hook may still refuse, but no more
        return _denied(call, verdict.reason)
    return Cleared(call, tool, arguments, note)


async def _recover(execution: Execution, call: OpenCall, tool: Tool | None) -> Cleared | ToolFinished:
    """Settle a call that an earlier execution started."""
    assert call.started is not None
    arguments = _validate_again(tool, call, call.started.arguments) if tool else None
    if tool is None or arguments is None:
        why = f"{CRASH}, and the tool has since changed or gone"
        return await last_word(execution.log.store, execution.driver.id, call, why)
    if call.started.repeatable and tool.repeatable:
        if call.starts < execution.agent.limits.max_call_attempts or isinstance(tool, Delegate):
            return Cleared(call, tool, arguments)
        return without_result(call, f"{CRASH} in each of {call.starts} attempts")
    return Cleared(call, tool, arguments, only_reconciles=True)
