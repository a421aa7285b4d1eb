"""Who is asking, and which sessions are theirs."""

from __future__ import annotations

import hashlib
import hmac
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from starlette.requests import Request

from perdure.hooks import MaybeAwaitable
from perdure.stores.labels import labels
from perdure.types.errors import ConfigError
from perdure.types.metadata import checked_metadata
from perdure.types.text import require_name

OWNER = "owner"
Reach = Mapping[str, Any] | Literal["own", "all", "none"]
Right = Literal["sees", "changes", "approves"]


@dataclass(frozen=True)
class Caller:
    """What `authenticate` returns. A right is "own", "all", "none", or the metadata that a session must have.

    Args:
        name: Stored as the `owner` of the sessions that it creates, and as the decider of its approvals.
        metadata: Also stored on the sessions that it creates.
        sees: The sessions that it may list, read and follow. To it, no other exists.
        changes: Those of them that it may send to, steer, interrupt, resume, fork and delete.
        approves: Those of them whose calls it may decide and whose questions it may answer. A signal needs both.
        sets: The metadata keys that it may choose for a new session, or "all". Trust none of them.
    """

    name: str
    _: KW_ONLY
    metadata: Mapping[str, Any] = field(default_factory=dict)
    sees: Reach = "own"
    changes: Reach = "own"
    approves: Reach = "own"
    sets: Collection[str] | Literal["all"] = ()

    def __post_init__(self) -> None:
        require_name(self.name, "A caller's name")
        checked_metadata(dict(self.metadata), "A caller's metadata")
        for right in ("sees", "changes", "approves"):
            reach = getattr(self, right)
            # An empty mapping would match every session, which a claim that happens to be missing must never do.
            if not (reach in ("own", "all", "none") or (isinstance(reach, Mapping) and reach)):
                raise ConfigError(f'{right} must be "own", "all", "none" or some metadata, not {reach!r}')
        if isinstance(self.sets, str) and self.sets != "all":
            raise ConfigError(f'sets must be "all" or a collection of keys, such as [{self.sets!r}]')


Authenticate = Callable[[Request], MaybeAwaitable[Caller | str | None]]
OPERATOR = Caller("operator", sees="all", changes="all", approves="all", sets="all")


def required_metadata(caller: Caller, right: Right) -> dict[str, Any] | None:
    """What a session's metadata must hold for this right, or None if no session will do."""
    reach: Reach = getattr(caller, right)
    if isinstance(reach, Mapping):
        return dict(reach)
    return {OWNER: caller.name} if reach == "own" else {} if reach == "all" else None


def has_right(caller: Caller, right: Right, metadata: Mapping[str, Any]) -> bool:
    """Compares as a store's listing does, so that what can be listed is exactly what can be read."""
    required = required_metadata(caller, right)
    return required is not None and labels(required) == labels({k: metadata[k] for k in required if k in metadata})


def by_token(token: str) -> Authenticate:
    """Whoever has the token is the operator, who may do everything."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
        raise ConfigError("The server's token must be printable ASCII with no spaces, since it travels in a header")
    expected = hashlib.sha256(token.encode()).digest()  # digests are compared, so that not even its length shows

    async def authenticate(request: Request) -> Caller | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(hashlib.sha256(given.strip().encode()).digest(), expected)
        return OPERATOR if is_right and scheme.lower() == "bearer" else None

    return authenticate
