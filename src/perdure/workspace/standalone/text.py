"""Reading a file as clean text, however it was saved.

Bytes that are not UTF-8 are decoded to lone surrogates, which lose nothing, and shown as Windows-1252, whose letters
are Latin-1's. So a file can be read as a stream, with no look ahead to settle its encoding.
The standard library decodes. `detect` is for edits, which must write back the very mark and byte order that they found.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

HEAD_BYTES = 8192
_PIECE_CHARACTERS = 1 << 18

_BOMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, which it begins with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1a\x1b"))
STRAY = re.compile("[\udc80-\udcff]")
LEGACY_LETTERS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}


def detect(head: bytes) -> tuple[bytes, str] | None:
    """The byte order mark and encoding of a file that begins so, or None if it is binary."""
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return bom, encoding
    head = head[:HEAD_BYTES]
    if _reads_as_text(head):
        return b"", "utf-8"
    # UTF-16 with no mark shows in Latin text: nearly every second byte is zero.
    for low, high, encoding in ((head[::2], head[1::2], "utf-16-le"), (head[1::2], head[::2], "utf-16-be")):
        if len(head) % 2 == 0 and high.count(0) > 0.8 * len(high) and _reads_as_text(low):
            return b"", encoding
    return None


def _reads_as_text(data: bytes) -> bool:
    controls = len(data) - len(data.translate(None, _CONTROLS))
    return b"\0" not in data and controls <= max(1, len(data) // 10)


def lossless(encoding: str) -> str:
    """The error handler under which decoding and encoding again gives the same bytes."""
    return "surrogateescape" if encoding == "utf-8" else "surrogatepass"


def legible(text: str) -> str:
    """Show stray bytes as letters, one for one."""
    return text if text.isascii() or not STRAY.search(text) else text.translate(LEGACY_LETTERS)


def decode(data: bytes) -> str:
    """The text of a whole file that is only read, with LF line endings."""
    return "".join(_pieces(io.BytesIO(data), json.detect_encoding(data)))


def stream(file: BinaryIO) -> Iterator[str] | None:
    """The text of a file that may be edited next, in pieces, exactly as the edit will see it. None if it is binary."""
    if (detected := detect(file.read(HEAD_BYTES))) is None:
        return None
    bom, encoding = detected
    file.seek(len(bom))
    return _pieces(file, encoding)


def _pieces(file: BinaryIO, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(file, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace") as text:
        yield from map(legible, iter(lambda: text.read(_PIECE_CHARACTERS), ""))
