"""A workflow's recorded steps, and which of them a step that is asked for takes.

Code changes under waiting runs, so a step is known by its name and arguments, and not by its position.
"""

from collections import defaultdict, deque
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from perdure.journal import entries as e

Name = tuple[str, str]  # the kind of step, and what is called or waited for


class Record(Struct, eq=False):
    opening: e.StepStarted | e.WaitStarted
    opened_at: int  # its first entry
    ending: e.StepStarted | e.ToolFinished | e.WaitEnded | None = None
    seq: int = 0  # of the ending
    was_last: bool = False  # the run failed or was stopped, with no step begun after this one's failure
    counted: tuple[int, int] = (0, 0)  # as `StepStarted` has it
    taken_by: e.StepStarted | e.WaitStarted | None = None

    @property
    def id(self) -> str:
        return id_of(self.opening)


def id_of(opening: e.StepStarted | e.WaitStarted) -> str:
    return opening.call_id if isinstance(opening, e.StepStarted) else opening.wait_id


def identity(opening: e.StepStarted | e.WaitStarted) -> tuple[Name, bytes]:
    """A step's name and its arguments."""
    if isinstance(opening, e.StepStarted):
        return (opening.kind, opening.name), msgspec.json.encode(opening.arguments, order="sorted")
    name = (
        ""
        if opening.kind == "question"
        else opening.name.partition("(")[0]
        if opening.kind == "timer"
        else opening.name
    )
    return (opening.kind, name), opening.name.encode()


def read_records(entries: Iterable[tuple[int, e.Entry]]) -> list[Record]:
    """From one run's numbered entries. A step that was tried again has one record, with its latest ending."""
    records: list[Record] = []
    by_id: dict[str, Record] = {}
    failed: list[Record] = []
    settled: dict[int, e.OutcomeSettled] = {}  # by the number of the result
    for seq, entry in entries:
        match entry:
            case e.StepStarted() | e.WaitStarted(via=None):
                earlier = entry.call_id if isinstance(entry, e.StepStarted) else entry.again_for
                if (record := by_id.pop(earlier or "", None)) is None:
                    records.append(record := Record(entry, seq))
                record.opening, record.ending, record.was_last = entry, None, False
                if entry.kind == "now":
                    record.ending, record.seq = entry, seq
                by_id[record.id], failed = record, []
            case e.ToolFinished() if record := by_id.get(entry.call_id):
                record.ending, record.seq = entry, seq
                record.counted = (record.counted[0] + len(entry.usage), record.counted[1] + entry.tool_calls)
                failed += [record] * entry.is_error
            case e.WaitEnded() if record := by_id.get(entry.wait_id):
                record.ending, record.seq = entry, seq
            case e.RunEnded():
                for record in failed:
                    record.was_last = True
            case e.OutcomeSettled():
                settled[entry.result_seq] = entry
        for record in failed if isinstance(entry, e.RunEnded | e.OutcomeSettled) else ():
            _settle(record, settled.get(record.seq), seq)
    return records


def _settle(record: Record, settled: e.OutcomeSettled | None, seq: int) -> None:
    """A finding takes the place of an unknown outcome only if the function has built nothing on that."""
    if settled and record.was_last and isinstance(record.ending, e.ToolFinished) and not record.ending.unknown:
        record.ending, record.seq = settled.as_result, seq


class Unclaimed:
    """The records that no step has taken yet."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._by_name: dict[Name, deque[Record]] = defaultdict(deque)
        self._by_identity: dict[tuple[Name, bytes], deque[Record]] = defaultdict(deque)
        self._taken_by_another: dict[tuple[Name, bytes], Record] = {}
        for record in records:
            self._by_name[(key := identity(record.opening))[0]].append(record)
            self._by_identity[key].append(record)

    def __bool__(self) -> bool:
        """Whether there have ever been any."""
        return bool(self._by_name)

    def exact(self, key: tuple[Name, bytes]) -> Record | None:
        return _first_untaken(self._by_identity.get(key))

    def earliest(self, name: Name) -> Record | None:
        return _first_untaken(self._by_name.get(name))

    def take(self, record: Record, asked: e.StepStarted | e.WaitStarted, *, is_exact: bool) -> None:
        record.taken_by = asked
        if not is_exact:
            self._taken_by_another[identity(record.opening)] = record

    def lost(self, key: tuple[Name, bytes]) -> Record | None:
        """This step's own record, if a step with other arguments has taken it."""
        return self._taken_by_another.get(key)


def _first_untaken(records: deque[Record] | None) -> Record | None:
    while records and records[0].taken_by is not None:
        records.popleft()
    return records[0] if records else None
