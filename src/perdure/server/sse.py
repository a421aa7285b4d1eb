"""A response of server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from perdure.journal.codec import to_json
from perdure.server.errors import Refusal
from perdure.server.service import Service

HEARTBEAT_SECONDS = 15.0
DOCUMENTED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}


def frame(data: object, id: int | None = None) -> bytes:
    """JSON holds no line break, so that no text can end an event or start another."""
    return b"data: %s\n\n" % to_json(data) if id is None else b"id: %d\ndata: %s\n\n" % (id, to_json(data))


class EventStream(Response):
    """Ends with its frames, when the client leaves or when the server stops. `last_words` makes an error a frame."""

    media_type = "text/event-stream"

    def __init__(
        self,
        service: Service,
        frames: AsyncGenerator[bytes, None],
        last_words: Callable[[Refusal], bytes],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._service, self._frames, self._last_words = service, frames, last_words
        self.status_code, self.background = 200, None
        self.init_headers({"x-accel-buffering": "no", **(headers or {})})  # or nginx would hold the events back

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def write_frames() -> None:
            try:
                async with aclosing(self._frames) as frames:
                    async for one in frames:
                        await write(one)
            except OSError:  # how some servers say that the client has gone
                return
            except Exception as error:
                await write(self._last_words(self._service.explain(error)))

        async def keep_alive() -> None:
            with suppress(OSError):
                while True:
                    await asyncio.sleep(HEARTBEAT_SECONDS)
                    await write(b":\n\n")

        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._service.waiting():
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks = [asyncio.create_task(job()) for job in (write_frames, keep_alive, until_client_leaves)]
            self._service.writers.add(tasks[0])
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._service.writers.discard(tasks[0])
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            with suppress(OSError):
                await write(b"", more=False)
