"""How a tool whose work is done elsewhere, as an MCP server's is, passes that side's questions on to a person."""

from typing import Any, Protocol

from msgspec import Struct


class Question(Struct, frozen=True):
    text: str
    schema: dict[str, Any]  # of the answer
    asker: str  # who wants to know


class Pause(Struct, frozen=True):
    """What a tool returns when it has stopped cleanly to ask. It is run again, in any process, once all is answered."""

    questions: dict[str, Question]
    state: str | None = None


class Reply(Struct, frozen=True):
    question: Question
    is_answered: bool = False  # or else it has expired
    value: Any = None


class Questions(Protocol):
    """`ctx.internal.questions`, in a call of a tool that `asks_questions`, if anyone could answer."""

    audience: object  # the same for calls whose questions are shown in one session
    state: str | None  # of the pause that this call goes on from
    replies: dict[str, Reply]  # to that pause's questions

    async def ask(self, question: Question) -> Reply:
        """Wait for an answer while the call stays under way. The question is lost if the process is."""
        ...
