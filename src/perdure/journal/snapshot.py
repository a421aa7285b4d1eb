"""Snapshots, with which a long session opens at the cost of its live window. They can always be thrown away."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from perdure.journal.entries import Entry, Ref, message_at
from perdure.journal.transcript import Facts, Transcript
from perdure.journal.window import Calibration, Slot, Window

VERSION = 9  # raise it whenever `apply` or a weight changes: older snapshots are then ignored


class Checkpoint(Struct):
    version: int
    facts: Facts
    calibration: Calibration
    slots: list[tuple[Ref, float | None]]

    @property
    def seqs(self) -> list[int]:
        """The entries that hold its messages."""
        return sorted({ref[0] for ref, _ in self.slots})


def take(state: Transcript) -> bytes:
    facts = Facts(**{name: getattr(state, name) for name in Facts.__struct_fields__})
    slots = [(slot.ref, slot.tokens) for slot in state.window.slots]
    return msgspec.json.encode(Checkpoint(VERSION, facts, state.window.calibration, slots))


def read(data: bytes) -> Checkpoint | None:
    try:
        checkpoint = msgspec.json.decode(data, type=Checkpoint)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return checkpoint if checkpoint.version == VERSION else None


def restore(checkpoint: Checkpoint, entries: Mapping[int, Entry]) -> Transcript:
    slots = [Slot.of(ref, message_at(entries[ref[0]], ref[1]), tokens) for ref, tokens in checkpoint.slots]
    return Transcript(**msgspec.structs.asdict(checkpoint.facts), window=Window(slots, checkpoint.calibration))
