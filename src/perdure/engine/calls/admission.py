"""Deciding whether a call may run, and with which arguments."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from perdure.engine.calls.children import ProgramTool
from perdure.engine.core.abandon import abandoned_result, child_of
from perdure.engine.core.log import Log
from perdure.engine.core.scope import RunScope
from perdure.hook_lists import each
from perdure.hooks import Allow, Ask, Deny, Rewrite, ToolCall
from perdure.journal.actions import not_run, without_result
from perdure.journal.cuts import head_and_tail
from perdure.journal.entries import ApprovalRequested, BackgroundFinished, PendingCall, ToolFinished
from perdure.journal.repeats import repeated
from perdure.journal.transcript import Approval, OpenCall, parse_arguments
from perdure.tools.base import Arguments, Tool, schema_digest
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, ToolError, describe
from perdure.types.jsonable import jsonable, with_defaults
from perdure.types.text import clean, clean_json, new_id
from perdure.types.time import to_datetime
from perdure.types.wire import require_json

CRASH = "its process stopped"
_REPEAT = "The same call has started before, and its outcome is unknown."
_UNFIT = "It was approved with arguments that do not fit"
_CHANGED = "The tool or its agent has changed since this call was made."


class Admitted(Struct):
    """A call that may run."""

    call: OpenCall
    tool: Tool
    arguments: Arguments
    note: str = ""  # for the model, before the result
    only_reconciles: bool = False  # it has started before, so its tool is only asked what became of it
    finish: Callable[[ToolFinished], Awaitable[ToolFinished]] | None = None  # may change a good result


Admission = Admitted | ToolFinished | ApprovalRequested


async def admit(scope: RunScope, call: OpenCall, tool: Tool) -> Admission:
    if call.started is not None:
        return await _recover(scope, call, tool)
    if tool.offered_when is not None and not await call_user(tool.offered_when, scope.ctx):
        return not_run(call, "the tool is not available now")
    try:
        if call.approval is not None:
            return await _as_decided(scope, call, tool, call.approval)
        return await _ask_or_allow(scope, call, tool, written_arguments(call, tool))
    except ToolError as error:
        return invalid(call, error)


def invalid(call: OpenCall, error: ToolError) -> ToolFinished:
    return not_run(call, f"invalid arguments: {head_and_tail(clean(str(error)), 2_000)}")


def written_arguments(call: OpenCall, tool: Tool) -> Arguments:
    """Those that the model or the workflow gave, validated. Raises `ToolError`."""
    if call.step is not None:
        return validate(tool, call.step.arguments)
    try:
        arguments = parse_arguments(call.part.arguments)
        require_json(arguments, "the JSON")
    except ValueError as error:
        raise ToolError(f"{error}. You wrote: {head_and_tail(call.part.arguments, 500)}") from None
    return validate(tool, clean_json(arguments) if "\\u0000" in call.part.arguments else arguments)


def validate(tool: Tool, arguments: dict[str, Any]) -> Arguments:
    try:
        return tool.validate(arguments)
    except ToolError:
        raise
    except Exception as error:  # a validator of the user's
        raise ToolError(describe(error)) from error


def validate_again(tool: Tool, call: OpenCall, settled: dict[str, Any]) -> Arguments | None:
    """Arguments that validate to exactly what was approved or started.

    Those are not just validated a second time, since a validator may change a value each time that it sees it, and a
    secret is stored masked. So what was written comes first, and then that with the defaults as they were settled.
    """
    changed = call.approval.decision.arguments if call.approval and call.approval.decision else None
    written = parse_arguments(call.part.arguments) if changed is None else changed
    for candidate in (written, with_defaults(written, settled), settled):
        with suppress(ToolError):
            if _same((arguments := validate(tool, candidate)).json, settled):
                return arguments
    return None


def _same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return msgspec.json.encode(one, order="sorted") == msgspec.json.encode(other, order="sorted")


async def _verdict(
    scope: RunScope, call: OpenCall, tool: Tool, arguments: Arguments, *, may_rewrite: bool = True
) -> tuple[Allow | Deny | Ask | None, Arguments]:
    """The strictest of the hooks' verdicts, and the arguments as they have left them."""
    strictest: Allow | Ask | None = None
    for hook in each(scope.program.hooks.before_tool):
        await scope.commit()
        shown = ToolCall(call.part.id, call.part.name, copy.deepcopy(arguments.json))
        match verdict := await call_user(hook, scope.context_of(call.part.id), shown):
            case Deny():
                return verdict, arguments
            case Rewrite(changed):
                arguments = validate(tool, jsonable(changed)) if may_rewrite else arguments
            case Allow() | Ask() | None:
                strictest = strictest if isinstance(strictest, Ask) else verdict or strictest
            case _:
                kind = type(verdict).__name__
                raise ConfigError(f"before_tool must return Allow, Deny, Rewrite, Ask or None, not {kind}")
    return strictest, arguments


def _denied(call: OpenCall, reason: str) -> ToolFinished:
    return not_run(call, f"the call was denied{reason and f': {clean(reason)}'}".rstrip("."), "denied")


async def _ask_or_allow(scope: RunScope, call: OpenCall, tool: Tool, arguments: Arguments) -> Admission:
    verdict, arguments = await _verdict(scope, call, tool, arguments)
    if isinstance(verdict, Deny):
        return _denied(call, verdict.reason)
    if not tool.repeatable and await _is_repeat(scope, call, arguments):
        return _request(scope, call, tool, arguments, _REPEAT)
    if isinstance(verdict, Ask):
        return _request(scope, call, tool, arguments, clean(verdict.reason))
    if call.times_asked:
        return _request(scope, call, tool, arguments, _CHANGED)
    if not isinstance(verdict, Allow) and await tool.needs_approval(scope.ctx, arguments.value):
        return _request(scope, call, tool, arguments, "")
    return Admitted(call, tool, arguments)


