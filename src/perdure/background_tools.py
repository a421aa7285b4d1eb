"""`background`: a tool, a workflow or a sub-agent that the conversation does not wait for."""

from collections.abc import Callable
from typing import Any

from perdure.agent import Agent
from perdure.engine.agents.handoffs import Handoff
from perdure.engine.calls.background_tool import Background
from perdure.tools.base import Tool, Toolset
from perdure.tools.function import as_tool
from perdure.types.errors import ConfigError


def background(work: Tool | Agent[Any, Any] | Callable[..., Any], /) -> Tool:
    """A tool that answers at once that it has started. Its outcome comes later, as a message that wakes the agent.

    Args:
        work: A function, a tool, a workflow or an agent.
    """
    if isinstance(work, Toolset):
        raise ConfigError("background takes one function, tool, workflow or agent, not a set of tools")
    tool = work.as_tool() if isinstance(work, Agent) else as_tool(work)
    if tool.ends_run or isinstance(tool, Handoff):
        raise ConfigError("A handoff, or a tool that ends the run, cannot go to the background")
    return tool if isinstance(tool, Background) else Background(tool)
