"""The model, and its requests."""

import re
from typing import Unpack

from perdure.models.hosted import HostedModel
from perdure.models.media import IMAGES, PDF, type_of, url_of
from perdure.models.options import Options
from perdure.models.presets import Service
from perdure.models.reader import Json
from perdure.models.responses.reply import ResponsesReader
from perdure.models.schemas import OPENAI_SCHEMA_MODELS, openai_format
from perdure.models.thinking import OPENAI_UNTHINKING, openai_effort
from perdure.models.writer import Result, Writer, arguments_of, declare, present, spell_choice
from perdure.ports.model import ModelRequest
from perdure.types.errors import ConfigError
from perdure.types.messages import MediaPart, OpaquePart, Part, ReasoningPart, TextPart, ToolCallPart

_LEAST_OUTPUT_LIMIT = 16


class OpenAIResponses(HostedModel):
    """A model on OpenAI's Responses API, or on any server like it."""

    provider = "openai"
    service = Service(
        "https://api.openai.com/v1",
        ("OPENAI_BASE_URL",),
        ("OPENAI_API_KEY",),
        media=(*IMAGES, PDF),
        media_urls=(*IMAGES, PDF),
    )
    native_output_models = OPENAI_SCHEMA_MODELS

    def __init__(self, name: str, **options: Unpack[Options]) -> None:
        if options.get("stop"):
            raise ConfigError("the Responses API has no stop sequences; use OpenAIChat")
        super().__init__(name, **options)

    def route(self) -> tuple[str, dict[str, str]]:
        return "/responses", {}

    def writer(self, request: ModelRequest, distrust: frozenset[str]) -> "ResponsesWriter":
        return ResponsesWriter(self, request, distrust)


class ResponsesWriter(Writer[OpenAIResponses]):
    history_field = "input"
    call_id = re.compile(r"[a-zA-Z0-9_-]{1,64}")

    def settings(self, request: ModelRequest) -> Json:
        model = self.model
        effort = openai_effort(model.name, request.thinking_level)
        limit = request.max_output_tokens or model.max_output_tokens
        schema = request.output_schema
        return present(
            model=model.name,
            stream=True,
            store=False,  # the journal is the memory, so reasoning has to come back to us, encrypted
            include=None if re.match(OPENAI_UNTHINKING, model.name) else ["reasoning.encrypted_content"],
            max_output_tokens=limit and max(limit, _LEAST_OUTPUT_LIMIT),
            temperature=model.temperature,
            top_p=model.top_p,
            reasoning=effort and present(effort=effort, summary=None if request.thinking_level == "off" else "auto"),
            text=schema and {"format": {"type": "json_schema", **openai_format(schema)}},
            instructions=request.instructions,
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
