"""What a path that does not exist may have meant."""

import difflib
import time
from pathlib import PurePosixPath

from perdure.types.errors import ToolError
from perdure.workspace.backend import Backend, Query

_CANDIDATES = 5_000
_SECONDS = 2


def suggest(backend: Backend, path: str) -> str:
    """A sentence naming up to three like paths, those in the folder that was asked for first. Empty if none."""
    wanted = PurePosixPath(path)
    name = wanted.name.lower()
    deadline = time.monotonic() + _SECONDS
    for query in (Query(str(wanted.parent), _CANDIDATES, recursive=False), Query(".", _CANDIDATES)):
        try:
            hits, _ = backend.search(query, lambda: time.monotonic() > deadline)
        except (OSError, ToolError):
            continue
        paths: dict[str, list[str]] = {}
        for hit in hits:
            paths.setdefault(hit.path.rpartition("/")[2].lower(), []).append(hit.path)
        same_stem = [other for other in paths if other.partition(".")[0] == name.partition(".")[0] != ""]
        close = dict.fromkeys(difflib.get_close_matches(name, paths, cutoff=0.8) + same_stem)
        if found := [path for other in close for path in paths[other]]:
            return f" Did you mean {' or '.join(found[:3])}?"
    return ""
