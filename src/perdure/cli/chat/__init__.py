"""`perdure chat`."""

import os
import sys

from perdure.cli.inputs import Part
from perdure.cli.options import Exit
from perdure.cli.seat import Request, open_seat
from perdure.cli.streams import out, reserve_stdout


async def open_chat(request: Request, first: str | None, attachments: list[Part]) -> Exit:
    if not (has_screen := sys.stdin.isatty() and out.is_terminal and os.environ.get("TERM") != "dumb"):
        reserve_stdout()
    async with open_seat(request) as seat:
        await seat.load_model()
        if has_screen:
            from perdure.cli.chat.conversation import Conversation

            return await Conversation(seat, attachments).hold(first)
        from perdure.cli.chat.piped import chat_by_lines

        return await chat_by_lines(seat, first, attachments)
