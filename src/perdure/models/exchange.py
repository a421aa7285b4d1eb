"""One request to a server, and the reading of its answer."""

import math
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from perdure.models.access import Access
from perdure.models.deadline import Deadline
from perdure.models.endpoint import NETWORK_ERRORS, Response
from perdure.models.failures import classify
from perdure.models.reader import Reader
from perdure.models.sse import Framer
from perdure.models.thoughts import Delta
from perdure.models.throttle import Throttle
from perdure.types.errors import ModelError
from perdure.types.text import clean

MAX_REPLY_BYTES = 128 << 20
MAX_UNSEEN_SECONDS = 3600.0  # for which keep-alives stand in for a model that is at work
_MAX_ERROR_BYTES = 64 << 10
_MAX_MESSAGE_CHARS = 1000
_AFTER_STOP = 5.0  # seconds to wait for the usage that follows a whole reply
_AFTER_CLOSE = 0.25  # and for the end of the body, without which the connection cannot be used again


class Server(NamedTuple):
    model_id: str
    access: Access
    route: Callable[[], tuple[str, dict[str, str]]]
    throttle: Throttle
    first_event_timeout: float
    idle_timeout: float


class Exchange:
    __slots__ = ("_fresh_headers", "_server", "waits_its_turn")

    def __init__(self, server: Server) -> None:
        self._server = server
        self._fresh_headers: dict[str, str] = {}
        self.waits_its_turn = False  # it was rate-limited while the provider took others, and so has not failed

    async def run(self, body: bytes, reader: Reader) -> AsyncGenerator[list[Delta], None]:
        """Yield the deltas of each piece of the answer, until `reader` has it all."""
        _, access, route, throttle, first_event_timeout, idle_timeout = self._server
        accepted_before = throttle.accepted
        began = await throttle.enter()
        response, deadline = None, Deadline(began + first_event_timeout, idle_timeout)
        size, progress, progressed_at, is_accepted = 0, 0, began, False
        try:
            try:
                endpoint = await access.endpoint(route)
                self._fresh_headers = await access.fresh_headers(endpoint.url, body)
                response = await endpoint.post(body, self._fresh_headers, deadline)
                if response.status >= 300:
                    raise await _refusal(response, deadline)
                is_accepted = True
            finally:
                throttle.answered(is_accepted)
            content, framer, deltas = response.content, Framer(), reader.deltas
            try:
                while chunk := await content.readany():
                    if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                        raise ModelError(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB", "too_large")
                    reader.feed(framer.feed(chunk))
                    if reader.progress != progress:
                        progress = reader.progress
                        if deltas:
                            deadline.at = math.inf  # a slow consumer is not a silent server
                            yield deltas
                            deltas.clear()
                        if reader.stop is None:
                            deadline.at = (progressed_at := monotonic()) + idle_timeout
                        elif not content.is_eof():
                            deadline.shorten(_AFTER_CLOSE if reader.closed else _AFTER_STOP)
                    elif reader.is_working_unseen and (now := monotonic()) < progressed_at + MAX_UNSEEN_SECONDS:
                        deadline.at = deadline.at if reader.stop else now + idle_timeout
            except NETWORK_ERRORS:
                if reader.stop is None:
                    raise
            _read_the_rest(reader, framer, response)
        except ModelError as error:
            failure = error
        except NETWORK_ERRORS as error:
            failure = self._silence(bool(progress)) if type(error) is TimeoutError else endpoint.failure(error)
        else:
            if deltas:
                yield deltas
            return
        finally:
            deadline.cancel()
            if response is not None:
                response.release()
            throttle.leave()
        if failure.kind == "rate_limit" and failure.retryable:
            throttle.rate_limited(began, failure.retry_after)
            self.waits_its_turn = throttle.accepted > accepted_before + is_accepted
        raise failure

    def presentable(self, error: ModelError) -> ModelError:
        """A copy that names the model, fits one line, and holds no secret, in its text or in what it refers to."""
        access = self._server.access
        text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", access.redact(clean(str(error)), self._fresh_headers))
        if len(text) > _MAX_MESSAGE_CHARS:
            text = f"{text[: _MAX_MESSAGE_CHARS - 200]} … {text[-200:]}"
        if error.kind == "auth":
            text += f" {access.remedy}"
        return ModelError(
            f"{self._server.model_id}: {text}",
            error.kind,
            status=error.status,
            retry_after=error.retry_after,
            context_window=error.context_window,
            retryable=error.retryable,
        )

    def _silence(self, in_mid_reply: bool) -> ModelError:
        option = "idle_timeout" if in_mid_reply else "first_event_timeout"
        seconds = self._server.idle_timeout if in_mid_reply else self._server.first_event_timeout
        return ModelError(f"no reply came for {seconds:g} seconds. If the model is so slow, raise {option}.", "timeout")


async def _refusal(response: Response, deadline: Deadline) -> ModelError:
    said = b""
    deadline.shorten(_AFTER_STOP)
    with suppress(*NETWORK_ERRORS):  # the status says enough
        while len(said) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
            said += chunk
    return classify(said or response.reason, response.status, response.headers)


def _read_the_rest(reader: Reader, framer: Framer, response: Response) -> None:
    was_whole = reader.stop is not None
    try:
        reader.feed(framer.close())
    except ModelError as error:
        if not (was_whole and error.kind == "protocol"):  # cut off in the usage, which a reply can do without
            raise
    if not reader.progress and response.headers.get("content-type", "").lower().startswith("text/html"):
        raise ModelError("the server answered with a web page. Check base_url.", "protocol")
