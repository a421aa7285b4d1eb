"""`on_input` and `on_output`.

An input is stored before anyone checks it, so the transcript notes which no model has read yet, and those are checked
before the next request of any kind, in whichever run that comes. An answer is checked before it is stored.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from perdure.engine.agents.answers import OutputType
from perdure.engine.calls.admission import written_arguments
from perdure.engine.core.scope import RunScope
from perdure.engine.core.tracing import log_tool_error
from perdure.hook_lists import Hook, each
from perdure.hooks import Deny, InputText
from perdure.journal.entries import AnswerDenied, InputChecked, InputDenied, ToolFinished
from perdure.journal.transcript import ANSWER_TOOL, OpenCall
from perdure.tools.signature import innermost
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, ToolError, describe
from perdure.types.input import AgentInput
from perdure.types.jsonable import compact_json
from perdure.types.messages import Message, TextPart, ToolCallPart
from perdure.types.text import clean

_WITHHELD = "The tool ran, but its result was denied as the answer, and is withheld."


async def check_inputs(scope: RunScope, own: Hook | None) -> bool:
    """Says whether there were any to check."""
    state = scope.state
    if not (state.unchecked and (guards := _input_guards(scope, own))):
        return False
    messages = {slot.ref: slot.message for slot in state.window.slots}
    for ref in list(state.unchecked):
        given = message = messages.get(ref)  # an edit may have removed it
        for guard in guards:
            if message is None or message.origin == "tool":  # a replay sends a background outcome as input
                break
            verdict = await _ask(scope, "on_input", guard, InputText.of(message))
            if isinstance(verdict, Deny):
                scope.log.stage(InputDenied(ref, _name(guard), clean(str(verdict.reason))))
                break
            message = _input_after(verdict, message, guard)
        if ref in state.unchecked:
            scope.log.stage(InputChecked(ref, None if message == given else message))
    return True


def _input_guards(scope: RunScope, own: Hook | None) -> list[Hook]:
    """Those of the agent that the input was sent to act too, or a user could get past them by asking for a handoff."""
    program = scope.caller.program
    first = each((program.first_of(scope.run) if scope.run_id else program).hooks.on_input)
    return [*first, *(guard for guard in each(own) if guard not in first)]


def _input_after(verdict: object, message: Message, guard: Hook) -> Message:
    if verdict is None:
        return message
    if isinstance(verdict, AgentInput):
        return verdict.to_message()
    if not isinstance(verdict, str):
        raise _wrong_kind(guard, "a string, an AgentInput", verdict)
    if (shown := InputText.of(message)) == verdict:
        return message
    parts = AgentInput.text(str(verdict)).to_message().parts if verdict.strip() or not shown.media else ()
    return replace(message, parts=(*parts, *shown.media))


async def check_answer(scope: RunScope, output: OutputType | None, answer: str) -> str | AnswerDenied:
    """`answer` is text, or JSON that `output` has accepted. So is what this returns."""
    for guard in each(scope.program.hooks.on_output):
        verdict = await _ask(scope, "on_output", guard, output.parse(answer) if output else answer)
        if isinstance(verdict, Deny):
            return AnswerDenied(_name(guard), clean(str(verdict.reason)))
        if verdict is None:
            continue
        if output is None and not isinstance(verdict, str):
            raise _wrong_kind(guard, "a string", verdict)
        try:
            answer = output.written(verdict) if output else clean(verdict)
        except ToolError as error:
            problem = f"The guard {_name(guard)} returned a value that does not fit the agent's output: {error}"
            raise ConfigError(problem) from None
    return answer


async def check_reply(scope: RunScope, output: OutputType | None, reply: Message) -> Message | AnswerDenied:
    """The reply as it may be stored. One whose answer is replaced loses its thoughts, which may tell the original."""
    replaced: dict[int, str] = {}
    for place, answer in _answers_in(reply, output).items():
        if isinstance(checked := await check_answer(scope, output, answer), AnswerDenied):
            return checked
        if checked != answer:
            replaced[place] = checked
    if not replaced:
        return reply
    if output is None or not reply.tool_calls:
        return Message("assistant", (TextPart(replaced[0]),))
    calls = [
        ToolCallPart(call.id, call.name, output.as_arguments(replaced[place]) if place in replaced else call.arguments)
        for place, call in enumerate(reply.tool_calls)
    ]
    return Message("assistant", tuple(calls))


def _answers_in(reply: Message, output: OutputType | None) -> dict[int, str]:
    """Those that could end the run, by their place among the reply's calls."""
    if output is None:
        return {} if reply.tool_calls or not reply.text.strip() else {0: reply.text}
    answers = {}
    for place, call in enumerate(reply.tool_calls or [None]):
        try:
            if call is None:
                answers[place] = output.accept(reply.text)
            elif call.name == ANSWER_TOOL:
                answers[place] = written_arguments(OpenCall(call), output).value
        except ToolError:  # the model will be told
            continue
    return answers


async def result_as_answer(
    scope: RunScope, output: OutputType | None, result: ToolFinished
) -> tuple[ToolFinished, AnswerDenied | None]:
    """For a tool that ends the run. It has had its effect, so it gets a result whatever a guard does."""
    answer = result.text if output is None or result.is_json else compact_json(result.value)
    if scope.program.hooks.on_output is None:
        return replace(result, answer=answer), None
    try:
        answer = output.accept(answer) if output else answer
    except ToolError:  # the model will be told
        return replace(result, answer=answer), None
    try:
        checked = await check_answer(scope, output, answer)
    except Exception as error:
        log_tool_error(scope.log.session_id, result.call_id, "on_output", error)
        checked = AnswerDenied("on_output", clean(f"it raised {describe(error)}"))
    if checked == answer:
        return replace(result, answer=answer), None
    bare = replace(result, media=(), api=None, console=None, is_json=False)
    if isinstance(checked, AnswerDenied):
        return replace(bare, content=_WITHHELD, outcome="error"), replace(checked, call_id=result.call_id)
    return replace(bare, content=checked, answer=checked, is_json=output is not None), None


async def _ask(scope: RunScope, hook: str, guard: Hook, subject: Any) -> Any:
    verdict = await call_user(guard, scope.ctx, subject)
    said = "passed" if verdict is None else "denied" if isinstance(verdict, Deny) else "replaced"
    scope.tracer.note("perdure.guard", {"perdure.hook": hook, "perdure.guard": _name(guard), "perdure.verdict": said})
    return verdict


def _name(guard: Hook) -> str:
    function = innermost(guard)
    return clean(getattr(function, "__name__", type(function).__name__))


def _wrong_kind(guard: Hook, replacement: str, given: object) -> ConfigError:
    kind = type(given).__name__
    return ConfigError(f"The guard {_name(guard)} must return {replacement}, Deny(reason) or None, not {kind}")
