"""`LocalBackend`: a folder on this machine."""

import errno
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from perdure.types.errors import ConfigError, ToolError
from perdure.types.text import clean
from perdure.workspace.backend import Hit, Query
from perdure.workspace.process import PYTHON, run_process
from perdure.workspace.standalone.walk import open_file, open_folder, require_regular

SEARCH_SECONDS = 60
_SEARCH = "import sys; sys.path.append(sys.argv[1]); from standalone.search import main; main()"
_SECRET = re.compile(
    r"^PERDURE_|API_?KEY|SECRET|PASSW(OR)?D|CREDENTIAL|CUSTOM_HEADERS|(^|_)TOKEN($|_)|(?<!^GIT_CONFIG)_KEY($|_)", re.I
)
_UNATTENDED = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "false", "PYTHONUNBUFFERED": "1"}


class LocalBackend:
    """File tools are confined to the folder. The shell starts there and is not confined.

    Commands get this process's environment without the variables named like secrets, and then `env`.
    """

    sandboxed = False

    def __init__(self, folder: str | os.PathLike[str], *, env: Mapping[str, str] | None = None) -> None:
        if os.name != "posix":
            raise ConfigError("The workspace tools need Linux or macOS. On Windows, use WSL.")
        self.root = Path(os.path.realpath(os.path.expanduser(folder)))
        if not self.root.is_dir():
            raise ConfigError(f"The workspace {str(folder)!r} is not a folder. Create it, or name one that exists.")
        self._env = {**_UNATTENDED, **(env or {})}

    def open(self, path: str) -> BinaryIO:
        *folders, name = self._locate(path) or ["."]
        with _errors_naming(path), open_folder(str(self.root), folders) as folder:
            require_regular(os.stat(name, dir_fd=folder).st_mode)  # merely opening a pipe or device has effects
            return os.fdopen(open_file(name, folder), "rb")

    def write(self, path: str, data: bytes) -> None:
        *folders, name = self._locate(path) or ["."]
        with _errors_naming(path):
            if path.endswith("/"):
                require_regular(stat.S_IFDIR)
            with open_folder(str(self.root), folders, create=True) as folder:
                _replace(name, folder, data)

    def search(self, query: Query, should_stop: Callable[[], bool]) -> tuple[list[Hit], list[str]]:
        request = {**query._asdict(), "root": str(self.root), "parts": self._locate(query.path)}
        del request["path"]
        output = bytearray()
        deadline = time.monotonic() + SEARCH_SECONDS
        status = run_process(
            [*PYTHON, "-X", "utf8", "-W", "ignore", "-c", _SEARCH, str(Path(__file__).parent), json.dumps(request)],
            folder=self.root,
            env=self._environment(),
            receive=output.extend,
            should_stop=lambda: should_stop() or time.monotonic() > deadline,
        )
        if status:
            raise ToolError(f"The search failed with status {status}: {output[-300:].decode(errors='replace')}")
        hits, notes = [], []
        for message in map(json.loads, output.split(b"\n")[:-1]):
            match message:
                case {"hit": [path, kind, line, text]}:
                    hits.append(Hit(clean(path), kind, line, clean(text)))
                case {"note": note}:
                    notes.append(clean(note))
                case {"invalid": reason}:
                    raise ToolError(f"The pattern is not valid: {reason}. Escape special characters with \\.")
                case {"errno": number, "reason": reason}:
                    raise OSError(number, reason, query.path)
        if status is None:
            notes.append("Cut short: the search took too long. Narrow the path.")
        return hits, notes

    def run(self, command: str, receive: Callable[[bytes], None], should_stop: Callable[[], bool]) -> int | None:
        return run_process(
            self._command_line(command),
            folder=self.root,
            env=self._environment(),
            receive=receive,
            should_stop=should_stop,
            launcher=self.sandboxed,
        )

    def _command_line(self, command: str) -> list[str]:
        return [shutil.which("bash", path=f"{os.defpath}:/usr/local/bin") or "/bin/sh", "-c", "--", command]

    def _environment(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if not _SECRET.search(name)} | self._env

    def _locate(self, path: str) -> list[str]:
        """The steps from the root to a path, with every link followed."""
        try:
            # A name may well begin with ~, as Office's lock files do.
            named = self.root / (os.path.expanduser(path) if path[:2] in ("~", "~/") else path)
            real = Path(os.path.realpath(_as_on_disk(named) if "\ufffd" in path else named))
        except ValueError:
            raise OSError(errno.EINVAL, "Is not a valid path", path) from None
        if not real.is_relative_to(self.root):
            raise PermissionError(errno.EACCES, "Is outside the workspace. Use a path relative to it", path)
        return list(real.relative_to(self.root).parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.root)!r})"


def _as_on_disk(path: Path) -> Path:
    """A name that is not UTF-8 is listed with U+FFFD in it. It can be asked for so, unless two look the same."""
    found = Path()
    for name in path.parts:
        alike = []
        if "\ufffd" in name:
            with suppress(OSError):
                alike = [other for other in os.listdir(found) if clean(other) == name]
        found /= alike[0] if len(alike) == 1 else name
    return found


@contextmanager
def _errors_naming(path: str) -> Iterator[None]:
    """Make an error name the whole path, not the step that failed."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _replace(name: str, folder: int, data: bytes) -> None:
    old = None
    with suppress(FileNotFoundError):
        old = os.stat(name, dir_fd=folder)
        require_regular(old.st_mode)
        if not os.access(name, os.W_OK, dir_fd=folder):  # renaming over it would get round that
            raise PermissionError(errno.EACCES, "Is read-only")
    draft = f".perdure-{secrets.token_hex(6)}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if old:
                with suppress(OSError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            os.fsync(descriptor)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise
    with suppress(OSError):  # not every file system can sync a folder
        os.fsync(folder)
