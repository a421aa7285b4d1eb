"""Checks a request body against the types in its vendor's own SDK, and allows no field that they do not name."""

import json
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

TYPED_DICTS = {
    "chat": ("openai.types.chat.completion_create_params", "CompletionCreateParamsStreaming"),
    "responses": ("openai.types.responses.response_create_params", "ResponseCreateParamsStreaming"),
    "anthropic": ("anthropic.types.message_create_params", "MessageCreateParamsStreaming"),
}


class Refused(Exception):
    """Why a provider would answer 400."""


def require(condition, complaint):
    if not condition:
        raise Refused(complaint)


def check_types(protocol, body):
    if protocol == "gemini":
        return _check_gemini(body)
    module, name = TYPED_DICTS[protocol]
    return _check(body, getattr(import_module(module), name), "body")


def _check_gemini(body):
    try:
        _gemini_body().model_validate_json(json.dumps(body), by_name=False)
    except ValueError as error:
        raise Refused(str(error)) from None


@cache
def _gemini_body():
    from google.genai import types
    from pydantic import BaseModel

    class Body(BaseModel, extra="forbid"):
        contents: list[types.Content]
        systemInstruction: types.Content | None = None
        tools: list[types.Tool] | None = None
        toolConfig: types.ToolConfig | None = None
        continuationToken: str | None = None
        generationConfig: types.GenerationConfig | None = None

    return Body


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def _check(value, kind, path):
    """pydantic would do, except that it checks an `Iterable` only when someone iterates over it."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return
    if origin in (Required, NotRequired, Annotated):
        _check(value, arguments[0], path)
    elif origin in (Union, UnionType):
        complaints = []
        for option in arguments:
            try:
                _check(value, option, path)
                return
            except Refused as complaint:
                complaints.append(str(complaint))
        raise Refused(max(complaints, key=lambda complaint: complaint.index(" ")))  # the one that got furthest
    elif origin is Literal:
        require(value in arguments, f"{path} is {value!r}")
    elif is_typeddict(kind):
        require(isinstance(value, dict), f"{path} is not an object")
        fields = _fields(kind)
        for name, field in fields.items():
            require(name in value or get_origin(field) is not Required, f"{path} lacks {name}")
        for name in value:
            require(name in fields, f"{path} has the unknown field {name}")
        for name, item in value.items():
            _check(item, fields[name], f"{path}.{name}")
    elif origin in (dict, Mapping):
        require(isinstance(value, dict), f"{path} is not an object")
        for name, item in value.items():
            _check(item, arguments[1], f"{path}.{name}")
    elif origin:
        require(isinstance(value, list), f"{path} is not a list")
        for index, item in enumerate(value):
            _check(item, arguments[0], f"{path}[{index}]")
    else:
        require(type(value) in ((int, float) if kind is float else (kind or NoneType,)), f"{path} is not a {kind}")
