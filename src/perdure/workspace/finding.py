"""`list_directory`, `glob` and `grep`."""

import re

from pydantic import Field

from perdure.outputs import FileInfo, FileListOutputModel, FileType, TextOutputModel
from perdure.outputs.wrap import GroupOutputModel
from perdure.workspace.backend import Backend, Query
from perdure.workspace.base import BuiltInTool, Inputs, current_call, entry_point

MAX_ENTRIES = 500
MAX_MATCHES = 200
_PLAIN_FOLDERS = re.compile(r"(?:[^*?\[{\\/]*/)*")
# Patterns that are valid here, and do not mean what they do to the grep and rg commands.
_OTHER_DIALECTS = {
    r"(?<!\\)\\\|": r"Here \| is a plain bar. For either of two, write a|b.",
    r"\[:[a-z]+:\]": r"There are no classes like [:alpha:] here. Use \w, \d, \s or a range.",
    r"(?<!\\)\\n|\n": "Each line is searched by itself, so a line break never matches.",
}

Listing = FileListOutputModel | GroupOutputModel  # a list that is incomplete comes with a note saying so


class ListDirectoryInput(Inputs):
    path: str = "."


class GlobInput(Inputs):
    pattern: str = Field(min_length=1)
    path: str = "."


class GrepInput(Inputs):
    pattern: str = Field(min_length=1)
    path: str = "."
    glob: str = Field("", description="Only files like this")
    ignore_case: bool = False
    literal: bool = False


def _list(backend: Backend, query: Query) -> Listing:
    hits, notes = backend.search(query, current_call().should_stop)
    items = [FileInfo(name=hit.path.rpartition("/")[2], path=hit.path, type=FileType(hit.kind)) for hit in hits]
    listing = FileListOutputModel(items=items)
    return GroupOutputModel(items=[listing, TextOutputModel(content=f"[{' '.join(notes)}]")]) if notes else listing


class ListDirectoryTool(BuiltInTool[ListDirectoryInput, Listing]):
    """List the files in a folder."""

    name = "list_directory"
    repeatable = True

    @entry_point
    def execute(self, inputs: ListDirectoryInput) -> Listing:
        return _list(self.backend, Query(inputs.path, MAX_ENTRIES, recursive=False))


class GlobTool(BuiltInTool[GlobInput, Listing]):
    """Find files by name, with a pattern such as *.py or src/**/test_*."""

    name = "glob"
    repeatable = True

    @entry_point
    def execute(self, inputs: GlobInput) -> Listing:
        # Starting from the pattern's leading folders saves a walk, and checks them like any path.
        pattern = inputs.pattern.rstrip("/") or "/"
        start = match[0] if (match := _PLAIN_FOLDERS.match(pattern)) else ""
        if not start:
            return _list(self.backend, Query(inputs.path, MAX_ENTRIES, glob=pattern))
        rest = pattern.removeprefix(start)
        path = start if start[0] in "/~" or inputs.path in ("", ".") else f"{inputs.path}/{start}"
        return _list(self.backend, Query(path, MAX_ENTRIES, recursive="/" in rest or rest == "**", glob=f"./{rest}"))


class GrepTool(BuiltInTool[GrepInput, TextOutputModel]):
    """Search inside files for lines that match a regular expression."""

    name = "grep"
    repeatable = True

    @entry_point
    def execute(self, inputs: GrepInput) -> TextOutputModel:
        regex = ("(?i)" if inputs.ignore_case else "") + (re.escape if inputs.literal else str)(inputs.pattern)
        query = Query(inputs.path, MAX_MATCHES, glob=inputs.glob, regex=regex)
        hits, notes = self.backend.search(query, current_call().should_stop)
        if not hits and not inputs.literal:
            notes += [hint for sign, hint in _OTHER_DIALECTS.items() if re.search(sign, inputs.pattern)]
        lines = [f"{hit.path}:{hit.line}:{hit.text}" for hit in hits] or ["No matches."]
        return TextOutputModel(content="\n".join([*lines, *(f"[{note}]" for note in notes)]))
