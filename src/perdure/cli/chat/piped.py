"""A chat with no screen to draw on: each line of stdin is a message, answered as `perdure run` would."""

import sys
from collections.abc import AsyncIterator

from perdure import ConfigError
from perdure.cli.chat.commands import LEAVING, command_in
from perdure.cli.inputs import Part, prompt_of, read_when_ready
from perdure.cli.oneshot import OneShot
from perdure.cli.opened_session import OpenedSession
from perdure.cli.options import Exit
from perdure.cli.streams import err


async def chat_by_lines(opened: OpenedSession, first: str | None, attachments: list[Part]) -> Exit:
    """It ends at the first run that does not finish, since the lines after it count on that one."""
    async for line in _messages(first):
        if command := command_in(line):
            if command[0] in LEAVING:
                break
            raise ConfigError(f"/{command[0]} works only at a terminal.")
        if (status := await OneShot(opened, as_json=False).send(prompt_of(line, attachments))) != Exit.FINISHED:
            return status
        attachments = []
    return Exit.FINISHED


async def _messages(first: str | None) -> AsyncIterator[str]:
    if first:
        yield first
    rest, is_open = b"", True
    while is_open:
        err.write("> " if sys.stdin.isatty() else "")
        is_open = bool(chunk := await read_when_ready())
        *lines, rest = (rest + (chunk or b"\n")).split(b"\n")
        for line in lines:
            if text := line.decode("utf-8-sig", "replace").strip():
                yield text
