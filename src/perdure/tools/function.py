"""Tools made from plain functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from perdure.context import AgentContext
from perdure.tools.base import Arguments, Condition, Tool, checked_condition
from perdure.tools.schema import schema_of, validate_arguments
from perdure.tools.signature import Signature, innermost, read_docstring
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, describe
from perdure.types.settings import require_number
from perdure.types.time import Duration, duration_ms

if TYPE_CHECKING:
    from pydantic import TypeAdapter

P = ParamSpec("P")
R = TypeVar("R")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    repeatable: bool
    approval: bool | Callable[..., Any]
    approval_timeout: Duration | None
    timeout: Duration | None
    reconcile: Callable[..., Any] | None
    when: Condition | None
    ends_run: bool


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool. Calling it calls the function."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        repeatable: bool = False,
        approval: bool | Callable[..., Any] = False,
        approval_timeout: Duration | None = None,
        timeout: Duration | None = None,
        reconcile: Callable[..., Any] | None = None,
        when: Condition | None = None,
        ends_run: bool = False,
    ) -> None:
        if not callable(function):
            raise ConfigError(f"A tool is a function, a Tool or a Toolset, not {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError("A tool returns its result, so it cannot yield. Report progress with ctx.emit_event.")
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        require_number("A tool's timeout", timeout)
        if approval_timeout is not None:
            self.approval_timeout = duration_ms("approval_timeout", approval_timeout) / 1000
        owner = innermost(function)
        docstring, self._descriptions = read_docstring(function)
        self.function = function
        self.name = name or getattr(function, "__name__", None) or getattr(owner, "__name__", type(owner).__name__)
        self.description = docstring if description is None else description
        self.repeatable = repeatable
        self.timeout = timeout
        self.signature = Signature(function)
        self.offered_when, self.ends_run = checked_condition(when), ends_run
        names = self.signature.parameters
        self._approval = companion(self.name, "approval", approval, names) if callable(approval) else bool(approval)
        self._reconcile = companion(self.name, "reconcile", reconcile, names) if reconcile else None

    @cached_property
    def _adapter(self) -> TypeAdapter[dict[str, Any]]:
        return self.signature.arguments_adapter(self._descriptions)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        try:
            return schema_of(self._adapter)
        except ConfigError as error:
            raise ConfigError(f"The parameters of the tool {self.name} cannot be read: {error}") from None
        except Exception as error:
            raise ConfigError(
                f"The parameters of the tool {self.name} cannot be described to a model: "
                f"{describe(error).splitlines()[0]} Pass what is not data through ctx.deps."
            ) from error

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        return validate_arguments(self._adapter, arguments)

    def validate_objects(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """For arguments from Python, since JSON would change some: bytes, secrets, aliased fields."""
        return self._adapter.validate_python(arguments)

    async def run(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> Any:
        return await call_by_name(self.function, self.signature, ctx, arguments)

    async def needs_approval(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> bool:
        if isinstance(self._approval, bool):
            return self._approval
        return bool(await call_by_name(*self._approval, ctx, arguments))

    async def reconcile(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> Any:
        return await call_by_name(*self._reconcile, ctx, arguments) if self._reconcile else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> FunctionTool[..., R]:
        """On a decorated method, the tool bound to that instance."""
        function: Any = self.function
        if instance is None or next(iter(self.signature.parameters), None) != "self":
            return self
        bound: FunctionTool[..., R] = object.__new__(FunctionTool)
        method = function.__get__(instance, owner)
        vars(bound).update(vars(self), function=method, signature=Signature(method))
        bound.signature.local_names |= self.signature.local_names
        return bound


def companion(
    tool: str, role: str, function: Callable[..., Any], parameters: Collection[str]
) -> tuple[Callable[..., Any], Signature]:
    """A function that takes some of a tool's parameters, by name."""
    signature = Signature(function)
    for name, parameter in signature.parameters.items():
        if name not in parameters and parameter.default is parameter.empty:
            choices = ", ".join(["ctx", *parameters])
            raise ConfigError(f"The {role} function of {tool} takes {name!r}, but may take only: {choices}")
    return function, signature


async def call_by_name(
    function: Callable[..., Any], signature: Signature, ctx: AgentContext[Any], arguments: Any
) -> Any:
    positional, keywords = signature.bind(ctx, arguments)
    return await call_user(function, *positional, **keywords)


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool from a function, sync or async.

    Args:
        name: What the model calls it. By default the function's name.
        description: By default the docstring.
        repeatable: Whether a call may run again when a crash has left its outcome unknown.
        approval: True, or a predicate that takes some of the tool's parameters by name.
        approval_timeout: How long a call waits for a decision, after which it counts as denied.
        timeout: Seconds that one call may take.
        reconcile: After a crash inside a call, finds out what happened and returns the result, or None.
        when: A function of the context, asked each turn. While it is false the tool is neither shown nor run.
        ends_run: Whether a result is the run's answer, so that the model is not asked again.
    """
    if function is None:
        return lambda function: FunctionTool(function, **options)
    return FunctionTool(function, **options)


def as_tool(candidate: Tool | Callable[..., Any]) -> Tool:
    return candidate if isinstance(candidate, Tool) else FunctionTool(candidate)
