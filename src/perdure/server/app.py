"""`AgentServer`: the ASGI application."""

from __future__ import annotations

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from types import FrameType
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from perdure.engine.core.scope import Runnable
from perdure.runtime import Runtime
from perdure.scheduling.schedule import Schedule
from perdure.server import operations, page_routes, pages, rest, schedules, schemas, waits
from perdure.server.callers import Authenticate, by_token
from perdure.server.fronts import agui, ai_sdk, chat
from perdure.server.guard import Guard
from perdure.server.limits import ServerLimits
from perdure.server.service import Service
from perdure.types.errors import ConfigError

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Error, "description": "Refused"},
    "5XX": {"model": schemas.Error, "description": "Unavailable"},
}


class AgentServer:
    """Run it with any ASGI server, or mount it in an application and give that application its `lifespan`.

    Args:
        agents: The agents and workflows to serve. With none, stored sessions can still be read and decided on.
        runtime: Holds the sessions. The server closes it when it stops. By default they are kept in memory.
        token: The bearer token. By default, PERDURE_TOKEN.
        authenticate: In place of a token, a function from a request to a `Caller`, a name, or None to refuse it.
        schedules: It starts their runs, as a worker does.
    """

    def __init__(
        self,
        *agents: Runnable[Any, Any],
        runtime: Runtime | None = None,
        token: str | None = None,
        authenticate: Authenticate | None = None,
        limits: ServerLimits | None = None,
        schedules: Sequence[Schedule] = (),
    ) -> None:
        if authenticate is None:
            if not (token := os.environ.get("PERDURE_TOKEN", "").strip() if token is None else token):
                raise ConfigError(
                    "A server needs token=, authenticate= or PERDURE_TOKEN, since agents may run commands"
                )
            authenticate = by_token(token)
        elif token is not None or not callable(authenticate):
            raise ConfigError("authenticate= is a function of the request, and takes the place of token=")
        for kind, value in ((Runtime, runtime), (ServerLimits, limits)):
            if not (value is None or isinstance(value, kind)):
                raise ConfigError(f"Expected {kind.__name__}(…), not {type(value).__name__}")
        self._service = Service(agents, runtime or Runtime(), limits or ServerLimits(), schedules)
        self._app = self._build(authenticate)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._service.is_stopping:
            self._service.work.start()  # for an application that has not passed the lifespan on
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """Resumes unfinished runs, and drains at the end or on SIGTERM."""
        self._service.open()
        try:
            with _also_on_exit_signal(self._service.drain):
                yield
        finally:
            await self._service.drain()
            await self._service.runtime.close()  # again: a last answer may have reopened the store to be read

    def _build(self, authenticate: Authenticate) -> FastAPI:
        app = FastAPI(
            title="perdure",
            version="1",
            docs_url=None,  # these two pages would load scripts from elsewhere
            redoc_url=None,
            redirect_slashes=False,
            lifespan=self.lifespan,
            responses=_ERRORS,
            generate_unique_id_function=lambda route: route.name,
            exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), self._explain),
        )
        app.state.service = self._service
        app.add_middleware(Guard, self._service, authenticate)
        app.include_router(pages.router)
        for routes in (rest, waits, operations, schedules, page_routes, chat, agui, ai_sdk):
            app.include_router(routes.router, prefix="/v1")
        describe = app.openapi

        def describe_with_token() -> dict[str, Any]:
            description = describe()
            description["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
            return description | {"security": [{"bearer": []}]}

        app.openapi = describe_with_token  # type: ignore[method-assign]
        return app

    async def _explain(self, _: Request, error: Exception) -> Response:
        return self._service.explain(error).response()


@contextmanager
def _also_on_exit_signal(drain: Callable[[], object]) -> Iterator[None]:
    """An ASGI server ends the lifespan only once every response has ended, and an event stream never would."""
    loop, is_main = asyncio.get_running_loop(), threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if is_main}
    theirs = {number: handler for number, handler in found.items() if callable(handler)}

    def ours(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(drain)
        theirs[signal.Signals(number)](number, frame)

    for number in theirs:
        signal.signal(number, ours)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, handler)
