"""Ways to give an agent more than fits in its prompt. Each loads its dependencies when it is first used."""

from perdure.toolsets.code_mode import CodeMode
from perdure.toolsets.skills import Skills
from perdure.toolsets.tool_search import ToolSearch

__all__ = ["CodeMode", "Skills", "ToolSearch"]
