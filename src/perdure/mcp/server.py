"""Offering an agent to MCP clients."""

from __future__ import annotations

import asyncio
import itertools
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure.mcp.sdk import load_sdk, own_version
from perdure.types.errors import AgentError, ConfigError, describe

if TYPE_CHECKING:
    pass


async def serve_stdio(agent: Any, runtime: Any) -> None:
    raise NotImplementedError
