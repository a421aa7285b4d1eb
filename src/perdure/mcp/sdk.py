"""Loading the official SDK, which is an extra and slow to import."""

import functools
import importlib
import importlib.util
import logging

from perdure.tools.threads import in_thread
from perdure.types.errors import missing_extra


def require_sdk() -> None:
    if importlib.util.find_spec("mcp") is None:
        raise missing_extra("mcp", "MCP")


@functools.cache
def _import_sdk() -> None:
    require_sdk()
    importlib.import_module("mcp")
    importlib.import_module("mcp.client.sse")
    importlib.import_module("mcp.client.oauth")
    # It logs a traceback for each stray line that a server prints, which with no handler would reach the terminal.
    logging.getLogger("mcp").addHandler(logging.NullHandler())


async def load_sdk() -> None:
    """Import it without holding up the event loop."""
    await in_thread(_import_sdk)


def own_version() -> str:
    """perdure's version, as told to a peer."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("perdure")
    except PackageNotFoundError:  # run from a source folder
        return "0"
