"""`write_file` and `edit_file`."""

import difflib
import json
import re
import threading
import unicodedata

from pydantic import Field

from perdure.outputs import CodeOutputModel, TextOutputModel
from perdure.types.errors import ToolError
from perdure.types.text import clean
from perdure.workspace.backend import Backend
from perdure.workspace.base import BuiltInTool, Inputs, current_call, entry_point
from perdure.workspace.diff import unified_diff
from perdure.workspace.document import Document, with_lf

MAX_EDIT_BYTES = 64 << 20
_HINTED_CHARACTERS = 2 << 20
_BLANKS = re.compile(r"[\s\u00ad\u200b-\u200f\u2060\ufeff]+")
_one_change_at_a_time = threading.Lock()  # a model's calls run in parallel, and two may edit one file


class WriteFileInput(Inputs):
    path: str
    content: str


class EditFileInput(Inputs):
    path: str
    old_text: str = Field(min_length=1, description="Exactly as in the file, with enough around it to be unique")
    new_text: str
    replace_all: bool = False


def _load(backend: Backend, path: str) -> Document:
    with backend.open(path) as file:
        data = file.read(MAX_EDIT_BYTES + 1)
    if len(data) > MAX_EDIT_BYTES:
        raise ToolError(f"{path} is over the limit of {MAX_EDIT_BYTES >> 20} MB for an edit. Use the shell.")
    if (document := Document.parse(data)) is None:
        raise ToolError(f"{path} is a binary file.")
    return document


def _save(backend: Backend, path: str, data: bytes) -> None:
    if current_call().should_stop():
        raise ToolError(f"Stopped. {path} was not changed.")
    backend.write(path, data)


def _diff(path: str, before: str | None, after: str) -> CodeOutputModel:
    return CodeOutputModel(content=clean(unified_diff(path, before, after)), language="diff")


class WriteFileTool(BuiltInTool[WriteFileInput, TextOutputModel]):
    """Create a file, or replace all of one. Missing folders are created."""

    name = "write_file"

    @entry_point
    def execute(self, inputs: WriteFileInput) -> TextOutputModel:
        data, verb, note = inputs.content.encode(), "Replaced", ""
        with _one_change_at_a_time:
            try:
                data = _load(self.backend, inputs.path).rewrite(inputs.content)
            except FileNotFoundError:
                verb = "Created"
            except UnicodeEncodeError:
                note = " It is now UTF-8, since Latin-1 cannot hold the new text."
            except ToolError:
                pass  # there is no way of saving to keep
            _save(self.backend, inputs.path, data)
        return TextOutputModel(content=clean(f"{verb} {inputs.path} ({len(data):,} bytes).{note}"))

    @entry_point
    def preview(self, inputs: WriteFileInput) -> CodeOutputModel:
        """The diff that a call would make. Changes nothing."""
        try:
            before = _load(self.backend, inputs.path).text
        except FileNotFoundError:
            before = None
        except ToolError:
            before = "(binary or very large content)\n"
        return _diff(inputs.path, before, with_lf(inputs.content))


class EditFileTool(BuiltInTool[EditFileInput, CodeOutputModel]):
    """Replace a piece of text in a file, and show the diff."""

    name = "edit_file"

    @entry_point
    def execute(self, inputs: EditFileInput) -> CodeOutputModel:
        with _one_change_at_a_time:
            data, before, after = self._plan(inputs)
            _save(self.backend, inputs.path, data)
        return _diff(inputs.path, before, after)

    @entry_point
    def preview(self, inputs: EditFileInput) -> CodeOutputModel:
        """The diff that a call would make. Changes nothing."""
        return _diff(inputs.path, *self._plan(inputs)[1:])

    def _plan(self, inputs: EditFileInput) -> tuple[bytes, str, str]:
        """The bytes to save, and the text before and after."""
        document = _load(self.backend, inputs.path)
        text, old, new = document.text, with_lf(inputs.old_text), with_lf(inputs.new_text)
        if old == new:
            raise ToolError("No change: old_text and new_text are the same.")
        starts = [match.start() for match in re.finditer(re.escape(old), text)]
        if not starts:
            raise ToolError(f"No match: old_text was not found in {inputs.path}. {_nearest(text, old)}")
        if len(starts) == 1 and not inputs.replace_all and (overlapping := text.find(old, starts[0] + 1)) >= 0:
            starts.append(overlapping)
        if len(starts) > 1 and not inputs.replace_all:
            lines = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts[:10])
            raise ToolError(
                f"Several matches: old_text occurs {len(starts)} times in {inputs.path}, at lines {lines}"
                f"{', ...' if len(starts) > 10 else ''}. Include more of the text around it, or set replace_all."
            )
        try:
            return document.replace(starts, old, new), text, text.replace(old, new)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"{inputs.path} is saved as Latin-1, which cannot hold {error.object[error.start]!r}. "
                "Write it another way, or convert the file to UTF-8 first."
            ) from None


def _nearest(text: str, old: str) -> str:
    """A hint at what was meant."""
    lines, wanted = text[:_HINTED_CHARACTERS].split("\n"), old.strip("\n").split("\n")
    outline, sought = ("\n".join(map(_outline, some)) for some in (lines, wanted))
    if sought.strip() and (at := outline.find(sought)) >= 0:
        first = outline.count("\n", 0, at)
        differing = (n for n in range(len(wanted)) if wanted[n] != lines[first + n])
        number = first + next((n for n in differing if n or not lines[first].endswith(wanted[0])), 0)
        return f"It differs only in spacing or unseen characters. Line {number + 1} is {_spelt_out(lines[number])}"
    lines = [line[:200] for line in lines[:2_000]]
    if close := difflib.get_close_matches(wanted[0][:200], lines, n=1, cutoff=0.7):
        return f"The nearest to its first line is line {lines.index(close[0]) + 1}: {close[0]}"
    return "Read the file and copy the text exactly."


def _outline(line: str) -> str:
    """What is left of a line without the differences that a reader cannot see."""
    return _BLANKS.sub("", unicodedata.normalize("NFC", line))


def _spelt_out(line: str) -> str:
    """A JSON string in which a no-break space or a separate accent shows."""
    quoted = json.dumps(line[:500], ensure_ascii=False)
    return "".join(c if c.isprintable() and not unicodedata.combining(c) else json.dumps(c)[1:-1] for c in quoted)
