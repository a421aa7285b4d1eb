"""`perdure run` and `perdure resume`: the answer on stdout, and all else on stderr."""

import asyncio
import os
import signal
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import msgspec
from rich.console import RenderableType
from rich.text import Text

from perdure import AgentEvent, AgentInput, AgentOutput, PendingCall, RunError, Wait, events
from perdure.cli import streams, whose_run
from perdure.cli.display import figures
from perdure.cli.display.event_printer import EventPrinter
from perdure.cli.display.footer import Footer
from perdure.cli.display.paint import paint, styled
from perdure.cli.display.prose import TypedProse, WholeProse
from perdure.cli.inputs import read_when_ready, require_task
from perdure.cli.opened_session import OpenedSession, Request, open_session
from perdure.cli.options import Exit
from perdure.cli.person import choices_for, label_for
from perdure.cli.run_follower import RunFollower
from perdure.cli.streams import Lines, err, out
from perdure.types.terminal import printable

_FRAME_SECONDS = 0.08
_SLOW_CALL_SECONDS = 1.5


async def run_once(request: Request, prompt: AgentInput | None, *, as_json: bool) -> Exit:
    """Send a prompt or, with none, resume."""
    streams.reserve_stdout()
    async with open_session(request) as opened:
        if prompt is not None and not opened.is_workflow:
            require_task(prompt)
        if prompt is not None or opened.session.status != "finished":
            await opened.load_model()
        one_shot = OneShot(opened, as_json=as_json)
        return await one_shot.resume() if prompt is None else await one_shot.send(prompt)


