"""A request's body, refused as it arrives if it is too large. Parsing costs by the value, so those are counted too."""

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
                problem = f"The body holds over {limits.max_body_values} JSON values (max_body_values)"
                raise Refusal(413, "max_body_values", f"{problem}. Send less, or send bulk data as one string.")
    # A page elsewhere can make a browser post with its cookies, but not with this type unless CORS allows it.
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    is_json = request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if request.method == "POST" and (body or is_foreign) and not is_json:
        raise Refusal(415, "unsupported_media_type", "Send the body as JSON, with 'Content-Type: application/json'.")
    return bytes(body)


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
