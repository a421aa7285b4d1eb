"""`EventPrinter`: events in; out come lines that stay, and a few that are redrawn."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from perdure import AgentEvent, MediaPart, Message, PendingCall, StopReason, TextPart, ToolCallPart, Wait
from perdure import events as e
from perdure.cli.display import calls, figures, waits
from perdure.cli.display.paint import one_line, styled
from perdure.cli.display.prose import Prose, WholeProse
from perdure.journal.transcript import ANSWER_TOOL, parse_arguments
from perdure.outputs import CodeOutputModel, ToolOutputModel

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_RUNNING_SHOWN = 6
_OUTPUT_LINES = 5
_PROMPT_LINES = 12
_TAIL_CHARACTERS = 2_000
_LONG_WAIT_SECONDS = 5
_ATTACHED = re.compile(r'\n\n<file name="([^\n]*)">\n.*?(?:\n</file>$|\Z)', re.DOTALL | re.MULTILINE)


@dataclass
class _Running:
    name: str
    since: float = field(default_factory=time.monotonic)
    output: str = ""
    is_announced: bool = False


class EventPrinter:
    """Set `prose` to choose how the model's text is shown."""

    def __init__(self, show: Callable[[RenderableType], None], *, in_colour: bool, in_full: bool = False) -> None:
        self.prose: Prose = WholeProse(self.block, shows_answer=True)
        self.shows_prompts = True
        self.shows_answer = True
        self.activity = ""  # what is being waited for, if anything
        self._show, self._in_colour, self._in_full = show, in_colour, in_full
        self._has_shown = False
        self._prompt_seq: int | None = None
        self._since = time.monotonic()
        self._streamed = 0  # characters of the present reply
        self._last_text = self._thought = ""
        self._arguments: dict[str, dict[str, Any]] = {}
        self._in_background: dict[str, dict[str, Any]] = {}  # the arguments of each call
        self._running: dict[str, _Running] = {}
        self._previews: dict[str, ToolOutputModel | None] = {}
        self._waits: dict[str, Wait] = {}

    def start_block(self) -> None:
        if self._has_shown:
            self._show(Text())
        self._has_shown = True

    def block(self, renderable: RenderableType) -> None:
        self.start_block()
        self._show(renderable)

    def note(self, text: str, style: str = "dim") -> None:
        self.block(styled(text, style))

    def wait_for(self, activity: str) -> None:
        if activity != self.activity:
            self.activity, self._since, self._thought = activity, time.monotonic(), ""

    def ask(self, call: PendingCall, preview: ToolOutputModel | None, own_agent: str) -> None:
        self._previews[call.id] = preview
        self._arguments.setdefault(call.id, call.arguments)
        self.block(calls.request(call, preview, "" if call.agent == own_agent else f" of {call.agent}"))

    def show_wait(self, wait: Wait) -> None:
        self.block(waits.opened(wait))

    def expect_waits(self, still_open: Iterable[Wait]) -> None:
        """The end of a wait is shown with what it waited for, which it does not carry."""
        self._waits |= {wait.id: wait for wait in still_open}

    def expect_calls(self, reply: Message) -> None:
        """A result is shown with its call's arguments, which it does not carry."""
        self._arguments |= {call.id: _arguments_of(call) for call in reply.tool_calls}

    def take(self, event: AgentEvent) -> None:
        match data := event.data:
            case e.TextDelta(text):
                self.wait_for("Writing")
                self._streamed += len(text)
                self.prose.add(text)
            case e.ReasoningDelta(text):
                self._thought = (self._thought + text)[-_TAIL_CHARACTERS:]
            case e.ModelStarted():
                self.wait_for("Thinking")
            case e.ModelRetry():
                self._retry(data)
            case e.ModelReplied():
                self._replied(data)
            case e.RunStarted(is_woken=True) | e.RunStarted(is_background=True):
                self.wait_for("Working")
            case e.BackgroundStarted():
                self._in_background[data.call_id] = data.arguments
            case e.BackgroundFinished(result):
                self._arguments[result.call_id] = self._in_background.pop(result.call_id, {})
                self._finished(result, "background › ")
            case e.RunStarted() | e.Steered():
                self._prompt_seq = event.seq if isinstance(data, e.RunStarted) else self._prompt_seq
                self.wait_for("Working")
                if self.shows_prompts or isinstance(data, e.Steered):
                    self.block(self._prompt(data.message))
            case e.RunResumed():
                self.wait_for("Working")
            case e.ApprovalDecided() if self._in_full or self._was_decided_elsewhere(data):
                self.note(f"{'Approved' if data.approved else 'Denied'}{data.by and f' by {data.by}'}.")
            case e.OutcomeSettled():
                finding = "took effect" if data.happened else "did not take effect"
                self.note(f"{data.by or 'Someone'} found that {data.name} {finding}.")
            case e.CompactionStarted():
                self.wait_for("Compacting")
            case e.Compacted():
                before, after = figures.tokens(data.tokens_before), figures.tokens(data.tokens_after)
                self.note(f"Compacted the conversation from {before} to {after} tokens.")
            case e.AnswerRejected():
                self.note(f"The answer was sent back: {data.message.text}", "yellow")
            case e.InputDenied() if self._prompt_seq != data.input[0]:  # a denied prompt is told by its run's failure
                self.note(f"The guard {data.guard} denied a message, so no model reads it: {data.reason}", "yellow")
            case e.InputChecked(message=Message() as message):
                self.note(f"A guard changed the message to: {message.text}")
            case e.WaitStarted():
                self.expect_waits([data.wait])
            case e.WaitEnded() if wait := self._waits.pop(data.wait_id, None):
                if (wait.kind, data.outcome) != ("timer", "cancelled"):  # which is how a timeout that is met ends
                    self.block(waits.ended(wait, data, None if self._in_full else calls.RESULT_LINES))
            case e.RunPaused() | e.RunWaiting():
                self.reset()
            case e.RunEnded():
                self._ended(data)
            case _:
                self._take_work(data)

    def _take_work(self, data: object, caller: str = "") -> None:
        """The events of calls, which are also all that is shown of a sub-agent."""
        match data:
            case e.ModelReplied():
                self.expect_calls(data.message)
            case e.HandedOff() if data.call_id:
                self.note(f"{caller}{data.source} handed the conversation to {data.target}.", "cyan")
            case e.StepStarted() if data.kind != "now":
                self._last_text, self._arguments[data.call_id] = "", data.arguments
            case e.ToolStarted() if data.name != ANSWER_TOOL:
                self._arguments.setdefault(data.call_id, data.arguments)
                self._running[data.call_id] = _Running(caller + data.name)
            case e.ToolOutput(call_id, text) if running := self._running.get(call_id):
                running.output = (running.output + text)[-_TAIL_CHARACTERS:]
            case e.ToolFinished(hands_to=str()):  # the handoff itself is shown
                self._running.pop(data.call_id, None)
            case e.ToolFinished() if data.name != ANSWER_TOOL:
                self._finished(data, caller)
            case e.SubagentEvent():
                self._take_work(data.event.data, f"{caller}{data.event.source} › ")

    def _was_decided_elsewhere(self, decision: e.ApprovalDecided) -> bool:
        """Neither by the person who is looking on, nor on the spot, as --yes does."""
        return self.shows_prompts and not self.activity and decision.call_id not in self._previews

    def _retry(self, retry: e.ModelRetry) -> None:
        """A short wait that has lost nothing leaves no trace, so that a server that is down costs one line."""
        self.prose.discard()
        again = "Starting the reply again" if self._streamed else "Trying again"
        when = f" in {figures.duration(retry.delay)}" if retry.delay >= 0.1 else ""
        self.wait_for("Retrying")
        if self._streamed or retry.delay >= _LONG_WAIT_SECONDS:
            self.note(f"{retry.error.rstrip('.')}. {again}{when}.", "yellow")
        self._streamed, self._thought = 0, retry.error

    def _replied(self, reply: e.ModelReplied) -> None:
        self._last_text = reply.message.text
        self.prose.add(self._last_text[self._streamed :])  # a stored reply comes with no deltas
        self._streamed = 0
        self.prose.end(is_answer=not reply.message.tool_calls and reply.stop_reason is not StopReason.ABORTED)
        if reply.stop_reason is StopReason.LENGTH:
            self.note("The reply was cut off at the model's output limit.", "yellow")
        self.wait_for("Working")
        self._take_work(reply)

    def _finished(self, result: e.ToolFinished, caller: str) -> None:
        self._running.pop(result.call_id, None)
        shown: list[RenderableType] = [
            calls.finished(caller + result.name, result, self._arguments.pop(result.call_id, {}))
        ]
        preview = self._previews.pop(result.call_id, None)
        if preview is None or result.is_error or preview != result.output:  # else it stands just above
            shown.append(calls.result_body(result, in_full=self._in_full, in_colour=self._in_colour))
        self.block(Group(*shown))

    def _ended(self, ending: e.RunEnded) -> None:
        if ending.final_text:
            self.prose.add(ending.final_text[self._streamed :])
            self.prose.end(is_answer=True)
        self.reset()
        if ending.answer is not None and self.shows_answer and not self._last_text.lstrip().startswith("{"):
            self.block(CodeOutputModel(content=ending.answer, language="json").renderable())
        if self.shows_prompts and ending.status != "finished":
            self.note(*(("Stopped.", "yellow") if ending.error is None else (f"Failed: {ending.error}", "red")))

    def reset(self) -> None:
        """Nothing is under way any more."""
        self.prose.discard()
        self._streamed = 0
        self._running.clear()
        self.wait_for("")

    def _prompt(self, message: Message) -> Text:
        text = "\n\n".join(part.text for part in message.parts if isinstance(part, TextPart))
        lines = (text if self._in_full else _ATTACHED.sub(r"\n[\1]", text)).strip().split("\n")
        if len(lines) > _PROMPT_LINES + 1 and not self._in_full:
            lines[_PROMPT_LINES:] = [f"… {len(lines) - _PROMPT_LINES:,} more lines"]
        lines += [f"[{part.filename or part.media_type}]" for part in message.parts if isinstance(part, MediaPart)]
        return Text.assemble(("› ", "bold cyan"), styled("\n  ".join(lines), "bold"))

    def announce_open_calls(self, older_than: float = 0) -> None:
        """For where nothing can be redrawn."""
        for call_id, call in self._running.items():
            if not call.is_announced and time.monotonic() - call.since >= older_than:
                call.is_announced = True
                self.block(calls.heading(call.name, self._arguments[call_id], ("…", "dim"), "started"))

    def in_progress(self, keys: str = "") -> RenderableType:
        """What is under way. `keys` says what the person can do about it."""
        now = time.monotonic()
        mark = (_SPINNER[int(now * 10) % len(_SPINNER)], "cyan")
        shown: list[RenderableType] = [] if (tail := self.prose.tail()) is None else [Text(), tail]
        if self.activity:
            shown.append(Text())
            for call_id, call in list(self._running.items())[:_RUNNING_SHOWN]:
                shown.append(calls.heading(call.name, self._arguments[call_id], mark))
                if lines := _last_lines(call.output, _OUTPUT_LINES):
                    shown.append(calls.Gutter(Group(*(one_line((line, "dim")) for line in lines))))
            shown += [one_line((line, "dim italic")) for line in _last_lines(self._thought, 1)]
            more = f"{len(self._running)} calls" if len(self._running) > _RUNNING_SHOWN else ""
            facts = " · ".join(filter(None, [f"{now - self._since:.0f} s", more, keys]))
            lead = "  " if self._running else f"{mark[0]} "
            shown.append(one_line((lead, mark[1]), (f"{self.activity} ", ""), (facts, "dim")))
        return Group(*shown)


def _last_lines(text: str, count: int) -> list[str]:
    """A progress bar rewrites its line with CR, so only what follows the last one counts."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    return [line for line in lines if line.strip()][-count:]


def _arguments_of(call: ToolCallPart) -> dict[str, Any]:
    with suppress(ValueError):
        return parse_arguments(call.arguments)
    return {"arguments": call.arguments}
