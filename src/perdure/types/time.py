"""Durations and times as users give them, and as the journal keeps them: in milliseconds."""

import math
from datetime import UTC, datetime, timedelta

from perdure.types.errors import ConfigError

Duration = float | timedelta
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_LONGEST = timedelta(days=365_000)  # so that every deadline is a date that Python can hold


def duration_ms(name: str, value: object) -> int:
    """Seconds or a `timedelta`, rounded up."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ConfigError(f"{name} must be seconds or a timedelta, not {type(value).__name__}")
    if not 0 <= seconds <= _LONGEST.total_seconds():
        raise ConfigError(f"{name} must be from 0 seconds to 1,000 years, not {value!r}")
    return math.ceil(round(seconds * 1000, 3))


def time_ms(name: str, value: object) -> int:
    """An aware `datetime`, rounded up."""
    if not isinstance(value, datetime):
        raise ConfigError(f"{name} must be a datetime, not {type(value).__name__}")
    if value.utcoffset() is None:
        raise ConfigError(f"{name} must be an aware datetime, such as datetime.now(UTC); {value} has no time zone")
    if value.year > 9_000:
        raise ConfigError(f"{name} must be before the year 9000, not {value}")
    return max(0, -((_EPOCH - value) // _MILLISECOND))


def to_datetime(ms: int) -> datetime:
    return _EPOCH + ms * _MILLISECOND
