"""`RunFollower`: following a session's runs to their end, or until they must wait."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from perdure import AgentError, AgentEvent, AgentInput, AgentOutput, ConfigError, Run, RunError
from perdure.cli import whose_run
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.opened_session import OpenedSession
from perdure.cli.person import Ask, Person
from perdure.events import BackgroundStarted, RunEnded, RunStarted, WaitStarted

CARRY_ON = "Carry on from where you stopped."
_POLL_SECONDS = 0.25


class RunFollower:
    def __init__(
        self, opened: OpenedSession, printer: EventPrinter, take: Callable[[AgentEvent], None], ask: Ask | None
    ) -> None:
        self.is_busy = False
        self._opened, self._printer, self._take = opened, printer, take
        self._person = Person(opened, printer, ask)
        self._own: Run[Any] | None = None  # of the prompt that we have sent
        self._is_behind = False  # it waits for an earlier run, which we are following
        self.is_stopping = False
        self._started_background: str | None = None  # the id of the latest run that has
        self._followed: set[str] = set()  # the ids of runs
        self._searched: dict[str, int] = {}  # by session, how far its journal has no woken run that is left to follow

    async def send(self, prompt: AgentInput) -> AgentOutput[Any]:
        """Earlier runs, parked, crashed or queued, go first. If one stays parked, the prompt waits."""
        session = self._opened.session
        self.is_stopping = False
        self._searched.setdefault(session.id, session.info.entries)
        await session.refresh()
        self._opened.agent.internal.prompt(prompt)  # so that arguments which do not fit leave no session behind
        other = await whose_run.other_than_ours(session)
        if other and session.status in ("paused", "waiting"):
            raise self._not_ours(other)
        if not other or session.status == "failed":  # else the session must go on remembering how to run that one
            await self._opened.remember(prompt.to_text())
        self.is_busy, known = True, session.info.entries
        try:
            self._own = own = await session.send(prompt)
            if (output := await self._see_earlier_runs_through(own, known)) is not None:
                self._printer.note("The new task is stored, and waits behind it.")
                return output
            output = await self._follow(own)
            if not await whose_run.other_than_ours(session):
                await self._opened.remember(prompt.to_text())
            return output
        except AgentError:
            if other and self._own is not None:
                await self._own.withdraw()
            raise
        finally:
            self.is_busy, self._own, self._is_behind = False, None, False

    async def _see_earlier_runs_through(self, own: Run[Any], known: int) -> AgentOutput[Any] | None:
        """Gives the output of one that stays parked. The journal had `known` entries before ours was sent."""
        session, followed = self._opened.session, {own.id}
        while not self.is_stopping:
            if own.id in [one.data.run_id async for one in session.events(known) if type(one.data) is RunStarted]:
                break
            if other := await whose_run.other_than_ours(session):
                self._printer.note(f"An earlier run of {other} goes first.")
                break
            if (earlier := await whose_run.carry_on(session)).id in followed:
                break
            followed.add(earlier.id)
            self._is_behind = True
            self._printer.note("An earlier run of this session goes first.")
            if (output := await self._follow(earlier)).status in ("paused", "waiting"):
                return output
            self._is_behind = False
        return None

    async def resume(self) -> AsyncIterator[AgentOutput[Any]]:
        """The output of the unfinished run, and then of each prompt that waited behind it."""
        opened, session = self._opened, self._opened.session
        self.is_stopping = False
        self._searched.setdefault(session.id, session.info.entries)
        await session.refresh()
        was_stopped, last_id = session.status == "interrupted" and not opened.is_workflow, None
        if was_stopped:
            last_id = [event.data.run_id async for event in session.events() if type(event.data) is RunEnded][-1]
        elif session.background:  # they are what goes on, and the answer that started them is no news
            last_id = whose_run.answered_run(session)
        self.is_busy = True
        try:
            run = await self._next_run(may_take_over=opened.request.must_exist and bool(opened.request.launch.agent))
            await opened.remember()
            async for output in self._runs_after(last_id, run):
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

    async def next_woken(self) -> Run[Any] | None:
        """The earliest run that a background call has woken while we were here, and that has not been followed."""
        session = self._opened.session
        after = self._searched.setdefault(session.id, session.info.entries)
        if whose_run.may_be_woken_after(session, after):
            for event in [event async for event in session.events(after)]:
                if type(start := event.data) is RunStarted and start.is_woken and start.run_id not in self._followed:
                    return whose_run.watch(session, start.run_id)
                self._searched[session.id] = event.seq or after
        return None

    async def follow(self, run: Run[Any]) -> None:
        self.is_busy, self.is_stopping = True, False
        try:
            await self._follow(run)
        finally:
            self.is_busy = False

    async def resume_background(self) -> None:
        """Put what the background calls wait for to the person, and carry them on without staying for them."""
        session = self._opened.session
        self._searched.setdefault(session.id, session.info.entries)
        if await self._person.decide_all():
            await self._person.answer_one()
        await whose_run.carry_on(session)

    async def show_open(self) -> None:
        await self._person.show_the_rest()

    async def _runs_after(self, last_id: str | None, first: Run[Any] | None = None) -> AsyncIterator[AgentOutput[Any]]:
        """Until nothing is left but to wait for a person, a timer or a signal."""
        session = self._opened.session
        while True:
            is_at_work = any(task.status == "running" for task in session.background)
            if first is None and (other := await whose_run.other_than_ours(session)):
                self._printer.note(f"The next run of this session is left for {other}.")
                return
            run, first = first or await whose_run.carry_on(session), None
            if run.id != last_id:
                output, last_id = await self._follow(run), run.id
                yield output
                if output.status != "finished" or self.is_stopping:
                    return
            elif self.is_stopping:
                return
            elif not is_at_work:
                needs_person = any(task.status == "paused" for task in session.background)
                if not (needs_person and await self._person.decide_all() and await self._person.answer_one()):
                    return
                await asyncio.sleep(_POLL_SECONDS)
            else:
                self._printer.wait_for("Working in the background")
                await asyncio.sleep(_POLL_SECONDS)
                self._printer.reset()

    async def _next_run(self, *, may_take_over: bool = False) -> Run[Any]:
        """Only `perdure resume --agent` takes a run over, since there the person has named both."""
        session = self._opened.session
        if (other := await whose_run.other_than_ours(session)) is None:
            return await whose_run.carry_on(session)
        if not may_take_over:
            raise self._not_ours(other)
        run = await session.resume()
        self._printer.note(f"{self._opened.agent.name} takes over the run of {other}.", "yellow")
        return run

    def _not_ours(self, other: str) -> ConfigError:
        opened = self._opened
        hints = replace(opened.hints, options="")
        return ConfigError(
            f"Session {opened.session.id!r} has an unfinished run of {other!r}, which {opened.agent.name!r} will not "
            f"take over. Carry it on with `{hints.command('resume', '--agent', 'MODULE:NAME')}`, naming {other}, or "
            f"end it with `{hints.command('stop')}`."
        )

    async def stop(self) -> None:
        self.is_stopping = True
        is_withdrawn = self._own is not None and await self._own.withdraw()
        if self._is_behind or not is_withdrawn:
            await self._opened.session.interrupt()

    async def _follow(self, run: Run[Any]) -> AgentOutput[Any]:
        self._followed.add(run.id)
        if self.is_stopping:
            await self.stop()
        session, seen = self._opened.session, 0
        if session.status in ("running", "paused", "waiting"):  # its calls may have been made before we came
            replies = (message for message in reversed(session.conversation.messages) if message.role == "assistant")
            if reply := next(replies, None):
                self._printer.expect_calls(reply)
        self._printer.expect_waits(session.waits)
        self._person.forget_shown()
        await self._person.ask_during_calls()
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
                    if type(event.data) is WaitStarted and event.data.is_held_open:
                        await self._person.ask_during_calls()
                output = await run.output()
            except RunError as error:
                return error.output
            finally:
                self._printer.reset()
            if output.status == "paused" and await self._person.decide_all() and await self._person.answer_one():
                run = await whose_run.carry_on(session)
                continue
            for wait in session.waits if output.status in ("paused", "waiting") else ():
                self._person.show_once(wait)
            return output
