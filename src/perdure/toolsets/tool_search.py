"""`ToolSearch`: tools that stay out of requests until the model finds them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

from perdure.context import AgentContext
from perdure.engine.agents.config import checked_tools, list_tools
from perdure.engine.agents.finder import Finder
from perdure.engine.agents.handoffs import Handoff
from perdure.journal.entries import ToolFinished
from perdure.tools.base import Arguments, ContextToolset, Tool, Toolset
from perdure.tools.threads import call_user, in_thread
from perdure.types.errors import ConfigError, ToolError
from perdure.types.text import clean

RESULTS = 5  # of one search
_MOST_WORDS = 64  # of a query
_SUMMARY_CHARACTERS = 200
_USAGE = (
    "Search the many tools that are not shown here. Those that it finds can be called from your next turn on. "
    "It matches words and not meanings, so try others before you say that something cannot be done."
)
_WORD = re.compile(r"[^\W_]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_TABLE = "CREATE VIRTUAL TABLE tools USING fts5(name, description, parameters, tokenize='porter unicode61')"
_FILLERS = re.compile(
    r"an?|and|are|at|be|by|can|do|does|for|from|how|i|in|is|it|me|my|of|on|or|our|that|the|this|to|what"
)
_RANKED = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 4, 2, 1), rowid"


class ToolSearch:
    """Tools and toolsets behind the one tool `search_tools`: `Agent(model, tools=[ToolSearch([github, jira])])`.

    `description` tells the model what kinds of tools there are to find.
    """

    def __init__(
        self, tools: Iterable[Tool | Toolset | ContextToolset | Callable[..., Any]], *, description: str = ""
    ) -> None:
        self._given = checked_tools(tools)
        if any(isinstance(one, Handoff | ToolSearch) for one in self._given):
            raise ConfigError("A handoff or a ToolSearch goes in Agent(tools=…), and not inside a ToolSearch")
        self._description = f"{_USAGE}\n\n{description}".strip()

    @property
    def revision(self) -> int:
        """Goes up with those of its toolsets."""
        return sum(getattr(one, "revision", 0) for one in self._given)

    async def list_tools(self, ctx: AgentContext[Any]) -> list[Tool]:
        return [_Search(await list_tools(self._given, ctx), self._description)]


class _Search(Finder):
    name = "search_tools"
    repeatable = True

    def __init__(self, tools: Sequence[Tool], description: str) -> None:
        self.tools, self.description = tools, description

    @property
    def parameters(self) -> dict[str, Any]:
        query = {"type": "string", "description": "Keywords for the action and the thing, such as 'create issue'."}
        return {"type": "object", "properties": {"query": query}, "required": ["query"]}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        if not isinstance(query := arguments.get("query"), str):
            raise ToolError("query: a string is required")
        return Arguments({"query": query}, query)

    async def run(self, ctx: AgentContext[Any], arguments: str) -> ToolFinished:
        found: list[Tool] = []
        for tool in await in_thread(ranked, self.tools, arguments):
            if tool.offered_when is None or await call_user(tool.offered_when, ctx):
                found.append(tool)
            if len(found) == RESULTS:
                break
        lines = [f"- {tool.name}: {' '.join(tool.description.split())[:_SUMMARY_CHARACTERS]}" for tool in found]
        text = "\n".join(["You can now call these tools:", *lines]) if found else "No tool matches. Try other words."
        return ToolFinished("", self.name, clean(text), found=tuple(tool.name for tool in found))


def ranked(tools: Sequence[Tool], query: str) -> list[Tool]:
    """Those that the query names, then those with all its words in their name, and then the best of the rest."""
    import sqlite3

    given = list(dict.fromkeys(_words(query).lower().split()))[:_MOST_WORDS]
    words = [f'"{word}"' for word in [word for word in given if not _FILLERS.fullmatch(word)] or given]
    if not words:
        return []
    rows = [
        (_words(tool.name), _words(tool.description), _words(_parameters_of(tool.spec.parameters))) for tool in tools
    ]
    # An index of a thousand tools takes milliseconds to build, so none is kept that could go stale.
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(_TABLE)
        db.executemany("INSERT INTO tools VALUES (?, ?, ?)", rows)
        searches = f"name: ({' AND '.join(words)})", " OR ".join(words)
        matches = dict.fromkeys(row - 1 for search in searches for (row,) in db.execute(_RANKED, (search,)))
    named = {name for name in re.findall(r"[\w-]+", query) if name == query.strip() or " " in _words(name).strip()}
    return sorted((tools[at] for at in matches), key=lambda tool: tool.name not in named)


def _words(text: str) -> str:
    """A word such as GitHub or listIssues counts both whole and in its parts."""
    words = _WORD.findall(text)
    return " ".join(words + [part for word in words if len(parts := _HUMP.split(word)) > 1 for part in parts])


def _parameters_of(schema: dict[str, Any]) -> str:
    properties = schema.get("properties")
    described = properties.items() if isinstance(properties, dict) else ()
    return " ".join(f"{name} {one.get('description', '') if isinstance(one, dict) else ''}" for name, one in described)
