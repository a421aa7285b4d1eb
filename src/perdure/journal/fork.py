"""The entries that a fork starts with."""

from collections.abc import Sequence

from perdure.journal.entries import Entry, ModelReplied, RunStarted
from perdure.types.errors import ConfigError


def through_turn(entries: Sequence[Entry], turn: int | None) -> list[Entry]:
    """All up to the `turn`th reply and its results."""
    return list(entries if turn is None else entries[: _end_of_turn(entries, turn)])


def _end_of_turn(entries: Sequence[Entry], turn: int) -> int:
    replies = [at for at, entry in enumerate(entries) if type(entry) is ModelReplied]
    if type(turn) is not int or not 0 <= turn <= len(replies):
        raise ConfigError(f"There is no turn {turn!r} to fork at; choose one from 0 to {len(replies)}")
    end = replies[turn] if turn < len(replies) else len(entries)
    return next((at for at in range(replies[turn - 1], end) if type(entries[at]) is RunStarted), end) if turn else end
