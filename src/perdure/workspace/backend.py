"""What the workspace tools need of the place where they work."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol


class Query(NamedTuple):
    """What to list or search. With a `regex` each matching line is a hit; without, each entry."""

    path: str
    limit: int
    recursive: bool = True
    glob: str = ""
    regex: str | None = None


class Hit(NamedTuple):
    path: str  # relative to the workspace
    kind: str  # a FileType's value
    line: int = 0
    text: str = ""


class Backend(Protocol):
    """Files and commands. The methods block, take paths as the model wrote them, and fail with `OSError`."""

    root: Path
    sandboxed: bool  # commands are confined, so changes need no approval

    def open(self, path: str) -> BinaryIO:
        """Open a regular file for reading."""
        ...

    def write(self, path: str, data: bytes) -> None:
        """Create a file and its folders, or replace it atomically, keeping its mode."""
        ...

    def search(self, query: Query, should_stop: Callable[[], bool]) -> tuple[list[Hit], list[str]]:
        """The hits, and a note for each way in which they are incomplete."""
        ...

    def run(self, command: str, receive: Callable[[bytes], None], should_stop: Callable[[], bool]) -> int | None:
        """Run a shell command, passing its output to `receive`. Return its exit status, or None if it was stopped."""
        ...
