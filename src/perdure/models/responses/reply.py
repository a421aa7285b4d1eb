"""Reading a reply. Deltas are only for show: the reply is made of the whole items, where the server sends those."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from perdure.models.failures import classify, refusal
from perdure.models.reader import Json, Reader, arguments_text, count, dollars
from perdure.types.deltas import ReasoningDelta, TextDelta
from perdure.types.errors import ModelError
from perdure.types.messages import OpaquePart, Part, ReasoningPart, StopReason, TextPart, Usage
from perdure.types.text import clean, clean_json

_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done", "response.cancelled")


class Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    item: Json | None = None
    arguments: Any = None
    response: Json | None = None
    error: Any = None
    code: Any = None
    message: Any = None
    output: list[Json] | None = None  # this and the rest: a whole reply
    status: Any = None
    incomplete_details: Any = None
    usage: Any = None


class Item(Struct):
    fields: Json
    pieces: list[str]  # of its text or its arguments
    done: bool = False


class ResponsesReader(Reader):
    decoder = msgspec.json.Decoder(Event)

    def __init__(self, origin: str, tool_names: Mapping[str, str]) -> None:
        super().__init__(origin, tool_names)
        self._items: list[Item] = []
        self._known_as: dict[object, Item] = {}  # by index, by id, and by both
        self._usage: Any = None

    def read(self, event: Event) -> None:
        kind = event.type
        if kind == "response.output_text.delta":
            self._extend(event, "message", TextDelta)
        elif kind in _REASONING_DELTAS:
            self._extend(event, "reasoning", ReasoningDelta)
        elif kind == "response.function_call_arguments.delta":
            self._extend(event, "function_call", None)
        elif kind == "response.reasoning_summary_part.added" and event.summary_index:
            self.emit(ReasoningDelta, "\n\n")
        elif kind == "response.function_call_arguments.done" and event.arguments:
            if item := self._find(event.output_index, event.item_id, "function_call"):
                item.pieces = [arguments_text(event.arguments)]
        elif kind == "response.output_item.added" and event.item:
            self._start(event.output_index, event.item)
            self.is_working_unseen = event.item.get("type") not in ("message", "function_call")
        elif kind == "response.output_item.done" and event.item:
            item = self._find(event.output_index, _id_of(event.item), event.item.get("type"))
            item = item if item and not item.done else self._start(event.output_index, event.item)
            item.fields, item.done = event.item, True
            self.is_working_unseen = False
            self.progress += 1
        elif kind in _ENDINGS:
            self._end({"status": kind.removeprefix("response.")} | (event.response or {}))
        elif kind == "error" or event.error:
            raise classify(event.error or {"code": event.code, "message": event.message})
        elif event.output is not None and not kind.startswith("response."):
            self._end(msgspec.structs.asdict(event))
        elif event.delta:  # of a refusal, or of a tool that the server runs
            self.progress += 1

    def _start(self, index: int | None, fields: Json) -> Item:
        item, id = Item(fields, []), _id_of(fields)
        self._items.append(item)
        self._known_as |= {(index, id): item, (None, id): item, (index, None): item, (None, None): item}
        self.progress += 1
        return item

    def _find(self, index: int | None, id: str | None, kind: object) -> Item | None:
        """Servers leave out the index, or keep it constant, or change the id from one event to the next."""
        known = self._known_as
        item = known.get((index, id)) or known.get((index, None)) or known.get((None, id)) or known.get((None, None))
        return item if item and item.fields.get("type") == kind else None

    def _extend(self, event: Event, kind: str, shown_as: type[TextDelta | ReasoningDelta] | None) -> None:
        if not (piece := arguments_text(event.delta)):
            return
        item = self._find(event.output_index, event.item_id, kind)
        (item or self._start(event.output_index, {"type": kind, "id": event.item_id})).pieces.append(piece)
        if shown_as:
            self.emit(shown_as, piece)
        else:
            self.progress += len(piece)

    def _end(self, response: Json) -> None:
        status, reason = response.get("status"), (response.get("incomplete_details") or {}).get("reason")
        if response.get("error") or status == "failed":
            raise classify(response.get("error"))
        if reason == "content_filter":
            raise refusal("a content filter stopped it")
        if status in ("queued", "in_progress", "cancelled"):
            raise ModelError(f"the response is {status}, not finished", "protocol")
        shown = self._shown("message")
        reasoned = self._shown("reasoning")
        output = response.get("output") or ()
        if len(output) > sum(item.done for item in self._items) and len(output) >= len(self._items):
            self._items = [Item(fields, [], done=True) for fields in output]
        self._usage = response.get("usage")
        self.finish(StopReason.LENGTH if status == "incomplete" else StopReason.STOP)
        self.close()
        # Whatever came only as a whole item has still to be shown.
        parts = self.parts()
        if not reasoned:
            self.emit(ReasoningDelta, "".join(part.text for part in parts if type(part) is ReasoningPart))
        if (text := "".join(part.text for part in parts if type(part) is TextPart)).startswith(shown):
            self.emit(TextDelta, text[len(shown) :])

    def _shown(self, kind: str) -> str:
        return clean("".join(piece for item in self._items if item.fields.get("type") == kind for piece in item.pieces))

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for item in self._items:
            fields, streamed = clean_json(item.fields), "".join(item.pieces)
            match fields.get("type"):
                case "message":
                    content = fields.get("content") or ()
                    if declined := [block for block in content if block.get("type") == "refusal"]:
                        raise refusal(str(declined[0].get("refusal") or "the model declined"))
                    if text := "".join(block.get("text") or "" for block in content) or streamed:
                        parts.append(TextPart(text, _only(fields, "id", "phase")))
                case "reasoning":
                    blocks = fields.get("summary") or fields.get("content") or ()
                    text = "\n\n".join(block.get("text") or "" for block in blocks) or streamed
                    native = _only(fields, "type", "id", "summary", "content", "encrypted_content") or {}
                    parts.append(ReasoningPart(text, {"summary": []} | native))
                case "function_call":
                    whole = fields.get("arguments")
                    arguments = whole if item.done and whole else streamed or whole
                    kept = _only(fields, "id", "namespace")
                    parts.append(self.call(fields.get("call_id"), fields.get("name"), arguments, kept))
                case _ if item.done:
                    parts.append(OpaquePart(fields))
        return parts

    def usage(self) -> Usage:
        usage = self._usage
        return Usage(
            count(usage, "input_tokens"),
            count(usage, "output_tokens"),
            count(usage, "input_tokens_details", "cached_tokens"),
            count(usage, "input_tokens_details", "cache_write_tokens"),
            count(usage, "output_tokens_details", "reasoning_tokens"),
            self.origin,
            dollars(usage),
        )


def _id_of(fields: Json) -> str | None:
    return fields.get("id") or fields.get("call_id")


def _only(fields: Json, *names: str) -> Json | None:
    return {name: fields[name] for name in names if fields.get(name)} or None
