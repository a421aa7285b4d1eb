"""A request's body, refused as it arrives if it is too large. Parsing costs by the value, so those are counted too."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec
from starlette.requests import Request

from perdure.server.errors import Refusal
from perdure.server.limits import ServerLimits

_SLICE = 2**16  # an ASGI server may hand over the whole body at once


async def read_body(request: Request, limits: ServerLimits) -> bytes:
    most = limits.max_body_bytes
    too_large = Refusal(413, "max_body_bytes", f"The body is over {most} bytes (max_body_bytes). Send less.")
    if (length := request.headers.get("content-length", "")).isdecimal() and float(length) > most:
        raise too_large
    body, values = bytearray(), ValueCounter()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large
        for start in range(0, len(chunk), _SLICE):
            if values.feed(chunk[start : start + _SLICE]) > limits.max_body_values:
                raise _too_many_values(limits)
    # A page elsewhere can make a browser post with its cookies, but not with this type unless CORS allows it.
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    is_json = request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if request.method == "POST" and (body or is_foreign) and not is_json:
        raise Refusal(415, "unsupported_media_type", "Send the body as JSON, with 'Content-Type: application/json'.")
    return bytes(body)


def require_few_values(texts: Iterable[str], limits: ServerLimits) -> None:
    """For the strings in a body that will be read as JSON in their turn, such as a call's arguments."""
    total = 0
    for text in texts:
        with suppress(ValueError):  # as `parse_arguments` reads JSON that was encoded twice
            text = msgspec.json.decode(text, type=str)
        values, count = ValueCounter(), 0
        for start in range(0, len(text), _SLICE):
            count = values.feed(text[start : start + _SLICE].encode(errors="replace"))
            if total + count > limits.max_body_values:
                raise _too_many_values(limits)
        total += count


def _too_many_values(limits: ServerLimits) -> Refusal:
    problem = f"The body holds over {limits.max_body_values} JSON values (max_body_values)"
    return Refusal(413, "max_body_values", f"{problem}. Send less, or send bulk data as plain text.")


class ValueCounter:
    """Counts the commas and opening brackets outside strings, which is one for each value, without parsing."""

    def __init__(self) -> None:
        self._count = self._quotes = 0
        self._escape = b""  # a backslash at the end of the last piece
        self._is_utf8 = True

    def feed(self, piece: bytes) -> int:
        self._is_utf8 &= b"\0" not in piece  # in UTF-16 a quote's byte may be half of a letter, so all marks count
        if self._is_utf8:
            piece = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" if piece.endswith(b"\\") else b""
            stretches = piece.split(b'"')
            piece = b"".join(stretches[self._quotes % 2 :: 2])
            self._quotes += len(stretches) - 1
        self._count += sum(map(piece.count, b",[{"))
        return max(self._count, self._quotes // 4 - 1)  # a value has at most a name and a text
