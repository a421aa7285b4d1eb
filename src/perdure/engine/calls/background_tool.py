"""What `background` wraps a tool in. Only an agent's own call goes to the background: any other unwraps it."""

from typing import Any

from perdure.context import AgentContext
from perdure.tools.base import Arguments, Tool

_LATER = (
    "It runs in the background: you are told at once that it has started, and its outcome comes in a later message."
)


class Background(Tool):
    def __init__(self, tool: Tool) -> None:
        self.tool, self.name, self.description = tool, tool.name, f"{tool.description}\n\n{_LATER}".lstrip()
        self.repeatable, self.timeout, self.approval_timeout = tool.repeatable, tool.timeout, tool.approval_timeout
        self.offered_when = tool.offered_when

    @property
    def parameters(self) -> dict[str, Any]:
        return self.tool.parameters

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        return self.tool.validate(arguments)

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return await self.tool.needs_approval(ctx, arguments)

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> Any:
        return await self.tool.run(ctx, arguments)

    async def reconcile(self, ctx: AgentContext[Any], arguments: Any) -> Any:
        return await self.tool.reconcile(ctx, arguments)


def unwrapped(tool: Tool) -> Tool:
    return tool.tool if isinstance(tool, Background) else tool
