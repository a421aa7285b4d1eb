"""`perdure chat`."""

import os
import sys

from perdure.cli.inputs import Part
from perdure.cli.opened_session import Request, open_session
from perdure.cli.options import Exit
from perdure.cli.streams import out, reserve_stdout


async def open_chat(request: Request, first: str | None, attachments: list[Part]) -> Exit:
    if not (has_screen := sys.stdin.isatty() and out.is_terminal and os.environ.get("TERM") != "dumb"):
        reserve_stdout()
    async with open_session(request) as opened:
        await opened.load_model()
        if has_screen:
            from perdure.cli.chat.conversation import Conversation

            return await Conversation(opened, attachments).run(first)
        from perdure.cli.chat.piped import chat_by_lines

        return await chat_by_lines(opened, first, attachments)
