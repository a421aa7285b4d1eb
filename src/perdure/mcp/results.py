"""What a server sends, as output models and inputs."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure.outputs import ErrorOutputModel, MediaOutputModel, TextOutputModel, ToolOutputModel
from perdure.outputs.wrap import wrap
from perdure.types.input import AgentInput
from perdure.types.text import clean

if TYPE_CHECKING:
    from mcp import types


def to_output(result: types.CallToolResult) -> ToolOutputModel:
    outputs = [_block(block) for block in result.content]
    texts = [block.text for block in result.content if block.type == "text"]
    if result.structured_content is not None and not _is_repeated(result.structured_content, texts):
        outputs.append(wrap(result.structured_content))
    if result.is_error:
        message = "\n".join(output.handle_console() for output in outputs) or "The tool failed, and gave no reason."
        return ErrorOutputModel(error_type="MCPToolError", message=message)
    return _joined(outputs)


def resource_output(result: types.ReadResourceResult) -> ToolOutputModel:
    return _joined([_contents(contents) for contents in result.contents])


def describe_resource(resource: types.Resource | types.ResourceTemplate) -> str:
    from mcp import types

    address = resource.uri_template if isinstance(resource, types.ResourceTemplate) else resource.uri
    return clean(f"{resource.name} <{address}>" + (f": {resource.description}" if resource.description else ""))


def prompt_input(result: types.GetPromptResult) -> AgentInput:
    """All the messages as one input. If some are the assistant's, each is headed by its speaker."""
    is_dialogue = any(message.role != "user" for message in result.messages)
    parts: list[dict[str, str]] = []
    for message in result.messages:
        speaker = f"{message.role.capitalize()}: " if is_dialogue else ""
        if isinstance(output := _block(message.content), MediaOutputModel):
            parts.append({"type": "file", "url": f"data:{output.media_type};base64,{output.base64_data}"})
        else:
            parts.append({"type": "text", "content": speaker + output.handle_console()})
    if all(part["type"] == "text" for part in parts):
        return AgentInput.text("\n\n".join(part["content"] for part in parts))
    return AgentInput.multimodal(parts)


def _is_repeated(structured: Any, texts: list[str]) -> bool:
    """Whether the text already holds all of the structured content, as the protocol advises that it should."""
    if not texts:
        return False
    readings = [_readings(text) for text in texts]
    if any(structured in one for one in readings):
        return True
    if not isinstance(structured, dict) or len(structured) != 1:
        return False
    [value] = structured.values()  # a value that is no object comes under one key, and a list as a block for each item
    items = value if isinstance(value, list) and len(value) == len(texts) else None
    return any(value in one for one in readings) or bool(items and all(map(list.__contains__, readings, items)))


def _readings(text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return [text, json.loads(text)]
    return [text]


def _joined(outputs: list[ToolOutputModel]) -> ToolOutputModel:
    texts = [output.content for output in outputs if isinstance(output, TextOutputModel)]
    if texts and len(texts) == len(outputs):
        return TextOutputModel(content="\n".join(texts))
    return outputs[0] if len(outputs) == 1 else wrap(outputs or None)


def _block(block: types.ContentBlock) -> ToolOutputModel:
    from mcp import types

    match block:
        case types.TextContent():
            return TextOutputModel(content=clean(block.text))
        case types.ImageContent() | types.AudioContent():
            return MediaOutputModel(media_type=block.mime_type, base64_data=block.data)
        case types.EmbeddedResource():
            return _contents(block.resource)
        case types.ResourceLink():
            return TextOutputModel(content=describe_resource(block))
    return wrap(block)


def _contents(contents: types.TextResourceContents | types.BlobResourceContents) -> ToolOutputModel:
    from mcp import types

    if isinstance(contents, types.TextResourceContents):
        return TextOutputModel(content=clean(contents.text))
    return MediaOutputModel(
        media_type=contents.mime_type or "application/octet-stream",
        base64_data=contents.blob,
        filename=str(contents.uri).rpartition("/")[2] or None,
    )
