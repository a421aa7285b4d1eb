"""A server's lists, with all their pages."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from perdure.types.errors import ToolError

if TYPE_CHECKING:
    from mcp import Client, types

MAX_PAGES = 200


async def tools(client: Client) -> list[types.Tool]:
    return await _all(client.list_tools, "tools", is_claimed=client.server_capabilities.tools is not None)


async def prompts(client: Client) -> list[types.Prompt]:
    return await _all(client.list_prompts, "prompts", is_claimed=client.server_capabilities.prompts is not None)


async def resources(client: Client) -> list[types.Resource | types.ResourceTemplate]:
    found = await _all(client.list_resources, "resources", is_claimed=client.server_capabilities.resources is not None)
    return found + await _all(client.list_resource_templates, "resource_templates", is_claimed=False)


async def _all(fetch: Callable[..., Awaitable[Any]], field: str, *, is_claimed: bool) -> list[Any]:
    """A server may refuse a list that it never claimed to have."""
    from mcp import MCPError

    items: list[Any] = []
    cursor = None
    for _ in range(MAX_PAGES):
        # An empty cursor is as good as any, but some servers mean "the end" by it, and then refuse it or start again.
        is_doubtful = cursor == ""
        try:
            page = await fetch(cursor=cursor)
        except MCPError as error:
            if type(error) is MCPError and (is_doubtful or not is_claimed):
                return items
            raise
        listed = getattr(page, field)
        if is_doubtful and (not listed or listed[0] in items):
            return items
        items += listed
        if (cursor := page.next_cursor) is None:
            return items
    raise ToolError(f"the list runs past {MAX_PAGES} pages")