class OneShot:
    def __init__(self, opened: OpenedSession, *, as_json: bool) -> None:
        self._opened, self._as_json = opened, as_json
        self._footer = Footer()
        self._has_answered = False
        self._holds_answer = as_json or not out.is_terminal  # what is written to a pipe cannot be taken back
        self._printer = printer = EventPrinter(self._footer.show_above, in_colour=err.is_styled)
        printer.shows_prompts, printer.shows_answer = False, not self._holds_answer
        if self._holds_answer:
            printer.prose = WholeProse(printer.block, shows_answer=False)
        elif out.is_styled:
            from perdure.cli.display.markdown import MarkdownProse

            printer.prose = MarkdownProse(self._show_answer)
        else:
            printer.prose = TypedProse(out, printer.start_block)
        can_ask = sys.stdin.isatty() and err.is_terminal
        self._follower = RunFollower(opened, printer, self._take, self._ask if can_ask else None)
        self._stopping: asyncio.Task[None] | None = None
        self._has_stopped_background = False
        self._result: dict[str, Any] = {}  # the last that was written as JSON

    async def send(self, prompt: AgentInput) -> Exit:
        with self._owning_terminal():
            output = await self._follower.send(prompt)
        if (status := await self._report(output)) is Exit.FINISHED:
            with self._owning_terminal():
                async for output in self._follower.after_background():
                    status = await self._report(output)
        return await self._leave(status)

    async def resume(self) -> Exit:
        status = Exit.FINISHED
        with self._owning_terminal():
            async for output in self._follower.resume():
                status = await self._report(output)
        return await self._leave(status)

    async def _leave(self, status: Exit) -> Exit:
        """A background call may have come to wait for something after its run finished."""
        session = self._opened.session
        if status is not Exit.FINISHED:
            return status
        if self._as_json and (run_id := whose_run.answered_run(session)):
            await self._bring_result_up_to_date(run_id)
        if self._has_stopped_background:
            streams.tell("Interrupted. The background calls are cancelled.")
            return Exit.INTERRUPTED
        if session.pending or session.waits:
            await self._follower.show_open()
            self._printer.start_block()
            streams.tell("\n".join(self._opened.hints.to_go_on(session.pending, session.waits)))
        return status

    async def _bring_result_up_to_date(self, run_id: str) -> None:
        if not self._result:
            try:
                output = await whose_run.watch(self._opened.session, run_id).output()
            except RunError as error:
                output = error.output
            self._write_result({"status": output.status, "output": output.to_dict()})
        elif self._result != self._result | self._still_open():
            self._write_result(self._result)

    def _still_open(self) -> dict[str, Any]:
        session = self._opened.session
        return {"pending": msgspec.to_builtins(session.pending), "waits": msgspec.to_builtins(session.waits)}

    def _write_result(self, ending: dict[str, Any]) -> None:
        self._result = ending | self._still_open()
        self._take(AgentEvent("result", self._result, source=self._opened.agent.name))

    @contextmanager
    def _owning_terminal(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        presses = 0

        def on_ctrl_c(*_: object) -> None:  # not the loop's own handler, which a tool that blocks would hold up
            nonlocal presses
            if (presses := presses + 1) > 1:
                os.write(2, f"\nLeft at once. Go on with: {printable(resume_command)}\n".encode())
                os._exit(Exit.INTERRUPTED)
            loop.call_soon_threadsafe(self._stop)

        resume_command = self._opened.hints.command("resume")
        stray = Lines(lambda line: self._footer.show_above(styled(line)), loop)  # what tools print
        drawing, previous = asyncio.create_task(self._draw()), signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            with redirect_stdout(stray), redirect_stderr(stray):
                yield
        finally:
            signal.signal(signal.SIGINT, previous)
            drawing.cancel()
            stray.close()
            self._footer.clear()

    def _stop(self) -> None:
        session = self._opened.session
        self._has_stopped_background |= bool(session.background and whose_run.answered_run(session))
        self._stopping = self._stopping or asyncio.create_task(self._follower.stop())

    async def _draw(self) -> None:
        while True:
            await asyncio.sleep(_FRAME_SECONDS)
            self._printer.prose.settle()
            if self._as_json:
                continue
            if err.is_styled:
                self._footer.draw(self._printer.in_progress())
            else:
                self._printer.announce_open_calls(older_than=_SLOW_CALL_SECONDS)

    def _take(self, event: AgentEvent) -> None:
        if not self._as_json:
            self._printer.take(event)
            return
        streams.write_json(events.to_json(event) | {"session_id": self._opened.session.id})
        if out.has_no_reader:
            self._stop()

    def _show_answer(self, block: RenderableType) -> None:
        if err.is_terminal:
            self._printer.start_block()
        elif self._has_answered:  # the blank line between blocks must go where they do
            out.write("\n")
        self._has_answered = True
        self._footer.show_above(block, out)

    async def _ask(self, asked: PendingCall | Wait) -> str | None:
        self._footer.show_above(styled(f"  {choices_for(asked)}", "dim"))
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the question does not answer it
        while True:
            err.write(paint(Text(f"  {label_for(asked)}", "bold"), err)[0] + " ")
            line = ""
            try:
                line = (await read_when_ready()).decode(errors="replace")
            finally:
                err.write("" if line.endswith("\n") else "\n")
            if line.strip() or not line:
                return line or None

    async def _report(self, output: AgentOutput[Any]) -> Exit:
        session, hints = self._opened.session, self._opened.hints
        self._footer.clear()
        if self._as_json:
            self._write_result({"status": output.status, "output": output.to_dict()})
        elif self._holds_answer and output.status == "finished" and (answer := output.to_text()):
            answer = answer.removesuffix("\n") + "\n"
            if output.content.kind == "Json":
                streams.write_encoded_json(answer)
            else:
                out.write(printable(answer))
        self._printer.start_block()
        match output.status:
            case "failed":
                streams.complain(f"{output.content.value.rstrip('.')}. {await hints.after_failure(session)}")
                if output.token_usage is None:
                    return Exit.FAILED
            case "paused" | "waiting":
                streams.tell("\n".join(hints.to_go_on(session.pending, session.waits)))
            case "interrupted" if self._opened.is_workflow:
                streams.tell("Interrupted. A stopped workflow cannot go on, and a new run takes every step anew.")
            case "interrupted":
                streams.tell(f"Interrupted. Go on with: {hints.command('resume')}")
        facts = [f"{output.token_usage.total_tokens:,} tokens"] if output.token_usage else []
        facts += [figures.dollars(output.cost)] if output.cost else []
        facts += [figures.duration(output.duration_ms / 1000), f"session {session.id}"]
        self._footer.show_above(styled(" · ".join(facts), "dim"))
        return Exit[output.status.upper()]
