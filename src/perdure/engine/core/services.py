"""What the sessions of one runtime share on one event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from perdure.ports.store import Store
from perdure.types.budget import Budget
from perdure.types.errors import SessionError
from perdure.types.text import now_ms

DepsFactory = Callable[[str, dict[str, Any]], Any]
_LONGEST_TIMER = 30.0  # seconds; the loop's own clock stands still while a machine sleeps


class Clock:
    """The time of entries and deadlines. A test may put another in its place."""

    now_ms = staticmethod(now_ms)

    def call_at(self, ms: int, callback: Callable[[], None]) -> Callable[[], None]:
        """Call back at this time, or earlier if it is far off. Returns what cancels that."""
        seconds = min((ms - self.now_ms()) / 1000, _LONGEST_TIMER)
        return asyncio.get_running_loop().call_later(seconds, callback).cancel


@dataclass(eq=False)
class Services:
    store: Store
    clock: Clock = field(default_factory=Clock)
    deps: DepsFactory | None = None
    max_runs: int | None = None
    budgets: tuple[Budget, ...] = ()
    is_stored: bool = True  # False for a run that is thrown away when it ends
    replays_every_step: bool = False  # for tests of workflows
    # By session id, the models and tools that edits have given, which cannot be stored. All loops share it.
    edits: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.slots = asyncio.Semaphore(self.max_runs) if self.max_runs else None
        self.is_closing = False
        self.on_close: set[Callable[[], None]] = set()  # what stops each worker
        self.tasks: set[asyncio.Task[Any]] = set()

    @cached_property
    def suspect_slot(self) -> asyncio.Lock:
        """For runs that may be killing their process."""
        return asyncio.Lock()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start work that a closing runtime waits for."""
        task = asyncio.get_running_loop().create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def require_open(self) -> None:
        if self.is_closing:
            raise runtime_closed()


def runtime_closed() -> SessionError:
    return SessionError("The runtime is closed. Use its sessions inside `async with Runtime(…)`.")


def closed_early(session_id: str) -> SessionError:
    return SessionError(f"The runtime closed before session {session_id!r} was done. Nothing is lost: resume it.")
