"""A guess at how many tokens some content takes, before any provider has counted it.

Only the proportions matter: the window scales these figures by what the session has shown of its tokenizer.
"""

import string

from perdure.types.messages import MediaPart, Message, OpaquePart, ToolCallPart, ToolResultPart

_PER_MESSAGE = 5
_PER_CALL = 12  # its id and framing
# Providers count media by pixels, pages or seconds, never by bytes.
_PER_IMAGE = 1_000
_PER_DOCUMENT = 3_000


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


def weigh(message: Message) -> tuple[float, int, int]:
    """The weights of a message's text and of its framing, and the tokens allowed for its media."""
    text, framing, media = 0.0, _PER_MESSAGE, 0
    for part in message.parts:
        if isinstance(part, ToolResultPart):
            text += weigh_text(part.content)
            media += sum(map(_weigh_media, part.media))
        elif isinstance(part, ToolCallPart):
            text += weigh_text(part.name + part.arguments)
            framing += _PER_CALL
        elif isinstance(part, MediaPart):
            media += _weigh_media(part)
        elif isinstance(part, OpaquePart):
            text += weigh_text(ascii(part.native))
        else:
            text += weigh_text(part.text)
    return text, framing, media
