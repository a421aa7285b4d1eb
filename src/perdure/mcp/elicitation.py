"""A server's requests for input, as questions in the session of the call that caused them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from perdure.context.questions import Question, Questions, Reply
from perdure.types.text import clean, clean_json

if TYPE_CHECKING:
    from mcp import types

_LATE_QUESTION_SECONDS = 5  # for which a server may still ask about a request that was cancelled
_logger = logging.getLogger("perdure")


def to_question(params: types.ElicitRequestParams, server: str) -> Question:
    """Its answer is an object, or None to decline. A field with a default may be left out."""
    if params.mode == "url":
        return Question(
            clean(f"{params.message}\n{params.url}"), {"type": ["object", "null"], "properties": {}}, server
        )
    schema = {"properties": {}, **clean_json(params.requested_schema), "type": ["object", "null"]}
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] or () if name not in _defaults(schema)]
    return Question(clean(params.message), schema, server)


def to_result(reply: Reply | None) -> types.ElicitResult:
    """None: nobody could be asked."""
    from mcp.types import ElicitResult

    if reply is None or not reply.is_answered or reply.value is None:
        return ElicitResult(action="decline" if reply and reply.is_answered else "cancel")
    schema = reply.question.schema
    content = _defaults(schema) | {name: value for name, value in reply.value.items() if name in schema["properties"]}
    return ElicitResult(action="accept", content=content)


def _defaults(schema: dict[str, Any]) -> dict[str, Any]:
    fields = schema["properties"].items()
    return {name: one["default"] for name, one in fields if isinstance(one, dict) and one.get("default") is not None}


@dataclass(eq=False)
class _Request:
    questions: Questions | None
    number: int = field(default_factory=count().__next__)
    asking: int = 0  # open questions that are taken to be its own
    has_ended: bool = False
    was_cancelled: bool = False

    @property
    def audience(self) -> object:
        return self if self.questions is None else self.questions.audience


_sent_by: ContextVar[_Request | None] = ContextVar("perdure_mcp_request", default=None)


class QuestionRouter:
    """For the legacy protocol, in which a server asks while the request stays open.

    A question that comes in a request's own HTTP response is that request's. Any other names no request, and may be
    for any that is open. It is held back until those that are left belong to one session, so no other ever sees it.
    """

    def __init__(self, server: str) -> None:
        self._server = server
        self._open: set[_Request] = set()
        self._held: list[set[_Request]] = []  # for each question that is held back, the requests that it may be for
        self._change = asyncio.Event()

    @contextmanager
    def request(self, questions: Questions | None) -> Iterator[None]:
        self._open.add(request := _Request(questions))
        token = _sent_by.set(request)  # the SDK reads a response in the context of its request
        try:
            yield
        except asyncio.CancelledError:
            request.was_cancelled = True
            raise
        finally:
            _sent_by.reset(token)
            request.has_ended = True
            if request.was_cancelled:
                asyncio.get_running_loop().call_later(_LATE_QUESTION_SECONDS, self._open.discard, request)
            else:
                self._open.discard(request)
            self._announce_change()

    async def elicit(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        candidates = {own} if (own := _sent_by.get()) else set(self._open)
        while (request := await self._place(candidates)) and request.questions:
            request.asking += 1
            try:
                reply = await request.questions.ask(to_question(params, self._server))
            finally:
                request.asking -= 1
            if reply.is_answered or not request.has_ended:  # else it was for another call of the same session
                return to_result(reply)
        return to_result(None)

    async def _place(self, candidates: set[_Request]) -> _Request | None:
        self._held.append(candidates)
        try:
            while len(audiences := _audiences(candidates)) > 1:
                rivals = [other for other in self._held if _audiences(other) <= audiences]
                is_stuck = len(rivals) >= len(audiences) and rivals[-1] is candidates  # none of them may ever end
                if is_stuck or any(request.was_cancelled for request in candidates):
                    _logger.warning(
                        "The MCP server %r asked a question that could be for any of several sessions, so it was "
                        "cancelled. With tenant=lambda ctx: ctx.session_id each has its own connection.",
                        self._server,
                    )
                    return None
                await self._change.wait()
        finally:
            self._held = [other for other in self._held if other is not candidates]
        # A question is asked anew if the call that was taken for its own ends first, so the likeliest is chosen.
        still_open = (request for request in candidates if not request.has_ended)
        return min(still_open, key=lambda request: (request.asking, request.number), default=None)

    def _announce_change(self) -> None:
        self._change.set()
        self._change = asyncio.Event()


def _audiences(requests: set[_Request]) -> set[object]:
    return {request.audience for request in requests if request.was_cancelled or not request.has_ended}
