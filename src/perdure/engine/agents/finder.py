"""Tools that stay out of requests until a search has found them."""

from abc import ABC
from collections.abc import Sequence

from perdure.tools.base import Tool


class Finder(Tool, ABC):
    """The tools whose names its results give as `found` are offered from then on, after all the others."""

    tools: Sequence[Tool]  # renamed where they clash, once the agent's tools have been listed
