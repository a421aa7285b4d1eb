"""What a person is shown of a call that waits for approval."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from perdure.outputs import ToolOutputModel
from perdure.tools.threads import call_user


async def preview_of(tools: Iterable[object], name: str, arguments: dict[str, Any]) -> ToolOutputModel | None:
    """The tool's own picture of the call, such as a diff. None if it has none to give: show the arguments instead."""
    tool = next((tool for tool in tools if getattr(tool, "name", None) == name), None)
    if make := getattr(tool, "preview", None):
        with suppress(Exception):
            if isinstance(preview := await call_user(make, arguments), ToolOutputModel):
                return preview
    return None
