"""Keeping a `Launch` in its session's metadata, so that `perdure resume ID` needs no options.

A launch names code to import, programs to start and an address that gets the user's key, and metadata can come from
anyone: by an import, or through a shared store. So it is sealed with a secret of this user's, and obeyed only then.
"""

import hmac
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import msgspec

from perdure import ConfigError
from perdure.cli.launch import Launch
from perdure.cli.loading import data_folder

KEY = "launch"
_SEAL = "seal"


def entry_for(session_id: str, launch: Launch) -> dict[str, Any]:
    options = {name: value for name, value in vars(without_secrets(launch)).items() if value}
    return options | {_SEAL: _seal(session_id, options)}


def claimed(metadata: dict[str, Any]) -> Launch:
    """What the metadata says, whoever wrote it. Only for showing."""
    try:
        return msgspec.convert(metadata.get(KEY), Launch)
    except msgspec.ValidationError:
        return Launch()


def trusted(session_id: str, metadata: dict[str, Any]) -> Launch | None:
    """The launch that this user's command line has stored in this very session."""
    if not isinstance(entry := metadata.get(KEY), dict):
        return None
    seal = _seal(session_id, unsealed(metadata)[KEY])
    return claimed(metadata) if seal and hmac.compare_digest(ascii(entry.get(_SEAL)), ascii(seal)) else None


def unsealed(metadata: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(entry := metadata.get(KEY), dict):
        return metadata
    return metadata | {KEY: {name: value for name, value in entry.items() if name != _SEAL}}


def without_secrets(launch: Launch) -> Launch:
    """A base URL loses its user, its password and its query, in which only Azure's version is known to be harmless."""
    if launch.base_url is None:
        return launch
    scheme, slashes, rest = launch.base_url.partition("://")
    address = urlsplit(f"//{rest if slashes else scheme}")
    query = "&".join(pair for pair in address.query.split("&") if pair.startswith("api-version="))
    place = f"{address.netloc.rpartition('@')[2]}{address.path}{query and '?'}{query}"
    return replace(launch, base_url=f"{scheme}://{place}" if slashes else place)


def _seal(session_id: str, options: dict[str, Any]) -> str | None:
    """None where the data folder cannot be used. Sessions then work all the same, and need their options again."""
    try:
        secret = _secret()
    except (OSError, ConfigError):
        return None
    return hmac.new(secret, json.dumps([session_id, options], sort_keys=True).encode(), "sha256").hexdigest()


def _secret() -> bytes:
    path = data_folder() / "seal.key"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(os.urandom(32))
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # whole or not at all, and the first of several processes wins
    return path.read_bytes()
