"""The commands that tell a person how to go on."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from perdure import PendingCall, Session, Wait
from perdure.cli import whose_run


@dataclass(frozen=True)
class Hints:
    session_id: str
    store: str | None  # as it was given
    options: str = ""  # those that the session does not remember

    def command(self, name: str, *words: str) -> str:
        runs = name in ("run", "chat", "resume")
        session = ["--session", self.session_id] if name in ("run", "chat") else [self.session_id]
        store = ["--store", "URL" if re.search("://.*[@=]", self.store) else self.store] if self.store else []
        return f"{shlex.join(['perdure', name, *session, *words, *store])} {self.options if runs else ''}".rstrip()

    def to_go_on(self, pending: list[PendingCall], waits: list[Wait]) -> list[str]:
        """For a run that has parked."""
        questions = [wait for wait in waits if wait.kind == "question"]
        signals = dict.fromkeys(wait.name for wait in waits if wait.kind == "signal")
        advice = {
            "Paused for approval. Decide with": [
                self.command(verb, call.id) for call in pending for verb in ("approve", "deny")
            ],
            "Paused for an answer. Give it with": [self.to_answer(wait) for wait in questions],
            "Waiting for a signal. Send it with": [self.command("signal", name, "VALUE") for name in signals],
        }
        lines = [line for head, found in advice.items() if found for line in (head, *(f"  {one}" for one in found))]
        last = "and then go on with" if lines else "Waiting. A worker carries it on when it is due, and so does"
        return [*lines, last, f"  {self.command('resume')}"]

    async def after_failure(self, session: Session[Any, Any]) -> str:
        if whose_run.answered_run(session):
            return f"That prompt is not tried again. To send another: {self.command('run', 'TASK')}"
        if call_id := await whose_run.step_to_settle(session):
            return f"{self.to_settle(call_id)}, and go on with: {self.command('resume')}"
        return f"To try again: {self.command('resume')}"

    def to_settle(self, call_id: str) -> str:
        command = self.command("settle", call_id)
        return f"Find out what became of a call, then record it: {command} --happened (or --did-not-happen)"

    def to_answer(self, question: Wait) -> str:
        return self.command("answer", "VALUE", "--wait", question.id)
