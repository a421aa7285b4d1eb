"""Values that are stored as JSON and read back as their type: a workflow's arguments, results, signals and answers."""

from functools import cached_property, lru_cache
from types import GenericAlias
from typing import Any

import msgspec

from perdure.tools.schema import schema_of, validate_json
from perdure.types.errors import ConfigError, ToolError, describe
from perdure.types.jsonable import compact_json
from perdure.types.text import clean, clean_json
from perdure.types.wire import require_json

BYTES_AS_BASE64: Any = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}
_FORMATS = {"date-time": "datetime", "date": "date", "time": "time", "duration": "timedelta", "uuid": "uuid"}


def to_stored(value: Any, what: str) -> Any:
    """Plain JSON, or `ConfigError` for a value that would not come back from it."""
    if type(value) is str:
        return clean(value)
    if not (value is None or type(value) in (int, bool, float)):
        from pydantic_core import to_jsonable_python

        try:
            value = clean_json(to_jsonable_python(value, round_trip=True, bytes_mode="base64", fallback=_of_struct))
        except (ValueError, TypeError, RecursionError) as error:
            remedy = "Use plain data or a pydantic model, and reach clients and connections through ctx.deps."
            raise ConfigError(f"{what} must be JSON, since it is stored, but {error}. {remedy}") from None
    require_json(value, what)
    return value


def _of_struct(value: object) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


class StoredType:
    def __init__(self, kind: Any) -> None:
        from pydantic import TypeAdapter

        self._kind = kind
        one_of: Any = GenericAlias(list, kind)  # a model by itself would refuse the config
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(one_of, config=BYTES_AS_BASE64)
        except Exception as error:
            problem = describe(error).splitlines()[0]
            raise ConfigError(f"{kind!r} is not a type that pydantic can validate: {problem}") from None

    def parse(self, text: str) -> Any:
        """The value of some JSON, or `ToolError` saying why it does not fit."""
        try:
            return validate_json(self._adapter, f"[{text}]", by_name=True)[0]
        except ToolError as error:
            problems = (one.removeprefix("0").lstrip(".: ") for one in str(error).split("; "))
            raise ToolError("; ".join(problems)) from None

    def load(self, stored: Any) -> Any:
        return self.parse(compact_json(stored))

    @cached_property
    def schema(self) -> dict[str, Any]:
        from pydantic import TypeAdapter

        schema: dict[str, Any] = clean_json(schema_of(TypeAdapter(self._kind)))
        return schema


_cached = lru_cache(maxsize=512, typed=True)(StoredType)


def stored_type(kind: Any) -> StoredType:
    """Making one takes far longer than a step does."""
    try:
        return _cached(kind)
    except TypeError:  # it cannot be hashed
        return StoredType(kind)


def check_schema(schema: dict[str, Any], value: Any) -> None:
    """For a process that has only a type's schema. Raises `ToolError`."""
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from pydantic_core import SchemaValidator
    from referencing import Registry

    def fits(kind: Any) -> Any:
        return lambda text: not isinstance(text, str) or SchemaValidator({"type": kind}).isinstance_python(text)

    formats = FormatChecker(())
    for name, kind in _FORMATS.items():
        formats.checks(name)(fits(kind))
    validator = Draft202012Validator(schema, format_checker=formats, registry=Registry())  # which fetches nothing
    if error := best_match(validator.iter_errors(value)):
        raise ToolError(f"{'.'.join(map(str, error.absolute_path))}: {error.message[:500]}".removeprefix(": "))
