"""Turning what a tool returned or raised into its entry."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from perdure.journal.actions import outcome_unknown
from perdure.journal.entries import ToolFinished
from perdure.journal.transcript import OpenCall
from perdure.types.errors import UnknownOutcomeError, describe
from perdure.types.jsonable import compact_json, jsonable
from perdure.types.messages import MediaPart, TextPart
from perdure.types.text import clean


def result_of(call: OpenCall, value: Any) -> ToolFinished:
    if type(value) is str:
        return ToolFinished(call.part.id, call.part.name, clean(value))
    if type(value) is ToolFinished:  # from one of perdure's own tools, which gives the whole entry
        return replace(value, call_id=call.part.id)
    try:
        return _rendered(call, value)
    except Exception as error:  # the call has had its effect, so it must get a result
        return error_of(call, error, "The tool ran, but its result could not be rendered. ")


def exact_result(name: str, value: Any) -> ToolFinished:
    """For a step, whose JSON is read back by code and not shown to a model."""
    return ToolFinished("", name, compact_json(value), is_json=True)


def _rendered(call: OpenCall, value: Any) -> ToolFinished:
    from perdure.outputs import ErrorOutputModel, MediaOutputModel, ToolOutputModel
    from perdure.outputs.wrap import is_built_in, wrap

    output = wrap(value)
    content = output.handle_model()
    parts = [TextPart(content)] if isinstance(content, str) else content
    text = "\n".join(part.text for part in parts if isinstance(part, TextPart))
    media = tuple(part for part in parts if isinstance(part, MediaPart))
    result = ToolFinished(call.part.id, call.part.name, text, media=media)
    if not isinstance(value, ToolOutputModel) and not media:
        with suppress(msgspec.DecodeError, RecursionError):
            if msgspec.json.decode(text) == jsonable(value):
                return replace(result, is_json=True)
    api = jsonable(output.handle_api())
    if type(output) is MediaOutputModel and media:
        api["base64_data"] = ""  # the bytes are stored once, as media
    if not is_built_in(output):
        with suppress(Exception):  # only people read it, so it must not cost the model its result
            result = replace(result, console=clean(output.handle_console()))
    outcome = "error" if isinstance(output, ErrorOutputModel) else "ok"
    return replace(result, api=api if isinstance(api, dict) else {"value": api}, outcome=outcome)


def error_of(call: OpenCall, error: BaseException, preface: str = "") -> ToolFinished:
    if isinstance(error, UnknownOutcomeError):
        return outcome_unknown(call, f"this went wrong: {clean(str(error)).rstrip('.')}")
    api = {"type": "error", "error_type": type(error).__name__, "message": clean(f"{preface}{error}"), "context": None}
    return ToolFinished(call.part.id, call.part.name, clean(preface + describe(error)), "error", api=api)
