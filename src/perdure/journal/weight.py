"""A guess at how many tokens some content takes, before any provider has counted it.

Only the proportions matter: the window scales these figures by what the session has shown of its tokenizer.
"""

import string

from msgspec import Struct

from perdure.types.messages import MediaPart, Message, OpaquePart, ToolCallPart, ToolResultPart

_PER_MESSAGE = 5
_PER_CALL = 12  # its id and framing
# Providers count media by pixels, pages or seconds, never by bytes.
_PER_IMAGE = 1_000
_PER_DOCUMENT = 3_000


class Weight(Struct, gc=False):
    text: float = 0
    framing: int = 0
    padding: int = 0  # spaces in runs, which some tokenizers merge and some count one by one
    media: int = 0  # tokens

    def add(self, other: "Weight") -> None:
        self.text += other.text
        self.framing += other.framing
        self.padding += other.padding
        self.media += other.media


def _classes() -> bytes:
    table = bytearray(b"." * 128 + b"^" * 128)
    for members, mark in (
        (string.ascii_lowercase, "a"),
        (string.ascii_uppercase, "A"),
        (string.digits, "0"),
        (string.whitespace, " "),
    ):
        for member in members:
            table[ord(member)] = ord(mark)
    return bytes(table)


_CLASSES = _classes()
_SAMPLE = 4_096


def weigh_text(text: str) -> float:
    """Prose is cheap; digits, capitals, punctuation and other scripts are dear."""
    data = text.encode()
    if len(data) < 32:
        return len(data) * 0.3
    sample = data[:: len(data) // _SAMPLE + 1].translate(_CLASSES)
    dear = 0.6 * sample.count(b"0") + 0.75 * sample.count(b"A") + 0.45 * sample.count(b".") + 0.25 * sample.count(b"^")
    return len(data) * (0.19 + dear / len(sample))


def _weigh_media(part: MediaPart) -> int:
    return _PER_IMAGE if part.media_type.startswith("image/") else _PER_DOCUMENT


def weigh(message: Message) -> Weight:
    weight = Weight(framing=_PER_MESSAGE)
    for part in message.parts:
        if isinstance(part, MediaPart):
            weight.media += _weigh_media(part)
            continue
        if isinstance(part, ToolResultPart):
            text = part.content
            weight.media += sum(map(_weigh_media, part.media))
        elif isinstance(part, ToolCallPart):
            text = part.name + part.arguments
            weight.framing += _PER_CALL
        else:
            text = ascii(part.native) if isinstance(part, OpaquePart) else part.text
        weight.text += weigh_text(text)
        weight.padding += 2 * text.count("  ")
    return weight
