"""From the arguments of `flow.call`, as Python takes them, to a step's, which are stored by name."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from perdure.engine.flows.steps import tool_of
from perdure.tools.base import Tool
from perdure.tools.function import FunctionTool
from perdure.tools.signature import innermost
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


def with_named_arguments(given: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tool, dict[str, Any]]:
    try:
        tool = tool_of(given)
    except ConfigError:
        raise
    except ValueError:  # a built-in function that has no signature, such as time.time
        return _spreading(given), {"args": args, "kwargs": kwargs}
    if not args:
        return tool, kwargs
    names = list(tool.signature.parameters if isinstance(tool, FunctionTool) else tool.parameters.get("properties", ()))
    if len(args) > len(names) and tool is not given and _can_spread(given, names):
        return _spreading(given), {"args": args, "kwargs": kwargs}
    if len(args) > len(names) or (kwargs and not kwargs.keys().isdisjoint(names[: len(args)])):
        raise TypeError(f"{tool.name} takes {', '.join(names) or 'no arguments'} as a step, each once")
    return tool, dict(zip(names, args, strict=False), **kwargs)


def _can_spread(function: Callable[..., Any], names: list[str]) -> bool:
    """Whether it has `*args`, and no context, which `names` leaves out."""
    others = [one.kind for one in inspect.signature(function).parameters.values() if one.name not in names]
    return [kind for kind in others if kind is not inspect.Parameter.VAR_KEYWORD] == [inspect.Parameter.VAR_POSITIONAL]


def _spreading(function: Callable[..., Any]) -> Tool:
    async def spread(args: list[Any], kwargs: dict[str, Any]) -> Any:
        return await call_user(function, *args, **kwargs)

    owner = innermost(function)
    return FunctionTool(spread, name=getattr(owner, "__name__", type(owner).__name__))


def copied(objects: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """A function gets its own. If it changed the workflow's, a replay would not see the change."""
    if _IMMUTABLE.issuperset(map(type, objects.values())):
        return objects
    try:
        return copy.deepcopy(objects)
    except (TypeError, copy.Error):  # such as a generator
        return copy.deepcopy(written)
