"""What the request writers of all protocols share. A writer lasts for a session, and encodes each message once."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from hashlib import sha256
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from perdure.models.concessions import Refused, circumstances
from perdure.models.media import as_text
from perdure.models.reader import Json, Reader
from perdure.models.schemas import plain_object
from perdure.models.thinking import Thinking, first_taken
from perdure.models.tool_choice import with_choice_in_words
from perdure.ports.model import ModelReply, ModelRequest, ToolSpec
from perdure.types.messages import MediaPart, Message, Part, TextPart, ToolCallPart
from perdure.types.text import clean_json

encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_TOOL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")  # what every protocol allows


class Target(Protocol):
    """What every writer knows of its model."""

    id: str
    name: str
    family: str
    temperature: float | None
    top_p: float | None
    extra_body: Json

    def takes(self, media: MediaPart, from_tool: bool = False) -> bool: ...


M = TypeVar("M", bound=Target)


class Result(NamedTuple):
    """A tool's result, with the id and the name that its call has on the wire."""

    id: str
    name: str
    text: str
    is_error: bool
    media: list[MediaPart]


class Writer(ABC, Generic[M]):
    """Writes the body of each request by adding to that of the last, for as long as the history only grows."""

    history_field: ClassVar[str] = "messages"
    call_id = re.compile(r"[a-zA-Z0-9_-]{1,40}")

    def __init__(self, model: M, request: ModelRequest, refused: Refused) -> None:
        self.model = model
        self.refused = refused
        self.circumstances = circumstances(request)
        self.thinking: Thinking | None = None  # as it is asked for
        self.tool_names = {wire_name(tool.name): tool.name for tool in request.tools}
        self.history = bytearray()
        self._settings = _settings(request)
        self._written: list[Message] = []
        self._calls: dict[str, tuple[str, str]] = {}
        self._used_ids: set[str] = set()
        self.checks_choice = "tool_choice" in refused and chooses(request)  # which is then given in words
        if self.checks_choice:
            request = request.replace(tool_choice="auto")
        if "schema" in refused:
            request = with_schema_in_words(request)
        self.instructions = request.instructions
        self.fields = merge(self.settings(request), model.extra_body)
        try:
            self.opening = self.open_with(self.fields)
        except UnicodeEncodeError:  # too rare to walk through every tool's schema for
            self.fields = clean_json(self.fields)
            self.opening = self.open_with(self.fields)

    @abstractmethod
    def settings(self, request: ModelRequest) -> Json:
        """Every field of the body but the history."""

    @abstractmethod
    def user(self, parts: list[TextPart | MediaPart]) -> list[Json]: ...

    @abstractmethod
    def assistant(self, parts: list[Part]) -> list[Json]:
        """Only parts that this model made still have their `native`."""

    @abstractmethod
    def results(self, results: list[Result]) -> list[Json]: ...

    @abstractmethod
    def reader(self) -> Reader:
        """A reader for the reply to the latest body."""

    def sequel(self, reply: ModelReply, paused_at: str) -> bytes | None:
        """The body that continues a reply which its provider has paused, in a protocol that does so."""
        return None

    def choose_thinking(self, choices: list[Thinking]) -> Thinking | None:
        self.thinking = first_taken(choices, self.refused)
        return self.thinking

    def sampling(self) -> Json:
        given = present(temperature=self.model.temperature, top_p=self.model.top_p)
        return {name: value for name, value in given.items() if name not in self.refused}

    def continues(self, request: ModelRequest) -> bool:
        # Lists compare their items by identity first, so this does no work for each message.
        done = self._written
        return _settings(request) == self._settings and list(request.messages[: len(done)]) == done

    def write(self, request: ModelRequest) -> bytes:
        newest = request.messages[-1]
        if self.checks_choice:
            request = with_choice_in_words(request, wire_name(request.tool_choice))
        new = request.messages[len(self._written) :]
        for role, run in groupby(new, attrgetter("role")):
            if role == "assistant":
                self.add(self.assistant([part for message in run for part in self._sendable(message)]))
            elif role == "tool":
                self.add(self.results([result for message in run for result in self._results(message)]))
            else:
                for message in run:  # not merged, since the first may have been sent already
                    self.add(self.user(self._content(message, is_newest=message is newest)))
        self._written += new
        return self.body()

    def body(self) -> bytes:
        return b"".join((self.opening, self.history, b"]}"))

    def open_with(self, fields: Json) -> bytes:
        return encode({**fields, self.history_field: []})[:-2]

    def add(self, items: list[Json]) -> None:
        for item in items:
            if self.history:
                self.history += b","
            self.history += encode(item)

    def name_call(self, call: ToolCallPart) -> tuple[str, str]:
        """The id and name of a call on the wire. They depend only on the history before it, so they never change."""
        for id in (call.provider_id, call.id):
            if id not in self._used_ids and self.call_id.fullmatch(id):
                break
        else:
            id = _digest(f"{call.id} {len(self._used_ids)}")
        self._used_ids.add(id)
        named = self._calls[call.id] = id, wire_name(call.name)
        return named

    def _sendable(self, message: Message) -> list[Part]:
        own = message.origin == self.model.id and "native" not in self.refused
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, MediaPart):
                parts.append(as_text(part))
            elif own or getattr(part, "native", None) is None:
                parts.append(part)
            elif isinstance(part, TextPart | ToolCallPart):
                parts.append(msgspec.structs.replace(part, native=None))
        return parts

    def _withholds(self, media: MediaPart) -> bool:
        return bool(self.refused) and media in self.refused  # hashing megabytes is not free

    def _content(self, message: Message, is_newest: bool) -> list[TextPart | MediaPart]:
        parts: list[TextPart | MediaPart] = []
        for part in message.parts:
            if isinstance(part, MediaPart):
                sendable = self.model.takes(part) and (is_newest or not self._withholds(part))
                parts.append(part if sendable else as_text(part))
            elif isinstance(part, TextPart) and part.text:
                parts.append(part)
        return parts

    def _results(self, message: Message) -> list[Result]:
        results = []
        for part in message.tool_results:
            text, media = part.content, []
            for item in part.media:
                if self.model.takes(item, from_tool=True) and not self._withholds(item):
                    media.append(item)
                else:
                    text = f"{text}\n{as_text(item).text}".lstrip("\n")
            id, name = self._calls.get(part.tool_call_id) or (part.tool_call_id, "unknown")
            results.append(Result(id, name, text, part.is_error, media))
        return results


