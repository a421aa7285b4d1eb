"""Lists and searches files, and prints what it finds as lines of JSON.

It has a process of its own because a regular expression cannot be stopped in a thread, and would hold the GIL.
"""

import json
import os
import re
import signal
import stat
import sys
from collections.abc import Iterator
from itertools import compress, count, islice

from .patterns import compile_glob
from .walk import Entry, is_binary, open_folder, read_text, walk

SHOWN_CHARACTERS = 200  # of a matching line
_LONGEST_LINE = 1 << 20  # a longer one is searched in overlapping pieces
_OVERLAP = 4096
_CPU_SECONDS_A_PIECE = 1.0
_MAX_SLOW_FILES = 3
# What may match a line break, look around, or refuse to backtrack.
_SEES_PAST_A_LINE = re.compile(r"\\(?![bdwS])\w|\[\^|\(\?(?!i\)|:)|[*+?}]\+|[\0-\n]")

Hit = tuple[str, str, int, str]  # the path, the kind and, for a match, the line's number and text


class TooSlowError(Exception):
    pass


def _too_slow(*_: object) -> None:
    raise TooSlowError


def _excerpt(line: str, expression: re.Pattern[str]) -> str:
    if len(line) <= SHOWN_CHARACTERS or not (match := expression.search(line)):
        return line
    start = max(0, match.start() - SHOWN_CHARACTERS // 4)
    end = start + SHOWN_CHARACTERS
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")


def _batches(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Whole lines, a batch at a time, each with the number of its first."""
    number, rest = 1, ""
    for piece in pieces:
        lines, ended, rest = (rest + piece).rpartition("\n")
        if ended:
            yield number, lines
            number += lines.count("\n") + 1
        if len(rest) > _LONGEST_LINE:
            yield number, rest
            rest = rest[-_OVERLAP:]
    if rest:
        yield number, rest


def matching_lines(pieces: Iterator[str], expression: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Most batches have no match, which one search shows, unless the pattern could tell a batch from a line."""
    can_skip = not _SEES_PAST_A_LINE.search(expression.pattern)
    reported = 0
    for first, batch in _batches(pieces):
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_A_PIECE)
        lines = [] if can_skip and not expression.search(batch) else batch.split("\n")
        matching = compress(count(), map(expression.search, lines))
        found = [(first + at, _excerpt(lines[at], expression)) for at in matching if first + at > reported]
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if found:
            reported = found[-1][0]
            yield from found


def _grep(entries: Iterator[Entry], expression: re.Pattern[str], skipped: list[str], slow: list[str]) -> Iterator[Hit]:
    for path, kind, folder in entries:
        if kind != "file":
            continue
        try:
            for number, line in matching_lines(read_text(path.rpartition("/")[2], folder), expression):
                yield path, kind, number, line
        except OSError:
            skipped.append(path)
        except TooSlowError:
            slow.append(path)
            if len(slow) == _MAX_SLOW_FILES:
                return


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")


def search(root: str, parts: list[str], recursive: bool, glob: str, regex: str | None, limit: int) -> None:
    skipped: list[str] = []
    slow: list[str] = []
    try:
        wanted = compile_glob(glob) if glob else None
        expression = None if regex is None else re.compile(regex, re.MULTILINE)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        return _say(invalid=getattr(error, "msg", str(error)))

    with open_folder(root, parts[:-1]) as parent:
        one_file = bool(parts) and stat.S_ISREG(os.stat(parts[-1], dir_fd=parent, follow_symlinks=False).st_mode)
        if one_file:
            if expression and is_binary(parts[-1], parent):
                return _say(note="It is a binary file, and was not searched.")
            entries = iter([(parts.pop(), "file", parent)])
        else:
            entries = walk(root, parts, recursive=recursive, skipped=skipped)
        prefix = "".join(f"{part}/" for part in parts)
        if wanted:  # a pattern may start at the folder searched, or at the workspace
            entries = (entry for entry in entries if wanted(entry[0]) or ("/" in glob and wanted(prefix + entry[0])))
        hits = _grep(entries, expression, skipped, slow) if expression else ((p, k, 0, "") for p, k, _ in entries)
        for path, *rest in islice(hits, limit):
            _say(hit=[prefix + path, *rest])
        if next(hits, None):
            _say(note=f"Cut short: these are the first {limit:,}. Narrow the path or the pattern to see others.")
    if skipped:
        _say(note=f"Could not read {_some(skipped)}.")
    if slow:
        gave_up = ", so the search was cut short" if len(slow) == _MAX_SLOW_FILES else ""
        _say(note=f"The pattern was too slow on {_some(slow)}{gave_up}. Avoid nested repeats and a leading .*")
    return None


def main() -> None:
    signal.signal(signal.SIGVTALRM, _too_slow)
    try:
        search(**json.loads(sys.argv[-1]))
    except OSError as error:
        _say(errno=error.errno, reason=error.strerror)
