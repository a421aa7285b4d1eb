"""The bodies of the REST routes, from which the OpenAPI description is made."""

from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import Header, Path
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from perdure.journal.entries import SessionStatus, WaitKind
from perdure.types.input import AgentInput

MAX_PARTS = 10_000  # of one message
_MOST_FIELDS = 100
InPath = Annotated[str, Path(description="Percent-encoded, slashes included."), AfterValidator(lambda v: unquote(v))]
IdempotencyKey = Annotated[
    str | None,
    Header(alias="Idempotency-Key", max_length=256, description="A repeat with the same key does nothing new."),
]
RunStatus = Literal["queued", "running", "paused", "waiting", "finished", "interrupted", "failed"]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)  # a misspelt field must not be taken for a missing one

    @model_validator(mode="before")
    @classmethod
    def _with_few_complaints(cls, body: object) -> object:
        """Each unknown field makes an error of its own, and only the first few are shown."""
        if isinstance(body, dict) and len(body) > _MOST_FIELDS:
            return dict(islice(body.items(), _MOST_FIELDS))
        return body


class NewSession(_Request):
    agent: str | None = Field(default=None, description="May be left out if only one is served.")
    metadata: dict[str, Any] = {}


class Prompt(_Request):
    input: str | list[str | dict[str, Any]] | dict[str, Any] = Field(
        description="Text, a list of content parts such as OpenAI's, or a JSON object, such as a workflow's arguments."
    )

    @field_validator("input", mode="wrap")
    @classmethod
    def _with_one_complaint(cls, value: object, validate: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, list) and len(value) > MAX_PARTS:
            raise PydanticCustomError("input", f"may have {MAX_PARTS:,} parts; join the texts")
        try:
            return validate(value)
        except ValidationError:  # which would list how it fails to be each of them
            raise PydanticCustomError("input", "must be text, a list of content parts or a JSON object") from None

    def to_input(self) -> AgentInput:
        return AgentInput.multimodal(self.input) if isinstance(self.input, list) else AgentInput.of(self.input)


class Approval(_Request):
    arguments: dict[str, Any] | None = Field(default=None, description="In place of those that the model gave.")


class Denial(_Request):
    reason: str = Field(default="", description="The model is told.")


class Answer(_Request):
    value: Any = Field(description="It must fit the question's schema.")


class Signal(_Request):
    name: str
    value: Any = None


class Fork(_Request):
    turn: int | None = Field(
        default=None, ge=0, description="How many of the model's replies to keep. By default, all."
    )


class SessionSummary(BaseModel):
    id: str
    agent: str
    status: SessionStatus
    title: str = Field(description="The start of its first prompt.")
    metadata: dict[str, Any]
    parent: str | None = Field(description="Of a sub-agent's or a step's session.")
    forked_from: str | None
    entries: int = Field(description="The `seq` of its last stored event.")
    total_tokens: int
    cost: float | None = Field(description="Dollars, or null if some price is not known.")
    created_ms: int
    updated_ms: int


class SessionPage(BaseModel):
    sessions: list[SessionSummary]
    next: str | None = Field(description="Give it as `after` for the next page.")


class PendingCall(BaseModel):
    id: str
    name: str
    arguments: dict[str, Any]
    agent: str
    reason: str
    is_repeat: bool = Field(description="The same call has started before, with an unknown outcome.")
    raised_at: datetime
    expires_at: datetime | None = Field(description="From then on it counts as denied.")


class Wait(BaseModel):
    id: str
    kind: WaitKind
    name: str = Field(description="The question's text, or the signal's name.")
    value_schema: dict[str, Any] | None = Field(alias="schema", description="Of the answer or the signal's value.")
    workflow: str = Field(description="The one that waits, perhaps a nested one.")
    raised_at: datetime
    expires_at: datetime | None = Field(description="When a timer is up, or the others time out.")


class WaitList(BaseModel):
    waits: list[Wait]


class Queued(BaseModel):
    run: str | None = Field(description="Null for steering.")
    text: str
    not_before: datetime | None = Field(default=None, exclude_if=lambda at: at is None, description="If it is delayed.")


class BackgroundTask(BaseModel):
    id: str
    name: str
    arguments: dict[str, Any]
    status: Literal["running", "paused", "waiting"]
    started_at: datetime
    session_id: str = Field(description="Of its own journal.")
    pending: list[PendingCall]
    waits: list[Wait]


def _left_out_if_empty() -> Any:
    return Field(default=[], exclude_if=lambda items: not items, description="Left out if there is none.")


class Session(SessionSummary):
    pending: list[PendingCall]
    queued: list[Queued]
    waits: list[Wait] = _left_out_if_empty()
    background: list[BackgroundTask] = _left_out_if_empty()


class ToolResult(BaseModel):
    call_id: str
    name: str
    outcome: str
    output: dict[str, Any] = Field(description="The API rendering of the tool's output model.")


class Step(BaseModel):
    id: str
    kind: Literal["call", "run", "now"] | WaitKind
    name: str
    arguments: dict[str, Any] = {}
    outcome: str | None = Field(default=None, description="Null while it is open.")
    value: Any = Field(default=None, description="Its result, error, answer or signal.")
    started_at: datetime
    ended_at: datetime | None = None


class Run(BaseModel):
    id: str
    session: str
    status: RunStatus
    output: Any = Field(default=None, description="The answer: text, or the JSON of a typed result.")
    error: str | None = None
    pending: list[PendingCall] = []
    waits: list[Wait] = []
    tools: list[ToolResult] = []
    steps: list[Step] = Field(default=[], description="Of a workflow, in the order in which they began.")
    input_tokens: int = 0
    output_tokens: int = 0


class Served(BaseModel):
    name: str
    aliases: list[str]
    kind: Literal["agent", "workflow"]
    description: str = ""
    parameters: dict[str, Any] | None = Field(default=None, description="The schema of a workflow's arguments.")


class ServedList(BaseModel):
    agents: list[Served]


class Cause(BaseModel):
    code: str
    message: str
    session: str | None


class Error(BaseModel):
    error: Cause
