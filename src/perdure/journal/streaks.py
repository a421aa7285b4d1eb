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

    recent: dict[str, Streak] = field(default_factory=dict)
    turn: int = 0
    has_news: bool = False  # in this turn
    longest: int = 0  # of those that this turn added to
    longest_name: str = ""

    def length_with(self, key: str) -> int:
        """A call counts once in a turn, however often the turn makes it."""
        streak = self.recent.get(key)
        return 1 if streak is None else streak.length + (streak.turn != self.turn)

    def add(self, key: str, name: str) -> None:
        self.has_news |= key not in self.recent
        length = self.length_with(key)
        self.recent[key] = Streak(self.turn, length)
        if length > self.longest:
            self.longest, self.longest_name = length, name

    def next_turn(self) -> None:
        for key, streak in list(self.recent.items()):
            if streak.turn <= self.turn - _LONGEST_CYCLE:
                del self.recent[key]
            elif self.has_news and streak.turn != self.turn:
                streak.length = 0
        self.turn, self.has_news, self.longest = self.turn + 1, False, 0


def key_of(written: str, started: ToolStarted | None, result: ToolFinished) -> str:
    """A digest of a call and its result. Arguments count as they were validated, if they were."""
    facts = result.name, started.arguments if started else written, result.text, result.media
    return blake2b(msgspec.json.encode(facts, order="sorted"), digest_size=8).hexdigest()
