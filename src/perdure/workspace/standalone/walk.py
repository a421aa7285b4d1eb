"""Moving about a folder by descriptor, so that a link swapped in meanwhile cannot lead out of it."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from .patterns import IgnoreFile
from .text import HEAD_BYTES, detect, stream

MAX_DEPTH = 100
MAX_IGNORE_CHARACTERS = 1 << 20

Rules = tuple[IgnoreFile, ...]  # the innermost first
Entry = tuple[str, str, int]  # the path, the kind, and a descriptor of the folder that holds it


def _open_subfolder(name: str, parent: int) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextmanager
def open_folder(root: str, parts: Sequence[str], *, create: bool = False) -> Iterator[int]:
    """A descriptor of a folder below the root, reached through no link."""
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in parts:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            parent, folder = folder, _open_subfolder(name, folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def require_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file")
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Is a pipe, socket or device, not a regular file")


def open_file(name: str, folder: int) -> int:
    """A descriptor of a regular file. Anything else is refused, since reading it might never end."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        require_regular(os.fstat(descriptor).st_mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_binary(name: str, folder: int) -> bool:
    with open(open_file(name, folder), "rb") as file:
        return detect(file.read(HEAD_BYTES)) is None


def read_text(name: str, folder: int) -> Iterator[str]:
    """The text of a file in pieces. Nothing if it is binary."""
    with open(open_file(name, folder), "rb") as file:
        yield from stream(file) or ()


def _add_rules(rules: Rules, folder: int, prefix: str) -> Rules:
    for name in (".git/info/exclude", ".gitignore"):
        with suppress(OSError):
            text = ""
            for piece in read_text(name, folder):
                if len(text := text + piece) > MAX_IGNORE_CHARACTERS:
                    break
            rules = (IgnoreFile(text, prefix), *rules)
    return rules


def _ignored(rules: Rules, path: str, name: str, is_folder: bool) -> bool:
    for file in rules:
        if (verdict := file.verdict(path, name, is_folder)) is not None:
            return verdict
    return False


def _inherited_rules(root: str, parts: Sequence[str]) -> tuple[Rules, str]:
    """The rules that reach a folder from the top of its repository, and its path from there."""
    top, above = root, list[str]()
    while not os.path.exists(os.path.join(top, ".git")):
        top, name = os.path.split(top)
        if not name:
            top, above = root, []
            break
        above.insert(0, name)
    rules: Rules = ()
    prefix, steps = "", [*above, *parts]
    for depth, name in enumerate(steps):
        with suppress(OSError), open_folder(top, steps[:depth]) as folder:
            rules = _add_rules(rules, folder, prefix)
        if _ignored(rules, prefix + name, name, True):
            rules = ()  # whoever names an ignored folder wants to see what is in it
        prefix += f"{name}/"
    return rules, prefix


def _kind(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return "symlink"
    return "file" if entry.is_file() else "directory" if entry.is_dir() else "other"


def walk(root: str, parts: Sequence[str], *, recursive: bool, skipped: list[str]) -> Iterator[Entry]:
    """What git would not ignore below a folder, in order of name, with paths relative to that folder."""
    inherited, start = _inherited_rules(root, parts)

    def visit(folder: int, prefix: str, rules: Rules, depth: int) -> Iterator[Entry]:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, _kind(entry)) for entry in listing)
        rules = _add_rules(rules, folder, start + prefix)
        for name, kind in entries:
            path = prefix + name
            if name == ".git" or _ignored(rules, start + path, name, kind == "directory"):
                continue
            yield path, kind, folder
            if kind != "directory" or not recursive:
                continue
            if depth == MAX_DEPTH:
                skipped.append(path)
                continue
            try:
                child = _open_subfolder(name, folder)
            except OSError:
                skipped.append(path)
                continue
            try:
                yield from visit(child, f"{path}/", rules, depth + 1)
            finally:
                os.close(child)

    with open_folder(root, parts) as top:
        yield from visit(top, "", inherited, 1)
