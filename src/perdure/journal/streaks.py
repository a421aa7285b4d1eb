"""Noticing that a model makes the same call, and gets the same result, turn after turn."""

from hashlib import blake2b

import msgspec
from msgspec import Struct, field

from perdure.journal.entries import ToolFinished, ToolStarted

_LONGEST_CYCLE = 8  # turns


class Streak(Struct, gc=False):
    turn: int  # the latest
    length: int


class Streaks(Struct):
    """A streak goes on through turns that only repeat other calls, and ends at one that does something new instead."""

    recent: dict[str, Streak] = field(default_factory=dict)  # the latest last
    turn: int = 0
    has_news: bool = False  # in this turn
    last_news: int = 0  # the latest earlier turn that had any
    has_repeats: bool = False
    longest: int = 0  # of those that this turn added to
    longest_name: str = ""

    def length_with(self, key: str) -> int:
        """A call counts once in a turn, however often the turn makes it."""
        if (streak := self.recent.get(key)) is None or streak.turn < self.last_news:
            return 1
        return streak.length + (streak.turn != self.turn)

    def add(self, key: str, name: str) -> None:
        length = self.length_with(key)
        self.has_news |= self.recent.pop(key, None) is None
        self.has_repeats |= length > 1
        self.recent[key] = Streak(self.turn, length)
        if length > self.longest:
            self.longest, self.longest_name = length, name

    def next_turn(self) -> None:
        recent = self.recent
        while recent and recent[oldest := next(iter(recent))].turn <= self.turn - _LONGEST_CYCLE:
            del recent[oldest]
        if self.has_news:
            self.last_news = self.turn
        self.turn, self.has_news, self.longest = self.turn + 1, False, 0


def key_of(written: str, started: ToolStarted | None, result: ToolFinished) -> str:
    """A digest of a call and its result. Arguments count as they were validated, if they were."""
    facts = result.name, started.arguments if started else written, result.text, result.media
    return blake2b(msgspec.json.encode(facts, order="sorted"), digest_size=8).hexdigest()
