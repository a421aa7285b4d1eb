"""`CoreBackendTool`: a tool that works through a backend, and can be called with or without an agent."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import json
import os
import re
import threading
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter

from perdure.context import AgentContext
from perdure.outputs import ErrorOutputModel, ToolOutputModel
from perdure.tools.base import Arguments, Tool
from perdure.tools.schema import schema_of, validate_arguments
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError, ToolError
from perdure.types.jsonable import compact_json, jsonable
from perdure.types.text import clean
from perdure.workspace.backend import Backend
from perdure.workspace.local import LocalBackend
from perdure.workspace.suggest import suggest

In = TypeVar("In")
Out = TypeVar("Out", bound=ToolOutputModel)
Place = Backend | str | os.PathLike[str]
_WIND_DOWN_SECONDS = 3


class Inputs(BaseModel):
    """An unknown argument is refused: one that was ignored would change what the call means."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


@dataclass
class Call:
    """What blocking code knows of the call that it serves."""

    ctx: AgentContext[Any] | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def should_stop(self) -> bool:
        return self.cancelled.is_set() or (self.ctx is not None and self.ctx.is_interrupted())


_call: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def current_call() -> Call:
    return _call.get(None) or Call()


def as_backend(place: Place) -> Backend:
    return LocalBackend(place) if isinstance(place, str | os.PathLike) else place


def entry_point(method: Callable[[Any, Any], Out]) -> Callable[..., Out | ErrorOutputModel]:
    """Let a method of `inputs` take a dictionary or keywords too, and return the failures it expects as outputs."""

    @functools.wraps(method)
    def flexible(self: CoreBackendTool[Any, Any], /, inputs: Any = None, **keywords: Any) -> Out | ErrorOutputModel:
        if keywords and inputs is not None:
            keywords["inputs"] = inputs  # a field of that name, or else a mistake that validation names
        try:
            if keywords or inputs is None or isinstance(inputs, dict):
                inputs = self.validate(json.loads(compact_json(jsonable(keywords or inputs or {})))).value
        except ToolError as error:
            return ErrorOutputModel(error_type="ValidationError", message=clean(str(error)))
        try:
            return method(self, inputs)
        except (OSError, ToolError) as error:
            return ErrorOutputModel(error_type=type(error).__name__, message=clean(self._explain(error)))

    vars(flexible)["is_entry_point"] = True
    return flexible


class CoreBackendTool(Tool, Generic[In, Out]):
    """Subclass as `CoreBackendTool[MyInput, MyOutput]` and write `execute`, which an agent runs in a thread.

    The name defaults to the class's in snake case, and the description to its docstring.
    """

    approval = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls)
        if "execute" in own and not hasattr(own["execute"], "is_entry_point"):
            cls.execute = entry_point(own["execute"])  # type: ignore[method-assign]
        named_above = any("name" in vars(base) and not vars(base).get("_unnamed") for base in cls.__mro__[1:])
        if "name" not in own and not named_above:
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
            cls._unnamed = True  # type: ignore[attr-defined]
        if "description" not in own and (cls.__doc__ or not named_above):
            cls.description = inspect.cleandoc(cls.__doc__ or cls.name.replace("_", " ").capitalize())

    def __init__(self, backend: Place | None = None, *, approval: bool | None = None) -> None:
        self.backend: Backend = None if backend is None else as_backend(backend)  # type: ignore[assignment]
        if approval is not None:
            self.approval = approval

    @abstractmethod
    def execute(self, inputs: In) -> Out | ErrorOutputModel:
        """Do the work. Callers may also pass the fields of `inputs` as keywords."""

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[In]:
        for cls in type(self).__mro__:
            for base in vars(cls).get("__orig_bases__", ()):
                inputs = get_args(base)[0] if issubclass(get_origin(base) or object, CoreBackendTool) else None
                if inputs and not isinstance(inputs, TypeVar):
                    return TypeAdapter(inputs)
        if inputs := get_type_hints(self.execute).get("inputs"):
            return TypeAdapter(inputs)
        raise ConfigError(f"{type(self).__name__} must name its input type: CoreBackendTool[MyInput, TextOutputModel]")

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        return schema_of(self._adapter)

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        fields = self.parameters.get("properties", {})
        for given, meant in (("absolute_path", "path"), ("path", "absolute_path")):
            if given in arguments and given not in fields and meant in fields and meant not in arguments:
                arguments = {meant if name == given else name: value for name, value in arguments.items()}
        return validate_arguments(self._adapter, arguments)

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return self.approval

    async def run(self, ctx: AgentContext[Any], arguments: In) -> Any:
        call = Call(ctx)
        context = contextvars.copy_context()
        context.run(_call.set, call)
        work = asyncio.create_task(call_user(self.execute, arguments), context=context)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            call.cancelled.set()  # the thread ends and reaps its processes, whether or not anyone waits for it
            try:
                if not inspect.iscoroutinefunction(inspect.unwrap(self.execute)):
                    await asyncio.wait([work], timeout=_WIND_DOWN_SECONDS)
            finally:
                work.cancel()
            raise

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, OSError) or not isinstance(error.filename, str):
            return str(error)
        if isinstance(error, FileNotFoundError) and self.backend:
            return f"{error.filename} does not exist.{suggest(self.backend, error.filename)}"
        return f"{error.filename}: {error.strerror}."


class BuiltInTool(CoreBackendTool[In, Out]):
    """A tool of this package. One that is not repeatable asks for approval, unless it is in a sandbox."""

    def __init__(self, backend: Place, *, approval: bool | None = None) -> None:
        super().__init__(backend)
        self.approval = not (self.repeatable or self.backend.sandboxed) if approval is None else approval

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        """Models often write null for an argument that they mean to leave out."""
        return super().validate({name: value for name, value in arguments.items() if value is not None})
