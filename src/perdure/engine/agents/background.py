"""`background`: an agent's call that gets a session of its own, so that the conversation goes on without it.

That session's run names the agent, so whoever has the agent can carry it on. It makes the one call and asks no model.
"""

from collections.abc import Callable

from msgspec.structs import replace

from perdure.engine.calls.admission import Admission, Admitted, admit, validate_again, without_tool
from perdure.engine.calls.background_tool import Background, unwrapped
from perdure.engine.calls.executor import Executor
from perdure.engine.core.background import result_in, start_in, step_of
from perdure.engine.core.scope import RunScope
from perdure.journal import entries as e
from perdure.journal.actions import not_run
from perdure.journal.transcript import OpenCall, parse_arguments
from perdure.tools.base import Tool
from perdure.types.jsonable import compact_json
from perdure.types.text import clean_json

MAX_BACKGROUND = 100  # calls under way in one session


async def start_in_background(scope: RunScope, call: OpenCall, offered: Background) -> Admission:
    """A call that is refused is refused at once. One that needs approval waits for that in the background."""
    admission = await admit(scope, call, tool := offered.tool)
    if isinstance(admission, e.ToolFinished) or _stays_in_foreground(scope, call, admission):
        return admission
    if len(scope.state.background) >= MAX_BACKGROUND:
        return not_run(call, f"{MAX_BACKGROUND} calls are in the background already. Wait for some of them to finish")
    scope.budget.check_before_call()
    held = admission.call if isinstance(admission, e.ApprovalRequested) else None
    arguments = admission.arguments.json if isinstance(admission, Admitted) else admission.call.arguments
    call_id, written = call.part.id, clean_json(parse_arguments(call.part.arguments))
    scope.log.stage(e.ToolStarted(call_id, offered.name, arguments, repeatable=True))
    scope.log.stage(
        e.BackgroundStarted(
            call_id,
            offered.name,
            arguments,
            scope.run.agent,
            None if written == arguments else written,
            tool.version,
            held,
            scope.run.has_deps,
            scope.run.first_agent,
        )
    )
    scope.wake()  # so that it does not wait for the calls beside it
    waits = ", and is waiting for a person's approval" * (held is not None)
    text = f"Started in the background as {call_id}{waits}. Its outcome will come in a later message."
    return e.ToolFinished(call_id, offered.name, f"{text} Do not call it again to check.")


def _stays_in_foreground(scope: RunScope, call: OpenCall, admission: Admission) -> bool:
    """Nothing can wake a sub-agent once it has answered, and a call that a deploy has found under way goes on as is."""
    if scope.parent is not None or call.started is not None or call.times_asked or call.paused_for:
        return True
    has_no_approver = not scope.services.is_stored and scope.caller.approve is None
    return has_no_approver and isinstance(admission, e.ApprovalRequested)


class BackgroundRun:
    """The run of a background session."""

    def __init__(
        self, scope: RunScope, find_tool: Callable[[str], Tool | None], fit: Callable[[e.ToolFinished], e.ToolFinished]
    ) -> None:
        self._scope, self._fit = scope, fit
        self._start = start_in(scope.state.window.slots[0].message)
        self._tool = (tool := find_tool(self._start.name)) and unwrapped(tool)

    async def advance(self) -> e.Ending | None:
        scope, state = self._scope, self._scope.state
        if not state.calls and (state.head == scope.run.start or await result_in(scope.log) is None):
            scope.log.stage(step_of(self._start))
        async with Executor(scope, self) as calls:
            while state.calls:
                await scope.take_inbox()
                list(scope.end_waits())
                if ready := calls.ready_calls():
                    if scope.must_yield:
                        return None
                    await calls.run(ready)
                elif not await scope.ask_approver():
                    return scope.park()
        return e.RunEnded(scope.run_id, "finished")

    async def admit(self, call: OpenCall) -> Admission:
        scope, tool, start = self._scope, self._tool, self._start
        if tool is None:
            return await without_tool(scope, call) if call.started else not_run(call, "its tool has gone")
        is_as_admitted = call.started is None and not call.times_asked and tool.version == start.tool_version
        if is_as_admitted and (arguments := validate_again(tool, call, start.arguments)):
            return Admitted(call, tool, arguments)
        return await admit(scope, call, tool)

    def fit(self, result: e.ToolFinished) -> e.ToolFinished:
        """A step's result is for code to read, and this one is for the model."""
        if result.is_json and isinstance(text := result.value, str):
            result = replace(result, content=text, is_json=False)
        approval = self._scope.state.calls[result.call_id].approval
        if approval and approval.decision and (changed := approval.decision.arguments) is not None:
            note = f"(Approved with these arguments instead: {compact_json(changed)})\n"
            result = replace(result, content=note + result.content, is_json=False)
        return self._fit(result)
