"""Lists and sets that notice a change, or refuse one."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import msgspec

from perdure.types.errors import SessionError
from perdure.types.messages import Message

T = TypeVar("T")
C = TypeVar("C", bound=type)

_LIST_CHANGES = "__setitem__ __delitem__ __iadd__ __imul__ extend insert pop remove clear sort reverse"
_SET_CHANGES = (
    "__ior__ __iand__ __isub__ __ixor__ add discard pop remove clear update difference_update intersection_update "
    "symmetric_difference_update"
)


def serialized_size(message: Message) -> int:
    return len(msgspec.json.encode(message))


def refuse_change(*_: object, **__: object) -> NoReturn:
    raise SessionError("A session's state is read-only here: change it inside `async with session.edit():`")


def _overriding(names: str, make: Callable[[str], Callable[..., Any]]) -> Callable[[C], C]:
    def decorate(cls: C) -> C:
        for name in names.split():
            setattr(cls, name, make(name))
        return cls

    return decorate


def _forgetting_size(name: str) -> Callable[..., Any]:
    def change(self: "MessageList", *args: Any, **kwargs: Any) -> Any:
        self._size = None
        return getattr(list, name)(self, *args, **kwargs)

    return change


@_overriding(_LIST_CHANGES, _forgetting_size)
class MessageList(list[Message]):
    """Keeps its serialized size as a running total while it only grows."""

    _size: int | None = None

    def append(self, message: Message) -> None:
        if self._size is not None:
            self._size += serialized_size(message)
        super().append(message)

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = sum(map(serialized_size, self))
        return self._size

    def __reduce__(self) -> tuple[Any, ...]:
        return MessageList, (list(self),)


@_overriding(f"append {_LIST_CHANGES}", lambda _: refuse_change)
class ReadOnlyList(list[T]):
    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


@_overriding(_SET_CHANGES, lambda _: refuse_change)
class ReadOnlySet(set[T]):
    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)
