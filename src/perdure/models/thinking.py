"""A thinking level in each model's own terms. A level that a model lacks becomes the nearest that it has."""

import re
from typing import Any

from perdure.types.settings import ThinkingLevel

OPENAI_UNTHINKING = r"(ft:)?(chat)?gpt-([34]|.*-chat)"

_BUDGETS = {"off": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384}  # tokens
_LEAST_CLAUDE_BUDGET = 1024
_CLAUDE_ADAPTIVE = r"claude-([a-z]+-(4[-.][6-9]|[5-9])|mythos)"
_CLAUDE_CAN_STOP = r"claude-([a-z]+-4|haiku|(opus|sonnet)-5(?![-.]\d\b))"
_OPENAI_SUBSTITUTES = (
    (r"gpt-5(-mini|-nano)?(-\d{4}|$)", {"off": "minimal"}),
    (r"o\d|gpt-[\d.]+-codex|.*gpt-oss", {"off": "low", "minimal": "low"}),
    (r"gpt-\d", {"off": "none", "minimal": "low"}),
    (r"", {"off": "none"}),
)


def openai_effort(name: str, level: ThinkingLevel | None) -> str | None:
    if level is None or re.match(OPENAI_UNTHINKING, name):
        return None
    return next(table for pattern, table in _OPENAI_SUBSTITUTES if re.match(pattern, name)).get(level, level)


def claude_thinking(name: str, level: ThinkingLevel | None, limit: int) -> tuple[dict[str, Any] | None, str | None]:
    """The `thinking` field and the effort, for a reply of at most `limit` tokens."""
    if level is None or re.search(r"claude-3-(?!7)", name):
        return None, None
    if re.search(_CLAUDE_ADAPTIVE, name):
        if level == "off" and re.search(_CLAUDE_CAN_STOP, name):
            return {"type": "disabled"}, None
        if level == "off" and "claude-sonnet-5-5" in name:
            return {"type": "between_tools"}, None
        return {"type": "adaptive", "display": "summarized"}, "low" if level in ("off", "minimal") else level
    if level == "off" or limit <= _LEAST_CLAUDE_BUDGET:
        return {"type": "disabled"}, None
    budget = max(_LEAST_CLAUDE_BUDGET, min(_BUDGETS[level], limit * 3 // 4))  # it comes out of the limit
    return {"type": "enabled", "budget_tokens": budget}, None


def gemini_thinking(name: str, level: ThinkingLevel | None) -> dict[str, Any] | None:
    if level is None or re.search(r"gemini-(1|2\.0)", name):
        return None
    shown = {"includeThoughts": True} if level != "off" else {}
    if "gemini-2" in name:
        return {"thinkingBudget": _BUDGETS[level] or (128 if "pro" in name else 0), **shown}
    least = "MINIMAL" if re.search(r"gemini-3(\.[0-6])?-flash", name) else "LOW"
    return {"thinkingLevel": least if level in ("off", "minimal") else level.upper(), **shown}
