"""Lists of files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from perdure.outputs.base import ToolOutputModel
from perdure.types.terminal import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_NO_FILES = "(no files)"


class FileType(StrEnum):
    FILE = "file"
    DIRECTORY = "directory"
    SYMLINK = "symlink"
    OTHER = "other"


_STYLES = {FileType.DIRECTORY: "bold blue", FileType.SYMLINK: "cyan", FileType.OTHER: "yellow"}
_TREE_MARKS = {FileType.DIRECTORY: "/", FileType.SYMLINK: "@"}  # as `ls -F` has them
_MODEL_MARKS = {FileType.DIRECTORY: "/", FileType.SYMLINK: " (symlink)", FileType.OTHER: " (special file)"}


class FileInfo(BaseModel):
    """One entry of a file list."""

    model_config = ConfigDict(defer_build=True)

    name: str
    path: str
    type: FileType


class FileListOutputModel(ToolOutputModel):
    """Files and directories, which a terminal shows as a tree."""

    items: list[FileInfo]

    def handle_console(self) -> str:
        return "\n".join(guides + label for guides, label, _ in _draw(self.items))

    def handle_api(self) -> dict[str, Any]:
        items = [{"name": item.name, "path": item.path, "type": item.type.value} for item in self.items]
        return {"type": "file_list", "items": items}

    def handle_model(self) -> str:
        """One path a line, as another tool would take it."""
        return "\n".join(_label(item.path, _MODEL_MARKS.get(item.type, "")) for item in self.items) or _NO_FILES

    def renderable(self) -> RenderableType:
        from rich.text import Text

        return Text("\n").join(
            Text.assemble((guides, "dim"), (label, style)) for guides, label, style in _draw(self.items)
        )


@dataclass(slots=True)
class _Node:
    name: str
    type: FileType = FileType.DIRECTORY
    listed: bool = False  # False for a directory that only appears in others' paths
    children: dict[str, _Node] = field(default_factory=dict)


def _label(name: str, mark: str) -> str:
    """A name on one line, so that it cannot pose as a second entry."""
    return name.replace("\n", "\\n").removesuffix(mark if mark == "/" else "") + mark


def _build_tree(items: list[FileInfo]) -> _Node:
    """Nest the items by path, under the deepest directory that holds them all."""
    top = _Node(".")
    for item in items:
        steps = [step for step in item.path.split("/") if step not in ("", ".")]
        node = top
        for step in (["/", *steps] if item.path.startswith("/") else steps) or [item.name]:
            node = node.children.setdefault(step, _Node(step))
        node.name, node.type, node.listed = item.name or node.name, item.type, True
    while len(top.children) == 1 and not top.listed:
        [only] = top.children.values()
        if not only.children:
            break
        if top.name != ".":
            only.name = f"{top.name.removesuffix('/')}/{only.name}"
        top = only
    return top


def _draw(items: list[FileInfo]) -> Iterator[tuple[str, str, str]]:
    """Each line's guides, label and style. Not recursive, since a path may be of any depth."""
    if not items:
        yield "", _NO_FILES, ""
        return
    stack = [(_build_tree(items), "", "")]
    while stack:
        node, guides, indent = stack.pop()
        yield guides, printable(_label(node.name, _TREE_MARKS.get(node.type, ""))), _STYLES.get(node.type, "")
        for index, child in enumerate(reversed(node.children.values())):
            branch, below = ("├── ", "│   ") if index else ("└── ", "    ")
            stack.append((child, indent + branch, indent + below))
