"""What a front end's request says, in no protocol's terms."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct, field

from perdure.journal.codec import to_json
from perdure.journal.entries import ApprovalDecided, Client, ClientToolSpec
from perdure.types.errors import ConfigError
from perdure.types.input import AgentInput
from perdure.types.messages import Message
from perdure.types.text import clean
from perdure.types.wire import json_object

Json = dict[str, Any]
SESSION_HEADER = "perdure-session"
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_TOOL_BYTES = 500_000
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class UserMessage(Struct, frozen=True):
    id: str
    content: str | list[Json]  # text, or content parts

    def to_input(self) -> AgentInput:
        return AgentInput.text(self.content) if isinstance(self.content, str) else AgentInput.multimodal(self.content)

    def to_messages(self) -> list[Message]:
        return [self.to_input().to_message()]


class OtherMessage(Struct, frozen=True):
    """A reply or a result. It is read only from a thread's first request, after which the journal is the history."""

    id: str
    to_messages: Callable[[], list[Message]]


class Result(Struct, frozen=True):
    value: Any
    is_error: bool = False


class FrontRequest(Struct):
    """Each of its results, decisions and answers counts only if the run is waiting for exactly that."""

    messages: list[UserMessage | OtherMessage]
    client: Client
    results: dict[str, Result] = field(default_factory=dict)  # by the call's id
    decisions: list[ApprovalDecided] = field(default_factory=list)
    answers: dict[str, Any] = field(default_factory=dict)  # by the question's id
    declined: set[str] = field(default_factory=set)  # questions that will get no answer
    context: str = ""  # for the model to read
    state: Any = None
    wants_new_reply: Literal["yes", "no", "if_it_has_had_one"] = "no"  # to a last message that is not new


def client_tools(declared: Iterable[tuple[object, object, object]]) -> tuple[ClientToolSpec, ...]:
    """From each tool's name, description and JSON Schema."""
    tools: dict[str, ClientToolSpec] = {}
    size = 0
    for name, description, schema in declared:
        if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)):
            raise ConfigError(f"A tool's name must be 1 to 64 letters, digits, '_', '.' or '-', not {name!r:.80}")
        if name in tools:
            raise ConfigError(f"Two of the request's tools are called {name}; rename one")
        if not isinstance(description, str | None):
            raise ConfigError(f"The description of the tool {name} must be text")
        parameters = {"type": "object", "properties": {}} | json_object(schema or {}, f"The schema of the tool {name}")
        if parameters["type"] != "object" or not isinstance(parameters["properties"], dict):
            raise ConfigError(f'The schema of the tool {name} must have "type": "object", and its properties by name')
        tools[name] = ClientToolSpec(name, clean(description or ""), parameters)
        size += len(to_json(tools[name]))
        if len(tools) > MAX_TOOLS or size > MAX_TOOL_BYTES:
            raise ConfigError(f"A request may have {MAX_TOOLS} tools, of {MAX_TOOL_BYTES:,} bytes in all. Send fewer.")
    return tuple(tools.values())
