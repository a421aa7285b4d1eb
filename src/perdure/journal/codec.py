"""Entries as JSON, with their media set apart so that a store keeps each file once."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from perdure.journal.entries import Entry, InboxItem, Interrupt
from perdure.types.errors import StoreError
from perdure.types.messages import MediaPart
from perdure.types.text import clean_json

_SCHEME = "perdure-media:"
_MEDIA = b'"type":"media"'


def encode(item: Entry | InboxItem, media: dict[str, bytes]) -> bytes:
    """The item's JSON. The files that it refers to are added to `media`, by hash."""

    def set_apart(part: MediaPart) -> MediaPart:
        if not part.data:
            return part
        digest = hashlib.sha256(part.data).hexdigest()
        media[digest] = part.data
        return replace(part, data=b"", url=_SCHEME + digest)

    body = to_json(item)
    return to_json(_map_media(item, set_apart)) if _MEDIA in body else body


def to_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate that nothing cleaned on its way in
        return msgspec.json.encode(clean_json(msgspec.to_builtins(value)))


@cache
def _decoder() -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(Entry | Interrupt)


def decode(body: str, load_media: Callable[[str], bytes | None] | None = None) -> Any:
    """An entry or an inbox item. `load_media` gives a file's bytes by its hash."""
    try:
        item = _decoder().decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise StoreError(
            f"A stored entry cannot be read ({error}). The store is damaged, or a newer perdure wrote it: "
            "restore a backup, or upgrade."
        ) from None

    def put_back(part: MediaPart) -> MediaPart:
        if load_media and part.url and part.url.startswith(_SCHEME) and (data := load_media(part.url[len(_SCHEME) :])):
            return replace(part, data=data, url=None)
        return part

    return _map_media(item, put_back) if load_media and _SCHEME in body else item


def _map_media(value: Any, change: Callable[[MediaPart], MediaPart]) -> Any:
    if isinstance(value, MediaPart):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_map_media(item, change) for item in value)
    if isinstance(value, msgspec.Struct):
        return replace(value, **{name: _map_media(getattr(value, name), change) for name in value.__struct_fields__})
    return value
