"""Ways to give an agent more than fits in its prompt. Each loads its dependencies when it is first used."""

from perdure.toolsets.skills import Skills

__all__ = ["Skills"]
