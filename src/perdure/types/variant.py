"""Enumerations whose members may carry a value, serialized as Rust's serde does by default."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NoReturn, Self

from msgspec import Meta

from perdure.types.errors import ConfigError, DecodeError
from perdure.types.jsonable import jsonable
from perdure.types.wire import Decoder, join_path, read

_Octets = list[Annotated[int, Meta(ge=0, le=255)]]


def read_text(data: Any, path: str) -> Any:
    return data if type(data) is str else jsonable(read(data, str, path))


def read_texts(data: Any, path: str) -> Any:
    return jsonable(read(data, list[str], path))


def read_json(data: Any, path: str) -> Any:
    return read(data, Any, path)


def read_map(data: Any, path: str) -> Any:
    return read_json(read(data, dict, path), path)


def read_list(data: Any, path: str) -> Any:
    return read_json(read(data, list, path), path)


def read_bytes(data: Any, path: str) -> bytes:
    return bytes(data if isinstance(data, bytes | bytearray | memoryview) else read(data, _Octets, path))


def _snake_case(kind: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", kind).lower()


class Variant:
    """An immutable `kind` and `value`, which `match` takes apart in that order.

    A subclass lists its kinds in `_KINDS`, each with the function that checks and copies its value, or with None if
    it carries none. A kind without a value has one instance, a constant of the class: `FinalAnswer` is `FINAL_ANSWER`.
    """

    __slots__ = ("_value", "kind")
    __match_args__ = ("kind", "value")
    _KINDS: ClassVar[Mapping[str, Decoder[Any] | None]]
    _DEFAULT: ClassVar[str] = ""
    _constants: ClassVar[dict[str, Any]]
    kind: str
    _value: Any

    def __init_subclass__(cls) -> None:
        kinds = getattr(cls, "_KINDS", {})
        cls._constants = {kind: cls._make(kind, None) for kind, decoder in kinds.items() if decoder is None}
        for kind, constant in cls._constants.items():
            setattr(cls, _snake_case(kind).upper(), constant)

    def __new__(cls, kind: str | None = None, value: Any = None) -> Self:
        try:
            return cls._checked(cls._DEFAULT if kind is None else kind, value, cls.__name__)
        except DecodeError as error:
            raise ConfigError(str(error)) from None

    @classmethod
    def from_dict(cls, data: Any, path: str = "") -> Self:
        """The reverse of `to_dict`. Raises `DecodeError`, whose field starts with `path` if one is given."""
        if isinstance(data, str):
            if cls._KINDS.get(data) is not None:
                raise DecodeError(join_path(path, data), f'this variant carries a value: write {{"{data}": ...}}')
            return cls._checked(data, None, path)
        if isinstance(data, dict) and len(data) == 1:
            [(kind, value)] = data.items()
            return cls._checked(kind, value, path)
        raise DecodeError(
            path or cls.__name__, f"expected one of {', '.join(cls._KINDS)}, as a string or an object with one key"
        )

    def to_dict(self) -> Any:
        """The kind's name if it carries no value, else `{kind: value}`."""
        if self.kind in self._constants:
            return self.kind
        return {self.kind: list(self._value) if isinstance(self._value, bytes) else self.value}

    @property
    def value(self) -> Any:
        """What the variant carries, or None. A list or dictionary is a copy."""
        return jsonable(self._value) if isinstance(self._value, list | dict) else self._value

    @classmethod
    def _checked(cls, kind: object, value: Any, path: str) -> Self:
        if not isinstance(kind, str) or kind not in cls._KINDS:
            shown = reprlib.repr(kind) if isinstance(kind, str) else f"of type {type(kind).__name__}"
            raise DecodeError(path or cls.__name__, f"unknown variant {shown}; expected one of {', '.join(cls._KINDS)}")
        if decoder := cls._KINDS[kind]:
            return cls._make(kind, decoder(value, join_path(path, kind)))
        if value is not None:
            raise DecodeError(join_path(path, kind), "this variant carries no value")
        constant: Self = cls._constants[kind]
        return constant

    @classmethod
    def _make(cls, kind: str, value: Any) -> Self:
        self = object.__new__(cls)
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "_value", value)
        return self

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Variant) or type(other) is not type(self):
            return NotImplemented
        return self.kind == other.kind and bool(self._value == other._value)

    def __hash__(self) -> int:
        return hash((self.kind, len(self._value) if isinstance(self._value, list | dict) else self._value))

    def __reduce__(self) -> tuple[type[Self], tuple[str, Any]]:
        return type(self), (self.kind, self._value)

    def __str__(self) -> str:
        return self.kind if self.kind in self._constants else f"{self.kind}({self._value})"

    def __repr__(self) -> str:
        prefix, name = type(self).__name__, _snake_case(self.kind)
        if self.kind in self._constants:
            return f"{prefix}.{name.upper()}"
        is_long_binary = isinstance(self._value, bytes) and len(self._value) > 64
        return f"{prefix}.{name}({f'<{len(self._value)} bytes>' if is_long_binary else repr(self._value)})"
