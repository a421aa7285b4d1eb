"""The meeting point with pydantic, which is imported only once a tool or an output type needs it."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

from perdure.tools.base import Arguments
from perdure.tools.repair import repaired
from perdure.types.errors import ToolError
from perdure.types.jsonable import jsonable

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

_PROBLEMS_SHOWN = 10


@cache
def _generator() -> type[GenerateJsonSchema]:
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutTitles(GenerateJsonSchema):
        """A title repeats the field's name, and costs tokens in every request."""

        def field_title_should_be_set(self, schema: object) -> bool:
            return False

        def emit_warning(self, kind: object, detail: str) -> None:
            """A default that is not JSON is just left out."""

    return WithoutTitles


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    schema = adapter.json_schema(schema_generator=_generator())
    schema.pop("title", None)
    return schema


def validate_json(adapter: TypeAdapter[Any], text: str | bytes, by_name: bool | None = None) -> Any:
    """Validate, or raise `ToolError` with a list of problems that a model can act on."""
    try:
        return adapter.validator.validate_json(text, by_name=by_name)
    except ValueError as error:
        from pydantic_core import ValidationError

        if not isinstance(error, ValidationError):
            raise
        problems = [
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
            for problem in error.errors(include_url=False)[:_PROBLEMS_SHOWN]
        ]
        raise ToolError("; ".join(problems)) from None


def to_json_value(adapter: TypeAdapter[Any], value: Any) -> Any:
    try:
        text = adapter.serializer.to_json(value, by_alias=True, round_trip=True, warnings=False, fallback=repr)
    except ValueError:  # such as bytes that are not text
        return jsonable(value)
    return msgspec.json.decode(text)


def validate_arguments(adapter: TypeAdapter[Any], arguments: dict[str, Any]) -> Arguments:
    try:
        value = validate_json(adapter, msgspec.json.encode(arguments))
    except ToolError:  # only now, since a validator may take more than its schema says
        if (mended := repaired(arguments, schema_of(adapter))) == arguments:
            raise
        value = validate_json(adapter, msgspec.json.encode(mended))
    return Arguments(to_json_value(adapter, value), value)
