"""The model, and its requests."""

import re
from typing import Unpack

from perdure.models.chat.reply import ChatReader
from perdure.models.concessions import Refused
from perdure.models.hosted import HostedModel
from perdure.models.media import base64_of, type_of, url_of
from perdure.models.options import Options
from perdure.models.presets import CHAT_MEDIA, PRESETS, ChatService
from perdure.models.reader import Json
from perdure.models.schemas import OPENAI_SCHEMA_MODELS, openai_format
from perdure.models.thinking import Thinking, nearest, openai_thinking
from perdure.models.thoughts import CLOSINGS
from perdure.models.writer import Result, Writer, arguments_of, declare, present, shown_after, spell_choice
from perdure.ports.model import ModelRequest
from perdure.types.messages import MediaPart, OpaquePart, Part, ReasoningPart, TextPart, ToolCallPart
from perdure.types.settings import ThinkingLevel
from perdure.types.text import clean


class OpenAIChat(HostedModel):
    """A model on OpenAI's Chat Completions API, or on any server like it. `preset` names one that perdure knows."""

    service: ChatService
    presets = PRESETS
    protocol_media = CHAT_MEDIA
    native_output_models = OPENAI_SCHEMA_MODELS

    def __init__(self, name: str, *, preset: str = "openai-chat", **options: Unpack[Options]) -> None:
        super().__init__(name, preset=preset, **options)

    def route(self) -> tuple[str, dict[str, str]]:
        return "/chat/completions", {}

    def writer(self, request: ModelRequest, refused: Refused) -> "ChatWriter":
        return ChatWriter(self, request, refused)

    def takes(self, media: MediaPart, from_tool: bool = False) -> bool:
        # Few models hear, and the rest refuse the whole request: too much to risk for what the user did not send.
        unheard = from_tool and type_of(media).startswith("audio/") and "audio" not in self.name
        return super().takes(media) and not (unheard and self._media is None)


class ChatWriter(Writer[OpenAIChat]):
    def __init__(self, model: OpenAIChat, request: ModelRequest, refused: Refused) -> None:
        super().__init__(model, request, refused if model.service.heeds_tool_choice else refused | {"tool_choice"})
        self.call_id = re.compile(model.service.call_id)
        self._after_tool = False
        if self.instructions:
            self.add([{"role": "system", "content": clean(self.instructions)}])

    def settings(self, request: ModelRequest) -> Json:
        model, service = self.model, self.model.service
        fields = {"model": model.name, "stream": True, **self.sampling()}
        if model.stop:
            fields["stop"] = model.stop
        if service.asks_for_usage and "usage" not in self.refused:
            fields["stream_options"] = {"include_usage": True}
        if limit := request.max_output_tokens or model.max_output_tokens:
            is_new = bool(re.match(service.new_limit_models, model.name)) != (
                "the output limit's usual name" in self.refused
            )
            fields["max_completion_tokens" if is_new else "max_tokens"] = limit
        if "reasoning with tools" in self.refused:
            fields["reasoning_effort"] = "none"
        elif thinking := self.choose_thinking(self._ways_to_think(request.thinking_level)):
            own = service.thinking.get("off" if thinking.effort == "none" else thinking.effort)
            fields |= own or {"reasoning_effort": thinking.effort}
        if model.cache and model.name.startswith(service.cached_on_request):
            fields["cache_control"] = {"type": "ephemeral"}
        if request.output_schema:
            fields["response_format"] = {"type": "json_schema", "json_schema": openai_format(request.output_schema)}
        if request.tools:
            fields["tools"] = [{"type": "function", "function": declare(tool)} for tool in request.tools]
        choice = spell_choice(
            request,
            none="none",
            required="required",
            named=lambda name: {"type": "function", "function": {"name": name}},
        )
        return fields | present(tool_choice=choice)

    def _ways_to_think(self, level: ThinkingLevel | None) -> list[Thinking]:
        if level and level in self.model.service.thinking:  # the service has the say, whatever the model's name
            return [Thinking("reasoning effort", effort) for effort in nearest("none" if level == "off" else level)]
        return openai_thinking(self.model.family, level)

    def user(self, parts: list[TextPart | MediaPart]) -> list[Json]:
        bridge = self._after_tool and not self.model.service.user_may_follow_tool
        self._after_tool = False
        message = {"role": "user", "content": user_content(parts)}
        return [{"role": "assistant", "content": "OK."}, message] if bridge else [message]

    def assistant(self, parts: list[Part]) -> list[Json]:
        self._after_tool = False
        message: Json = {"role": "assistant"}
        text, calls, blocks = "", [], []
        for part in parts:
            if type(part) is TextPart:
                text += part.text
            elif type(part) is ToolCallPart:
                id, name = self.name_call(part)
                function = {"name": name, "arguments": arguments_of(part)}
                calls.append({"id": id, "type": "function", "function": function, **(part.native or {})})
            elif type(part) is OpaquePart:
                blocks.append(part.native)
            elif type(part) is ReasoningPart and part.native:
                if details := part.native.get("details"):
                    message["reasoning_details"] = details
                elif tag := part.native.get("tag"):
                    if ToolCallPart in map(type, parts):  # a tool loop needs it, and gets it as it came
                        text += f"{tag}{part.text}{CLOSINGS[tag]}"
                elif part.native.get("field") == "content":
                    blocks.append({"type": "thinking", "thinking": [{"type": "text", "text": part.text}]})
                elif self.tool_names:  # only a tool loop needs it, and some servers refuse it anywhere else
                    message[part.native["field"]] = part.text
        if blocks:
            message["content"] = [*blocks, {"type": "text", "text": text}] if text else blocks
        else:
            message["content"] = text or (None if calls else "")
        if calls:
            message["tool_calls"] = calls
        if self.model.service.needs_reasoning and self.tool_names:
            message.setdefault("reasoning_content", "")
        return [message]

    def results(self, results: list[Result]) -> list[Json]:
        self._after_tool = True
        messages = [{"role": "tool", "tool_call_id": result.id, "content": result.text} for result in results]
        return messages + self.user(shown) if (shown := shown_after(results)) else messages

    def reader(self) -> ChatReader:
        return ChatReader(self.model.id, self.tool_names)


def user_content(parts: list[TextPart | MediaPart]) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], TextPart):
        return parts[0].text
    return [_block(part) for part in parts] or ""


def _block(part: TextPart | MediaPart) -> Json:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    family, _, subtype = type_of(part).partition("/")
    if family == "image":
        return {"type": "image_url", "image_url": {"url": url_of(part)}}
    if family == "audio" and not part.url:
        audio = {"data": base64_of(part), "format": "mp3" if subtype == "mpeg" else subtype}
        return {"type": "input_audio", "input_audio": audio}
    return {"type": "file", "file": {"filename": part.filename or f"document.{subtype}", "file_data": url_of(part)}}
