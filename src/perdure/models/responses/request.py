"""The model, and its requests."""

import re
from typing import Unpack

from msgspec.structs import replace

from perdure.models.concessions import Refused
from perdure.models.hosted import HostedModel
from perdure.models.media import IMAGES, PDF, type_of, url_of
from perdure.models.options import Options
from perdure.models.presets import OPENAI_ACCOUNT, PRESETS, Service
from perdure.models.reader import Json
from perdure.models.responses.reply import ResponsesReader
from perdure.models.schemas import OPENAI_SCHEMA_MODELS, openai_format
from perdure.models.thinking import OPENAI_UNTHINKING, openai_thinking
from perdure.models.writer import Result, Writer, arguments_of, declare, present, spell_choice
from perdure.ports.model import ModelRequest
from perdure.types.errors import ConfigError
from perdure.types.messages import MediaPart, OpaquePart, Part, ReasoningPart, TextPart, ToolCallPart
from perdure.types.text import clean

_LEAST_OUTPUT_LIMIT = 16
_INSTRUCTIONS_IN_INPUT = (
    r"gpt-(6\.([2-9]|\d\d)|[7-9]|\d\d\b(?!-turbo))"  # these read the field last, past the cached prefix
)
_MEDIA = (*IMAGES, PDF)
_PRESETS = {
    "openai": Service(
        "https://api.openai.com/v1",
        ("OPENAI_BASE_URL",),
        ("OPENAI_API_KEY",),
        media=_MEDIA,
        media_urls=_MEDIA,
        header_variables=OPENAI_ACCOUNT,
    ),
    "azure": replace(PRESETS["azure"], provider="azure-responses", media=_MEDIA, media_urls=_MEDIA),
    "bedrock": replace(PRESETS["bedrock-chat"], default_path="/openai/v1", media=_MEDIA),
}


class OpenAIResponses(HostedModel):
    """A model on OpenAI's Responses API, or on any server like it."""

    provider = "openai"
    presets = _PRESETS
    protocol_media = _MEDIA
    native_output_models = OPENAI_SCHEMA_MODELS

    def __init__(self, name: str, *, preset: str = "openai", **options: Unpack[Options]) -> None:
        if options.get("stop"):
            raise ConfigError("the Responses API has no stop sequences; use OpenAIChat")
        super().__init__(name, preset=preset, **options)

    def route(self) -> tuple[str, dict[str, str]]:
        return "/responses", {}

    def writer(self, request: ModelRequest, refused: Refused) -> "ResponsesWriter":
        return ResponsesWriter(self, request, refused)


class ResponsesWriter(Writer[OpenAIResponses]):
    history_field = "input"
    call_id = re.compile(r"[a-zA-Z0-9_-]{1,64}")

    def __init__(self, model: OpenAIResponses, request: ModelRequest, refused: Refused) -> None:
        self._instructs_in_input = bool(re.match(_INSTRUCTIONS_IN_INPUT, model.family))
        super().__init__(model, request, refused)
        if self._instructs_in_input and self.instructions:
            self.add([{"role": "developer", "content": clean(self.instructions)}])

    def settings(self, request: ModelRequest) -> Json:
        model = self.model
        thinking = self.choose_thinking(openai_thinking(model.family, request.thinking_level))
        summary = None if request.thinking_level == "off" or "reasoning summaries" in self.refused else "auto"
        never_thinks = re.match(OPENAI_UNTHINKING, model.family) or "encrypted reasoning" in self.refused
        limit = request.max_output_tokens or model.max_output_tokens
        schema = request.output_schema
        return present(
            model=model.name,
            stream=True,
            store=False,  # the journal is the memory, so reasoning has to come back to us, encrypted
            include=None if never_thinks else ["reasoning.encrypted_content"],
            max_output_tokens=limit and max(limit, _LEAST_OUTPUT_LIMIT),
            **self.sampling(),
            reasoning=thinking and present(effort=thinking.effort, summary=summary),
            text=schema and {"format": {"type": "json_schema", **openai_format(schema)}},
            instructions=None if self._instructs_in_input else request.instructions,
            # Strict is the default, and would make every optional argument required.
            tools=[{"type": "function", **declare(tool), "strict": False} for tool in request.tools],
            tool_choice=spell_choice(
                request, none="none", required="required", named=lambda name: {"type": "function", "name": name}
            ),
        )

    def user(self, parts: list[TextPart | MediaPart]) -> list[Json]:
        return [{"role": "user", "content": _content(parts)}]

    def assistant(self, parts: list[Part]) -> list[Json]:
        """A reasoning item is refused without the item that followed it, and that item's id without the reasoning."""
        items: list[Json] = []
        waiting: list[Json] = []
        with_ids = False
        for part in parts:
            native = getattr(part, "native", None) or {}
            if type(part) is ReasoningPart:
                # Nothing is stored on the server, so an item that is only an id refers to nothing.
                if native.get("encrypted_content") or native.get("content"):
                    waiting.append(native)
                continue
            if waiting:
                with_ids = bool(native)
                items += waiting if with_ids else ()
                waiting = []
            if not with_ids and type(part) is not OpaquePart:
                native = {name: value for name, value in native.items() if name != "id"}
            if type(part) is TextPart and "id" in native:
                text = {"type": "output_text", "text": part.text, "annotations": []}
                items.append(
                    {"type": "message", "role": "assistant", "status": "completed", "content": [text]} | native
                )
            elif type(part) is TextPart and part.text:
                items.append({"role": "assistant", "content": part.text} | native)
            elif type(part) is ToolCallPart:
                id, name = self.name_call(part)
                call = {"type": "function_call", "call_id": id, "name": name, "arguments": arguments_of(part)}
                items.append(call | native)
            elif type(part) is OpaquePart:
                items.append(native)
        return items

    def results(self, results: list[Result]) -> list[Json]:
        return [
            {
                "type": "function_call_output",
                "call_id": result.id,
                "output": _content([TextPart(result.text), *result.media]) if result.media else result.text,
            }
            for result in results
        ]

    def reader(self) -> ResponsesReader:
        return ResponsesReader(self.model.id, self.tool_names)


def _content(parts: list[TextPart | MediaPart]) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], TextPart):
        return parts[0].text
    return [_block(part) for part in parts if isinstance(part, MediaPart) or part.text] or ""


def _block(part: TextPart | MediaPart) -> Json:
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text}
    if type_of(part).startswith("image/"):
        return {"type": "input_image", "image_url": url_of(part), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": part.filename or "document.pdf", "file_data": url_of(part)}
