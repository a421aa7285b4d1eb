"""Splitting a reply's bytes into the data of its server-sent events."""

from perdure.types.errors import ModelError

MAX_EVENT_BYTES = 32 << 20
_BOM = b"\xef\xbb\xbf"


class ErrorData(bytes):
    """The data of an event that is named `error`, which need not be JSON."""


class Framer:
    """Is fed bytes, split anywhere. A body that turns out to be plain JSON comes out of `close` as one event."""

    __slots__ = ("_after_cr", "_data", "_data_size", "_is_error", "_is_stream", "_rest")

    def __init__(self) -> None:
        self._is_stream = False
        self._rest = bytearray()  # an unfinished line, or all of a body that is not known to be a stream
        self._after_cr = False
        self._data: list[bytes] = []
        self._data_size = 0
        self._is_error = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not self._is_stream and not (chunk := self._sniff(chunk)):
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk[-1:] == b"\r"
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        is_between_events = not (self._rest or self._data or self._is_error)
        if is_between_events and chunk[:6] == b"data: " and chunk[-2:] == b"\n\n" and len(chunk) <= MAX_EVENT_BYTES:
            whole = chunk[6:-2].split(b"\n\ndata: ")
            if chunk.count(b"\n") == 2 * len(whole):  # as most chunks are: whole events of one line each
                return whole
        return self._feed_lines(chunk)

    def _feed_lines(self, chunk: bytes) -> list[bytes]:
        lines = chunk.split(b"\n")
        unfinished = lines.pop()
        if self._rest and lines:
            self._hold(lines[0])
            lines[0] = bytes(self._rest)
            self._rest.clear()
        if unfinished:
            self._hold(unfinished)

        events: list[bytes] = []
        data = self._data
        for line in lines:
            if not line:
                if data:
                    event = data.pop() if len(data) == 1 else b"\n".join(data)
                    events.append(ErrorData(event) if self._is_error else event)
                    data.clear()
                self._is_error = False
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data_size = self._data_size + len(line) if data else len(line)
                if self._data_size > MAX_EVENT_BYTES:
                    raise _too_large()
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._is_error = value.strip() == b"error"
        return events

    def close(self) -> list[bytes]:
        """What is left. Some servers omit the last blank line; an event that was really cut off will not parse."""
        if self._is_stream:
            return self.feed(b"\n\n\n") if self._rest or self._data else []
        return [bytes(self._rest)] if self._rest else []

    def _sniff(self, chunk: bytes) -> bytes:
        """Go by the first byte, since content types are often wrong. Returns what there is to frame."""
        if not self._rest and chunk[:5] == b"data:":
            self._is_stream = True
            return chunk
        if not self._rest.startswith((b"{", b"[")):
            chunk = (bytes(self._rest) + chunk).removeprefix(_BOM).lstrip()
            self._rest.clear()
            if not chunk.startswith((b"{", b"[")) and not _BOM.startswith(chunk):
                self._is_stream = True
                return chunk
        self._hold(chunk)
        return b""

    def _hold(self, chunk: bytes) -> None:
        self._rest += chunk
        if len(self._rest) > MAX_EVENT_BYTES:
            raise _too_large()


def _too_large() -> ModelError:
    return ModelError(f"one event of the reply is over the limit of {MAX_EVENT_BYTES >> 20} MiB", "too_large")
