"""What the commands of a chat do."""

import asyncio
from dataclasses import dataclass

from perdure import ConfigError, events
from perdure.cli import whose_run
from perdure.cli.chat.screen import Screen
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.inputs import Part, attachment
from perdure.cli.launch import Launch
from perdure.cli.opened_session import OpenedSession
from perdure.cli.run_follower import RunFollower


@dataclass
class Actions:
    _opened: OpenedSession
    _follower: RunFollower
    _printer: EventPrinter
    _screen: Screen
    _attachments: list[Part]

    async def run(self, name: str, argument: str) -> None:
        actions = {
            "model": self._model,
            "compact": self._compact,
            "fork": self._fork,
            "new": self._new,
            "file": self._file,
            "resume": self._resume,
        }
        if name not in actions:
            raise ConfigError(f"There is no command /{name}. /help lists them.")
        await actions[name](argument)

    def take_attachments(self) -> list[Part]:
        taken, self._attachments = self._attachments, []
        return taken

    async def _model(self, name: str) -> None:
        opened = self._opened
        if name:
            before = opened.launch
            await opened.switch_to(opened.session.id, Launch(model=name).over(before))
            try:
                async with self._screen.suspended():
                    await opened.load_model()
            except BaseException:
                await opened.switch_to(opened.session.id, before)
                raise
            if opened.session.status != "new":
                await opened.remember()
        self._printer.note(f"The model is {'now ' if name else ''}{opened.model_name}.")

    async def _compact(self, _: str) -> None:
        session = self._opened.session
        self._printer.wait_for("Compacting")
        await session.refresh()
        before = session.info.entries
        await session.compact()
        done = [event async for event in session.events(before) if isinstance(event.data, events.Compacted)]
        for event in done:
            self._printer.take(event)
        if not done:
            self._printer.note("There is nothing to compact yet.")

    async def _fork(self, turn: str) -> None:
        if turn and not turn.isdecimal():
            raise ConfigError("/fork takes the number of the model's replies to keep, or nothing for all of them.")
        opened, chat_command = self._opened, self._opened.hints.command("chat")
        forked = await opened.session.fork(int(turn) if turn else None)
        await opened.switch_to(forked.id, opened.launch)
        await opened.remember()
        self._printer.note(f"Now in the fork {forked.id}. The original is kept: {chat_command}")

    async def _new(self, _: str) -> None:
        is_used, chat_command = self._opened.session.status != "new", self._opened.hints.command("chat")
        if is_used:
            await self._opened.switch_to(None, self._opened.launch)
        self._printer.note(f"This is a new session.{f' The last one is kept: {chat_command}' if is_used else ''}")

    async def _file(self, path: str) -> None:
        if not path:
            raise ConfigError("/file takes a path, such as /file notes.txt")
        self._attachments.append(await asyncio.to_thread(attachment, path, self._opened.folder))
        self._printer.note(f"{path} goes with the next message.")

    async def _resume(self, _: str) -> None:
        await (session := self._opened.session).refresh()
        is_answered = whose_run.answered_run(session) is not None
        if is_answered and (session.background or whose_run.is_due(session)):
            await self._follower.resume_background()
            return
        if is_answered or session.status == "new":
            self._printer.note("There is nothing to resume.")
            return
        async for _output in self._follower.resume():
            pass
