"""Every failure as JSON with a cause, in the shape that OpenAI's clients also read."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from perdure.journal.codec import to_json
from perdure.types.errors import AgentError, ConfigError, DecodeError, NotFoundError, SessionError, StoreError

_logger = logging.getLogger("perdure.server")
_KINDS: tuple[tuple[type[AgentError], int, str], ...] = (
    (NotFoundError, 404, "not_found"),
    (SessionError, 409, "conflict"),
    (ConfigError, 400, "bad_request"),
    (DecodeError, 400, "bad_request"),
    (StoreError, 503, "store_unavailable"),
)
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_FAULTS_SHOWN = 3


class Refusal(AgentError):
    """An error that has its own status and code."""

    def __init__(
        self, status: int, code: str, message: str, session: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.session = status, code, session
        self.headers = {**_HEADERS.get(status, {}), **(headers or {})}

    @property
    def body(self) -> dict[str, Any]:
        return {"error": {"code": self.code, "message": str(self), "session": self.session}}

    def response(self) -> Response:
        return Response(to_json(self.body), self.status, self.headers, "application/json")


def over_limit(limit: str, message: str) -> Refusal:
    return Refusal(429, limit, f"{message} ({limit}). Try again later.")


def stopping() -> Refusal:
    return Refusal(503, "stopping", "The server is stopping. Nothing stored is lost; try again once it is back.")


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case RequestValidationError():
            return Refusal(400, "bad_request", "; ".join(map(_fault, error.errors()[:_FAULTS_SHOWN])))
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return Refusal(error.status_code, code, str(error.detail), headers=error.headers)
    for kind, status, code in _KINDS:
        if isinstance(error, kind):
            return Refusal(status, code, str(error))
    _logger.error("A request failed", exc_info=error)
    return Refusal(500, "internal_error", f"The server met an unexpected {type(error).__name__}; see its log.")


def _fault(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}"
    place, *path = fault["loc"]
    return f"{'.'.join(map(str, path))[:200] or place}: {fault['msg'][:500]}"
