"""What every request passes before a route sees it: authentication first, and only then its body."""

from contextlib import ExitStack
from urllib.parse import unquote

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.server.access import ACCESS, Access
from perdure.server.body import read_body
from perdure.server.callers import OPERATOR, Authenticate, Caller
from perdure.server.errors import Refusal, stopping
from perdure.server.limits import Requester, requester
from perdure.server.service import Service
from perdure.tools.threads import call_user
from perdure.types.errors import ConfigError

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; media-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, service: Service, authenticate: Authenticate) -> None:
        self._app, self._service, self._authenticate = app, service, authenticate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope = {**scope, "path": _path_for_routing(scope)}
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        at_end = ExitStack()
        try:
            if not _is_public(scope):
                scope[ACCESS] = Access(self._service, caller := await self._caller(Request(scope)))
                requester.set(Requester(None if caller is OPERATOR else caller.name, at_end))
                receive = _replaying(await read_body(Request(scope, receive), self._service.limits), receive)
                if self._service.is_stopping:
                    raise stopping()
            await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            await self._service.explain(error).response()(scope, receive, send_with_headers)
        finally:
            at_end.close()

    async def _caller(self, request: Request) -> Caller:
        try:
            caller = await call_user(self._authenticate, request)
            caller = Caller(caller) if isinstance(caller, str) and caller else caller
        except ConfigError as error:  # the application's mistake, which must not be reported as the client's
            raise RuntimeError("authenticate failed") from error
        if caller and not isinstance(caller, Caller):
            raise TypeError(f"authenticate must return a Caller, a name or None, not {type(caller).__name__}")
        if not isinstance(caller, Caller):
            raise Refusal(401, "unauthorized", "The token is missing or wrong. Send 'Authorization: Bearer TOKEN'.")
        return caller


def _is_public(scope: Scope) -> bool:
    """A probe has no token, and a browser cannot send one for the page that asks for it. Neither holds any data."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return scope["method"] in ("GET", "HEAD") and (path in ("/", "/health") or path.startswith("/inspector/"))


def _path_for_routing(scope: Scope) -> str:
    """The path with %2F and %25 left encoded, since an id may hold a slash. `InPath` decodes them."""
    raw = (scope.get("raw_path") or b"").decode("latin-1")
    steps = map(unquote, raw.split("/")) if unquote(raw) == scope["path"] else scope["path"].split("/")
    return "/".join(step.replace("%", "%25").replace("/", "%2F") for step in steps)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
