"""When a schedule ticks. Times are in milliseconds, and do not depend on who asks, so all workers agree on them."""

from datetime import UTC, timedelta, tzinfo

from msgspec import Struct

from perdure.types.errors import ConfigError
from perdure.types.text import now_ms
from perdure.types.time import duration_ms, time_ms, to_datetime

_EXAMPLE = 'Give the minute, hour, day, month and weekday, such as "0 3 * * *", or give a timedelta.'


class Interval(Struct, frozen=True):
    ms: int

    def after(self, ms: int) -> int:
        return ms - ms % self.ms + self.ms

    def __str__(self) -> str:
        return f"every {timedelta(milliseconds=self.ms)}"


class Cron(Struct, frozen=True):
    expression: str
    zone: tzinfo

    def after(self, ms: int) -> int:
        from cronsim import CronSim

        ticks = (time_ms("A tick", tick) for tick in CronSim(self.expression, to_datetime(ms).astimezone(self.zone)))
        return next(tick for tick in ticks if tick > ms)  # in a repeated hour, the first may be in its first pass

    def __str__(self) -> str:
        return f"{self.expression} ({self.zone})"


Timing = Interval | Cron


def latest_tick(timing: Timing, after_ms: int, now: int) -> int | None:
    """The last one in this span. It bisects, since a long outage may have missed millions."""
    latest, bound = None, now
    while (tick := timing.after(after_ms)) <= now:
        if (later := timing.after(middle := (tick + bound) // 2)) <= now:
            tick = later
        else:
            bound = middle
        latest = after_ms = tick
    return latest


def timing_of(when: object, timezone: str) -> Timing:
    if isinstance(when, str):
        return _cron(when, _zone(timezone))
    if not (ms := duration_ms("A schedule that is not a cron expression", when)):
        raise ConfigError("A schedule's interval must be longer than 0 seconds")
    if timezone != "UTC":
        raise ConfigError(
            'An interval has no time zone. For a time of day, give a cron expression such as "0 3 * * *".'
        )
    return Interval(ms)


def stored_form(timing: Timing) -> tuple[str | int, str]:
    return (timing.ms, "UTC") if isinstance(timing, Interval) else (timing.expression, str(timing.zone))


def from_stored(when: str | int, timezone: str) -> Timing:
    return Cron(when, _zone(timezone)) if isinstance(when, str) else Interval(when)


def _cron(expression: str, zone: tzinfo) -> Cron:
    from cronsim import CronSimError

    cron = Cron(" ".join(fields := expression.split()), zone)
    try:
        cron.after(now_ms())
    except (CronSimError, StopIteration) as error:
        problem = str(error).lower() or "its time never comes"
        raise ConfigError(f"The cron expression {expression!r:.200} cannot be used: {problem}. {_EXAMPLE}") from None
    if len(fields) > 5 and zone is not UTC and not any(field.startswith("*") for field in fields[1:3]):
        raise ConfigError(
            f"With a field for seconds, {expression!r} would be missed or repeated when the clocks change. {_EXAMPLE}"
        )
    return cron


def _zone(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo

    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, OSError, TypeError, ValueError):
        raise ConfigError(f'There is no time zone {name!r:.200}. Give its name, such as "Europe/Oslo".') from None
