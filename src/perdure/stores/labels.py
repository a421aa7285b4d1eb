"""Session metadata in the form in which it is indexed and compared."""

import hashlib
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec

from perdure.types.metadata import MAX_METADATA_KEYS

_NAME = r"[A-Za-z0-9_.:-]{1,64}"


def labels(metadata: Mapping[str, Any]) -> list[str]:
    """One short string for each key with its value."""
    return [hashlib.sha256(msgspec.json.encode(pair, order="sorted")).hexdigest()[:32] for pair in metadata.items()]


def tags(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Metadata as usage is recorded under it. That outlives the session, so only names and numbers are kept in clear.

    A value is its JSON. Anything else is a # and its label, which leads to the value only while some session has it.
    """
    return {tag_key(key): _tag_value(key, value) for key, value in islice(metadata.items(), MAX_METADATA_KEYS)}


def tag_key(key: str) -> str:
    return key if re.fullmatch(_NAME, key) else f"#{labels({key: None})[0]}"


def _tag_value(key: str, value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    is_name = re.fullmatch(_NAME, value if isinstance(value, str) else text) and key != "title"  # which quotes a prompt
    return text if is_name else f"#{labels({key: value})[0]}"
