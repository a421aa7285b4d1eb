"""The commands of a chat, and its help."""

import re

from rich.console import Group, RenderableType
from rich.text import Text

COMMANDS = {
    "model": ("[PROVIDER:NAME]", "Show the model, or change it"),
    "compact": ("", "Shorten the conversation now"),
    "fork": ("[TURN]", "Go on in a copy, of all or of the first TURN replies"),
    "new": ("", "Start a new session"),
    "file": ("PATH", "Attach a file to the next message"),
    "resume": ("", "Go on after a wait, a stop, a failure or a crash"),
    "help": ("", "Show the commands and keys"),
    "exit": ("", "Leave; the session is kept"),
}
LEAVING = ("exit", "quit")
_KEYS = {
    "Enter": "Send; during a run, steer it",
    "Alt-Enter, \\ Enter": "New line",
    "Esc, Ctrl-C": "Stop the run, and keep the session",
    "Up, Down, Ctrl-R": "Earlier messages",
    "Tab": "Complete a command or a path",
    "Ctrl-D": "Leave",
}


def command_in(line: str) -> tuple[str, str] | None:
    """A command's name and its argument. A message that starts with a path, such as /etc/hosts, is not one."""
    found = re.fullmatch(r"/([a-z]+)(?: +(.*))?", line.strip())
    return (found[1], found[2] or "") if found else None


def usage(name: str) -> Text:
    return _row(f"/{name} {COMMANDS[name][0]}", COMMANDS[name][1])


def help_page() -> RenderableType:
    return Group(*map(usage, COMMANDS), Text(), *(_row(key, meaning) for key, meaning in _KEYS.items()))


def _row(what: str, meaning: str) -> Text:
    return Text.assemble((f"  {what:<24}", "cyan"), (meaning, "dim"))
