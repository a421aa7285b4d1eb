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
DOCUMENTED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
DONE = b"data: [DONE]\n\n"
_BATCH = 32
_END = b""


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
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue(_BATCH)
        self.status_code, self.background = 200, None
        self.init_headers({"x-accel-buffering": "no", **(headers or {})})  # or nginx would hold the events back

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(OSError):  # which is how some servers say that the client has gone
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            writer = asyncio.create_task(self._write(send))
            listener = asyncio.create_task(_until_client_leaves(receive))
            tasks = [writer, listener, asyncio.create_task(self._read()), asyncio.create_task(self._keep_alive())]
            self._service.writers.add(writer)
            try:
                await asyncio.wait([writer, listener], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._service.writers.discard(writer)
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            if not writer.cancelled():
                writer.result()
            await send({"type": "http.response.body"})

    async def _read(self) -> None:
        try:
            async with aclosing(self._frames) as frames:
                async for one in frames:
                    await self._unsent.put(one)
        except Exception as error:
            await self._unsent.put(self._last_words(self._service.explain(error)))
        await self._unsent.put(_END)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._unsent.put(b":\n\n")

    async def _write(self, send: Send) -> None:
        """All that is ready goes in one write, so a server that falls behind does less for each event."""
        batch: list[bytes] = []
        while _END not in batch:
            batch = [await self._unsent.get()]
            batch += [self._unsent.get_nowait() for _ in range(self._unsent.qsize())]
            await send({"type": "http.response.body", "body": b"".join(batch), "more_body": True})


async def _until_client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
