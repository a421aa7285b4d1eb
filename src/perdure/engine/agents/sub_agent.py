"""An agent as a tool of another."""

from collections.abc import Callable
from typing import Any

import msgspec

from perdure.context import AgentContext
from perdure.engine.calls.children import ProgramTool
from perdure.engine.core.scope import Program
from perdure.tools.base import Arguments, Condition, checked_condition
from perdure.tools.function import call_by_name, companion
from perdure.tools.schema import schema_of, validate_arguments
from perdure.types.errors import ConfigError, ToolError, describe
from perdure.types.input import AgentInput
from perdure.types.jsonable import compact_json, with_defaults
from perdure.types.messages import Message
from perdure.types.time import Duration, duration_ms

_TASK = {"type": "string", "description": "What to do, with all that is needed: it sees nothing else."}


class SubAgent(ProgramTool):
    def __init__(
        self,
        program: Program,
        name: str,
        description: str,
        input: Any = None,
        approval: bool | Callable[..., Any] = False,
        approval_timeout: Duration | None = None,
        when: Condition | None = None,
    ) -> None:
        self.internal, self.name, self.description = program, name, description
        self.offered_when = checked_condition(when)
        if approval_timeout is not None:
            self.approval_timeout = duration_ms("approval_timeout", approval_timeout) / 1000
        self._input = None if input in (None, str) else _TypedInput(input)
        fields = self._input.fields if self._input else ["task"]
        self._approval = companion(name, "approval", approval, fields) if callable(approval) else bool(approval)

    @property
    def parameters(self) -> dict[str, Any]:
        if self._input is not None:
            return self._input.schema
        return {"type": "object", "properties": {"task": _TASK}, "required": ["task"]}

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        if self._input is not None:
            settled = validate_arguments(self._input.adapter, arguments).json
            return Arguments(settled, Message.user(compact_json(with_defaults(arguments, settled))))
        if not isinstance(task := arguments.get("task"), str):
            raise ToolError("task: a string is required")
        return Arguments({"task": task}, AgentInput.text(task).to_message())

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Message) -> bool:
        if isinstance(self._approval, bool):
            return self._approval
        values = self._input.values(arguments.text) if self._input else {"task": arguments.text}
        return bool(await call_by_name(*self._approval, ctx, values))


class _TypedInput:
    def __init__(self, kind: Any) -> None:
        from pydantic import TypeAdapter

        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.schema = schema_of(self.adapter)
        except Exception as error:
            problem = describe(error).splitlines()[0]
            raise ConfigError(f"input= takes a type that pydantic can validate, not {kind!r}: {problem}") from error
        if "$ref" in self.schema:  # a type that refers to itself
            self.schema |= self.schema["$defs"][self.schema.pop("$ref").rpartition("/")[2]]
        if "properties" not in self.schema:
            raise ConfigError(f"input= takes a pydantic model, a dataclass or a TypedDict, not {kind!r}")
        self.fields = list(getattr(kind, "model_fields", self.schema["properties"]))

    def values(self, prompt: str) -> dict[str, Any]:
        value = validate_arguments(self.adapter, msgspec.json.decode(prompt)).value
        return value if isinstance(value, dict) else {name: getattr(value, name) for name in self.fields}
