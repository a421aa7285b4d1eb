"""The model, and its requests."""

from typing import Unpack
from urllib.parse import quote

import msgspec

from perdure.models.concessions import Refused
from perdure.models.gemini.reply import GeminiReader
from perdure.models.hosted import HostedModel
from perdure.models.media import PDF, base64_of, type_of
from perdure.models.options import Options
from perdure.models.presets import Service
from perdure.models.reader import Json
from perdure.models.schemas import gemini_schema
from perdure.models.thinking import gemini_thinking
from perdure.models.writer import Result, Writer, arguments_of, declare, present, shown_after, spell_choice
from perdure.ports.model import ModelReply, ModelRequest
from perdure.types.messages import MediaPart, OpaquePart, Part, ReasoningPart, TextPart, ToolCallPart

_MEDIA = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", PDF, "audio/*", "video/*")
_SCHEMA = "parametersJsonSchema"
_UNSIGNED = "skip_thought_signature_validator"  # what Google asks for on a call that this model did not sign
_PRESETS = {
    "gemini": Service(
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL"),
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        media=_MEDIA,
        media_urls=_MEDIA,
        key_header="x-goog-api-key",
    ),
    "vertex": Service(
        "", ("GOOGLE_VERTEX_BASE_URL",), (), media=_MEDIA, media_urls=_MEDIA, default_path="/v1beta1", cloud="vertex"
    ),
}


class Gemini(HostedModel):
    """A model on Google's Gemini API."""

    provider = "gemini"
    presets = _PRESETS
    protocol_media = _MEDIA
    native_output_models = r"(models/)?gemini-[3-9]"

    def __init__(self, name: str, *, preset: str = "gemini", **options: Unpack[Options]) -> None:
        super().__init__(name, preset=preset, **options)

    def route(self) -> tuple[str, dict[str, str]]:
        is_whole = self.name.startswith(("models/", "tunedModels/", "endpoints/", "publishers/"))
        resource = self.name if is_whole else f"models/{self.name}"
        if not self.service.cloud:
            resource = f"v1beta/{resource}"
        elif resource.startswith("models/"):
            resource = f"publishers/google/{resource}"
        return f"/{quote(resource)}:streamGenerateContent?alt=sse", {}

    def writer(self, request: ModelRequest, refused: Refused) -> "GeminiWriter":
        return GeminiWriter(self, request, refused)


class GeminiWriter(Writer[Gemini]):
    history_field = "contents"

    def settings(self, request: ModelRequest) -> Json:
        model = self.model
        # A forced call is refused together with a schema for the answer, which it could not use anyway.
        schema = request.output_schema if request.tool_choice in ("auto", "none") else None
        functions = [declare(tool, _SCHEMA) for tool in request.tools]
        for function in functions:
            function[_SCHEMA] = gemini_schema(function[_SCHEMA])
        choice = spell_choice(
            request,
            none={"mode": "NONE"},
            required={"mode": "ANY"},
            named=lambda name: {"mode": "ANY", "allowedFunctionNames": [name]},
        )
        sampling = self.sampling()
        thinking = self.choose_thinking(gemini_thinking(model.name, request.thinking_level))
        return present(
            generationConfig=present(
                maxOutputTokens=request.max_output_tokens or model.max_output_tokens,
                temperature=sampling.get("temperature"),
                topP=sampling.get("top_p"),
                stopSequences=model.stop,
                thinkingConfig=thinking and thinking.fields,
                responseMimeType=schema and "application/json",
                responseJsonSchema=schema and gemini_schema(schema),
            ),
            systemInstruction=request.instructions and {"parts": [{"text": request.instructions}]},
            tools=functions and [{"functionDeclarations": functions}],
            toolConfig=choice and {"functionCallingConfig": choice},
        )

    def user(self, parts: list[TextPart | MediaPart]) -> list[Json]:
        return [{"role": "user", "parts": [_part(part) for part in parts] or [{"text": "(empty)"}]}]

    def assistant(self, parts: list[Part]) -> list[Json]:
        written: list[Json] = []
        needs_signature = True
        for part in parts:
            if type(part) is TextPart and (part.text or part.native):
                written.append({"text": part.text, **(part.native or {})})
            elif type(part) is ReasoningPart and part.native and "thoughtSignature" in part.native:
                written.append({"text": part.text, "thought": True, **part.native})
            elif type(part) is ToolCallPart:
                id, name = self.name_call(part)
                signature = part.native or ({"thoughtSignature": _UNSIGNED} if needs_signature else {})
                needs_signature = False  # only the first call of a batch has one
                call = {"id": id, "name": name, "args": msgspec.Raw(arguments_of(part))}
                written.append({"functionCall": call, **signature})
            elif type(part) is OpaquePart:
                written.append(part.native)
        return [{"role": "model", "parts": written}] if written else []

    def results(self, results: list[Result]) -> list[Json]:
        parts = [
            {"functionResponse": {"id": id, "name": name, "response": {"error" if is_error else "output": text}}}
            for id, name, text, is_error, _ in results
        ]
        # Media go in a message of their own, which models of every generation take.
        shown = shown_after(results)
        return [{"role": "user", "parts": parts}, *(self.user(shown) if shown else ())]

    def sequel(self, reply: ModelReply, paused_at: str) -> bytes | None:
        return b"".join((self.open_with({**self.fields, "continuationToken": paused_at}), self.history, b"]}"))

    def reader(self) -> GeminiReader:
        return GeminiReader(self.model.id, self.tool_names)


def _part(part: TextPart | MediaPart) -> Json:
    if isinstance(part, TextPart):
        return {"text": part.text}
    kind = type_of(part)
    if part.url:
        return {"fileData": present(fileUri=part.url, mimeType=None if "*" in kind else kind)}
    return {"inlineData": {"mimeType": kind, "data": base64_of(part)}}
