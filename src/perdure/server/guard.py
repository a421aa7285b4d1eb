"""What every request passes before a route sees it: authentication first, and only then its body."""

from urllib.parse import unquote

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.server.access import ACCESS, Access
from perdure.server.callers import Authenticate, Caller
from perdure.server.errors import Refusal, stopping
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

        try:
            if not _is_public(scope):
                scope[ACCESS] = Access(self._service, await self._caller(Request(scope)))
                receive = _replaying(await self._body(Request(scope, receive)), receive)
                if self._service.is_stopping:
                    raise stopping()
            await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_started:
                raise
            await self._service.explain(error).response()(scope, receive, send_with_headers)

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

    async def _body(self, request: Request) -> bytes:
        most = self._service.limits.max_body_bytes
        too_large = Refusal(413, "max_body_bytes", f"The body is over {most} bytes (max_body_bytes). Send less.")
        if (length := request.headers.get("content-length", "")).isdecimal() and float(length) > most:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise too_large
        # A page elsewhere can make a browser post with its cookies, but not with this type unless CORS allows it.
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_json = request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        if request.method == "POST" and (body or is_foreign) and not is_json:
            raise Refusal(
                415, "unsupported_media_type", "Send the body as JSON, with 'Content-Type: application/json'."
            )
        return bytes(body)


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
