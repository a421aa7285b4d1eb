"""From a task, attached files and piped input to one prompt."""

import asyncio
import base64
import os
import select
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from perdure import AgentInput, ConfigError, MediaPart
from perdure.cli import streams
from perdure.types.media import part_from_bytes
from perdure.types.text import clean

MAX_BYTES = 32 << 20  # of one file, or of piped input
STDIN = "-"
# Many callers leave stdin open and never write to it, which looks exactly like a slow command.
_FIRST_SILENCE, _LATER_SILENCE = 3, 10

Part = dict[str, Any]


def prompt_of(text: str, attachments: Sequence[Part] = ()) -> AgentInput:
    parts = [{"type": "text", "text": clean(text)}] if text.strip() else []
    parts += attachments
    if all(part["type"] == "text" for part in parts):
        return AgentInput.text("\n\n".join(part["text"] for part in parts))
    return AgentInput.multimodal(parts)


def gather(task: str | None, files: Sequence[str]) -> AgentInput:
    """The prompt of `perdure run`. Piped input goes after the task, or is the task."""
    attachments = [attachment(path) for path in files if path != STDIN]
    text = "" if task in (None, STDIN) else task or ""
    is_asked_for = STDIN in (task, *files)
    if (is_asked_for or not sys.stdin.isatty()) and (piped := _read_stdin(until_closed=is_asked_for)).strip():
        attachments.append(_part(piped, "The piped input", "stdin" if text else None))
    return prompt_of(text, attachments)


def require_task(prompt: AgentInput) -> None:
    if prompt == AgentInput.text(""):
        raise ConfigError('There is no task. Give one, as in perdure run "Summarise README.md", or pipe it in.')


def attachment(path: str, folder: str = ".") -> Part:
    try:
        with Path(folder, os.path.expanduser(path)).open("rb") as file:
            return _part(file.read(MAX_BYTES + 1), path, path)
    except OSError as error:
        raise ConfigError(f"Cannot attach {path}: {error.strerror}") from None


def _part(data: bytes, what: str, name: str | None) -> Part:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{what} is over {MAX_BYTES >> 20} MB. Keep it in the workspace, and name it in the task.")
    part = part_from_bytes(data, what)
    if isinstance(part, MediaPart):
        address = f"data:{part.media_type};base64,{base64.b64encode(data).decode()}"
        return {"type": "file", "url": address, "filename": clean(os.path.basename(name or "stdin"))}
    text = part.text.replace("\r\n", "\n").rstrip("\n")
    return {"type": "text", "text": text if name is None else f'<file name="{clean(name)}">\n{text}\n</file>'}


async def read_when_ready() -> bytes:
    """The next piece of stdin, which from a terminal is a line, or nothing at its end. The event loop goes on."""
    loop, is_ready, stdin = asyncio.get_running_loop(), asyncio.Event(), sys.stdin.fileno()
    try:
        with suppress(PermissionError):  # a plain file cannot be waited for, and need not be
            loop.add_reader(stdin, is_ready.set)
            await is_ready.wait()
        return os.read(stdin, 1 << 16)
    except OSError:  # the terminal has gone
        return b""
    finally:
        loop.remove_reader(stdin)


def _read_stdin(*, until_closed: bool) -> bytes:
    data, stdin = bytearray(), sys.stdin.fileno()
    while len(data) <= MAX_BYTES:
        patience = None if until_closed else _LATER_SILENCE if data else _FIRST_SILENCE
        try:
            if not select.select([stdin], [], [], patience)[0]:
                going_on = f"with the {len(data):,} bytes so far" if data else "without it"
                streams.tell(f"Piped input was silent for {patience} s; going on {going_on}. `--file -` would wait.")
                break
            chunk = os.read(stdin, 1 << 20)
        except OSError:  # as under nohup, which leaves stdin open for writing only
            break
        if not chunk:
            break
        data += chunk
    return bytes(data)
