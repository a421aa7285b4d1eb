"""What the guards made of each input, in a recording and in its replay.

Which run comes to check a steering message depends on when it arrived, so inputs are matched by their text.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from perdure.journal import entries as e
from perdure.journal.cuts import head_and_tail
from perdure.testing.recording import Fact

Numbered = Iterable[tuple[int, e.Entry]]


class Verdicts:
    def __init__(self, recording: Numbered) -> None:
        self._recorded: dict[str, deque[str]] = defaultdict(deque)
        for text, verdict in _verdicts(recording, {}):
            self._recorded[text].append(verdict)
        self._unread: dict[e.Ref, str] = {}

    def first_difference(self, replayed: Numbered) -> tuple[Fact, Fact] | None:
        """The recorded verdict and today's. Give it each of the replay's entries once, in order."""
        for text, verdict in _verdicts(replayed, self._unread):
            if self._recorded[text] and (was := self._recorded[text].popleft()) != verdict:
                where = f"the input {head_and_tail(text, 200)!r}"
                return Fact("input", where, was), Fact("input", where, verdict)
        return None


def _verdicts(entries: Numbered, unread: dict[e.Ref, str]) -> Iterator[tuple[str, str]]:
    prompt = (0, 0)
    for seq, entry in entries:
        match entry:
            case e.RunStarted() | e.Steered():
                prompt = (seq, 0) if type(entry) is e.RunStarted else prompt
                unread[seq, 0] = entry.message.text
            case e.InputDenied() if entry.input in unread:
                yield unread.pop(entry.input), "denied"
            case e.InputChecked(message=message) if entry.input in unread:
                yield unread.pop(entry.input), "passed" if message is None else f"replaced by {message.text!r}"
            case e.RunEnded(status="failed") if prompt in unread:  # its guard has gone, and no reply was recorded
                yield unread.pop(prompt), "passed"
            case e.ModelReplied():  # with no guard, an input has passed once a model has read it
                yield from ((unread.pop(ref), "passed") for ref in list(unread))
