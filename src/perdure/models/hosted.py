"""What the four protocols share: getting one whole reply, in as many exchanges as that takes."""

import logging
import math
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, ClassVar, Unpack

from msgspec.structs import replace

from perdure.models.access import Access
from perdure.models.concessions import Concessions, Refused, circumstances, of_the_model
from perdure.models.exchange import Exchange, Server
from perdure.models.media import is_among, is_text, label
from perdure.models.options import Options, check_options
from perdure.models.presets import Service
from perdure.models.reader import Reader
from perdure.models.thoughts import ThoughtSplitter, with_thoughts_apart
from perdure.models.throttle import Throttle
from perdure.models.tool_choice import check_choice
from perdure.models.writer import Writer
from perdure.ports.model import Model, ModelEvent, ModelReply, ModelRequest, model_id, on_failed_attempt
from perdure.types.deltas import ModelRetry
from perdure.types.errors import ConfigError, ModelError
from perdure.types.messages import MediaPart, Message, Usage
from perdure.types.pricing import charge

_logger = logging.getLogger("perdure")
_MAX_REQUEUES = 10
_MAX_CONCESSIONS = 16
_MAX_SEQUELS = 20  # of one reply that its provider keeps pausing
_LEAST_WINDOW = 2048  # tokens; usage below it is not to be believed of a full window


