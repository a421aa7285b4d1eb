"""What the four protocols share: one exchange with a server."""

from __future__ import annotations

import math
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import Any, Unpack
from urllib.parse import urlsplit

from perdure.models.deadline import Deadline
from perdure.models.endpoint import NETWORK_ERRORS, Endpoint, Response
from perdure.models.failures import classify
from perdure.models.media import is_among, is_text, label
from perdure.models.options import Options, address_of, check_options, from_environment
from perdure.models.presets import Service
from perdure.models.reader import Reader
from perdure.models.sse import Framer
from perdure.models.throttle import Throttle
from perdure.models.tool_choice import check_choice
from perdure.models.writer import REFUSALS, Writer
from perdure.ports.model import Model, ModelEvent, ModelRequest, model_id
from perdure.types.deltas import ModelRetry
from perdure.types.errors import ModelError
from perdure.types.messages import MediaPart
from perdure.types.text import clean

MAX_REPLY_BYTES = 128 << 20
_MAX_ERROR_BYTES = 64 << 10
_MAX_MESSAGE_CHARS = 1000
_MAX_REQUEUES = 10
_AFTER_STOP = 5.0  # seconds to wait for the usage that follows a whole reply
_AFTER_CLOSE = 0.25  # and for the end of the body, without which the connection cannot be used again


