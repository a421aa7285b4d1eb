"""What the commands of a chat do."""

import asyncio
from dataclasses import dataclass

from perdure import ConfigError, events
from perdure.cli.attendant import Attendant
from perdure.cli.chat.screen import Screen
from perdure.cli.display.narrator import Narrator
from perdure.cli.inputs import Part, attachment
from perdure.cli.launch import Launch
from perdure.cli.seat import Seat


@dataclass
class Actions:
    _seat: Seat
    _attendant: Attendant
    _narrator: Narrator
    _screen: Screen
    _attachments: list[Part]

    async def carry_out(self, name: str, argument: str) -> None:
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
        seat = self._seat
        if name:
            before = seat.launch
            await seat.take(seat.session.id, Launch(model=name).over(before))
            try:
                async with self._screen.lent():
                    await seat.load_model()
            except BaseException:
                await seat.take(seat.session.id, before)
                raise
            if seat.session.status != "new":
                await seat.remember()
        self._narrator.note(f"The model is {'now ' if name else ''}{seat.model_name}.")

    async def _compact(self, _: str) -> None:
        session = self._seat.session
        self._narrator.wait_for("Compacting")
        await session.refresh()
        before = session.info.entries
        await session.compact()
        done = [event async for event in session.events(before) if isinstance(event.data, events.Compacted)]
        for event in done:
            self._narrator.take(event)
        if not done:
            self._narrator.note("There is nothing to compact yet.")

    async def _fork(self, turn: str) -> None:
        if turn and not turn.isdecimal():
            raise ConfigError("/fork takes the number of the model's replies to keep, or nothing for all of them.")
        seat, way_back = self._seat, self._seat.hints.command("chat")
        forked = await seat.session.fork(int(turn) if turn else None)
        await seat.take(forked.id, seat.launch)
        await seat.remember()
        self._narrator.note(f"Now in the fork {forked.id}. The original is kept: {way_back}")

    async def _new(self, _: str) -> None:
        is_used, way_back = self._seat.session.status != "new", self._seat.hints.command("chat")
        if is_used:
            await self._seat.take(None, self._seat.launch)
        self._narrator.note(f"This is a new session.{f' The last one is kept: {way_back}' if is_used else ''}")

    async def _file(self, path: str) -> None:
        if not path:
            raise ConfigError("/file takes a path, such as /file notes.txt")
        self._attachments.append(await asyncio.to_thread(attachment, path, self._seat.folder))
        self._narrator.note(f"{path} goes with the next message.")

    async def _resume(self, _: str) -> None:
        await self._seat.session.refresh()
        if self._seat.session.status in ("new", "finished"):
            self._narrator.note("There is nothing to resume.")
            return
        async for _output in self._attendant.resume():
            pass