def _request(scope: RunScope, call: OpenCall, tool: Tool, arguments: Arguments, reason: str) -> ApprovalRequested:
    call_id, now, timeout = call.part.id, scope.services.clock.now_ms(), tool.approval_timeout
    is_again = call.times_asked or (call.step is not None and call.step.attempt > 1)
    pending = PendingCall(
        f"{call_id}.{new_id()}" if is_again else call_id,
        tool.name,
        arguments.json,
        scope.program.name,
        reason,
        is_repeat=reason is _REPEAT,
        raised_at=to_datetime(now),
        expires_at=None if timeout is None else to_datetime(now + round(timeout * 1000)),
    )
    scope.root.live.checks[pending.id] = lambda changed: validate(tool, changed)
    is_in_workflow = any(one.program.kind == "workflow" for one in scope.lineage)
    schema = tool.spec.parameters if is_in_workflow or call.step is not None else None
    return ApprovalRequested(pending, tool.version, again_for=call_id if is_again else None, schema=schema)


async def _is_repeat(scope: RunScope, call: OpenCall, arguments: Arguments) -> bool:
    """Whether the same call has an unknown outcome, here or in a session that this one works for."""
    logs = [one.log for one in scope.lineage]
    if scope.root.run.is_background:
        logs.append(await _conversation_of(scope.root))
    return any(
        repeated(unknown, call.part.name, parse_arguments(call.part.arguments), arguments.json)
        for log in logs
        if (unknown := _unknown_in(log))
    )


def _unknown_in(log: Log) -> set[str]:
    """What a background call has reported counts even while it is in the inbox."""
    if not log.state.background:
        return log.state.unknown
    outcomes = (item for item in log.latest_inbox.items.values() if type(item) is BackgroundFinished)
    return log.state.unknown.union(*(outcome.result.unknown for outcome in outcomes))


async def _conversation_of(background: RunScope) -> Log:
    """As it is now, since it goes on meanwhile, perhaps in another process."""
    services, kept = background.services, background.live.kept
    if Log not in kept:
        log = Log(services.store, background.conversation_id, services.clock)
        if info := await services.store.info(log.session_id):
            await log.load(info.entries)
        kept.setdefault(Log, log)
    conversation: Log = kept[Log]
    await conversation.catch_up()
    return conversation


def _format_1_versions(tool: Tool) -> list[str]:
    """Those covered the descriptions too, and an MCP tool's were taken without `$schema`."""
    schema = tool.spec.parameters
    return [schema_digest(schema), schema_digest({key: value for key, value in schema.items() if key != "$schema"})]


async def _as_decided(scope: RunScope, call: OpenCall, tool: Tool, approval: Approval) -> Admission:
    decision, request = approval.decision, approval.request
    assert decision is not None
    if not decision.approved:
        return _denied(call, decision.reason)
    arguments, note = None, ""
    if request.tool_version == tool.version or request.tool_version in _format_1_versions(tool):
        if decision.arguments is None:
            arguments = validate_again(tool, call, request.call.arguments)
        else:
            try:
                arguments = validate(tool, decision.arguments)
            except ToolError as error:  # a validator that the schema does not show
                if call.step is None:
                    raise
                return _request(scope, call, tool, written_arguments(call, tool), clean(f"{_UNFIT}: {error}"))
            note = f"(Approved with these arguments instead: {msgspec.json.encode(arguments.json).decode()})\n"
    if arguments is None and call.step is not None:  # a workflow cannot be told to call again
        return await _ask_or_allow(scope, call, tool, written_arguments(call, tool))
    if arguments is None:
        return not_run(call, "the tool has changed since this call was put up for approval. Call it again")
    verdict, _ = await _verdict(scope, call, tool, arguments, may_rewrite=False)
    if isinstance(verdict, Deny):  # a hook may still refuse, but no more
        return _denied(call, verdict.reason)
    return Admitted(call, tool, arguments, note if call.step is None else "")


async def _recover(scope: RunScope, call: OpenCall, tool: Tool) -> Admission:
    """Settle a call that an earlier stretch started. Its tool may be another by now, after a deploy or a takeover."""
    assert call.started is not None
    log, is_program = scope.log, isinstance(tool, ProgramTool)
    if (arguments := validate_again(tool, call, call.started.arguments)) is None:
        return await without_tool(scope, call)
    has_child = await child_of(log.store, log.session_id, call) is not None
    was_program = has_child and not is_program
    if not (was_program or (call.started.repeatable and tool.repeatable)):
        return await without_tool(scope, call) if is_program else Admitted(call, tool, arguments, only_reconciles=True)
    if not (is_program or was_program) and call.starts >= scope.program.limits.max_call_attempts:
        return without_result(call, f"{CRASH} in each of {call.starts} attempts")
    admission: Admission = Admitted(call, tool, arguments)
    if was_program or (call.approval is None and (call.times_asked or not has_child)):
        with suppress(ToolError):
            admission = await _ask_or_allow(scope, call, tool, arguments)
    if isinstance(admission, ApprovalRequested):
        if was_program:
            await abandoned_result(log, call, "its tool has changed")
        return admission
    if was_program or isinstance(admission, ToolFinished):
        return await without_tool(scope, call)
    return Admitted(call, tool, arguments)


async def without_tool(scope: RunScope, call: OpenCall) -> ToolFinished:
    return await abandoned_result(scope.log, call, f"{CRASH}, and the tool has since changed or gone")