class HostedModel(Model):
    """A model behind HTTP. A protocol adds its address, a `Writer` and a `Reader`."""

    service: Service
    native_output_models = r"(?!)"  # a pattern for the names of those that can keep to a schema and call tools too

    def __init__(self, name: str, **options: Unpack[Options]) -> None:
        check_options(name, options)
        self.name = name
        self.id = model_id(self)
        self.context_window = options.get("context_window")
        self.max_output_tokens = options.get("max_output_tokens")
        self.native_output = options.get("native_output", bool(re.match(self.native_output_models, name)))
        self.temperature = options.get("temperature")
        self.top_p = options.get("top_p")
        self.stop = [stop] if isinstance(stop := options.get("stop") or (), str) else list(stop)
        self.extra_body = dict(options.get("extra_body") or {})
        self.cache = options.get("cache", True)
        self.throttle = Throttle(options.get("max_concurrency"), options.get("requests_per_minute"))
        self._media = options.get("media")
        self._first_event_timeout = options.get("first_event_timeout", 600.0) or math.inf
        self._idle_timeout = options.get("idle_timeout", 300.0) or math.inf
        self._address = address_of(self.service, options.get("base_url"))
        key = options.get("api_key")
        self._key = (from_environment(self.service.key_variables) if key is None else key).strip()
        self._headers = {header.lower(): value for header, value in (options.get("headers") or {}).items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abstractmethod
    def route(self) -> tuple[str, dict[str, str]]:
        """The path under the base URL, and the protocol's own headers."""

    @abstractmethod
    def writer(self, request: ModelRequest, distrust: frozenset[str]) -> Writer[Any]: ...

    def takes(self, media: MediaPart, from_tool: bool = False) -> bool:
        if is_text(media) or (self._media is not None and not is_among(media, self._media)):
            return False
        return is_among(media, self.service.media_urls if media.url else self.service.media)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        throttle = self.throttle
        for attempt in range(1, _MAX_REQUEUES + 2):
            accepted = throttle.accepted
            began = await throttle.enter()
            response, deadline = None, Deadline(began + self._first_event_timeout, self._idle_timeout)
            size, progress, is_accepted = 0, 0, False
            try:
                try:
                    body, writer = self._write(request)
                    reader = writer.reader()
                    response = await self._endpoint.post(body, deadline)
                    if response.status >= 300:
                        raise await _refusal(response, deadline)
                    is_accepted = True
                finally:
                    throttle.answered(is_accepted)
                # The one loop that runs for every delta, which is why it is not a generator of its own.
                content, framer, deltas = response.content, Framer(), reader.deltas
                try:
                    while chunk := await content.readany():
                        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                            raise ModelError(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB", "too_large")
                        reader.feed(framer.feed(chunk))
                        if reader.progress != progress:
                            progress = reader.progress
                            deadline.at = math.inf  # a slow consumer is not a silent server
                            for delta in deltas:
                                yield delta
                            deltas.clear()
                            if reader.stop is None:
                                deadline.at = monotonic() + self._idle_timeout
                            elif not content.is_eof():
                                deadline.shorten(_AFTER_CLOSE if reader.closed else _AFTER_STOP)
                except NETWORK_ERRORS:
                    if reader.stop is None:
                        raise
                _read_the_rest(reader, framer, response)
                reply = reader.reply()
                if writer.checks_choice:
                    check_choice(reply, request.tool_choice)
            except ModelError as error:
                failure = error
            except NETWORK_ERRORS as error:
                silent = type(error) is TimeoutError
                failure = self._silence(bool(progress)) if silent else self._endpoint.failure(error)
            else:
                break
            finally:
                deadline.cancel()
                if response is not None:
                    response.release()
                throttle.leave()

            failure = self._presentable(failure)
            if failure.kind == "rate_limit":
                throttle.rate_limited(began, failure.retry_after)
                # While the provider takes other requests, this one has not failed: it has to wait its turn.
                again = throttle.accepted > accepted + is_accepted
            else:
                again = failure.kind == "request" and self._send_less(request, str(failure))
            if not again or attempt > _MAX_REQUEUES:
                if failure.kind == "request":
                    request.memo.pop(self, None)  # whatever was left out, it was not the cause
                raise failure
            yield ModelRetry(str(failure), attempt, throttle.cool_down)

        for delta in deltas:
            yield delta
        yield reply

    def _write(self, request: ModelRequest) -> tuple[bytes, Writer[Any]]:
        for part in request.messages[-1].parts:
            if type(part) is MediaPart and not (self.takes(part) or is_text(part)):
                remedy = "Send its bytes instead of a URL" if part.url else "Convert it"
                raise ModelError(f"cannot take {label(part)}. {remedy}, or use another model.", "unsupported")
        writer: Writer[Any] | None = request.memo.pop(self, None)  # and put back only if it is left whole
        if writer is None or not writer.continues(request):
            writer = self.writer(request, writer.distrust if writer else frozenset())
        body = writer.write(request)
        request.memo[self] = writer
        return body, writer

    def _send_less(self, request: ModelRequest, complaint: str) -> bool:
        """Leave out the part of the request that the provider complains of, if there is such a part."""
        writer: Writer[Any] | None = request.memo.get(self)
        for suspect, signs in REFUSALS.items():
            if writer and suspect not in writer.distrust and re.search(signs, complaint.removeprefix(self.id), re.I):
                plainer = self.writer(request, writer.distrust | {suspect})
                if plainer.write(request) != writer.body():
                    request.memo[self] = plainer
                    return True
        return False

    @cached_property
    def _endpoint(self) -> Endpoint:
        service, address = self.service, self._address
        if not address.netloc:
            raise ModelError(f"there is no address. Set {service.url_variables[0]}, or pass base_url.")
        path, headers = self.route()
        headers |= {"content-type": "application/json", "user-agent": "perdure"}
        if self._key:
            headers[service.key_header] = f"Bearer {self._key}" if service.key_header == "authorization" else self._key
        elif service.needs_key and address.netloc == urlsplit(service.url).netloc and not self._headers:
            raise ModelError("there is no API key.", "auth")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ModelError("the API key has characters that no key has.", "auth")
        path, _, query = path.partition("?")
        url = address._replace(path=address.path + path, query="&".join(filter(None, (address.query, query))))
        try:
            return Endpoint(url.geturl(), headers | self._headers, self._first_event_timeout)
        except ValueError:
            raise ModelError("base_url is not a valid address.") from None

    def _silence(self, in_mid_reply: bool) -> ModelError:
        option = "idle_timeout" if in_mid_reply else "first_event_timeout"
        seconds = self._idle_timeout if in_mid_reply else self._first_event_timeout
        return ModelError(f"no reply came for {seconds:g} seconds. If the model is so slow, raise {option}.", "timeout")

    def _presentable(self, error: ModelError) -> ModelError:
        """A copy that names the model, fits one line, and holds no secret, in its text or in what it refers to."""
        text = clean(str(error))
        secret_headers = [v for name, v in self._headers.items() if re.search("auth|key|token|secret|cookie", name)]
        for secret in (self._key, self._address.password, *(value.rpartition(" ")[2] for value in secret_headers)):
            if secret:  # a short one is a dummy, and may well be part of a word
                text = re.sub(re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b", "***", text)
        text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
        if len(text) > _MAX_MESSAGE_CHARS:
            text = f"{text[: _MAX_MESSAGE_CHARS - 200]} … {text[-200:]}"
        if error.kind == "auth":
            text += f" Set {self.service.key_variables[0]} to a valid key, or pass api_key."
        return ModelError(
            f"{self.id}: {text}",
            error.kind,
            status=error.status,
            retry_after=error.retry_after,
            context_window=error.context_window,
        )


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
