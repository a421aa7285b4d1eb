"""A thinking level in each model's own terms. A level that a model lacks becomes the nearest that it has."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from perdure.types.settings import ThinkingLevel

OPENAI_UNTHINKING = r"(ft:)?(chat)?gpt-([34]|.*-chat)"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_BUDGETS = {"off": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 32_768}
_LEAST_CLAUDE_BUDGET = 1024
_CLAUDE_ADAPTIVE = r"claude-([a-z]+-(4[-.][6-9]|[5-9])|mythos)"
_CLAUDE_CAN_STOP = r"claude-([a-z]+-4|haiku|(opus|sonnet)-5(?![-.]\d\b))"
_OPENAI_SUBSTITUTES = (
    (r"gpt-5(-mini|-nano)?(-\d{4}|$)", {"off": "minimal"}),
    (r"o\d|gpt-[\d.]+-codex|.*gpt-oss|gpt-6(\.\d-sol|(\.\d)?-astra)", {"off": "low", "minimal": "low"}),
    (r"gpt-\d", {"off": "none", "minimal": "low"}),
    (r"", {"off": "none"}),
)


class Thinking(NamedTuple):
    """One way to ask for a level."""

    way: str
    effort: str = ""
    fields: dict[str, Any] | None = None  # the protocol's own object, where it has one


def first_taken(choices: Iterable[Thinking], refused: Collection[object]) -> Thinking | None:
    return next((one for one in choices if one.way not in refused and f"effort {one.effort}" not in refused), None)


def nearest(effort: str, among: Iterable[str] = EFFORTS) -> list[str]:
    """Of two that are as near, the more moderate comes first. Some effort never becomes none."""
    place, middle = EFFORTS.index(effort), EFFORTS.index("medium")
    others = (other for other in among if other != "none" or effort == "none")
    return sorted(others, key=lambda other: (abs(EFFORTS.index(other) - place), abs(EFFORTS.index(other) - middle)))


def openai_thinking(name: str, level: ThinkingLevel | None) -> list[Thinking]:
    if level is None or re.match(OPENAI_UNTHINKING, name):
        return []
    effort = next(table for pattern, table in _OPENAI_SUBSTITUTES if re.match(pattern, name)).get(level, level)
    return [Thinking("reasoning effort", one) for one in nearest(effort)]


def claude_thinking(name: str, level: ThinkingLevel | None, limit: int) -> list[Thinking]:
    """For a reply of at most `limit` tokens."""
    if level is None or re.search(r"claude-3-(?!7)", name):
        return []
    is_adaptive = re.search(_CLAUDE_ADAPTIVE, name)
    efforts = nearest("low" if level == "off" else level, EFFORTS[2:])
    adaptive = [Thinking("adaptive thinking", one, {"type": "adaptive", "display": "summarized"}) for one in efforts]
    disabled = Thinking("disabled thinking", "", {"type": "disabled"})
    if level == "off":
        if not is_adaptive or re.search(_CLAUDE_CAN_STOP, name):
            return [disabled, *adaptive]
        between_tools = Thinking("thinking between tools", "", {"type": "between_tools"})
        return [between_tools, *adaptive] if "claude-sonnet-5-5" in name else adaptive
    budget = max(_LEAST_CLAUDE_BUDGET, min(_BUDGETS[level], limit * 3 // 4))  # it comes out of the limit
    budgeted = Thinking("a thinking budget", "", {"type": "enabled", "budget_tokens": budget})
    budgeted = budgeted if limit > _LEAST_CLAUDE_BUDGET else disabled
    return [*adaptive, budgeted] if is_adaptive else [budgeted, *adaptive]


def gemini_thinking(name: str, level: ThinkingLevel | None) -> list[Thinking]:
    if level is None or re.search(r"gemini-(1|2\.0)", name):
        return []
    shown = {"includeThoughts": True} if level != "off" else {}
    budget = max(128, _BUDGETS[level]) if "pro" in name else min(_BUDGETS[level], _BUDGETS["xhigh"])
    budgeted = Thinking("a thinking budget", "", {"thinkingBudget": budget, **shown})
    least = "minimal" if re.search(r"gemini-3(\.[0-6])?-flash", name) else "low"
    efforts = nearest(least if level in ("off", "minimal") else level, EFFORTS[1:-1])
    levels = [Thinking("a thinking level", one, {"thinkingLevel": one.upper(), **shown}) for one in efforts]
    return [budgeted, *levels] if "gemini-2" in name else [*levels, budgeted]
