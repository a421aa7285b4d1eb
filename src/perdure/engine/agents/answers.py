"""Structured output: asking for an answer of a type, and checking it."""

from __future__ import annotations

import re
from typing import Any

import msgspec

from perdure.context import AgentContext
from perdure.journal.transcript import ANSWER_TOOL
from perdure.tools.base import Arguments, Tool
from perdure.tools.schema import schema_of, validate_json
from perdure.types.errors import ConfigError, ToolError, describe

_FENCED = re.compile(r"```(?:json)?\s*\n(.*)\n\s*```", re.DOTALL)
_WRAPPER = "value"


class OutputType(Tool):
    """The type of an agent's answers, which is also the tool by which some models give them."""

    name = ANSWER_TOOL
    description = "Give your final answer. This ends the task."

    def __init__(self, kind: Any) -> None:
        from pydantic import TypeAdapter

        self.kind = kind
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = schema_of(self._adapter)
        except Exception as error:
            problem = describe(error).splitlines()[0]
            raise ConfigError(f"output= takes a type that pydantic can validate, not {kind!r}: {problem}") from error
        # Providers take only an object with named properties at the top.
        self._wrapped = "properties" not in schema
        if self._wrapped:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"type": "object", "properties": {_WRAPPER: schema}, "required": [_WRAPPER], **shared}
        self._schema = schema

    @property
    def parameters(self) -> dict[str, Any]:
        return self._schema

    def accept(self, text: str) -> str:
        """The answer that the model wrote as plain JSON, or `ToolError` saying what is wrong with it."""
        if not text.lstrip().startswith(("{", "[")) and (fenced := _FENCED.search(text)):
            text = fenced[1]
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            raise ToolError("it is not JSON") from None
        if self._wrapped and isinstance(value, dict) and value.keys() == {_WRAPPER}:
            text = msgspec.json.encode(value[_WRAPPER]).decode()
        self.parse(text)
        return text

    def parse(self, answer: str) -> Any:
        return validate_json(self._adapter, answer)

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        return Arguments(arguments, self.accept(msgspec.json.encode(arguments).decode()))

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> str:
        return "Answer recorded."
