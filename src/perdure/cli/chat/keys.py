"""The input box: its keys, its completion and its history."""

import os
from collections.abc import Callable
from contextlib import suppress

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from perdure import ConfigError
from perdure.cli.chat.commands import COMMANDS
from perdure.cli.loading import data_folder


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not cost the message itself
            super().store_string(string)


def open_history() -> History:
    try:
        (path := data_folder() / "history").touch(0o600)
    except (OSError, ConfigError):
        return InMemoryHistory()
    return _History(path)


def bindings(
    box: Buffer,
    folder: Callable[[], str],
    *,
    on_enter: Callable[[], None],
    on_escape: Callable[[], None],
    on_ctrl_c: Callable[[], None],
    on_ctrl_d: Callable[[], None],
) -> KeyBindings:
    keys = KeyBindings()
    keys.add("escape", filter=~is_searching)(lambda _: on_escape())
    keys.add("c-c", filter=~is_searching)(lambda _: on_ctrl_c())
    keys.add("<sigint>")(lambda _: on_ctrl_c())
    keys.add("c-d", filter=Condition(lambda: not box.text))(lambda _: on_ctrl_d())
    keys.add("escape", "enter", filter=~is_searching)(lambda _: box.insert_text("\n"))
    keys.add("tab", filter=~is_searching)(lambda _: _complete(box, folder()))
    keys.add("c-z")(lambda event: event.app.suspend_to_background())

    @keys.add("enter", filter=~is_searching)
    def _(event: KeyPressEvent) -> None:
        if box.document.char_before_cursor == "\\":
            box.delete_before_cursor()
            box.insert_text("\n")
        else:
            on_enter()

    return keys


def _complete(box: Buffer, folder: str) -> None:
    """As a shell does: add what all the candidates have in common."""
    before = box.document.text_before_cursor
    word = box.document.get_word_before_cursor(WORD=True)
    endings = [f"/{name} "[len(word) :] for name in COMMANDS if word == before and f"/{name}".startswith(word)]
    if not word.startswith("/") or not endings:
        paths = PathCompleter(get_paths=lambda: [folder], expanduser=True)
        found = paths.get_completions(Document(word), CompleteEvent())
        endings = [one.text + "/" * one.display_text.endswith("/") for one in found]
    box.insert_text(os.path.commonprefix(endings))  # noqa: RUF071  # by characters is what is meant
