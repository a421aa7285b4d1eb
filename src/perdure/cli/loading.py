"""Finding the agent, the store and the user's own folder."""

from __future__ import annotations

import getpass
import importlib
import os
import re
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from perdure.types.errors import ConfigError, NotFoundError, describe

if TYPE_CHECKING:
    from perdure import Agent
    from perdure.engine.core.scope import Runnable

T = TypeVar("T")
_SQLITE = "sqlite:///"
# A bare word or a connection string is more likely a mistake than a file, and may hold a password.
_FILE = re.compile(r"(?:~|\.{0,2})/.+|[^:=@]+\.(?:db|sqlite3?)")


def data_folder() -> Path:
    """Where the default store and the chat's history are kept. Only its owner can read it."""
    from platformdirs import user_data_path

    folder = user_data_path("perdure", appauthor=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot create {folder}: {error.strerror}. Set XDG_DATA_HOME, or give --store.") from None
    return folder


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "command line"


def store_url(given: str | None) -> str:
    if given == "":  # an unset shell variable must not send sessions somewhere else
        raise ConfigError("--store is empty. Give a URL such as sqlite:///agents.db, or leave it out.")
    named = given or os.environ.get("PERDURE_STORE") or f"{_SQLITE}{data_folder() / 'sessions.db'}"
    return f"{_SQLITE}{named}" if _FILE.fullmatch(named) else named


def existing_store_url(given: str | None) -> str:
    """For a command that needs a stored session, and must not leave an empty database under a mistyped name."""
    url = store_url(given)
    source = "--store" if given else "PERDURE_STORE" if os.environ.get("PERDURE_STORE") else None
    if source and url.startswith(_SQLITE) and not os.path.exists(os.path.expanduser(path := url.removeprefix(_SQLITE))):
        raise NotFoundError(f"There is no store at {path}. Check {source}, and the current folder.")
    return url


def load_agent(spec: str, folder: str | None = None) -> Agent[Any, Any]:
    from perdure import Agent

    if not isinstance(found := load_runnable(spec, folder), Agent):
        raise ConfigError(f"{spec} is a workflow, and this command takes an Agent")
    return found


def load_runnable(spec: str, folder: str | None = None) -> Runnable[Any, Any]:
    """The agent or workflow that `module:name` or `file.py:name` names. `folder`, or the current one, comes first."""
    from perdure.engine.core.scope import Runnable

    source, _, name = spec.rpartition(":")
    module, found = _look_up("agent", spec, folder)
    if isinstance(found, Runnable):
        return found
    agents = ", ".join(key for key, value in vars(module).items() if isinstance(value, Runnable))
    problem = f"{source} has no {name!r}" if found is None else f"{spec} {_what_is(found)}, not an Agent"
    raise ConfigError(f"{problem}. " + (f"Its agents are: {agents}" if agents else "It defines no Agent."))


def load_all(kind: type[T], specs: list[str] | None) -> list[T]:
    """For `--schedule` and `--budget`, each of which names one, or a list of them."""
    option, loaded = kind.__name__.lower(), list[T]()
    for spec in specs or ():
        _, found = _look_up(option, spec)
        named: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
        if not all(isinstance(one, kind) for one in named):
            raise ConfigError(f"--{option} takes a {kind.__name__} or a list of them, and {spec} {_what_is(found)}")
        loaded += named
    return loaded


def _what_is(found: object) -> str:
    kind = type(found).__name__
    return "does not exist" if found is None else f"is {'an' if kind[0] in 'AEIOUaeiou' else 'a'} {kind}"


def load_deps(spec: str | None) -> Any:
    if spec is None:
        return None
    _, found = _look_up("deps", spec if ":" in spec else ":".join(spec.rsplit(".", 1)))
    if not callable(found):
        raise ConfigError(f"--deps takes a function of a session's id and metadata, and {spec} {_what_is(found)}")
    return found


def _look_up(option: str, spec: str, folder: str | None = None) -> tuple[ModuleType, object]:
    """The module, and what it has under the name or else None."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise ConfigError(
            f"--{option} takes MODULE:NAME, such as shop:{option} for `{option}` in shop.py, not {spec!r}"
        )
    found: object = (module := _import(source, Path(folder or os.getcwd())))
    for step in name.split("."):
        found = getattr(found, step, None)
    return module, found


def _import(source: str, folder: Path) -> ModuleType:
    name = source
    if source.endswith(".py") or os.sep in source:
        file = folder / Path(source).expanduser()
        folder, name = file.parent, file.name.removesuffix(".py")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        with redirect_stdout(sys.stderr):  # stdout is for the answer, or for a protocol
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no module {name!r} in {folder} or among the installed packages") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise ConfigError(f"Importing {source} failed{place}: {describe(error)}") from error