class HostedModel(Model):
    """A model behind HTTP. A protocol adds its address, a `Writer` and a `Reader`."""

    presets: ClassVar[Mapping[str, Service]]
    protocol_media: ClassVar[tuple[str, ...]]  # all that the protocol can carry as bytes
    native_output_models = r"(?!)"  # a pattern for the names of those that can keep to a schema and call tools too

    def __init__(self, name: str, *, preset: str, **options: Unpack[Options]) -> None:
        check_options(name, options)
        if preset not in self.presets:
            raise ConfigError(f"there is no preset {preset!r}; choose from {', '.join(self.presets)}")
        self.service = self.presets[preset]
        self.provider = self.service.provider or preset
        self.name = name
        self.id = model_id(self)
        # What the vendor calls it, without the prefixes that Bedrock adds.
        self.family = re.sub(r".*\b(anthropic|openai)\.", "", name) if self.service.cloud else name
        self.context_window = options.get("context_window")
        self.max_output_tokens = options.get("max_output_tokens")
        self.native_output = options.get("native_output", bool(re.match(self.native_output_models, self.family)))
        self.temperature = options.get("temperature")
        self.top_p = options.get("top_p")
        self.stop = [stop] if isinstance(stop := options.get("stop") or (), str) else list(stop)
        self.extra_body = dict(options.get("extra_body") or {})
        self.cache = options.get("cache", True)
        self.throttle = Throttle(options.get("max_concurrency"), options.get("requests_per_minute"))
        self._media = options.get("media")
        self._price = options.get("price")
        first_event_timeout = options.get("first_event_timeout", 600.0) or math.inf
        access = Access(name, self.service, options, first_event_timeout)
        self.server_address = (
            access.address.hostname,
            access.address.port or (443 if access.address.scheme == "https" else 80),
        )
        idle_timeout = options.get("idle_timeout", 300.0) or math.inf
        self._server = Server(self.id, access, self.route, self.throttle, first_event_timeout, idle_timeout)
        self._learnt: dict[object, Refused] = {}  # what the model refuses in any session, by `circumstances`

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abstractmethod
    def route(self) -> tuple[str, dict[str, str]]:
        """The path under the base URL, and the protocol's own headers."""

    @abstractmethod
    def writer(self, request: ModelRequest, refused: Refused) -> Writer[Any]: ...

    def takes(self, media: MediaPart, from_tool: bool = False) -> bool:
        if is_text(media) or not is_among(media, self.service.media_urls if media.url else self.protocol_media):
            return False
        return is_among(media, self.service.media if self._media is None else self._media)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        concessions: Concessions | None = None
        attempt = requeues = 0
        while True:
            exchange, splitter = Exchange(self._server), ThoughtSplitter(request)
            reply: ModelReply | None = None
            readers: list[Reader] = []
            try:
                body, writer = self._write(request)
                for _ in range(_MAX_SEQUELS + 1):
                    readers.append(reader := writer.reader())
                    async with aclosing(exchange.run(body, reader)) as pieces:
                        async for deltas in pieces:
                            for delta in deltas if splitter.is_in_answer else splitter.sort(deltas):
                                yield delta
                    reply = _joined(reply, reader.reply()) if reply else reader.reply()
                    if reader.paused_at is None or (sequel := writer.sequel(reply, reader.paused_at)) in (None, body):
                        break
                    body = sequel or body
                assert reply
                if reader.filled_window and len(request.messages) > 1:  # or else there is nothing to compact
                    raise _full_window(reply.usage or Usage())
                if writer.checks_choice:
                    check_choice(reply, request.tool_choice)
                break
            except ModelError as error:
                failure = exchange.presentable(error)
                self._report_failed(readers)

            attempt, requeues = attempt + 1, requeues + exchange.waits_its_turn
            if exchange.waits_its_turn:
                is_hopeful = requeues <= _MAX_REQUEUES
            else:
                concessions = concessions or Concessions(self.name, request)
                is_hopeful = attempt - requeues <= _MAX_CONCESSIONS and self._concede(request, failure, concessions)
                failure = concessions.cause or failure
            if is_hopeful or (reply and failure.kind == "overflow"):  # whose deltas are to be discarded
                yield ModelRetry(str(failure), attempt, self.throttle.cool_down)
            if not is_hopeful:
                if failure.kind in ("request", "refusal"):
                    request.memo.pop(self, None)  # whatever was left out, it was not the cause
                raise failure

        if writer.refused:
            self._learn(request, writer.refused)
        for delta in splitter.finish():
            yield delta
        if self._price and reply.usage:
            reply = replace(reply, usage=replace(reply.usage, cost=charge(self._price, reply.usage)))
        yield with_thoughts_apart(reply, request)

    def _report_failed(self, readers: list[Reader]) -> None:
        for usage in filter(None, [reader.usage_so_far() for reader in readers]):
            if report := on_failed_attempt.get():
                report(replace(usage, cost=charge(self._price, usage)) if self._price else usage)

    def _write(self, request: ModelRequest) -> tuple[bytes, Writer[Any]]:
        for part in request.messages[-1].parts:
            if type(part) is MediaPart and not (self.takes(part) or is_text(part)):
                remedy = "Send its bytes instead of a URL" if part.url else "Convert it"
                raise ModelError(f"cannot take {label(part)}. {remedy}, or use another model.", "unsupported")
        writer: Writer[Any] | None = request.memo.pop(self, None)  # and put back only if it is left whole
        if writer is None or not writer.continues(request):
            refused = self._learnt.get(circumstances(request), frozenset())
            if writer and writer.refused:
                is_alike = writer.circumstances == circumstances(request)
                refused |= writer.refused if is_alike else writer.refused - of_the_model(writer.refused)
            writer = self.writer(request, refused)
        body = writer.write(request)
        request.memo[self] = writer
        return body, writer

    def _concede(self, request: ModelRequest, failure: ModelError, concessions: Concessions) -> bool:
        """Change the part of the request that the provider complains of, if it can do without that part."""
        writer: Writer[Any] | None = request.memo.get(self)
        if writer is None:
            return False
        for refused in concessions.after(failure, writer.refused, writer.thinking):
            plainer = self.writer(request, refused)
            if plainer.write(request) != writer.body():
                request.memo[self] = plainer
                return True
        return False

    def _learn(self, request: ModelRequest, refused: Refused) -> None:
        known = self._learnt.get(circumstances(request), frozenset())
        if new := of_the_model(refused) - known:
            self._learnt[circumstances(request)] = known | new
            _logger.warning("%s refuses these, so requests go without: %s", self.id, ", ".join(sorted(map(str, new))))


def _joined(start: ModelReply, sequel: ModelReply) -> ModelReply:
    first, more = start.usage, sequel.usage
    usage = first or more
    if first and more:
        counts = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
        sums = {name: getattr(first, name) + getattr(more, name) for name in counts}
        usage = replace(first, **sums, reread_tokens=first.reread_tokens + more.input_tokens)
    message = Message("assistant", start.message.parts + sequel.message.parts, start.message.origin)
    return ModelReply(message, sequel.stop_reason, usage)


def _full_window(usage: Usage) -> ModelError:
    used = usage.input_tokens - usage.reread_tokens + usage.output_tokens
    window = used if used >= _LEAST_WINDOW else None
    return ModelError("the reply was cut off at the end of the context window.", "overflow", context_window=window)
