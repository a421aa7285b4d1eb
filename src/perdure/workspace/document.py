"""Changing a text file while keeping the way it was saved."""

import codecs
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from perdure.workspace.diff import common_ends
from perdure.workspace.standalone.text import LEGACY_LETTERS, STRAY, detect, legible, lossless

_LEGACY_BYTES = {ord(letter): stray for stray, letter in LEGACY_LETTERS.items()}


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class Document:
    """A file's text as saved (`raw`) and as it is read (`text`): with LF endings and every byte a character."""

    raw: str
    bom: bytes
    encoding: str

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """None if the data is not text."""
        if (detected := detect(data)) is None:
            return None
        bom, encoding = detected
        try:
            return cls(codecs.decode(data[len(bom) :], encoding, lossless(encoding)), bom, encoding)
        except UnicodeDecodeError:
            return None

    @cached_property
    def text(self) -> str:
        return legible(with_lf(self.raw))

    def replace(self, starts: list[int], old: str, new: str) -> bytes:
        """The file with `new` for `old` at these places in `text`. No byte changes outside the part that differs.

        Raises `UnicodeEncodeError` if the file's encoding has no way to write `new`.
        """
        before, after = common_ends(old, new)
        inserted = self._as_saved(new[before : len(new) - after])
        parts: list[str] = []
        text_at = raw_at = 0
        for start in starts:
            cut = self._advance(raw_at, start + before - text_at)
            parts += [self.raw[raw_at:cut], inserted]
            text_at, raw_at = start + len(old) - after, self._advance(cut, len(old) - before - after)
        return self._encode("".join([*parts, self.raw[raw_at:]]))

    def rewrite(self, content: str) -> bytes:
        """Other content, saved in the same way. Content that has its own carriage returns keeps them."""
        return self._encode(self._as_saved(content.removeprefix("\ufeff"), endings="\r" not in content))

    def _advance(self, position: int, characters: int) -> int:
        """Move through `raw` by a number of the characters of `text`."""
        while characters:
            end = position + characters
            characters = self.raw.count("\r\n", position, end + 1)  # each takes one place more
            position = end
            if self.raw[end - 1 : end + 1] == "\r\n":
                position, characters = end + 1, characters - 1
        return position

    def _as_saved(self, text: str, *, endings: bool = True) -> str:
        if self._is_legacy():
            text = text.translate(_LEGACY_BYTES)
            text.encode("ascii", "surrogateescape")  # refuses what Windows-1252 lacks
        crlf = self.raw.count("\r\n")
        counts = {"\n": self.raw.count("\n") - crlf, "\r\n": crlf, "\r": self.raw.count("\r") - crlf}
        return text.replace("\n", max(counts, key=counts.__getitem__)) if endings else text

    def _is_legacy(self) -> bool:
        """Whether most of what is not ASCII is not UTF-8 either."""
        if self.bom or self.encoding != "utf-8" or not STRAY.search(self.raw):
            return False
        valid = len(self.raw.encode("utf-8", "ignore").decode())
        return len(self.raw) - valid > valid - len(self.raw.encode("ascii", "ignore"))

    def _encode(self, raw: str) -> bytes:
        return self.bom + raw.encode(self.encoding, lossless(self.encoding))
