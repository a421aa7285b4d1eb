"""`read_file`."""

import os
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import PurePosixPath
from typing import BinaryIO

from pydantic import Field

from perdure.outputs import CodeOutputModel, MediaOutputModel, TextOutputModel
from perdure.types.errors import ToolError
from perdure.types.media import sniff
from perdure.types.text import clean
from perdure.workspace.base import BuiltInTool, Inputs, current_call, entry_point
from perdure.workspace.standalone.text import HEAD_BYTES, stream

PAGE_CHARACTERS = 40_000
_COUNTED_BYTES = 32 << 20  # a longer file is not read to its end just to say how many lines it has
# The formats and sizes that every provider takes.
_MEDIA_MEGABYTES = {"image/png": 5, "image/jpeg": 5, "image/gif": 5, "image/webp": 5, "application/pdf": 20}
_SUFFIXES = {
    "bash": "sh bash zsh", "c": "c h", "cpp": "cc cpp cxx hh hpp", "csharp": "cs", "css": "css", "dart": "dart",
    "diff": "diff patch", "docker": "dockerfile", "elixir": "ex exs", "go": "go", "haskell": "hs", "html": "html htm",
    "ini": "ini cfg", "java": "java", "javascript": "js mjs cjs", "json": "json jsonl ipynb", "jsx": "jsx",
    "kotlin": "kt kts", "lua": "lua", "make": "makefile mk", "markdown": "md", "perl": "pl pm", "php": "php",
    "powershell": "ps1", "protobuf": "proto", "python": "py pyi", "r": "r", "ruby": "rb", "rust": "rs",
    "scala": "scala", "scss": "scss", "sql": "sql", "swift": "swift", "terraform": "tf", "toml": "toml", "tsx": "tsx",
    "typescript": "ts", "vue": "vue", "xml": "xml svg", "yaml": "yaml yml", "zig": "zig",
}  # fmt: skip
_LANGUAGES = {suffix: language for language, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}

FileContent = TextOutputModel | CodeOutputModel | MediaOutputModel


class ReadFileInput(Inputs):
    path: str
    offset: int = Field(1, ge=0, description="First line")
    limit: int = Field(0, ge=0, description="Number of lines")
    column: int = Field(1, ge=0)


class ReadFileTool(BuiltInTool[ReadFileInput, FileContent]):
    """Read a file."""

    name = "read_file"
    repeatable = True

    @entry_point
    def execute(self, inputs: ReadFileInput) -> FileContent:
        name = clean(PurePosixPath(inputs.path).name)
        with self.backend.open(inputs.path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            head = file.read(HEAD_BYTES)
            if (media_type := sniff(head)) in _MEDIA_MEGABYTES:
                return _read_media(file, name, size, media_type)
            file.seek(0)
            if (pieces := stream(file)) is None:
                raise ToolError(f"{inputs.path} is a binary file ({media_type or 'unknown type'}, {size:,} bytes).")
            text = clean(_page(_until(current_call().should_stop, pieces), inputs, count=size <= _COUNTED_BYTES))
        if language := _LANGUAGES.get(name.lower().rpartition(".")[2]):
            return CodeOutputModel(content=text, language=language)
        return TextOutputModel(content=text)


def _read_media(file: BinaryIO, name: str, size: int, media_type: str) -> MediaOutputModel:
    megabytes = _MEDIA_MEGABYTES[media_type]
    if size > megabytes * 1_000_000:
        raise ToolError(f"{name} ({media_type}, {size:,} bytes) is over the limit of {megabytes} MB. Shrink it first.")
    file.seek(0)
    return MediaOutputModel.from_bytes(file.read(size), media_type, name)


def _until(should_stop: Callable[[], bool], pieces: Iterator[str]) -> Iterator[str]:
    for piece in pieces:
        if should_stop():
            raise ToolError("The read was stopped.")
        yield piece


def _skip_lines(pieces: Iterator[str], lines: int) -> Iterator[str]:
    seen, ended = 0, True
    for piece in pieces:
        if seen + (here := piece.count("\n")) >= lines and (rest := piece.split("\n", lines - seen)[-1]):
            return chain([rest], pieces)
        seen, ended = seen + here, piece.endswith("\n")
    if lines:
        raise ToolError(f"The offset is past the end of the file, whose last line is {seen + (not ended)}.")
    return pieces


def _skip_columns(pieces: Iterator[str], columns: int) -> Iterator[str]:
    for piece in pieces:
        end = piece.find("\n", 0, columns)
        if end >= 0 or len(piece) > columns:
            return chain([piece[end if end >= 0 else columns :]], pieces)
        columns -= len(piece)
    return pieces


def _page(pieces: Iterator[str], inputs: ReadFileInput, *, count: bool) -> str:
    """One page of text and, if more follows, a line saying how to get it. Memory does not grow with the file."""
    first, column = max(inputs.offset, 1), max(inputs.column, 1)
    pieces = _skip_columns(_skip_lines(pieces, first - 1), column - 1)
    text = ""
    while len(text) <= PAGE_CHARACTERS and (piece := next(pieces, "")):
        text += piece

    page = text if len(text) <= PAGE_CHARACTERS else text[: text.rfind("\n", 0, PAGE_CHARACTERS) + 1]
    if inputs.limit and page.count("\n") >= inputs.limit:
        page = "\n".join(page.split("\n")[: inputs.limit]) + "\n"
    if page == text:
        return page
    if not page:
        more = f"offset={first} and column={column + PAGE_CHARACTERS}"
        return f"{text[:PAGE_CHARACTERS]}\n[Line {first} goes on. Continue with {more}.]"

    last, total = first + page.count("\n") - 1, ""
    if count:
        lines = first - 1
        for piece in chain([text], pieces):
            lines += piece.count("\n")
        total = f" of {lines + (not piece.endswith(chr(10)))}"
    return f"{page}[Lines {first}-{last}{total}. Continue with offset={last + 1}.]"
