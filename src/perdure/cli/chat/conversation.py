"""`Conversation`: what the lines that a person types do, between runs and during them."""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Awaitable, Coroutine
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from perdure import AgentError, AgentEvent, PendingCall, Wait, events
from perdure.cli import streams
from perdure.cli.chat.actions import Actions
from perdure.cli.chat.commands import COMMANDS, LEAVING, command_in, help_page, usage
from perdure.cli.chat.screen import Screen
from perdure.cli.chat.status import Status
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.display.markdown import MarkdownProse
from perdure.cli.display.paint import one_line, styled
from perdure.cli.inputs import Part, prompt_of
from perdure.cli.opened_session import OpenedSession
from perdure.cli.options import Exit
from perdure.cli.person import choices_for, label_for
from perdure.cli.run_follower import RunFollower
from perdure.types.errors import describe

_HISTORY_RUNS = 3
_POLL_SECONDS = 0.25
_SECOND_PRESS_SECONDS = 2


class Conversation:
    """Lines are dealt with in order, one at a time, except those that steer a run or answer its question."""

    def __init__(self, opened: OpenedSession, attachments: list[Part]) -> None:
        self._opened = opened
        self._screen = Screen(self)
        self._printer = EventPrinter(self._screen.show, in_colour=streams.out.is_styled)
        if streams.out.is_styled:
            self._printer.prose = MarkdownProse(self._printer.block)
        self._status = Status(opened)
        self._follower = RunFollower(opened, self._printer, self._take, self._ask)
        self._actions = Actions(opened, self._follower, self._printer, self._screen, attachments)
        self._lines: deque[str] = deque()
        self._work: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()
        self._steering: list[str] = []  # sent, and not yet read by the model
        self._question: tuple[PendingCall | Wait, asyncio.Future[str | None]] | None = None
        self._has_run = False  # one that can be steered
        self._pressed_at = -float("inf")  # Ctrl-C, with nothing for it to stop or clear
        self._exit = Exit.FINISHED

    async def run(self, first: str | None) -> Exit:
        opened = self._opened
        await self._show_history()
        self._lines += ["/resume"] if opened.session.status in ("paused", "waiting") and not first else []
        self._lines += [first] if first else []
        screen = asyncio.create_task(self._screen.run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._screen.close)  # so raw mode is left
        self._start_work()
        watching = asyncio.create_task(self._watch_background())
        try:
            await screen
        finally:
            watching.cancel()
            await self._shut_down()
            self._screen.print_rest()
        if opened.session.status != "new":
            streams.tell(f"\nGo on with: {opened.hints.command('chat')}")
        return {"paused": Exit.PAUSED, "waiting": Exit.WAITING}.get(opened.session.status, self._exit)

    async def _show_history(self) -> None:
        """Say where we are, and show the end of what has been said."""
        opened, printer = self._opened, self._printer
        place = self.folder.replace(os.path.expanduser("~/"), "~/", 1)
        printer.block(Text.assemble(styled(opened.agent.name, "bold"), styled(f" in {place} · /help", "dim")))
        starts: deque[int] = deque(maxlen=_HISTORY_RUNS + 1)
        async for event in opened.session.events():
            self._status.take(event)
            starts += [event.seq - 1] if event.seq and isinstance(event.data, events.RunStarted) else []
        if len(starts) > _HISTORY_RUNS:
            starts.popleft()
            printer.note(f"For what came before: {opened.hints.command('show')}")
        if starts:
            async for event in opened.session.events(starts[0]):
                printer.take(event)
            printer.reset()
        if opened.session.status == "running":
            printer.note("This session has a run under way, or one that crashed. /resume goes on with it.", "yellow")
        self._status.update()

    async def _shut_down(self) -> None:
        """A question that is left unanswered stays in the store. Anything else is stopped."""
        self._lines.clear()
        if self._question:
            self._answer(None)
        else:
            self.on_escape()
        if tasks := [*self._background, *filter(None, [self._work])]:
            await asyncio.wait(tasks)

    # What the screen shows.

    @property
    def is_animated(self) -> bool:
        return self._work is not None and self._question is None

    @property
    def folder(self) -> str:
        return self._opened.folder

    def above_box(self) -> RenderableType:
        self._printer.prose.settle()
        waiting = [one_line(("  ↳ ", "cyan"), (line, "dim")) for line in (*self._steering, *self._lines)]
        return Group(self._printer.in_progress("type to steer · Esc to stop" if self._has_run else ""), *waiting)

    def below_box(self) -> RenderableType:
        typed = self._screen.box.text
        if self._question:
            return styled(f"  {choices_for(self._question[0])}", "yellow")
        if typed and (names := [name for name in COMMANDS if f"/{name} ".startswith(typed[: len(name) + 2])]):
            return Group(*map(usage, names))
        if time.monotonic() - self._pressed_at < _SECOND_PRESS_SECONDS:
            return Text("  Press Ctrl-C again to leave.", "yellow")
        return self._status.line

    def box_label(self) -> tuple[str, str]:
        return (f"{label_for(self._question[0])} ", "bold ansiyellow") if self._question else ("› ", "bold ansicyan")

    # The keys.

    def on_enter(self) -> None:
        box = self._screen.box
        if not (line := box.text.strip()):
            return
        box.reset(append_to_history=self._question is None)
        command = command_in(line)
        if command and command[0] in LEAVING:
            self._screen.close()
        elif command and command[0] == "help":
            self._printer.block(help_page())
        elif self._question and not command:
            self._answer(line)
        elif self._has_run and not command:
            self._steering.append(line)
            self._in_background(self._opened.session.steer(line))
        else:
            self._lines.append(line)
            self._start_work()

    def on_escape(self) -> None:
        if self._lines:  # they were to follow what is now being stopped, so they go back to be thought over
            self._screen.box.insert_text("\n".join(self._lines))
            self._lines.clear()
        if self._follower.is_busy:
            self._has_run = False
            self._in_background(self._follower.stop())
        elif self._work is not None:
            self._work.cancel()

    def on_ctrl_c(self) -> None:
        if self._work is not None:
            self.on_escape()
        elif self._screen.box.text:
            self._screen.box.reset()
        elif time.monotonic() - self._pressed_at < _SECOND_PRESS_SECONDS:
            self._exit = Exit.INTERRUPTED
            self._screen.close()
        else:
            self._pressed_at = time.monotonic()
            asyncio.get_running_loop().call_later(_SECOND_PRESS_SECONDS, self._screen.refresh)

    def on_ctrl_d(self) -> None:
        self._screen.close()

    # The work.

    def _in_background(self, work: Awaitable[None]) -> None:
        self._background.add(task := asyncio.create_task(self._reporting(work)))
        task.add_done_callback(self._background.discard)

    async def _reporting(self, work: Awaitable[None]) -> None:
        try:
            await work
        except AgentError as error:
            self._printer.note(describe(error), "red")

    def _start_work(self, finished: asyncio.Task[None] | None = None) -> None:
        if finished is not None:
            self._work, self._has_run = None, False
            self._printer.reset()
            while self._steering:
                self._printer.note(f"The model reads this when it next runs: {self._steering.pop(0)}")
            if not finished.cancelled() and (error := finished.exception()):
                self._printer.note(describe(error), "red")
        if self._work is None and self._lines:
            self._begin(self._handle(self._lines.popleft()))
        self._screen.refresh()

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._work = asyncio.create_task(work)
        self._work.add_done_callback(self._start_work)

    async def _watch_background(self) -> None:
        """Between messages, show the runs that background calls wake, and the calls that come to need the person."""
        announced: set[str] = set()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            session = self._opened.session
            try:
                woken = None if self._work else await self._follower.next_woken()
            except AgentError:  # the next message reports it, if it lasts
                continue
            if self._work is not None or session is not self._opened.session:
                continue
            if woken is not None:
                self._begin(self._follower.follow(woken))
                self._screen.refresh()
            paused = {task.id: task.name for task in session.background if task.status == "paused"}
            for name in (name for id, name in paused.items() if id not in announced):
                self._printer.note(f"{name} waits for you in the background. /resume asks about it.", "yellow")
            announced = set(paused)

    async def _handle(self, line: str) -> None:
        if command := command_in(line):
            await self._actions.run(*command)
        else:
            await self._follower.send(prompt_of(line, self._actions.take_attachments()))
        if self._opened.session.status == "waiting":
            self._printer.note("/resume goes on once that has come. A message now waits behind this run.")
        await self._status.catch_up()

    def _take(self, event: AgentEvent) -> None:
        self._printer.take(event)
        match event.data:
            case events.RunStarted() | events.RunResumed() | events.ModelStarted():
                self._has_run = not (self._follower.is_stopping or self._opened.is_workflow)
            case events.RunEnded():
                self._has_run = False
            case events.Steered():
                del self._steering[:1]
        if event.seq is not None:
            self._status.take(event)
            self._status.update()

    def _answer(self, line: str | None) -> None:
        if self._question and not self._question[1].done():
            self._question[1].set_result(line)
        self._question = None

    async def _ask(self, asked: PendingCall | Wait) -> str | None:
        answer: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._question = (asked, answer)
        self._screen.refresh()
        try:
            return await answer
        finally:
            self._question = None
