"""Deciding what a compaction keeps, shortens and summarises."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from perdure.journal.cuts import head_and_tail
from perdure.journal.entries import TOOL_ORIGIN, Ref
from perdure.journal.transcript import Transcript
from perdure.journal.window import Slot, Window
from perdure.types.messages import Message, TextPart

SUMMARY_ORIGIN = "perdure.summary"
NEW: Ref = (0, 0)  # marks a message that the compaction itself brings
_SHORT_RESULT = 320  # characters left of an old result
_SHORTEST_RESULT = 100  # little more than the note that says how to read it
_MEDIA_GONE = "\n[Its media have been left out.]"


class Plan(Struct):
    """The window in two: the latest turns, and what comes before them."""

    window: Window
    overhead: float
    earlier: list[Slot]
    latest: list[Slot]
    task_from: int  # the current run's first entry

    def is_task(self, slot: Slot) -> bool:
        """Whether it is the current prompt, or steering given for it."""
        message = slot.message
        is_users = message.role == "user" and message.origin not in (SUMMARY_ORIGIN, TOOL_ORIGIN)
        return is_users and slot.ref[0] >= self.task_from

    @property
    def task(self) -> list[Slot]:
        return [slot for slot in self.earlier if self.is_task(slot)]

    @property
    def old(self) -> list[Slot]:
        """What a summary replaces."""
        return [slot for slot in self.earlier if not self.is_task(slot)]

    def tokens(self, slots: list[Slot]) -> float:
        return sum(map(self.window.tokens_of, slots))

    def size(self, slots: list[Slot]) -> int:
        """Of a request with these messages."""
        return round(self.overhead + self.tokens(slots))

    @property
    def floor(self) -> int:
        """Of a request with only what is kept word for word."""
        return self.size(self.task + self.latest)


def make_plan(state: Transcript, overhead_weight: int, keep_turns: int, room: float, may_drop_latest: bool) -> Plan:
    """Keep as many of the latest `keep_turns` as fit in `room` tokens; at least the one that the model must answer."""
    window, slots = state.window, state.window.slots
    task_from = state.run.start if state.run and (state.run.is_active or state.run.can_retry) else state.head + 1
    turns = [index for index, slot in enumerate(slots) if slot.message.role == "assistant"]
    cuts = turns[-keep_turns:]
    awaits_answer = bool(slots) and slots[-1].message.role == "tool"
    if not cuts or (not state.calls and (may_drop_latest or not awaits_answer)):
        cuts.append(_start_of_trailing_task(slots, task_from, keeps_results=not may_drop_latest))
    plans = (Plan(window, window.overhead_tokens(overhead_weight), slots[:at], slots[at:], task_from) for at in cuts)
    for plan in plans:
        if plan.floor <= room:
            break
    return plan


def _start_of_trailing_task(slots: list[Slot], task_from: int, keeps_results: bool) -> int:
    at = len(slots)
    while at and (slot := slots[at - 1]).message.role == "user" and slot.ref[0] >= task_from:
        if is_result(slot) and not keeps_results:
            break
        at -= 1
    return at


def is_result(slot: Slot) -> bool:
    """That of a background call comes in a user's turn."""
    return slot.message.role == "tool" or slot.message.origin == TOOL_ORIGIN


def framed(outcome: Message) -> tuple[str, str, str]:
    """What comes before the result in a background call's outcome, the result, and what comes after it."""
    lines = outcome.text.splitlines(keepends=True)
    return "".join(lines[:2]), "".join(lines[2:-1]).removesuffix("\n"), "\n" + "".join(lines[-1:])


def shortened(slot: Slot, size: int = _SHORT_RESULT) -> Slot:
    """A tool's result cut to `size` characters and without its media. Any other message is as it was."""
    message = slot.message
    if message.origin == TOOL_ORIGIN:
        opening, content, closing = framed(message)
        if (short := _cut(content, len(message.parts) > 1, size, slot.ref)) is not None:
            return Slot.of(NEW, Message("user", (TextPart(opening + short + closing),), TOOL_ORIGIN))
    elif message.role == "tool" and len(message.tool_results) == 1:
        result = message.tool_results[0]
        if (short := _cut(result.content, bool(result.media), size, slot.ref)) is not None:
            return Slot.of(NEW, Message("tool", (replace(result, content=short, media=()),)))
    return slot


def _cut(content: str, has_media: bool, size: int, ref: Ref) -> str | None:
    """None if there is too little to gain."""
    if len(content) <= size * 1.25 and not has_media:
        return None
    return head_and_tail(content, size, ref) + _MEDIA_GONE * has_media


def squeezed(slots: list[Slot], window: Window, room: float) -> list[Slot]:
    """These messages in about `room` tokens, by cutting each result that has more than its share."""
    results = [slot for slot in slots if is_result(slot)]
    others = sum(window.tokens_of(slot) for slot in slots if not is_result(slot))
    share = max(0.0, room - others) / max(1, len(results))

    def squeeze(slot: Slot) -> Slot:
        if not is_result(slot) or (tokens := window.tokens_of(slot)) <= share:
            return slot
        length = len(slot.message.text) + sum(len(result.content) for result in slot.message.tool_results)
        return shortened(slot, max(_SHORTEST_RESULT, int(length * share / tokens)))

    return [squeeze(slot) for slot in slots]


def as_entry_messages(slots: list[Slot]) -> tuple[Message | Ref, ...]:
    return tuple(slot.message if slot.ref == NEW else slot.ref for slot in slots)
