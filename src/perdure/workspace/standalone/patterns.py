"""Glob patterns and .gitignore rules, as regular expressions."""

import re
from collections.abc import Callable
from itertools import groupby

MAX_ALTERNATIVES = 256
_TOKEN = re.compile(r"\*+|\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]])*+\]|.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_CLASSES = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": r" \t", "digit": "0-9", "lower": "a-z", "space": r"\s",
    "upper": "A-Z", "xdigit": "0-9a-fA-F",
}  # fmt: skip

Matcher = Callable[[str], object]


def _character(token: str) -> str:
    if token == "?":
        return "[^/]"
    if len(token) == 1 or token[0] == "\\":
        return re.escape(token[-1])
    negated = token[1] in "!^"
    members = "".join(
        _CLASSES.get(named, "") if named else re.escape(low) + (f"-{re.escape(high)}" if high > low else "")
        for named, low, high in _MEMBER.findall(token[1 + negated : -1])
    )
    return f"[^/{members}]" if negated else f"(?!/)[{members}]" if members else "(?!)"


def _segment(pattern: str) -> str:
    runs = [""]  # what lies between the stars
    for token in _TOKEN.findall(pattern):
        if token[0] == "*":
            runs.append("")
        else:
            runs[-1] += _character(token)
    if len(runs) == 1:
        return runs[0]
    # The first place that an inner run fits is as good as any, so it is never tried again: *a*a*a*b stays linear.
    return runs[0] + "".join(f"(?>[^/]*?{run})" for run in runs[1:-1]) + f"[^/]*{runs[-1]}"


def _path(pattern: str, segment: Callable[[str], str] = _segment) -> str:
    *folders, last = re.sub(r"(?<![^/])(?:\*\*/)+", "**/", pattern).split("/")
    start = "".join("(?:[^/]+/)*" if folder == "**" else f"{segment(folder)}/" for folder in folders)
    return start + (".+" if last == "**" else segment(last))


def _any_of(expressions: list[str]) -> Matcher:
    return re.compile("|".join(expressions) or "(?!)", re.DOTALL).fullmatch


def compile_glob(pattern: str) -> Matcher:
    """Match relative paths. A pattern with no slash matches a name at any depth; `{a,b}` is either."""
    pending, expressions = [pattern], []
    while pending:
        if braces := _BRACES.search(choice := pending.pop()):
            pending += [choice[: braces.start()] + part + choice[braces.end() :] for part in braces[1].split(",")]
        else:
            # A name such as [id].tsx also matches itself.
            path = _path(choice.removeprefix("./"), lambda part: f"(?:{_segment(part)}|{re.escape(part)})")
            expressions.append(path if "/" in choice else f"(?:.*/)?+{path}")
        if len(pending) + len(expressions) > MAX_ALTERNATIVES:
            raise ValueError(f"it has more than {MAX_ALTERNATIVES} alternatives")
    return _any_of(expressions)


class IgnoreFile:
    """The rules of one .gitignore. Neighbouring rules of one sign share an expression, so many cost little more."""

    def __init__(self, text: str, folder: str) -> None:
        self._skip = len(folder)
        lines = [re.sub(r"(?<![\\ ]) +$|(?<=\\ ) +$", "", line) for line in text.split("\n")]
        rules = [line for line in lines if line.strip(" ") and line[0] != "#"]
        self._for_files: list[tuple[bool, Matcher, Matcher]] = []
        self._for_folders: list[tuple[bool, Matcher, Matcher]] = []
        for negated, group in groupby(reversed(rules), lambda rule: rule[0] == "!"):
            patterns = [rule[negated:] for rule in group]
            self._for_files.append((not negated, *self._compile([p for p in patterns if not p.endswith("/")])))
            self._for_folders.append((not negated, *self._compile([p.removesuffix("/") for p in patterns])))

    @staticmethod
    def _compile(patterns: list[str]) -> tuple[Matcher, Matcher]:
        names = [_segment(pattern) for pattern in patterns if "/" not in pattern]
        paths = [_path(pattern.removeprefix("/")) for pattern in patterns if "/" in pattern]
        return _any_of(names), _any_of(paths)

    def verdict(self, path: str, name: str, is_folder: bool) -> bool | None:
        """Whether the last rule that matches ignores this entry. None if no rule does."""
        for ignores, names, paths in self._for_folders if is_folder else self._for_files:
            if names(name) or paths(path[self._skip :]):
                return ignores
        return None
