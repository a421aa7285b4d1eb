"""`workflow`: an async function whose steps are stored, so that it can wait for days and outlive its process."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Concatenate, TypedDict, TypeVar, Unpack, overload

from perdure.context import AgentContext
from perdure.engine.calls.children import ProgramTool
from perdure.engine.core.scope import Deps, Output
from perdure.engine.flows.flow import Flow
from perdure.engine.flows.program import WorkflowProgram
from perdure.runnable import RunOptions, RunsInOneCall
from perdure.tools.base import Arguments, Condition
from perdure.tools.function import FunctionTool
from perdure.tools.signature import innermost
from perdure.types.errors import ConfigError
from perdure.types.output import AgentOutput
from perdure.types.settings import ContextConfig, Limits, require_kind
from perdure.types.text import require_name, require_names
from perdure.types.time import Duration

T = TypeVar("T")
D = TypeVar("D")


class WorkflowOptions(TypedDict, total=False):
    name: str
    aliases: Iterable[str]
    description: str
    approval: bool | Callable[..., Any]
    approval_timeout: Duration | None
    when: Condition | None
    limits: Limits | None
    context_config: ContextConfig | None


class Workflow(ProgramTool, RunsInOneCall[Output, Deps]):
    """What `@workflow` makes. It runs wherever an agent does, and it is also a tool."""

    internal: WorkflowProgram

    def __init__(
        self,
        function: Callable[..., Awaitable[Output]],
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        description: str | None = None,
        approval: bool | Callable[..., Any] = False,
        approval_timeout: Duration | None = None,
        when: Condition | None = None,
        limits: Limits | None = None,
        context_config: ContextConfig | None = None,
    ) -> None:
        _require_workflow_function(function)
        require_kind("limits", limits, Limits)
        require_kind("context_config", context_config, ContextConfig)
        self._as_function = tool = FunctionTool(
            partial(function, None),
            name=name,
            description=description,
            approval=approval,
            approval_timeout=approval_timeout,
            when=when,
        )
        self.name, self.aliases = require_name(tool.name, "A workflow's name"), require_names(aliases, "aliases")
        self.description, self.approval_timeout = tool.description, tool.approval_timeout
        self.offered_when = tool.offered_when
        self.internal = WorkflowProgram(function, self.name, self.aliases, limits or Limits(), context_config)

    async def run(self, input: object = None, **options: Unpack[RunOptions[Deps]]) -> AgentOutput[Output]:  # type: ignore[override]
        """Run it with a mapping of its arguments, until it ends or parks. A failure raises `RunError`."""
        return await self._output(input, options)

    @property
    def parameters(self) -> dict[str, Any]:
        return self.internal.parameters

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        return self.internal.validate(arguments)

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return await self._as_function.needs_approval(ctx, self.internal.arguments_of(arguments))

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r}>"


def _require_workflow_function(function: Any) -> None:
    name = getattr(function, "__name__", repr(function))
    if not callable(function):
        raise ConfigError(f"@workflow takes an async function, not {name}. To name one, write @workflow(name=…).")
    if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(innermost(function))):
        raise ConfigError(f"A workflow awaits its steps, so {name} must be an `async def` function that returns.")
    first = next(iter(inspect.signature(function).parameters.values()), None)
    is_flow = first is not None and (
        first.annotation is first.empty or "Flow" in str(first.annotation) or first.name == "flow"
    )
    if first is not None and first.name in ("self", "cls"):
        raise ConfigError(
            f"@workflow cannot decorate the method {name}. Write `workflow(instance.{name})`, or make it a function "
            "and reach the object through flow.deps."
        )
    if first is None or not is_flow or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        raise ConfigError(f"A workflow's first parameter is its flow: write `async def {name}(flow: Flow, …)`.")


class _Decorator:
    def __init__(self, options: WorkflowOptions) -> None:
        self._options = options

    def __call__(self, function: Callable[Concatenate[Flow[D], ...], Awaitable[T]], /) -> Workflow[T, D]:
        return Workflow(function, **self._options)


@overload
def workflow(
    function: Callable[Concatenate[Flow[D], ...], Awaitable[T]], /, **options: Unpack[WorkflowOptions]
) -> Workflow[T, D]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> _Decorator: ...
def workflow(function: Any = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Make a workflow from an async function, whose first parameter is a `Flow`.

    Args:
        name: How stored runs, workers and models know it. By default the function's name.
        aliases: Earlier names, which stored runs may still have.
        description: For a model that has it as a tool. By default the docstring.
        approval: Whether a call of it, as a tool or a step, needs approval: True, or a predicate as for `tool`.
        when: Whether it may be called now, as a tool or a step: a function of the context, as for `tool`.
        limits: What one run may use, with the agents and workflows that it runs.
    """
    return _Decorator(options) if function is None else Workflow(function, **options)
