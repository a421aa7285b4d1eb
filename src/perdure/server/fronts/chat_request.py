"""Reading a Chat Completions request."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from perdure.engine.agents.loop import AgentProgram
from perdure.engine.core.scope import Runnable
from perdure.journal.entries import Client
from perdure.journal.transcript import from_client
from perdure.models import from_openai
from perdure.server.fronts.request import MAX_MESSAGES, Json, client_tools
from perdure.tools.base import without_prose
from perdure.types.errors import ConfigError
from perdure.types.input import AgentInput
from perdure.types.messages import MediaPart, Message
from perdure.types.wire import require_json

_AFTER_RESULTS = {"role": "user", "content": "Continue."}
_ADDED_BY_STRICT_MODE = ("additionalProperties", "required", "default")


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatFunction(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class ChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: ChatFunction


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}


class ChatRequest(BaseModel):
    """Other fields, such as `temperature`, are ignored: the agent has its own."""

    model: str = Field(description="The agent's name.")
    messages: list[Json] = Field(
        min_length=1, max_length=MAX_MESSAGES, fail_fast=True, examples=[[{"role": "user", "content": "Hello"}]]
    )
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    tools: list[ChatTool] | None = Field(default=None, fail_fast=True, description="Those that the client runs.")
    tool_choice: Literal["auto", "none", "required"] | ChatTool | None = None
    response_format: ResponseFormat | None = None


def client_of(body: ChatRequest) -> Client:
    functions = [tool.function for tool in body.tools or ()]
    tools = client_tools((one.name, one.description, one.parameters) for one in functions)
    if isinstance(choice := body.tool_choice or "auto", str):
        return Client() if choice == "none" else Client(tools, choice)
    if all(tool.name != choice.function.name for tool in tools):
        raise ConfigError(f"tool_choice names {choice.function.name[:80]!r}, which is not among the request's tools")
    return Client(tools, choice.function.name)


def check_response_format(body: ChatRequest, agent: Runnable[Any, Any]) -> None:
    """The agent's `output` decides what it answers, so a request may ask only for that."""
    if (wanted := body.response_format) is None or wanted.type == "text":
        return
    output = agent.internal.definition.output if isinstance(agent.internal, AgentProgram) else None
    if output is None or not output.is_object:
        remedy = "Leave it out, or serve an agent whose output= is that type"
        raise ConfigError(
            f"response_format asks for a JSON object, and {agent.name} does not answer with one. {remedy}."
        )
    require_json(schema := wanted.json_schema.get("schema"), "response_format")
    if wanted.type == "json_schema" and _shape(without_prose(schema)) != _shape(without_prose(output.parameters)):
        remedy = 'Ask for that type, or for {"type": "json_object"}'
        raise ConfigError(f"response_format is not the schema of the output= of {agent.name}. {remedy}.")


def _shape(schema: Any, *, holds_names: bool = False) -> Any:
    if isinstance(schema, list):
        return list(map(_shape, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: _shape(value, holds_names=key == "properties" and not holds_names)
        for key, value in schema.items()
        if holds_names or key not in _ADDED_BY_STRICT_MODE or (key == "additionalProperties" and value is not False)
    }


def split_conversation(messages: list[Json]) -> tuple[list[Message], AgentInput]:
    """The history and the prompt. System messages become the user's: a client may not replace the instructions."""
    instructions, _ = from_openai(messages)
    said = [one for one in messages if one["role"] not in ("system", "developer")] or [{"role": None}]
    *earlier, last = [*said, _AFTER_RESULTS] if said[-1]["role"] == "tool" else said
    if last["role"] != "user" or not last["content"]:
        raise ConfigError("The last message must be the user's or a tool's result, and not empty")
    content = last["content"]
    prompt = AgentInput.text(content) if isinstance(content, str) else AgentInput.multimodal(content)
    _, history = from_openai(earlier)
    _require_web_addresses(history)
    return list(map(from_client, [Message.user(instructions), *history] if instructions else history)), prompt


def _require_web_addresses(history: list[Message]) -> None:
    """As for a prompt. A model's server might take any other address for one of its own files."""
    for message in history:
        for part in (*message.parts, *(one for result in message.tool_results for one in result.media)):
            if isinstance(part, MediaPart) and not (part.url or "http://").lower().startswith(("http://", "https://")):
                raise ConfigError("An image's url must start with https://, http:// or data:")
