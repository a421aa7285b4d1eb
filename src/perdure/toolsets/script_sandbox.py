"""The process in which a script computes: a Monty interpreter, which has nothing but what it is handed."""

from __future__ import annotations

import atexit
import builtins
import datetime as dt
import math
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from perdure.engine.flows.replay import Replay
from perdure.journal.cuts import head_and_tail
from perdure.types.errors import AgentError
from perdure.types.text import clean

MAX_PRINTED = 100_000  # characters
MAX_VALUE = 2_000_000  # characters of a call's arguments or a script's result, with an item counted as _ITEM
MAX_DEPTH = 50
_ITEM = 8
_SHOWN_ON_FAILURE = 4_000  # characters of what it had printed, and of its error
_MAX_ROUND_TRIPS = 100_000  # more than the limits on a script's requests allow
_SETTLING_SECONDS = 0.1
_LOOP_TARGETS = re.compile(r"\bfor\b([\w\s,()\[\]*]{1,200}?)\bin\b")
_earliest_exit = 0.0


class SandboxLimits(NamedTuple):
    seconds: float
    memory: int


class ScriptError(AgentError):
    """It is the model's to mend."""


class Sandbox:
    """Used from a workflow's function. The process lasts as long as the replay, so a script that waits has none."""

    def __init__(self, replay: Replay, limits: SandboxLimits) -> None:
        self._replay, self._limits = replay, limits
        self._printed: list[str] = []
        self._characters = 0

    @property
    def printed(self) -> str:
        left_out = self._characters - MAX_PRINTED
        return "".join(self._printed).rstrip("\n") + f"\n[{left_out} more characters were printed.]" * (left_out > 0)

    def _print(self, _stream: str, text: str) -> None:
        if (room := MAX_PRINTED - self._characters) > 0:
            self._printed.append(text[:room])
        self._characters += len(text)

    async def start(self, code: str, functions: Iterable[str]) -> Any:
        return await self.resume(self._start, code, functions)

    async def _start(self, code: str, functions: Iterable[str]) -> Any:
        from pydantic_monty import AsyncMonty

        replay = self._replay
        replay.resources.callback(_put_off_exit)
        pool = await replay.resources.enter_async_context(AsyncMonty(min_processes=0, max_processes=1))
        session = pool.checkout(
            limits={
                "max_feed_duration_secs": self._limits.seconds,
                "max_memory": self._limits.memory,
                "max_suspensions": _MAX_ROUND_TRIPS,
            },
            # The seed is the call's id, which a replay has too, even in an imported session.
            os_policy={"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": _call_id(replay)}},
        )
        await replay.resources.enter_async_context(session)
        await session.feed_run(_preamble(code))
        # As inputs they hide Python's own names, so a tool may be called `open` or `sum`.
        inputs = {name: _named(name) for name in functions}
        return await session.feed_start(code, inputs=inputs, print_callback=self._print)

    async def resume(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Let it compute until it next needs something, or ends."""
        from pydantic_monty import MontyError, MontyRuntimeError, MontySyntaxError

        try:
            return await self._replay.compute(partial(method, *arguments))
        except (MontyRuntimeError, MontySyntaxError) as error:
            problem = re.sub(r'File "<python-input-\d>", line', "Line", error.display())
            if problem.startswith("TimeoutError: feed time limit"):
                problem = f"TimeoutError: a script may compute for at most {self._limits.seconds:g} s"
        except MontyError as error:
            problem = f"It went past its limit on time or memory, or broke its sandbox: {error}"
        raise self.failure(problem)

    def failure(self, problem: str) -> ScriptError:
        printed = self.printed and f"\n\nIt had printed:\n{head_and_tail(self.printed, _SHOWN_ON_FAILURE)}"
        return ScriptError(f"The script failed.\n{head_and_tail(problem, _SHOWN_ON_FAILURE)}{printed}")


def _put_off_exit() -> None:
    """Monty's threads go on for a moment after their last reply, and abort the process if Python is ending by then."""
    global _earliest_exit
    if not _earliest_exit:
        atexit.register(lambda: time.sleep(max(0, _earliest_exit - time.monotonic())))
    _earliest_exit = time.monotonic() + _SETTLING_SECONDS


def _preamble(code: str) -> str:
    """At the top level, Monty 1.7 takes the `id` of `[id for id in ids]` for the builtin, unless it is a global too."""
    names = {name for targets in _LOOP_TARGETS.findall(code) for name in re.findall(r"\b[a-z]+\b", targets)}
    return "".join(f"try: {name} = {name}\nexcept NameError: pass\n" for name in sorted(names & vars(builtins).keys()))


def _call_id(replay: Replay) -> str:
    return replay.scope.log.session_id.rpartition("/")[2]


def _named(name: str) -> Callable[[], None]:
    def function() -> None:
        """The sandbox takes only its name."""

    function.__name__ = name
    return function


def plain(value: Any) -> Any:
    """A script's value as JSON. A few bytes in the sandbox can stand for a vast tree, so this raises `ValueError`."""
    room = MAX_VALUE

    def convert(item: Any, depth: int) -> Any:
        nonlocal room
        room -= _ITEM + (len(item) if isinstance(item, str | bytes) else 0)
        if room < 0 or depth > MAX_DEPTH:
            raise ValueError("is too large" if room < 0 else f"is nested more than {MAX_DEPTH} deep")
        if isinstance(item, dict):
            return {str(convert(key, depth + 1)): convert(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, list | tuple | set | frozenset):
            items = [convert(inner, depth + 1) for inner in item]
            return items if isinstance(item, list | tuple) else sorted(items, key=repr)  # the same in every process
        if isinstance(attributes := getattr(item, "attributes", None), dict):  # of an instance of the script's class
            return convert(attributes, depth + 1)
        return _scalar(item)

    return convert(value, 0)


def _scalar(item: Any) -> Any:
    if item is None or isinstance(item, bool) or (isinstance(item, float) and math.isfinite(item)):
        return item
    if isinstance(item, int):
        if abs(item) > sys.float_info.max:
            raise ValueError("has a number that is too large")
        return item
    if isinstance(item, dt.date | dt.time):
        return item.isoformat()
    if isinstance(item, dt.timedelta):
        return item.total_seconds()
    return clean(item.decode(errors="replace") if isinstance(item, bytes) else str(item))
