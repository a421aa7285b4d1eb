"""The commands that tell a person how to go on."""

import re
import shlex
from dataclasses import dataclass

from perdure import PendingCall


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

    def to_decide(self, pending: list[PendingCall]) -> list[str]:
        lines = [f"  {self.command(verb, call.id)}" for call in pending for verb in ("approve", "deny")]
        return ["Paused for approval. Decide with", *lines, "and then go on with", f"  {self.command('resume')}"]
