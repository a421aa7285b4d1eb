"""What the engine needs of a tool, whatever it is made from."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import msgspec

from perdure.context import AgentContext
from perdure.ports.model import ToolSpec
from perdure.tools.repair import repaired
from perdure.types.errors import ConfigError
from perdure.types.text import clean, clean_json

Condition = Callable[[AgentContext[Any]], Any]  # sync or async
_PROSE = ("description", "title", "examples", "$comment", "deprecated")
_HOLD_NAMES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_HOLD_SETS = ("required", "enum")
_HOLD_VALUES = ("default", "const")


class Arguments(msgspec.Struct, frozen=True):
    """A call's validated arguments."""

    json: dict[str, Any]  # canonical, with defaults filled in: what is journaled, compared and shown for approval
    value: Any  # whatever the tool's `run` takes


class Tool(ABC):
    """Something that a model may call. `tool()` makes one from a function."""

    name: str
    description: str = ""
    repeatable: bool = False  # safe to run again when a crash has left its outcome unknown
    timeout: float | None = None  # seconds
    approval_timeout: float | None = None  # seconds, after which a call that nobody has decided on is denied
    offered_when: Condition | None = None  # asked before each request, and again before a call starts
    ends_run = False  # a result that is no error is the run's answer
    asks_questions = False  # as `context.questions` describes

    @property
    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of the arguments, an object."""

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        """Check the arguments that the model gave, or raise `ToolError` saying what is wrong with them."""
        arguments = repaired(arguments, self.parameters)
        return Arguments(arguments, arguments)

    @abstractmethod
    async def run(self, ctx: AgentContext[Any], arguments: Any) -> Any:
        """Carry out a call, given `Arguments.value`. Return an output model, or a plain value to be wrapped in one."""

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return False

    async def reconcile(self, ctx: AgentContext[Any], arguments: Any) -> Any:
        """After a crash inside this call, find out what happened and return it as the result. None: unknown."""
        return None

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, clean(self.description), clean_json(self.parameters))

    @cached_property
    def version(self) -> str:
        """Changes with the parameters, their descriptions aside, so that an approval cannot pass to another tool."""
        return schema_digest(without_prose(self.spec.parameters))

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def checked_condition(when: Condition | None) -> Condition | None:
    if not (when is None or callable(when)):
        raise ConfigError("when takes a function of the context, such as lambda ctx: ctx.deps.is_manager")
    return when


def schema_digest(schema: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(schema, order="sorted")).hexdigest()[:16]


def without_prose(schema: Any) -> Any:
    """A JSON Schema with only what decides which values fit it."""
    if isinstance(schema, list):
        return list(map(without_prose, schema))
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMES and isinstance(value, dict):
            kept[keyword] = {name: without_prose(inner) for name, inner in value.items()}
        elif keyword in _HOLD_SETS and isinstance(value, list):
            kept[keyword] = sorted(value, key=repr)
        elif keyword not in _PROSE:
            kept[keyword] = value if keyword in _HOLD_VALUES else without_prose(value)
    return kept


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only at run time, such as a remote server's."""

    async def list_tools(self) -> Sequence[Tool]:
        """Called at the start of each execution. On a name clash the later tool gets a numbered suffix.

        It is given the run's context if it takes one. If the toolset has a number `revision`, it is called
        again before the next model call whenever that has changed.
        """
        ...


class ContextToolset(Protocol):
    """A `Toolset` that cannot be listed without the context."""

    async def list_tools(self, ctx: AgentContext[Any], /) -> Sequence[Tool]: ...
