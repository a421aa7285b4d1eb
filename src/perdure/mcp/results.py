"""MCP results as output models."""

from __future__ import annotations

from typing import TYPE_CHECKING

from perdure.outputs import ErrorOutputModel, MediaOutputModel, TextOutputModel, ToolOutputModel
from perdure.outputs.wrap import wrap
from perdure.types.text import clean

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


def to_output(result: CallToolResult) -> ToolOutputModel:
    outputs = [_block(block) for block in result.content]
    texts = [output.content for output in outputs if isinstance(output, TextOutputModel)]
    # Structured content repeats the text, when there is any.
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        outputs.append(wrap(result.structured_content))
    if result.is_error:
        message = "\n".join(output.handle_console() for output in outputs) or "The tool failed, and gave no reason."
        return ErrorOutputModel(error_type="MCPToolError", message=message)
    if texts and len(texts) == len(outputs):
        return TextOutputModel(content="\n".join(texts))
    return outputs[0] if len(outputs) == 1 else wrap(outputs or None)


def _block(block: ContentBlock) -> ToolOutputModel:
    from mcp import types

    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return TextOutputModel(content=clean(text))
        case types.ImageContent() | types.AudioContent():
            return MediaOutputModel(media_type=block.mime_type, base64_data=block.data)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return MediaOutputModel(
                media_type=resource.mime_type or "application/octet-stream",
                base64_data=resource.blob,
                filename=str(resource.uri).rpartition("/")[2] or None,
            )
        case types.ResourceLink():
            about = f": {block.description}" if block.description else ""
            return TextOutputModel(content=clean(f"{block.name} <{block.uri}>{about}"))
    return wrap(block)
