"""`SessionCommands`: what the commands that manage sessions do."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from perdure import AgentError, ConfigError, NotFoundError, PendingCall, Runtime, Session, SessionInfo, Wait, events
from perdure.cli import remembered, whose_run
from perdure.cli.hints import Hints
from perdure.cli.loading import user_name
from perdure.cli.streams import out, tell, write_encoded_json, write_json
from perdure.cli.typed_values import json_or_text, value_for
from perdure.types.terminal import printable


@dataclass(frozen=True)
class SessionCommands:
    runtime: Runtime
    store: str | None  # as it was given

    async def list_sessions(self, status: Any, pairs: Sequence[str], limit: int, *, as_json: bool) -> None:
        found: list[SessionInfo] = []
        has_more = False
        async for info in self.runtime.sessions(status=status, metadata=dict(map(metadata_pair, pairs))):
            if has_more := 0 < limit == len(found):
                break
            found.append(info)
        if as_json:
            for info in found:
                write_json(msgspec.to_builtins(info))
        elif found:
            from perdure.cli.display.reports import show_sessions

            show_sessions(found)
        else:
            tell("No session matches." if status or pairs else 'No sessions yet. Start one with: perdure run "TASK"')
        if has_more:
            tell(f"These are the newest {limit}. `--limit 0` lists them all.")

    async def show(self, session_id: str, after: int, *, in_full: bool, as_json: bool) -> None:
        session = await self.runtime.open(session_id)
        if as_json:
            async for event in session.events(after):
                write_json(events.to_json(event) | {"session_id": session.id})
        else:
            from perdure.cli.display.reports import show_session

            parts = [info async for info in self.runtime.sessions(parent=session.id)]
            await show_session(session, parts[::-1], after, await self._hints(session), in_full=in_full)

    async def _hints(self, session: Session[Any, Any]) -> Hints:
        return Hints((await whose_run.outermost(self.runtime, session)).id, self.store)

    async def approve(
        self, session_id: str, call_id: str | None, every: bool, arguments: str | None, by: str | None
    ) -> None:
        if every and arguments is not None:
            raise ConfigError("--arguments goes with one call, not with --all.")
        changed = None if arguments is None else _json_object(arguments)
        session = await self.runtime.open(session_id)
        chosen = _chosen(session, call_id, every)
        if call_id is None and (repeat := next((call for call in session.pending if call.is_repeat), None)):
            command = Hints(session.id, self.store).command("approve", repeat.id)
            raise ConfigError(f"{repeat.name} may already have taken effect. To run it again, name it: {command}")
        for one, label in chosen.items():
            await session.approve(one, arguments=changed, by=by or user_name())
            tell(f"Approved {label}.")
        await self._say_what_is_next(session)

    async def deny(self, session_id: str, call_id: str | None, every: bool, reason: str, by: str | None) -> None:
        session = await self.runtime.open(session_id)
        for one, label in _chosen(session, call_id, every).items():
            await session.deny(one, reason, by=by or user_name())
            tell(f"Denied {label}.")
        await self._say_what_is_next(session)

    async def list_waits(self, session_id: str | None, *, as_json: bool) -> None:
        found: list[tuple[str, Wait]] = []
        if session_id is not None:
            found += [(session_id, wait) for wait in (await self.runtime.open(session_id)).waits]
        else:
            unfinished: tuple[Any, ...] = ("paused", "waiting", "running")
            ids = [info.id for status in unfinished async for info in self.runtime.sessions(status=status)]
            for one in dict.fromkeys(ids):
                with suppress(NotFoundError):  # deleted since
                    found += [(one, wait) for wait in (await self.runtime.open(one)).waits]
        if as_json:
            for one, wait in found:
                write_json(msgspec.to_builtins(wait) | {"session_id": one})
        elif found:
            from perdure.cli.display.waits import show_waits

            show_waits(found)
        else:
            tell("Nothing waits for an answer, a signal or a timer.")

    async def answer(self, session_id: str, text: str, wait_id: str | None, by: str | None) -> None:
        session = await self.runtime.open(session_id)
        questions = {wait.id: wait for wait in session.waits if wait.kind in ("question", "tool")}
        if wait_id is None:
            if not questions:
                raise NotFoundError(f"No question is waiting for an answer in session {session.id!r}")
            if len(questions) > 1:
                listed = ", ".join(f"{wait.name!r} ({wait.id})" for wait in questions.values())
                raise ConfigError(f"Several questions are open. Give one's id with --wait: {listed}")
            [wait_id] = questions
        await session.answer(wait_id, value_for(questions.get(wait_id), text), by=by or user_name())
        tell("Answered.")
        await self._say_what_is_next(session)

    async def signal(self, session_id: str, name: str, text: str | None, key: str | None) -> None:
        session = await self.runtime.open(session_id)
        wait = next((wait for wait in session.waits if (wait.kind, wait.name) == ("signal", name)), None)
        await session.signal(name, None if text is None else value_for(wait, text), key=key)
        if wait is None:
            tell(f"Nothing waits for the signal {name!r} now, so it is kept until a workflow receives it.")
        else:
            tell(f"Sent. Unless a worker does, go on with: {(await self._hints(session)).command('resume')}")

    async def _say_what_is_next(self, session: Session[Any, Any]) -> None:
        if session.pending:
            tell(f"Still waiting: {_listed(session.pending)}")
        elif await self._has_worker(session):
            tell("A worker carries the run on.")
        elif session.status in ("paused", "running") or session.background:  # a decided run counts as running
            tell(f"Go on with: {(await self._hints(session)).command('resume')}")

    async def _has_worker(self, session: Session[Any, Any]) -> bool:
        log = session.internal.owner.log
        needed = {log.due.program} if log.due else {call.start.agent for call in log.state.background.values()}
        return bool(needed) and needed <= await self.runtime.internal.store.offered()

    async def stop(self, session_id: str) -> None:
        session = await self.runtime.open(session_id)
        before = session.status, session.background
        await session.interrupt()
        await session.refresh()
        if session.status == "running":
            tell("The stop is stored, and takes effect when the process that runs the session reads it.")
        else:
            tell("Nothing was running." if (session.status, session.background) == before else "Stopped.")

    async def fork(self, session_id: str, turn: int | None, new_id: str | None) -> None:
        session = await self.runtime.open(session_id)
        forked = await session.fork(turn, id=new_id)
        if launch := remembered.trusted(session.id, session.metadata):
            await forked.set_metadata(forked.metadata | {remembered.KEY: remembered.entry_for(forked.id, launch)})
        out.write(f"{printable(forked.id)}\n")

    async def export(self, session_id: str, path: str | None) -> None:
        text = await (await self.runtime.open(session_id)).export()
        if path in (None, "-"):
            write_encoded_json(text)
            return
        try:
            with open(path or "", "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(text.encode())
        except OSError as error:
            raise AgentError(f"Cannot write {path}: {error.strerror}") from None

    async def import_session(self, data: bytes, new_id: str | None) -> None:
        session = await self.runtime.import_session(data, id=new_id)
        # Even this user's own seal says nothing of what has been done to the file since.
        await session.set_metadata(remembered.unsealed(session.metadata))
        out.write(f"{printable(session.id)}\n")

    async def delete(self, session_ids: Sequence[str]) -> None:
        for session_id in session_ids:  # a mistyped id stops it before anything is gone
            await self.runtime.open(session_id)
        for session_id in dict.fromkeys(session_ids):
            await self.runtime.delete(session_id)
            tell(f"Deleted {session_id}.")


def read_export(path: str | None) -> bytes:
    if path is None and sys.stdin.isatty():
        raise ConfigError("Name the file that `perdure export` wrote, or pipe it in.")
    try:
        return sys.stdin.buffer.read() if path is None or path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path or 'stdin'}: {error.strerror}") from None


def _chosen(session: Session[Any, Any], call_id: str | None, every: bool) -> dict[str, str]:
    """The ids of the calls to decide on, each with what to call it."""
    waiting = {call.id: _listed([call]) for call in session.pending}
    if call_id is not None:
        if every:
            raise ConfigError("Give a call's id or --all, not both.")
        return {call_id: waiting.get(call_id, call_id)}
    if not waiting:
        raise NotFoundError(f"No call is waiting for approval in session {session.id!r}")
    if len(waiting) > 1 and not every:
        raise ConfigError(f"Several calls are waiting. Give one's id, or --all: {_listed(session.pending)}")
    return waiting


def _listed(calls: Sequence[PendingCall]) -> str:
    return ", ".join(f"{call.name} ({call.id})" for call in calls)


def metadata_pair(text: str) -> tuple[str, Any]:
    """A value is read as JSON if it can be, so that `ticket=42` is a number and `ticket='"42"'` is text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"--metadata takes KEY=VALUE, not {text!r}")
    return key, json_or_text(value)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ConfigError("""--arguments takes a JSON object, such as '{"path": "notes.txt"}'""")
