"""Reading a function's parameters and docstring."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any, cast

from perdure.context import AgentContext
from perdure.types.errors import ConfigError, describe

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_Parameter = inspect.Parameter
_STYLES: dict[typing.Literal["sphinx", "numpy", "google"], str] = {
    "sphinx": r"(?m)^\s*:(param|arg|returns?|raises)\b",
    "numpy": r"(?m)^\s*\w[\w ]*\n\s*---+$",
    "google": r"(?m)^\s*(Args|Arguments|Parameters|Params|Returns|Raises):$",
}


def innermost(function: Any) -> Any:
    """The function or class beneath any partials and decorators, or a callable object itself."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and what the docstring says of each parameter."""
    text = inspect.getdoc(innermost(function)) or ""
    styles = (name for name, marker in _STYLES.items() if re.search(marker, text))
    if not (":" in text or "---" in text) or (style := next(styles, None)) is None:
        return text, {}
    import griffe

    # griffe's Google parser wants a blank line before a section, which people often leave out.
    text = re.sub(_STYLES["google"], lambda header: f"\n{header[0]}", text)
    sections = griffe.Docstring(text).parse(style, warnings=False)
    prose = [section.value.strip() for section in sections if isinstance(section, griffe.DocstringSectionText)]
    listed = [section.value for section in sections if isinstance(section, griffe.DocstringSectionParameters)]
    return "\n\n".join(prose), {one.name: one.description for parameters in listed for one in parameters}


def _is_context(parameter: _Parameter) -> bool:
    hint = parameter.annotation
    if hint is _Parameter.empty:
        return parameter.name == "ctx"
    if isinstance(hint, str):  # left unevaluated, so that its deps type may be imported for type checking only
        return "AgentContext" in hint
    candidates = [typing.get_origin(one) or one for one in (hint, *typing.get_args(hint))]
    return any(isinstance(one, type) and issubclass(one, AgentContext) for one in candidates)


def _local_names(function: Any, hints: list[Any]) -> dict[str, Any]:
    """What hints that are strings may mean, other than globals: names of the function or class that defines this one.

    Python keeps no link to those, so they are looked for on the stack, where that scope is while it makes its tools.
    """
    owner = innermost(function)
    wanted = {name for hint in hints if isinstance(hint, str) for name in re.findall(r"\w+", hint)}
    path, _, _ = getattr(owner, "__qualname__", type(owner).__qualname__).rpartition(".")
    if not (wanted and path):
        return {}
    found: dict[str, Any] = {}
    if inspect.ismethod(owner):
        members = {name: inspect.getattr_static(owner.__self__, name, None) for name in wanted}
        found = {name: member for name, member in members.items() if inspect.isclass(member)}
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        is_around = f"{path}.".startswith(f"{frame.f_code.co_qualname}.")
        if is_around and frame.f_globals.get("__name__") == getattr(owner, "__module__", None):
            scope, outer = frame.f_locals, frame.f_globals.keys() | frame.f_builtins.keys()
            known = {name: scope[name] for name in wanted if name in scope}
            found = {name: one for name, one in known.items() if name not in outer or _may_be_hint(one)} | found
        frame = frame.f_back
    return found


def _may_be_hint(value: object) -> bool:
    """A method or a variable that merely shares a type's name, such as `list` or `date`, must not hide it."""
    is_typing = type(value).__module__ in ("types", "typing", "typing_extensions")
    return is_typing or inspect.isclass(value) or inspect.ismodule(value)


class Signature:
    """How to call a function with the context and with arguments by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        self._returns = signature.return_annotation
        bound = function.keywords if isinstance(function, functools.partial) else {}  # not the model's to change
        every = [one for one in signature.parameters.values() if one.name not in bound]
        named = [one for one in every if one.kind not in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)]
        self._context = next((one.name for one in named if _is_context(one)), None)
        self._positional = [one.name for one in named if one.kind is _Parameter.POSITIONAL_ONLY]
        self.takes_any = any(one.kind is _Parameter.VAR_KEYWORD for one in every)
        self.parameters = {one.name: one for one in named if one.name != self._context}
        self.local_names = _local_names(
            function, [self._returns, *(one.annotation for one in self.parameters.values())]
        )

    def bind(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments: those of `arguments` that the function takes, and the context."""
        keywords = {name: value for name, value in arguments.items() if self.takes_any or name in self.parameters}
        if self._context:
            keywords[self._context] = ctx
        return [keywords.pop(name) for name in self._positional], keywords

    def arguments_adapter(self, descriptions: dict[str, str], **config: Any) -> TypeAdapter[dict[str, Any]]:
        from pydantic import TypeAdapter
        from pydantic.fields import Field, FieldInfo
        from typing_extensions import TypedDict

        fields: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            notes: list[Any] = [Field(description=descriptions[name])] if name in descriptions else []
            if (default := parameter.default) is not _Parameter.empty:
                notes.append(default if isinstance(default, FieldInfo) else Field(default))
            hint = self._resolve(parameter.annotation)
            fields[name] = Annotated[hint, *notes] if notes else hint
        arguments = cast(Any, TypedDict)("Arguments", fields)
        arguments.__pydantic_config__ = {"extra": "allow" if self.takes_any else "forbid", **config}
        return TypeAdapter(arguments)

    def return_type(self) -> Any:
        return self._resolve(self._returns)

    def _resolve(self, hint: Any) -> Any:
        if hint is _Parameter.empty:
            return Any
        owner = innermost(self._function)
        scope = getattr(owner, "__globals__", None) or vars(inspect.getmodule(owner) or typing)
        holder = type("Holder", (), {"__annotations__": {"hint": hint}})
        try:
            return typing.get_type_hints(holder, scope, self.local_names, include_extras=True)["hint"]
        except NameError as error:
            remedy = "Import that type at the top of its module, or apply @tool where the type is defined."
            raise ConfigError(f"{describe(error)}. {remedy}") from None
