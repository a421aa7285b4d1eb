"""The live window: the messages that the next request is built from, and how many tokens they take.

Each reported count is shared out among the messages that were new in that request. So the size of the window is known
after any part of it is dropped, and only what no provider has seen yet is estimated.
"""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct, field

from perdure.journal.entries import Ref
from perdure.journal.rates import Rates
from perdure.journal.weight import Weight, weigh
from perdure.types.collections import serialized_size
from perdure.types.messages import Message

_PLAUSIBLE = 12  # a count further than this factor from the estimate says that something else has changed


class Slot(Struct, gc=False):
    ref: Ref
    message: Message
    size: int  # serialized bytes
    weight: Weight
    tokens: float | None = None  # its share of a reported count

    @classmethod
    def of(cls, ref: Ref, message: Message, tokens: float | None = None) -> Slot:
        return cls(ref, message, serialized_size(message), weigh(message), tokens)


class Calibration(Struct):
    """What the reports have shown."""

    model: str | None = None  # None until the first report
    overhead_weight: int = 0  # of the instructions and the tools
    overhead_tokens: float = 0
    rates: Rates = field(default_factory=Rates)
    only_grown: bool = True  # since the last report
    largest: int = 0  # of this model's counts

    @property
    def scale(self) -> float:
        return self.rates.text


class Window:
    def __init__(self, slots: Iterable[Slot] = (), calibration: Calibration | None = None) -> None:
        self.calibration = calibration or Calibration()
        self.generation = 0  # changes whenever the window does anything but grow
        self._fill(slots)

    def _fill(self, slots: Iterable[Slot]) -> None:
        self.slots: list[Slot] = []
        self.size = 0
        self._counted = 0.0
        self._start_counting()
        for slot in slots:
            self.append(slot)

    def _start_counting(self) -> None:
        self._uncounted: list[Slot] = []
        self._uncounted_weight = Weight()

    def append(self, slot: Slot) -> None:
        self.slots.append(slot)
        self.size += slot.size
        if slot.tokens is None:
            self._uncounted.append(slot)
            self._uncounted_weight.add(slot.weight)
        else:
            self._counted += slot.tokens

    def replace(self, slots: list[Slot]) -> None:
        self._fill(slots)
        self.generation += 1
        self.calibration.only_grown = False

    @property
    def messages(self) -> list[Message]:
        return [slot.message for slot in self.slots]

    def tokens_of(self, slot: Slot) -> float:
        return self.calibration.rates.tokens(slot.weight) if slot.tokens is None else slot.tokens

    def overhead_tokens(self, weight: int) -> float:
        known = self.calibration
        if weight == known.overhead_weight:
            return known.overhead_tokens
        return max(0, known.overhead_tokens + (weight - known.overhead_weight) * known.scale)

    def project(self, overhead_weight: int) -> int:
        """The size of a request made now."""
        return round(self.overhead_tokens(overhead_weight) + self._counted + self.estimate_uncounted())

    def estimate_uncounted(self) -> float:
        return self.calibration.rates.tokens(self._uncounted_weight)

    def report(self, tokens: int, overhead_weight: int, model: str) -> None:
        """Take in the provider's count of a request made from the window as it is now."""
        known = self.calibration
        overhead, expected = self.overhead_tokens(overhead_weight), self.estimate_uncounted()
        added = tokens - overhead - self._counted
        if model == known.model and expected / _PLAUSIBLE < added < expected * _PLAUSIBLE:
            if known.only_grown and overhead_weight == known.overhead_weight and not self._uncounted_weight.media:
                known.rates.learn(self._uncounted_weight, added)
            factor = added / self.estimate_uncounted()
            for slot in self._uncounted:
                slot.tokens = self.tokens_of(slot) * factor
        else:
            # A first count is mostly the instructions, the tools and the provider's own framing, and says little
            # about the messages. So it is shared out in proportion, and nothing is learnt from it.
            factor = tokens / max(1.0, overhead + self._counted + expected)
            for slot in self.slots:
                slot.tokens = self.tokens_of(slot) * factor
            overhead *= factor
        known.largest = max(known.largest, tokens) if model == known.model else tokens
        known.model, known.overhead_weight, known.overhead_tokens = model, overhead_weight, overhead
        known.only_grown = True
        self._counted = tokens - overhead
        self._start_counting()
