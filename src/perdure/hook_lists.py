"""Several `Hooks` as one."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from perdure.context import AgentContext
from perdure.hooks import Allow, Ask, Deny, Hooks, Rewrite, ToolCall
from perdure.ports.model import ModelRequest
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError

Hook = Callable[..., Any]
_STRICTEST_FIRST = (Deny, Ask, Rewrite, Allow)


def combined(given: Hooks | Sequence[Hooks] | None) -> Hooks:
    if given is None or isinstance(given, Hooks):
        return given or Hooks()
    for one in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(one, Hooks):
            raise ConfigError(f"hooks takes Hooks(…) or a list of them, not a {type(one).__name__}")
    chosen: dict[str, Any] = {}
    for name in (field.name for field in fields(Hooks)):
        if hooks := [hook for one in given for hook in each(getattr(one, name))]:
            chosen[name] = hooks[0] if len(hooks) == 1 else _JOINED.get(name, _Verdicts)(hooks)
    return Hooks(**chosen)


def each(hook: Hook | None) -> Sequence[Hook]:
    """The functions behind a hook that gives verdicts. The engine checks what each changes before it asks the next."""
    return () if hook is None else hook.hooks if isinstance(hook, _Verdicts) else (hook,)


class _Verdicts:
    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks

    async def __call__(self, ctx: AgentContext[Any], subject: Any) -> Any:
        """For whoever wraps an agent's hook in another: the strictest verdict, or else the last replacement."""
        said = []
        for hook in self.hooks:
            if isinstance(verdict := await call_user(hook, ctx, subject), Deny):
                return verdict
            if verdict is not None:
                said.append(verdict)
                if not isinstance(subject, ToolCall):
                    subject = verdict
                elif isinstance(verdict, Rewrite):
                    subject = ToolCall(subject.id, subject.name, verdict.arguments)
        ranked = (one for kind in (*_STRICTEST_FIRST, object) for one in reversed(said) if isinstance(one, kind))
        return next(ranked, None)


def _before_model(hooks: Sequence[Hook]) -> Hook:
    async def before_model(ctx: AgentContext[Any], request: Any) -> Any:
        for hook in hooks:
            if not isinstance(request := await call_user(hook, ctx, request) or request, ModelRequest):
                break  # the engine refuses it
        return request

    return before_model


def _after_tool(hooks: Sequence[Hook]) -> Hook:
    async def after_tool(ctx: AgentContext[Any], call: ToolCall, output: Any) -> Any:
        from perdure.outputs.wrap import wrap

        changed = None
        for hook in hooks:
            if (value := await call_user(hook, ctx, call, output)) is not None:
                changed, output = value, wrap(value)
        return changed

    return after_tool


def _compact(hooks: Sequence[Hook]) -> Hook:
    async def compact(ctx: AgentContext[Any], messages: Any) -> Any:
        for hook in hooks:
            if (summary := await call_user(hook, ctx, messages)) is not None:
                return summary
        return None

    return compact


_JOINED: dict[str, Callable[[Sequence[Hook]], Hook]] = {
    "before_model": _before_model,
    "after_tool": _after_tool,
    "compact": _compact,
}
