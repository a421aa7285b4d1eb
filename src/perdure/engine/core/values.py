"""Journaling the context's values."""

import logging
from typing import Any

import msgspec

from perdure.engine.core.log import Log
from perdure.journal.codec import to_json
from perdure.journal.entries import ValuesChanged
from perdure.types.errors import ConfigError
from perdure.types.wire import require_json

_logger = logging.getLogger("perdure")


def stage_values(log: Log, values: dict[str, Any]) -> None:
    """Stage what differs from the journal. Comparing, not tracking `set`, also finds a value changed in place."""
    stored, changed = log.state.values, dict[str, Any]()
    for key, value in values.items():
        try:
            require_json({key: value}, f"The context value {key!r}")
        except (ConfigError, RuntimeError) as error:  # it must not cost the call its result
            _logger.warning("%s. It is not stored.", error)
            continue
        encoded = to_json(value)
        if key not in stored or encoded != to_json(stored[key]):
            changed[key] = msgspec.json.decode(encoded)
    removed = tuple(key for key in stored if key not in values)
    if changed or removed:
        log.stage(ValuesChanged(changed, removed))
