"""Session metadata in the form in which it is indexed and compared."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec


def labels(metadata: Mapping[str, Any]) -> list[str]:
    """One short string for each key with its value."""
    return [hashlib.sha256(msgspec.json.encode(pair, order="sorted")).hexdigest()[:32] for pair in metadata.items()]
