"""A journal read as runs, turns and calls, and as the facts about them that a replay must repeat."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from perdure.journal import entries as e
from perdure.journal.apply import apply
from perdure.journal.cuts import PAGING_TOOL, head_and_tail
from perdure.journal.transcript import ANSWER_TOOL, Transcript, parse_arguments
from perdure.types.messages import Message, ToolCallPart

Input = e.Steered | e.Edited  # what people did to the session
_TIME_LIMITS = ("timeout_ms", "max_seconds")


@dataclass
class Call:
    part: ToolCallPart
    held: e.PendingCall | None = None  # for approval
    decision: e.ApprovalDecided | None = None
    start: e.ToolStarted | None = None
    values: list[e.ValuesChanged] = field(default_factory=list)  # stored with its result
    result: e.ToolFinished | None = None

    @property
    def written(self) -> dict[str, Any] | None:
        """Its arguments as the model gave them, if they can be read."""
        with suppress(ValueError):
            return parse_arguments(self.part.arguments)
        return None


@dataclass
class Turn:
    reply: e.ModelReplied
    calls: list[Call]
    inputs: list[Input] = field(default_factory=list)  # that came before the next reply
    rejection: str | None = None  # of its answer
    handed_to: str = ""
    instructions: str = ""  # of the agent that it handed off to


@dataclass
class RecordedRun:
    prompt: Message
    inputs: list[Input]  # that came before the first reply
    instructions: str
    turns: list[Turn] = field(default_factory=list)
    values: list[e.ValuesChanged] = field(default_factory=list)  # stored with no result
    ending: e.RunEnded | None = None

    @property
    def was_cut_short(self) -> bool:
        """By something other than the agent: a person, a crash, the provider or the clock."""
        if self.ending is None or self.ending.status == "interrupted":
            return True
        return self.ending.status == "failed" and self.ending.limit in (None, *_TIME_LIMITS)


def read_runs(entries: Sequence[e.Entry], instructions: str = "") -> list[RecordedRun]:
    """`instructions` are those in force before these entries."""
    runs: list[RecordedRun] = []
    calls: dict[str, Call] = {}
    inputs: list[Input] = []
    values: list[e.ValuesChanged] = []
    for entry in entries:
        match entry:
            case e.RunStarted():
                runs.append(RecordedRun(entry.message, inputs, instructions))
                inputs = []
            case e.InstructionsChanged():
                instructions = entry.text
                if runs and not runs[-1].turns:
                    runs[-1].instructions = instructions
                elif runs and runs[-1].turns[-1].handed_to:
                    runs[-1].turns[-1].instructions = instructions
            case e.BackgroundStarted(held=e.PendingCall() as held):  # which a replay asks for, and gives, on the spot
                calls[entry.call_id].held, calls[entry.call_id].decision = held, e.ApprovalDecided(entry.call_id, True)
            case e.BackgroundFinished() if runs and not runs[-1].prompt.parts:
                runs[-1].prompt = entry.message
            case e.BackgroundFinished():
                inputs.append(e.Steered(entry.message))
            case e.HandedOff() if entry.call_id:
                runs[-1].turns[-1].handed_to, runs[-1].turns[-1].instructions = entry.target, instructions
            case e.AnswerDenied(call_id=""):  # the answer was not stored, so there is no reply to give again
                inputs = runs[-1].turns.pop().inputs + inputs
            case e.Steered():
                inputs.append(entry)
            case e.Edited():
                inputs.append(replace(entry, messages=tuple(_message(entries, one) for one in entry.messages)))
            case e.OutcomeSettled():
                inputs.append(e.Edited((entry.message,)))
            case e.ModelReplied():
                run = runs[-1]
                (run.turns[-1] if run.turns else run).inputs += inputs
                run.turns.append(Turn(entry, [Call(part) for part in entry.message.tool_calls]))
                calls, inputs = {call.part.id: call for call in run.turns[-1].calls}, []
            case e.AnswerRejected():
                runs[-1].turns[-1].rejection = entry.message.text
            case e.ApprovalRequested(via=None):
                call = calls[entry.call.id] = calls[entry.again_for or entry.call.id]  # asked again, it has a new id
                call.held, call.decision = entry.call, None
            case e.ApprovalDecided() if entry.call_id in calls:  # else it is a sub-agent's
                calls[entry.call_id].decision = entry
            case e.ToolStarted():
                calls[entry.call_id].start = entry
            case e.ValuesChanged():
                values.append(entry)
            case e.ToolFinished():
                calls[entry.call_id].result, calls[entry.call_id].values, values = entry, values, []
            case e.RunResumed():
                runs[-1].ending = None
            case e.RunEnded():
                run = runs[-1]
                (run.turns[-1] if run.turns else run).inputs += inputs
                run.ending, run.values, inputs, values = entry, values, [], []
    return runs


def unknown_by_call(entries: Sequence[e.Entry]) -> dict[str, frozenset[str]]:
    """The fingerprints of the calls whose outcome was unknown when a model asked for each call."""
    state, found = Transcript(), dict[str, frozenset[str]]()
    for entry in entries:
        apply(state, entry)
        if type(entry) is e.ModelReplied:
            found |= dict.fromkeys(state.calls, frozenset(state.unknown))
    return found


def _message(entries: Sequence[e.Entry], one: Message | e.Ref) -> Message:
    return one if isinstance(one, Message) else e.message_at(entries[one[0] - 1], one[1])


@dataclass(frozen=True)
class Fact:
    kind: str
    where: str
    what: str
    detail: str = ""  # shown, but not compared: its wording belongs to a library or a hook
    call: Call | None = None


def facts_of(run: RecordedRun) -> Iterator[Fact]:
    """What the agent decided, as against what the model, the tools and people did. In order."""
    if run.turns:
        yield Fact("instructions", "the instructions", run.instructions)
    for t, turn in enumerate(run.turns, 1):
        yield Fact("turn", f"turn {t}", "the model was asked")
        for c, call in enumerate(turn.calls, 1):
            if call.part.name != PAGING_TOOL:  # perdure's own, and offered only after a cut
                where = f"turn {t}, call {c}, {call.part.name}({head_and_tail(call.part.arguments, 200)})"
                yield from _facts_of_call(call, where)
        if not turn.calls:
            verdict = "not rejected" if turn.rejection is None else "rejected"
            yield Fact("answer", f"turn {t}, the answer", verdict, turn.rejection or "")
        if turn.handed_to:
            yield Fact("handoff", f"turn {t}, the handoff", f"went to {turn.handed_to}")
            if t < len(run.turns):  # else it may have stopped before the target's were known
                yield Fact("instructions", f"the instructions after turn {t}", turn.instructions)
    yield ending_of(run)


def _facts_of_call(call: Call, where: str) -> Iterator[Fact]:
    result, fate = call.result, "did not run"
    if call.start is not None:
        fate = "ran"
    elif result is not None:
        fate = "was accepted" if result.name == ANSWER_TOOL and not result.is_error else f"was {result.outcome}"
    asked = "waited for approval" if call.held else "did not wait for approval"
    detail = result.content if result and call.start is None else ""
    yield Fact("approval", where, asked, "" if call.held else detail, call)
    yield Fact("fate", where, fate, detail, call)
    if call.start is not None:
        arguments = msgspec.json.encode(call.start.arguments, order="sorted").decode()
        yield Fact("arguments", where, f"ran with {arguments}", call=call)


def ending_of(run: RecordedRun) -> Fact:
    match run.ending:
        case e.RunEnded(status="failed", limit=limit, error=error):
            what, detail = f"the run reached {limit}" if limit else "the run failed", "" if limit else error or ""
        case e.RunEnded(status="finished", answer=answer, final_text=text):
            what, detail = f"the run finished with {answer or text or 'text'}", ""
        case _:
            what, detail = "the run did not finish", ""
    return Fact("ending", "the end", what, detail)
