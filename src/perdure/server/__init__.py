"""Agents over HTTP: REST, server-sent events, front ends' protocols, and the inspector."""

from importlib.util import find_spec

from perdure.types.errors import missing_extra

if not all(map(find_spec, ("fastapi", "uvicorn", "ag_ui"))):
    raise missing_extra("server", "The server")

from perdure.server.app import AgentServer
from perdure.server.callers import Caller
from perdure.server.limits import ServerLimits

__all__ = ["AgentServer", "Caller", "ServerLimits"]
