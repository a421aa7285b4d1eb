"""Recognising images, PDFs, audio and text, in bytes and in content parts."""

import binascii
import codecs
import re
import reprlib
from typing import Any
from urllib.parse import unquote_to_bytes

from perdure.types.errors import ConfigError
from perdure.types.messages import MediaPart, TextPart
from perdure.types.text import clean

# Each is long enough that ordinary text ("BMW...", "ID3 tags...") does not match. They are compiled on first use.
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heic": rb"\0...ftyphe[iv][cx]",
    "image/heif": rb"\0...ftypm[is]f1",
    "image/avif": rb"\0...ftypavi[fs]",
    "application/pdf": rb"%PDF-",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "audio/aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "audio/ogg": rb"OggS\0",
    "audio/flac": rb"fLaC[\0\x80]",
    "audio/aiff": rb"FORM....AIF[FC]",
    "audio/mp4": rb"\0...ftypM4[AB] ",
}
_EXTENSIONS = {media_type.partition("/")[2]: media_type for media_type in _SIGNATURES} | {
    "jpg": "image/jpeg",
    "mp3": "audio/mpeg",
    "m4a": "audio/mp4",
}
_BYTE_ORDER_MARKS = {  # UTF-32 first, since its mark starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES = {  # a part's type, and what it holds unless its data says otherwise
    "image_url": "image/*",
    "input_image": "image/*",
    "audio_url": "audio/*",
    "input_audio": "audio/*",
    "file": "application/pdf",
    "input_file": "application/pdf",
}
_SOURCE_KEYS = ("url", "image_url", "audio_url", "file_url", "data", "file_data")


def sniff(data: bytes) -> str | None:
    """The media type of an image, a PDF or audio, by its signature."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)


def decode_text(data: bytes) -> str | None:
    """The text in `data`, or None if it is not text. Reads UTF-8, UTF-16 and UTF-32 with a mark, and Windows-1252."""
    encoding = next((name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Nearly any bytes are valid Windows-1252, but text in it is mostly ASCII.
        text = data.decode("cp1252", "replace")
        if "\ufffd" in text or len(text.encode("ascii", "ignore")) < 0.7 * len(text):
            return None
    return None if re.search("[\0-\6\x0e-\x19]", text) else text


def decode_base64(text: str) -> bytes | None:
    """Read either alphabet, with or without padding and line breaks. None if `text` is not base64."""
    digits = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        return None


def part_from_bytes(data: bytes, what: str, declared: str = "", filename: str | None = None) -> TextPart | MediaPart:
    """Media or text. The signature outranks the `declared` type, since providers refuse a mismatch."""
    declared = declared.lower()
    if media_type := sniff(data) or (declared if data and declared in _SIGNATURES else None):
        return MediaPart(media_type, data, filename=filename)
    if (text := decode_text(data)) is not None:
        return TextPart(text)
    if declared.startswith(("image/", "audio/", "video/")):
        return MediaPart(declared, data, filename=filename)
    raise ConfigError(
        f"{what} ({declared or 'starting ' + data[:8].hex(' ')}) is not an image, a PDF, audio or text, "
        "so no model can take it; convert it to one of those"
    )


def parse_part(part: Any, where: str = "the content part") -> TextPart | MediaPart:
    """Read a content part: the flat shape (`content`, `url`), or one of OpenAI's Chat Completions or Responses."""
    if (text := _text_of(part)) is not None:
        return TextPart(text)
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ConfigError(f'{where} must be an object with a "type", such as {{"type": "text", "content": "hi"}}')
    if kind in _TEXT_TYPES:
        raise ConfigError(f'{where} ({kind}) needs a string in "content" or "text"')
    if kind not in _MEDIA_TYPES:
        known = ", ".join((*_TEXT_TYPES, *_MEDIA_TYPES))
        raise ConfigError(f"{where} has the unknown type {reprlib.repr(kind)}; use one of {known}")
    # Chat Completions puts the fields in an object named after the type.
    fields = part[kind] if isinstance(part.get(kind), dict) else part
    strings = {key: value for key, value in fields.items() if isinstance(value, str) and value}
    return _parse_media(strings, _MEDIA_TYPES[kind], f"{where} ({kind})")


def part_label(part: Any) -> str:
    """A text part's text, or a short marker for any other."""
    if (text := _text_of(part)) is not None:
        return text
    kind = part.get("type") if isinstance(part, dict) else None
    return f"[{kind.removeprefix('input_').removesuffix('_url')[:40] if isinstance(kind, str) else 'part'}]"


def _text_of(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in _TEXT_TYPES:
        return next((part[key] for key in ("text", "content") if isinstance(part.get(key), str)), None)
    return part if isinstance(part, str) else None


def _parse_media(fields: dict[str, str], expected: str, where: str) -> TextPart | MediaPart:
    key = next((key for key in _SOURCE_KEYS if key in fields), None)
    if key is None:
        why = "names a file_id, which only one provider can read" if "file_id" in fields else "has no content"
        raise ConfigError(f'{where} {why}; give a "url", or base64 "data"')
    source, filename = fields[key].strip(), fields.get("filename")
    scheme = source[:8].lower()
    if scheme.startswith(("http://", "https://")):
        by_name = _EXTENSIONS.get(re.split("[?#]", source)[0].rpartition(".")[2].lower(), "")
        fits = by_name and (not expected.endswith("*") or by_name.startswith(expected[:-1]))
        return MediaPart(by_name if fits else expected, url=source, filename=filename)
    if scheme.startswith("data:"):
        header, _, body = source[5:].partition(",")
        declared, *options = header.lower().split(";")
        data: bytes | None = unquote_to_bytes(clean(body))
        if data and "base64" in options:
            data = decode_base64(data.decode("latin-1"))
    elif key.endswith("data"):
        data, declared = decode_base64(source), _EXTENSIONS.get(fields.get("format", ""), "")
    else:
        raise ConfigError(
            f"{where} needs an http, https or data URL; for a local file use AgentInput.binary(its bytes)"
        )
    if not data:
        raise ConfigError(f"{where} holds {'data that is not valid base64' if data is None else 'no data'}")
    return part_from_bytes(data, where, declared, filename)
