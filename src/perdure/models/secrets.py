"""Keeping keys out of errors, which servers like to quote them in."""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import SplitResult, quote, unquote, unquote_plus

_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|pass|sig|code|credential", re.I)
_PUBLIC_PARAMETERS = ("api-version", "api_version")
_LEAST_KEY_LENGTH = 8  # anything shorter is a dummy or a setting, and may well be part of a word


def secrets_in_headers(headers: Mapping[str, str]) -> Iterator[str]:
    return (value.rpartition(" ")[2] for name, value in headers.items() if _SECRET_NAME.search(name))


def secrets_in_address(address: SplitResult) -> Iterator[str]:
    """Its login, and whatever in its query could be a key, as written and as a server may read or repeat it."""
    found = [address.password or address.username or ""]
    if address.username and len(address.username) >= _LEAST_KEY_LENGTH:  # some services take the key as the user
        found.append(address.username)
    if "@" in address.netloc:
        login = f"{unquote(address.username or '')}:{unquote(address.password or '')}"
        found.append(b64encode(login.encode(errors="replace")).decode())
    for parameter in address.query.split("&"):
        name, equals, value = parameter.partition("=")
        value = value if equals else name
        if name not in _PUBLIC_PARAMETERS and (len(value) >= _LEAST_KEY_LENGTH or _SECRET_NAME.search(name)):
            found.append(value)
    for secret in found:
        yield from (secret, unquote(secret), unquote_plus(secret))


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, set(secrets)), key=len, reverse=True):
        pattern = "".join(map(_spellings, secret))
        text = re.sub(pattern if len(secret) >= _LEAST_KEY_LENGTH else rf"(?<!\w){pattern}(?!\w)", "***", text)
    return text


def _spellings(character: str) -> str:
    """A pattern for it, plain or escaped for a URL."""
    if character.isascii() and character.isalnum():
        return character
    escaped = quote(character, safe="", errors="replace").replace("%", "%(?:25)?")
    return f"(?:{re.escape(character)}|(?i:{escaped}))" if "%" in escaped else re.escape(character)
