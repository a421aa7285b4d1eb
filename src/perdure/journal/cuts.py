"""Cutting a long text down to its head and tail."""

from perdure.journal.entries import Ref

PAGING_TOOL = "read_result"


def result_id(ref: Ref) -> str:
    return f"{ref[0]}.{ref[1]}" if ref[1] else str(ref[0])


def head_and_tail(text: str, size: int, ref: Ref | None = None) -> str:
    """At most `size` characters, unless the note alone is longer. With `ref`, the note says how to read the rest."""
    if len(text) <= size:
        return text

    def note(head: int, omitted: int) -> str:
        how = f'; {PAGING_TOOL}(id="{result_id(ref)}", offset={head}) reads them' if ref else ""
        return f"\n[… {omitted} characters left out{how} …]\n"

    room = max(0, size - len(note(size, len(text))))
    head, tail = room - room // 3, room // 3
    return text[:head] + note(head, len(text) - room) + text[len(text) - tail :]
