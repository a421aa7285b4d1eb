"""From what a person has typed to the value of an answer, a signal or a filter."""

from contextlib import suppress
from typing import Any

import msgspec

from perdure import Wait

_YES_AND_NO = {"y": True, "yes": True, "n": False, "no": False}


def json_or_text(text: str) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    return text


def value_for(wait: Wait | None, text: str) -> Any:
    """It is read as JSON if it can be, except that `4242` stays text for a wait that takes text and no number."""
    whole = (wait and wait.schema) or {}
    choices = [
        whole.get("$defs", {}).get(one.get("$ref", "").rpartition("/")[2], one) for one in whole.get("anyOf", [whole])
    ]
    types = {str(one.get("type")) for one in choices}
    if "boolean" in types and "string" not in types:
        return _YES_AND_NO.get(text.strip().lower(), json_or_text(text))
    value = json_or_text(text)
    is_text = types == {"string"} or (types == {"string", "null"} and value is not None)
    return text if is_text else value
