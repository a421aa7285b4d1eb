"""Making outside text safe to show on a terminal."""

import re

# Controls other than tab and newline; line and paragraph separators; bidi overrides and isolates; surrogates.
_UNSAFE = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    r"""Spell out whatever a terminal would obey: ESC becomes the four characters `\x1b`. CRLF becomes a newline.

    Nothing is dropped, so that a person who approves a command sees all of it.
    """
    return re.sub(_UNSAFE, lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