def with_schema_in_words(request: ModelRequest) -> ModelRequest:
    """For a schema that the provider cannot enforce. The answer is checked on our side in any case."""
    if not request.output_schema:
        return request
    demand = f"Give your final answer as JSON alone, matching this schema: {encode(request.output_schema).decode()}"
    return request.replace(instructions=f"{request.instructions}\n\n{demand}".lstrip(), output_schema=None)


def chooses(request: ModelRequest) -> bool:
    return request.tool_choice != "auto" and bool(request.tools)


def spell_choice(request: ModelRequest, *, none: object, required: object, named: Callable[[str], object]) -> object:
    """The request's `tool_choice` in a protocol's terms, or None where there is nothing to say."""
    if not chooses(request):
        return None
    return {"none": none, "required": required}.get(request.tool_choice) or named(wire_name(request.tool_choice))


def declare(tool: ToolSpec, schema_field: str = "parameters") -> Json:
    return {"name": wire_name(tool.name), "description": tool.description, schema_field: plain_object(tool.parameters)}


def wire_name(name: str) -> str:
    if _TOOL_NAME.fullmatch(name):
        return name
    readable = re.sub(r"^(?![a-zA-Z_])|[^a-zA-Z0-9_-]", "_", name)
    return f"{readable[:54]}_{_digest(name)}"


def arguments_of(call: ToolCallPart) -> str:
    """Arguments that parse as an object. Servers refuse a history with any others; the result says what was wrong."""
    try:
        _decode_object(call.arguments)
    except (ValueError, RecursionError):
        return "{}"
    return call.arguments


def shown_after(results: list[Result]) -> list[TextPart | MediaPart]:
    """The media of these results as a user's message, for a protocol whose results hold only text."""
    shown: list[TextPart | MediaPart] = []
    for result in results:
        if result.media:
            shown += TextPart(f"The result of the call {result.id} to {result.name} includes:"), *result.media
    return shown


def present(**fields: Any) -> Json:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None and value not in ([], {}, "")}


def merge(base: Json, extra: Json) -> Json:
    """`extra` laid over `base`. Objects are merged, `tools` are added to, and None takes a field out."""
    merged = dict(base)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = merge(merged[name], value)
        else:
            merged[name] = [*merged.get(name, ()), *value] if name == "tools" else value
    return merged


def _settings(request: ModelRequest) -> tuple[object, ...]:
    return (
        request.instructions,
        request.tools,
        request.tool_choice,
        request.thinking_level,
        request.output_schema,
        request.max_output_tokens,
    )


def _digest(text: str) -> str:
    return sha256(text.encode("utf-8", "replace")).hexdigest()[:9]  # the length that Mistral demands of an id
