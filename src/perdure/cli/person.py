"""`Person`: putting a session's pending calls and questions to whoever is at the terminal."""

import asyncio
from collections.abc import Awaitable, Callable

from perdure import (
    Agent,
    ConfigError,
    NotFoundError,
    PendingCall,
    SessionError,
    Wait,
)
from perdure.cli import whose_run
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.display.waits import how_to_answer
from perdure.cli.loading import user_name
from perdure.cli.opened_session import OpenedSession
from perdure.cli.typed_values import value_for
from perdure.workspace.preview import preview_of

_POLL_SECONDS = 0.25

Ask = Callable[[PendingCall | Wait], Awaitable[str | None]]  # gives what was typed, or None if nobody is there


def choices_for(asked: PendingCall | Wait) -> str:
    if isinstance(asked, Wait):
        return how_to_answer(asked)
    return f"y: yes · n: no{'' if asked.is_repeat else f' · a: always allow {asked.name}'} · or say what to do instead"


def label_for(asked: PendingCall | Wait) -> str:
    return "Answer:" if isinstance(asked, Wait) else "Allow?"


class Person:
    def __init__(self, opened: OpenedSession, printer: EventPrinter, ask: Ask | None) -> None:
        """With no `ask` nobody is there, and what is waited for is only shown."""
        self._opened, self._printer, self._ask = opened, printer, ask
        self._shown: set[str] = set()  # the ids of waits and calls

    def forget_shown(self) -> None:
        self._shown.clear()

    def _questions(self) -> list[Wait]:
        return [wait for wait in self._opened.session.waits if wait.kind == "question"]

    def show_once(self, wait: Wait) -> None:
        if wait.id not in self._shown:
            self._shown.add(wait.id)
            self._printer.show_wait(wait)

    async def show_the_rest(self) -> None:
        """Whatever is waited for, and has not been shown."""
        session = self._opened.session
        for call in session.pending:
            if call.id not in self._shown:
                await self._present(call)
        for wait in session.waits:
            self.show_once(wait)

    async def ask_during_calls(self) -> None:
        """An MCP server may keep its call open while it asks, so that the run never pauses for the question."""
        for question in self._questions() if self._opened.session.status == "running" else ():
            if self._ask is not None:
                self._printer.reset()
                await self._put(question, self._ask)
            elif question.id not in self._shown:
                self.show_once(question)
                self._printer.note(f"Answer it with: {self._opened.hints.to_answer(question)}")

    async def answer_one(self) -> bool:
        """Say whether the run may now go on. An answer may make the other questions moot, so they are left."""
        if questions := self._questions():
            return self._ask is not None and await self._put(questions[0], self._ask)
        return all(wait.kind != "tool" for wait in self._opened.session.waits)

    async def _put(self, question: Wait, ask: Ask) -> bool:
        """Ask until an answer fits. False if nobody is there."""
        session = self._opened.session
        self._shown.add(question.id)
        self._printer.show_wait(question)
        while True:
            is_settled, typed = await self._unless_settled(question, ask)
            if is_settled or typed is None:
                return is_settled
            try:
                await session.answer(question.id, value_for(question, typed.strip()), by=user_name())
            except ConfigError as error:
                self._printer.note(str(error), "yellow")
                continue
            except (SessionError, NotFoundError) as error:  # someone else was first, or it has timed out
                self._printer.note(str(error), "yellow")
                await session.refresh()
            return True

    async def decide_all(self) -> bool:
        """Put each pending call to the person, and say whether none is left."""
        session = self._opened.session
        while pending := session.pending:
            if self._ask is None:
                for call in pending:
                    await self._present(call)
                return False
            if not await self._decide(pending[0], self._ask):
                return False
        return True

    async def _decide(self, call: PendingCall, ask: Ask) -> bool:
        session, allowed = self._opened.session, self._opened.allowed
        answer: str | None = "y"
        if call.is_repeat or call.name not in allowed:
            await self._present(call)
            is_settled, answer = await self._unless_settled(call, ask)
            if is_settled:
                return True
        if answer is None:
            return False
        word = answer.strip().lower()
        if word in ("a", "always") and not call.is_repeat:
            allowed.add(call.name)
        try:
            if word in ("y", "yes", "a", "always"):
                await session.approve(call.id, by=user_name())
            else:
                await session.deny(call.id, "" if word in ("n", "no") else answer.strip(), by=user_name())
        except SessionError as error:  # someone else was first
            self._printer.note(str(error), "yellow")
            await session.refresh()
        return True

    async def _unless_settled(self, asked: PendingCall | Wait, ask: Ask) -> tuple[bool, str | None]:
        """Whether it was settled while the person thought, and otherwise what they typed."""
        asking, watching = asyncio.ensure_future(ask(asked)), asyncio.create_task(self._until_settled(asked))
        try:
            done, _ = await asyncio.wait([asking, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
            watching.cancel()
            await asyncio.wait([asking, watching])
        if watching in done:
            watching.result()
            return True, None
        return False, asking.result()

    async def _until_settled(self, asked: PendingCall | Wait) -> None:
        """A stop or another process ends the asking. So does a timer or a signal that a question may be racing."""
        session = self._opened.session
        while asked in (session.waits if isinstance(asked, Wait) else session.pending):
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.shield(session.refresh())
            if isinstance(asked, Wait) and session.status == "paused" and whose_run.is_due(session):
                return

    async def _present(self, call: PendingCall) -> None:
        self._shown.add(call.id)
        agent = self._opened.agent
        tools = agent.tools if isinstance(agent, Agent) and call.agent == agent.name else ()
        preview = await preview_of(tools, call.name, call.arguments)
        self._printer.ask(call, preview, agent.name)
