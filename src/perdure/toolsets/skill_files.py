"""Finding and reading folders in the Agent Skills format."""

import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import yaml

from perdure.types.errors import ConfigError
from perdure.types.text import clean
from perdure.workspace import LocalBackend
from perdure.workspace.standalone.text import decode

MAX_FILE_BYTES = 1 << 20
MAX_FRONT_MATTER = 32 << 10
MAX_NAME = 200
MAX_DESCRIPTION = 4096
MAX_DEPTH = 5  # of a skill below the folder that was named
MAX_LISTED = 200

_SKIPPED = {".git", ".venv", "__MACOSX", "__pycache__", "node_modules"}
_FRONT_MATTER = re.compile(r"[\s\ufeff]*+-{3,}[^\S\n]*\n(.*?)^(?:-{3,}|\.{3})[^\S\n]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    folder: LocalBackend  # which refuses every path and link that leads out of it
    file: str

    def instructions(self) -> str:
        return _parts(self.folder, self.file)[1]

    def other_files(self) -> list[str]:
        """Up to one more than `MAX_LISTED`, without hidden ones."""
        return list(islice((path for path in _files(self.folder.root) if path != self.file), MAX_LISTED + 1))


def find(folder: Path, seen: set[Path], depth: int = 0) -> Iterator[Path]:
    """Each SKILL.md in or below a folder. Links to folders are followed, since installers make them."""
    if (real := Path(os.path.realpath(folder))) in seen:
        return
    seen.add(real)
    entries = sorted(folder.iterdir())
    if own := next((entry for entry in entries if entry.name.lower() == "skill.md"), None):
        yield own  # any below it are its examples
        return
    for entry in entries if depth < MAX_DEPTH else ():
        if entry.name not in _SKIPPED and os.path.isdir(entry) and os.access(entry, os.R_OK | os.X_OK):
            yield from find(entry, seen, depth + 1)


def read(file: Path) -> Skill:
    folder = LocalBackend(file.parent)
    header, _ = _parts(folder, file.name)
    name, description = _field(header, "name") or clean(file.parent.name), _field(header, "description")
    if not description:
        raise ConfigError("it has no description. Add a line `description: …` that says when to use it")
    for what, text, most in (("name", name, MAX_NAME), ("description", description, MAX_DESCRIPTION)):
        if len(text) > most:
            raise ConfigError(f"its {what} is over {most:,} characters. Shorten it, since it goes with every request")
    return Skill(name, description, folder, file.name)


def _parts(folder: LocalBackend, name: str) -> tuple[str, str]:
    """The front matter and the instructions."""
    try:
        with folder.open(name) as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        is_link = (folder.root / name).is_symlink()
        reason = "it is a link to no file in its folder. Link the whole folder instead" if is_link else error.strerror
        raise ConfigError(str(reason)) from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"it is over {MAX_FILE_BYTES >> 20} MB. Move the details to files beside it")
    if not (found := _FRONT_MATTER.match(text := clean(decode(data)), endpos=MAX_FRONT_MATTER)):
        raise ConfigError("it does not begin with front matter: a name and a description, between two lines of ---")
    return textwrap.dedent(found[1]), text[found.end() :].strip()


def _field(header: str, key: str) -> str:
    """A value on one line. People write colons and # without quotes, so what YAML refuses or cuts is taken as typed."""
    entry = re.search(rf"^{key}\s*:(.*(?:\n(?:[^\S\n].*|$))*)", header, re.MULTILINE | re.IGNORECASE)
    typed = " ".join(entry[1].split()) if entry else ""
    for source in (header, f"{key}: {entry[1] if entry else ''}"):  # a fault in another field does not spoil this one
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            fields = yaml.load(source, yaml.BaseLoader)  # which makes nothing but text, lists and mappings
            if isinstance(fields, dict) and isinstance(value := fields.get(key), str):
                value = clean(" ".join(value.split()))
                return typed if key == "description" and typed.startswith(f"{value} #") else value
    return re.sub(r"^[|>][+-]? ", "", typed)


def _files(root: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name not in _SKIPPED and not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if Path(os.path.realpath(path)).is_relative_to(root):
                yield clean(path.relative_to(root).as_posix())
