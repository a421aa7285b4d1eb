"""A run's `AgentOutput`, made from its entries. So it is the same in any process, at any later time."""

from collections.abc import Callable
from typing import Any

import msgspec

from perdure.journal import entries as e
from perdure.journal.transcript import ANSWER_TOOL, parse_arguments
from perdure.types.messages import ReasoningPart, StopReason, Usage
from perdure.types.output import STATUS_KEY, AgentOutput, OutputContent, RunStatus
from perdure.types.trace import ReasoningStep, ReasoningStepType, TokenUsage, ToolUsage


class Report:
    def __init__(self) -> None:
        self.status: RunStatus = "interrupted"  # of a prompt that was withdrawn, and so has no entries
        self.usage: list[Usage] = []
        self.tool_calls = 0
        self.agent = ""
        self.is_workflow = False
        self._ending: e.RunEnded | None = None
        self._reply: e.ModelReplied | None = None
        self._arguments: dict[str, Any] = {}
        self._started: set[str] = set()
        self._tools: dict[str, ToolUsage | None] = {}  # by id, in call order; None until there is a result
        self._steps: list[ReasoningStep] = []
        self._last_at = self._duration_ms = 0

    def add(self, entry: e.Entry) -> None:
        if self._last_at and self._ending is None and not e.may_follow_a_wait(entry):
            self._duration_ms += max(0, entry.at - self._last_at)
        self._last_at = entry.at
        if self._ending is not None and not isinstance(entry, e.RunResumed):
            return  # what happens between two runs belongs to neither
        self.usage += e.usage_of(entry)
        match entry:
            case e.ModelReplied():
                self._add_reply(entry)
            case e.RunStarted():
                self.agent, self.is_workflow = "" if entry.is_background else entry.agent, entry.is_workflow
            case e.StepStarted(kind="call" | "run"):
                self._tools[entry.call_id], self._arguments[entry.call_id] = None, entry.arguments
            case e.ToolStarted():
                self._arguments[entry.call_id] = entry.arguments
                self._started.add(entry.call_id)
            case e.ToolFinished() if entry.call_id in self._arguments:
                self._add_result(entry)
            case e.HandedOff():
                self.agent = entry.target
            case e.RunPaused():
                self.status = "paused"
            case e.RunWaiting():
                self.status = "waiting"
            case e.RunResumed():
                self._ending, self.agent = None, entry.agent or self.agent
            case e.RunEnded():
                self.status, self._ending = entry.status, entry

    def _step(self, kind: ReasoningStepType, content: str, at: int) -> None:
        self._steps.append(ReasoningStep(kind, content, len(self._steps) + 1, at))

    def _add_reply(self, entry: e.ModelReplied) -> None:
        self._reply, message = entry, entry.message
        calls = [call for call in message.tool_calls if call.name != ANSWER_TOOL]
        thoughts = [part.text for part in message.parts if type(part) is ReasoningPart] + [message.text] * bool(calls)
        for thought in filter(str.strip, thoughts):
            self._step(ReasoningStepType.THOUGHT, thought, entry.at)
        for call in calls:
            self._tools[call.id] = None
            self._step(ReasoningStepType.ACTION, f"{call.name}({call.arguments})", entry.at)
            try:
                self._arguments[call.id] = parse_arguments(call.arguments)
            except ValueError:
                self._arguments[call.id] = call.arguments

    def _add_result(self, entry: e.ToolFinished) -> None:
        self.tool_calls += entry.tool_calls + (entry.call_id in self._started)
        arguments = self._arguments.pop(entry.call_id)
        self._step(ReasoningStepType.OBSERVATION, entry.content, entry.at)
        if entry.is_error:
            self._tools[entry.call_id] = ToolUsage.failure(entry.name, arguments, entry.text, entry.duration_ms)
        else:
            self._tools[entry.call_id] = ToolUsage.succeeded(entry.name, arguments, entry.value, entry.duration_ms)

    @property
    def answer(self) -> str | None:
        """The JSON of a typed answer."""
        return self._ending.answer if self._ending else None

    def output(self, parse: Callable[[str], Any] | None) -> AgentOutput[Any]:
        """`parse` makes the typed value of a structured answer, or raises `ToolError`."""
        ending, text = self._ending, self._reply.message.text if self._reply else ""
        text = text if ending is None or ending.final_text is None else ending.final_text
        content = OutputContent.text(text) if text or self.status == "finished" else OutputContent.EMPTY
        metadata: dict[str, Any] = {} if self.status == "finished" else {STATUS_KEY: self.status}
        parsed: Any = msgspec.UNSET
        if ending and ending.error is not None:
            content = OutputContent.error(ending.error)
            metadata |= {"perdure.limit": ending.limit} if ending.limit else {}
        elif ending and ending.answer is not None:
            value = msgspec.json.decode(ending.answer)
            is_text = self.is_workflow and isinstance(value, str)
            content = OutputContent.text(value) if is_text else OutputContent.json(value)
            parsed = parse(ending.answer) if parse else parsed
        if ending and self.status == "finished":
            self._step(ReasoningStepType.FINAL_ANSWER, content.to_text(), ending.at)
            if self._reply and self._reply.stop_reason is StopReason.LENGTH:
                metadata["perdure.truncated"] = True
        tokens = TokenUsage(sum(one.input_tokens for one in self.usage), sum(one.output_tokens for one in self.usage))
        reported = tokens if tokens.total_tokens else None
        return AgentOutput(
            content,
            metadata,
            list(filter(None, self._tools.values())),
            self._steps,
            self._duration_ms,
            reported,
            usage=(*self.usage,),
            parsed=parsed,
        )
