"""The options of a hosted model, checked when it is made."""

import os
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict
from urllib.parse import SplitResult, urlsplit

from msgspec.json import encode

from perdure.models.presets import Service
from perdure.types.errors import ConfigError
from perdure.types.pricing import Price
from perdure.types.settings import require_number

_COUNTS = ("context_window", "max_output_tokens", "max_concurrency")
_SHAPES: tuple[tuple[tuple[str, ...], Any, str], ...] = (
    (_COUNTS, int, "a whole number"),
    (("base_url", "region", "project"), str, "a string"),
    (("api_key",), str | Callable, "a string, or a function that returns one"),
    (("price",), Price, "Price(input=…, output=…)"),
    (("headers", "extra_body"), Mapping, "a dictionary"),
    (("stop",), Sequence, "a list of strings"),
    (("media",), list | tuple | set | frozenset, 'a list such as ["image/*"]'),
)


class Options(TypedDict, total=False):
    """The keyword arguments of every provider class."""

    base_url: str | None
    api_key: str | Callable[[], str | Awaitable[str]] | None
    region: str | None
    project: str | None
    price: Price | None
    context_window: int | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    stop: Sequence[str]
    headers: Mapping[str, str]
    extra_body: Mapping[str, Any]
    cache: bool
    native_output: bool
    media: Collection[str]
    first_event_timeout: float | None
    idle_timeout: float | None
    max_concurrency: int | None
    requests_per_minute: float | None


def check_options(name: str, options: Options) -> None:
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f"a model needs a name, not {name!r}")
    if unknown := options.keys() - Options.__annotations__.keys():
        raise ConfigError(f"a model has no option {min(unknown)!r}. For a field of the request, use extra_body.")
    for names, kind, in_words in _SHAPES:
        for option in names:
            if not isinstance(value := options.get(option), kind | None):
                raise ConfigError(f"{option} must be {in_words}, not {type(value).__name__}")
    for option in (*_COUNTS, "first_event_timeout", "idle_timeout", "requests_per_minute"):
        require_number(option, options.get(option))
    for option in ("temperature", "top_p"):
        require_number(option, options.get(option), inclusive=True)
    for header, value in (options.get("headers") or {}).items():
        if not (re.fullmatch(r"[\w.-]+", str(header), re.A) and isinstance(value, str) and value.isprintable()):
            raise ConfigError(f"the header {header!r} must have a plain name and one line of text as its value")
    try:
        encode(dict(options.get("extra_body") or {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"extra_body must be a JSON object: {error}") from None


def check_place(what: str, name: str, also: str = "") -> str:
    """A region or a project becomes part of an address, and must not lead anywhere else."""
    if not re.fullmatch(rf"[a-zA-Z0-9][\w{also}-]*", name := name.strip(), re.A):
        raise ConfigError(f"{what} must be made of letters, digits and hyphens, not {name!r}")
    return name


def from_environment(names: Sequence[str]) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def address_of(service: Service, given: str | None) -> SplitResult:
    text = (given or from_environment(service.url_variables) or service.url).strip()
    try:
        if text and "://" not in text and not service.needs_key:  # a local server's host, as in OLLAMA_HOST
            text = f"http://{text}" if urlsplit(f"//{text}").port else f"http://{text}:{urlsplit(service.url).port}"
        address = urlsplit(text)
        if not text or (address.scheme in ("http", "https") and address.hostname and address.port != 0):
            return address._replace(path=address.path.rstrip("/") or service.default_path, fragment="")
    except ValueError:
        pass
    source = "base_url" if given else next(filter(os.environ.get, service.url_variables))
    raise ConfigError(f"{source} must be an http:// or https:// address, such as http://127.0.0.1:8080/v1")
