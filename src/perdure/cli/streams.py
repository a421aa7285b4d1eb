"""Standard output and error, written so that a closed pipe or a narrow encoding is never a crash."""

from __future__ import annotations

import atexit
import io
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, TextIO

from perdure.types.errors import AgentError, describe
from perdure.types.terminal import printable

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_OBEYED_BY_TERMINALS = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # and left as they are by a JSON encoder


class Stream:
    """The process's own stream, whatever `sys.stdout` has been pointed at since."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.has_no_reader = False

    @property
    def file(self) -> TextIO:
        file: TextIO = getattr(sys, f"__{self._name}__")
        return file

    @property
    def is_terminal(self) -> bool:
        return self.file.isatty()

    @property
    def is_styled(self) -> bool:
        """Whether it gets colour and moving parts."""
        return self.is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def write(self, text: str) -> None:
        try:
            self.file.write(text)
            self.file.flush()
        except OSError as error:
            self.has_no_reader = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())  # Python flushes once more as it exits
            if self is out and not isinstance(error, BrokenPipeError):
                raise AgentError(f"Cannot write the output: {error.strerror}") from None


out, err = Stream("stdout"), Stream("stderr")


def prepare() -> None:
    """Call first. A standard stream that was closed gets the null device, or else the store would get its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (file := getattr(sys, name)) is None:
            file = open(os.devnull, mode)  # noqa: SIM115
            setattr(sys, name, file)
            setattr(sys, f"__{name}__", file)
        if mode == "w" and isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors="backslashreplace")
    logging.lastResort = _OneLineLog(logging.WARNING)


def reserve_stdout() -> None:
    """From now on only `out` reaches stdout. What a tool's child process or a C library writes there goes to stderr."""
    file = out.file
    file.flush()
    own = open(os.dup(file.fileno()), "w", encoding=file.encoding, errors=file.errors)  # noqa: SIM115
    os.dup2(err.file.fileno(), file.fileno())
    vars(sys)["__stdout__"] = own
    atexit.register(own.close)


def tell(message: str) -> None:
    """A line for the person, which a pipe does not get."""
    err.write(printable(message) + "\n")


def complain(message: str) -> None:
    tell(f"perdure: {' '.join(line.strip() for line in message.splitlines())}")


def write_json(value: object) -> None:
    """In ASCII, so that no character in it can mean anything to a terminal."""
    out.write(json.dumps(value, separators=(",", ":")) + "\n")


def write_encoded_json(text: str) -> None:
    """In UTF-8 whatever the locale, and with JSON's own escapes for controls, so that it reads as the same value."""
    out.file.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[attr-defined]
    out.write(_OBEYED_BY_TERMINALS.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


class Lines(io.TextIOBase):
    """Stands in for stdout while tools run, and hands what any thread prints to the event loop, line by line."""

    encoding = "utf-8"

    def __init__(self, take: Callable[[str], None], loop: AbstractEventLoop) -> None:
        self._take, self._loop = take, loop
        self._text, self._lock = "", threading.Lock()

    def write(self, text: str) -> int:
        if self.closed:  # a logging handler may have kept hold of it
            err.write(printable(text))
            return len(text)
        with self._lock:
            self._text += text
        if "\n" in text:
            self._loop.call_soon_threadsafe(self._hand_on)
        return len(text)

    def flush(self) -> None:
        pass

    def fileno(self) -> int:
        return err.file.fileno()

    @property
    def buffer(self) -> BinaryIO:
        return err.file.buffer

    def close(self) -> None:
        self._text += "\n" * bool(self._text and not self._text.endswith("\n"))
        self._hand_on()
        super().close()

    def _hand_on(self) -> None:
        with self._lock:
            lines, ending, self._text = self._text.rpartition("\n")
        if ending:
            self._take(lines)


class _OneLineLog(logging.Handler):
    """What libraries log when nobody has set up logging, without its traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {describe(record.exc_info[1])}" if record.exc_info and record.exc_info[1] else ""
        print(printable(f"{record.name}: {record.getMessage()}{cause}".partition("\n")[0]), file=sys.stderr)
