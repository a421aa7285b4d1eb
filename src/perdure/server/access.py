"""One caller's way to sessions. No route has another, so none can forget to check."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Depends, Request

from perdure.engine.core.scope import Runnable
from perdure.journal.codec import to_json
from perdure.journal.entries import SessionStatus
from perdure.ports.store import SessionInfo, no_such_session
from perdure.server.callers import OWNER, Caller, Right, has_right, required_metadata
from perdure.server.errors import Refusal
from perdure.server.service import Service
from perdure.server.work import AnySession
from perdure.types.errors import NotFoundError, SessionError
from perdure.types.messages import Message
from perdure.types.text import require_name

ACCESS = "perdure.access"  # its key in the ASGI scope
_FORBIDDEN = {"changes": "change this session", "approves": "decide, answer or signal in this session"}


class Access:
    def __init__(self, service: Service, caller: Caller) -> None:
        self.service, self.caller = service, caller

    async def info(self, session_id: str, right: Right = "sees") -> SessionInfo:
        """A session that the caller may not see gets the same answer as one that does not exist."""
        info = await self.service.store.info(require_name(session_id, "A session's id", 4_000))
        top = await self.outermost(info)
        if info is None or top is None or not has_right(self.caller, "sees", top.metadata):
            raise no_such_session(session_id)
        if right != "sees":
            self.require(right, top.metadata)
            if info is not top:
                raise SessionError(f"This session is a part of {top.id!r} and can only be read; use that one")
        return info

    async def outermost(self, info: SessionInfo | None) -> SessionInfo | None:
        """A sub-agent's journal belongs to whoever its parent does."""
        while info is not None and info.parent is not None:
            info = await self.service.store.info(info.parent)
        return info

    async def info_if_seen(self, session_id: str) -> SessionInfo | None:
        with suppress(NotFoundError):
            return await self.info(session_id)
        return None

    def require(self, right: Right, metadata: Mapping[str, Any]) -> None:
        if not has_right(self.caller, right, metadata):
            raise Refusal(403, "forbidden", f"{self.caller.name} may not {_FORBIDDEN[right]}.")

    async def open(self, session_id: str, right: Right = "sees") -> AnySession:
        info = await self.info(session_id, right)
        return await (self.service.runtime.open(info.id) if right == "sees" else self.service.work.open(info))

    async def page(
        self,
        status: SessionStatus | None,
        agent: str | None,
        metadata: dict[str, Any],
        parent: str | None,
        after: str | None,
        limit: int,
    ) -> list[SessionInfo]:
        for named in (parent, after):
            if named is not None:
                await self.info(named)
        if parent is None:
            required = required_metadata(self.caller, "sees")
            if required is None or not has_right(self.caller, "sees", metadata := required | metadata):
                return []
        return await self.service.runtime.sessions(
            status=status, agent=agent, metadata=metadata, parent=parent, after=after, limit=limit
        )

    def id_for(self, purpose: Sequence[str], key: str | None) -> str:
        """Callers never choose ids, or a clash would tell them of another's session. A key is theirs alone."""
        if key is None:
            return os.urandom(12).hex()
        return hashlib.sha256(to_json((self.caller.name, *purpose, require_name(key, "A key")))).hexdigest()[:24]

    async def create(
        self,
        agent: Runnable[Any, Any],
        session_id: str,
        chosen: Mapping[str, Any] | None = None,
        history: Sequence[Message] | None = None,
    ) -> AnySession:
        """Make the session with this id from `id_for`, unless it has been made."""
        caller = self.caller
        given = {**caller.metadata, OWNER: caller.name}
        for key in chosen or {}:
            if key in given or not (caller.sets == "all" or key in caller.sets):
                raise Refusal(403, "forbidden", f"{caller.name} may not set the metadata key {key[:80]!r}.")
        metadata = {**(chosen or {}), **given}
        if not (has_right(caller, "sees", metadata) and has_right(caller, "changes", metadata)):
            raise Refusal(403, "forbidden", f"{caller.name} may not create a session, since it could not use it.")
        await self.service.runtime.session(agent, session_id, metadata=metadata, history=history)
        return await self.open(session_id, "changes")  # one made earlier may have been given to someone else


async def _access(request: Request) -> Any:
    return request.scope[ACCESS]


Checked = Annotated[Access, Depends(_access)]
