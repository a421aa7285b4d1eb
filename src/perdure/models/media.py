"""Which media a protocol takes, and what stands in for the rest."""

from base64 import b64encode
from collections.abc import Collection
from fnmatch import fnmatchcase

from perdure.types.messages import MediaPart, TextPart

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = "application/pdf"

_TEXT = ("text/*", "application/json", "application/xml", "application/*yaml", "*+json", "*+xml")
_ALIASES = {"image/jpg": "image/jpeg", "audio/x-wav": "audio/wav", "audio/wave": "audio/wav", "audio/mp3": "audio/mpeg"}


def type_of(media: MediaPart) -> str:
    bare = media.media_type.partition(";")[0].strip().lower()
    return _ALIASES.get(bare, bare)


def is_among(media: MediaPart, patterns: Collection[str]) -> bool:
    kind = type_of(media)
    if media.url and kind.endswith("/*"):  # only the provider will learn which it is
        return any(pattern.startswith((kind[:-1], "*")) for pattern in patterns)
    return any(fnmatchcase(kind, pattern) for pattern in patterns)


def is_text(media: MediaPart) -> bool:
    return not media.url and is_among(media, _TEXT)


def label(media: MediaPart) -> str:
    name = media.filename or media.url
    return f"{media.media_type} ({name})" if name else media.media_type


def as_text(media: MediaPart) -> TextPart:
    """A text file's content, which any model takes; for anything else, a note that it was left out."""
    if not is_text(media):
        return TextPart(f"[Left out, because this model cannot take it: {label(media)}]")
    encoding = "utf-16" if media.data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return TextPart(f"[{label(media)}]\n{media.data.decode(encoding, 'replace')}")


def base64_of(media: MediaPart) -> str:
    return b64encode(media.data).decode()


def url_of(media: MediaPart) -> str:
    return media.url or f"data:{type_of(media)};base64,{base64_of(media)}"
