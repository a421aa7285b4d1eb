"""What workers ask of a store besides sessions: how far each schedule has got, and who waits for whom."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class Plan(Struct, frozen=True):
    """What a schedule does, for a process that shows it without having it."""

    agent: str
    when: str | int  # a cron expression, or an interval in milliseconds
    timezone: str = "UTC"
    metadata: dict[str, Any] = {}


class Ticks(Struct, frozen=True):
    """How far a schedule has got. It outlives the sessions of its ticks, so that deleting one fires nothing again."""

    plan: Plan
    through_ms: int  # every tick up to this time has fired, or has been passed over
    fired_ms: int | None = None  # the last tick that started a run


class QueueInfo(Struct, frozen=True):
    """The work for one agent or workflow."""

    agent: str
    due: int  # sessions that are due, and that nobody is working on
    workers: int  # that have it


def queues_of(due: Iterable[tuple[str, int]], offered: Iterable[str]) -> list[QueueInfo]:
    """From counts of sessions by their program, and each program once for each worker that has it."""
    waiting, workers = Counter[str](), Counter(offered)
    for program, count in due:
        waiting[program] += count
    return [QueueInfo(name, waiting[name], workers[name]) for name in sorted({*waiting, *workers})]
