"""`RunFollower`: following a session's runs to their end, and asking a person for decisions if one is there."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from perdure import AgentEvent, AgentInput, AgentOutput, PendingCall, Run, RunError, SessionError
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.loading import user_name
from perdure.cli.opened_session import OpenedSession
from perdure.events import BackgroundStarted, RunEnded, RunStarted
from perdure.workspace.preview import preview_of

CARRY_ON = "Carry on from where you stopped."
_POLL_SECONDS = 0.25

Ask = Callable[[PendingCall], Awaitable[str | None]]  # gives what was typed, or None if nobody is there


def choices_for(call: PendingCall) -> str:
    return f"y: yes · n: no{'' if call.is_repeat else f' · a: always allow {call.name}'} · or say what to do instead"


class RunFollower:
    def __init__(
        self, opened: OpenedSession, printer: EventPrinter, take: Callable[[AgentEvent], None], ask: Ask | None
    ) -> None:
        self.is_busy = False
        self._opened, self._printer, self._take, self._ask = opened, printer, take, ask
        self._own: Run[Any] | None = None  # of the prompt that we have sent
        self._is_behind = False  # it waits for an earlier run, which we are following
        self.is_stopping = False
        self._started_background: str | None = None  # the id of the latest run that has

    async def send(self, prompt: AgentInput) -> AgentOutput[Any]:
        """Earlier runs, paused, crashed or queued, go first. If one stays paused, the prompt waits."""
        session = self._opened.session
        self.is_stopping = False
        await session.refresh()
        await self._opened.remember(prompt.to_text())
        self.is_busy, known = True, session.info.entries
        try:
            self._own = own = await session.send(prompt)
            followed = {own.id}
            while (
                not self.is_stopping
                and (earlier := await self._run_ahead_of(own, known))
                and earlier.id not in followed
            ):
                followed.add(earlier.id)
                self._is_behind = True
                self._printer.note("An earlier run of this session goes first.")
                if (output := await self._follow(earlier)).status == "paused":
                    self._printer.note("The new task is stored, and waits behind it.")
                    return output
                self._is_behind = False
            return await self._follow(own)
        finally:
            self.is_busy, self._own, self._is_behind = False, None, False

    async def _run_ahead_of(self, own: Run[Any], known: int) -> Run[Any] | None:
        """The run whose turn it is, unless ours has started since the journal had `known` entries."""
        session = self._opened.session
        if own.id in [event.data.run_id async for event in session.events(known) if type(event.data) is RunStarted]:
            return None
        return await session.resume()

    async def resume(self) -> AsyncIterator[AgentOutput[Any]]:
        """The output of the unfinished run, and then of each prompt that waited behind it."""
        session = self._opened.session
        self.is_stopping = False
        await session.refresh()
        await self._opened.remember()
        was_stopped, last_id = session.status == "interrupted", None
        if was_stopped:
            last_id = [event.data.run_id async for event in session.events() if type(event.data) is RunEnded][-1]
        self.is_busy = True
        try:
            async for output in self._runs_after(last_id):
                was_stopped = False
                yield output
        finally:
            self.is_busy = False
        if was_stopped:  # that run was abandoned, so it takes a new one to go on
            yield await self.send(AgentInput.text(CARRY_ON))

    async def after_background(self) -> AsyncIterator[AgentOutput[Any]]:
        """The output of each run that is woken by the background calls that the last one has started."""
        if self._started_background is not None:
            async for output in self._runs_after(self._started_background):
                yield output

    async def _runs_after(self, last_id: str | None) -> AsyncIterator[AgentOutput[Any]]:
        """Until nothing is left but to wait for a person, a timer or a signal."""
        session = self._opened.session
        while True:
            is_at_work = any(task.status == "running" for task in session.background)
            if (run := await session.resume()).id != last_id:
                output, last_id = await self._follow(run), run.id
                yield output
                if output.status != "finished" or self.is_stopping:
                    return
            elif self.is_stopping or not is_at_work:
                return
            else:
                self._printer.wait_for("Working in the background")
                await asyncio.sleep(_POLL_SECONDS)
                self._printer.reset()

    async def stop(self) -> None:
        self.is_stopping = True
        is_withdrawn = self._own is not None and await self._own.withdraw()
        if self._is_behind or not is_withdrawn:
            await self._opened.session.interrupt()

    async def _follow(self, run: Run[Any]) -> AgentOutput[Any]:
        if self.is_stopping:
            await self.stop()
        session, seen = self._opened.session, 0
        if session.status in ("running", "paused"):  # its calls may have been made before we came
            replies = (message for message in reversed(session.conversation.messages) if message.role == "assistant")
            if reply := next(replies, None):
                self._printer.expect_calls(reply)
        while True:
            try:
                is_replay = False
                async for event in run:  # one that another process has carried on is told from its start
                    if event.seq is not None:
                        is_replay, seen = event.seq <= seen, max(seen, event.seq)
                    if type(event.data) is BackgroundStarted:
                        self._started_background = run.id
                    if not is_replay:
                        self._take(event)
                output = await run.output()
            except RunError as error:
                return error.output
            finally:
                self._printer.reset()
            if output.status != "paused" or not await self._decide_all():
                return output
            run = await session.resume()

    async def _decide_all(self) -> bool:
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
            asking, watching = asyncio.ensure_future(ask(call)), asyncio.create_task(self._until_settled(call))
            try:
                done, _ = await asyncio.wait([asking, watching], return_when=asyncio.FIRST_COMPLETED)
            finally:
                asking.cancel()
                watching.cancel()
                await asyncio.wait([asking, watching])
            if watching in done:
                watching.result()
                return True
            answer = asking.result()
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

    async def _until_settled(self, call: PendingCall) -> None:
        """A stop, or a decision from another process, ends the question."""
        session = self._opened.session
        while any(pending.id == call.id for pending in session.pending):
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.shield(session.refresh())

    async def _present(self, call: PendingCall) -> None:
        agent = self._opened.agent
        preview = await preview_of(agent.tools if call.agent == agent.name else (), call.name, call.arguments)
        self._printer.ask(call, preview, agent.name)
