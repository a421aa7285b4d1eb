"""Structured output: asking for an answer of a type, and checking it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from perdure.context import AgentContext
from perdure.engine.agents.unwrapping import WRAPPER, enclosed, layers, pieces_of_json
from perdure.journal.transcript import ANSWER_TOOL
from perdure.tools.base import Arguments, Tool
from perdure.tools.repair import repaired
from perdure.tools.schema import schema_of, to_json_value, validate_json
from perdure.types.errors import ConfigError, ToolError, describe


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
        self._properties = set(schema.get("properties", ()))
        self._words = schema.get("enum", (True, False) if schema.get("type") == "boolean" else ())
        if self._wrapped:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"type": "object", "properties": {WRAPPER: schema}, "required": [WRAPPER], **shared}
        self._schema = schema

    @property
    def is_object(self) -> bool:
        return not self._wrapped

    @property
    def parameters(self) -> dict[str, Any]:
        return self._schema

    def accept(self, text: str) -> str:
        """The answer that the model wrote as plain JSON, or `ToolError` saying what is wrong with it."""
        if _is_json(text := text.removeprefix("\ufeff")):
            return self._read(text)
        if _is_json(bare := enclosed(text)):
            return self._read(bare)
        if len(meant := self._words_meant(bare)) == 1:
            return msgspec.json.encode(meant[0]).decode()

        answers: list[str] = []
        problem: ToolError | None = ToolError("it is not JSON")
        for piece in filter(self._could_be_meant, pieces_of_json(text)):
            try:
                answers.append(self._read(piece))
                problem = None
            except ToolError as error:  # which stands if it comes last, as a correction would
                problem = error
        if problem:
            raise problem
        if any(msgspec.json.decode(other) != msgspec.json.decode(answers[0]) for other in answers[1:]):
            raise ToolError("it holds more than one answer")
        return answers[0]

    def _words_meant(self, text: str) -> list[Any]:
        """One of a few choices may come without quotes, in another case, or as a sentence of one word."""
        word = text.removesuffix(".").strip("'\"`*").casefold()
        return [text] if text in self._words else [one for one in self._words if str(one).casefold() == word]

    def _could_be_meant(self, piece: str) -> bool:
        if not _is_json(piece):
            return False
        value = msgspec.json.decode(piece)
        return self._wrapped or any(map(self._has_properties, (value, *layers(value, self._properties))))

    def _has_properties(self, value: Any) -> bool:
        return isinstance(value, dict) and not self._properties.isdisjoint(value)

    def _read(self, text: str) -> str:
        value = written = msgspec.json.decode(text)
        if self._wrapped and isinstance(value, dict) and value.keys() == {WRAPPER}:
            value = value[WRAPPER]
        inner = list(layers(value, self._properties))
        # An object whose fields all have defaults would take a wrapper for itself, so what it wraps comes first.
        readings = [value, *inner] if self._wrapped else [*filter(self._has_properties, inner[-1:]), value]
        problems: list[ToolError] = []
        for reading in self._with_repairs(readings):
            try:
                self.parse(answer := text if reading is written else msgspec.json.encode(reading).decode())
                return answer
            except ToolError as error:
                problems.append(error)
        raise problems[0]

    def _with_repairs(self, readings: list[Any]) -> Iterator[Any]:
        for reading in readings:
            yield reading
            if self._wrapped:
                mended = repaired({WRAPPER: reading}, self._schema)[WRAPPER]
            else:
                mended = repaired(reading, self._schema)
            if mended != reading:
                yield mended

    def parse(self, answer: str) -> Any:
        return validate_json(self._adapter, answer)

    def written(self, value: Any) -> str:
        """The JSON of a value from Python, or `ToolError` if it is no answer."""
        self.parse(answer := msgspec.json.encode(to_json_value(self._adapter, value)).decode())
        return answer

    def as_arguments(self, answer: str) -> str:
        return f'{{"{WRAPPER}":{answer}}}' if self._wrapped else answer

    def validate(self, arguments: dict[str, Any]) -> Arguments:
        return Arguments(arguments, self.accept(msgspec.json.encode(arguments).decode()))

    async def run(self, ctx: AgentContext[Any], arguments: Any) -> str:
        return "Answer recorded."


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return False
    return True
