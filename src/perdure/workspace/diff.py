"""A unified diff whose cost is bounded."""

import difflib
import re
from collections.abc import Sequence

_CONTEXT = 3
_MAX_COMPARED_LINES = 2_000  # difflib is quadratic or worse
_HUNK = re.compile(r"(?<=[-+])\d+")


def common_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """How many items two sequences share at their start, and how many more at their end."""
    shorter = min(len(old), len(new))
    start = next((at for at in range(shorter) if old[at] != new[at]), shorter)
    return start, next((at for at in range(shorter - start) if old[~at] != new[~at]), shorter - start)


def _lines(text: str) -> list[str]:
    *lines, last = text.split("\n")
    return [*lines, f"{last}\n\\ No newline at end of file"] if last else lines


def unified_diff(path: str, before: str | None, after: str) -> str:
    """The change to a file. `before` is None for a new one."""
    old, new = _lines(before or ""), _lines(after)
    same_start, same_end = common_ends(old, new)
    start, end = max(0, same_start - _CONTEXT), max(0, same_end - _CONTEXT)
    old, new = old[start : len(old) - end], new[start : len(new) - end]

    if min(len(old), len(new)) <= _MAX_COMPARED_LINES and max(len(old), len(new)) <= 10 * _MAX_COMPARED_LINES:
        body = list(difflib.unified_diff(old, new, n=_CONTEXT, lineterm=""))[2:]
    elif len(old) == len(new):  # a replacement all through a long file: the lines still pair up
        pairs = enumerate(zip(old, new, strict=True), 1)
        body = [line for at, (a, b) in pairs if a != b for line in (f"@@ -{at} +{at} @@", f"-{a}", f"+{b}")]
    else:
        header = f"@@ -{min(1, len(old))},{len(old)} +{min(1, len(new))},{len(new)} @@"
        body = [header, *(f"-{line}" for line in old), *(f"+{line}" for line in new)]
    body = [_HUNK.sub(lambda n: str(int(n[0]) + start), line) if line[0] == "@" else line for line in body]
    label = path.replace("\n", "\\n")
    return "\n".join([f"--- {'/dev/null' if before is None else label}", f"+++ {label}", *body]) + "\n"
