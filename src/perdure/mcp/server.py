"""Offering an agent to MCP clients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    pass


async def serve_stdio(agent: Any, runtime: Any) -> None:
    raise NotImplementedError
