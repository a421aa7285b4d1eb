"""The tools through which a model uses a server."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from perdure.context import AgentContext
from perdure.context.questions import Pause, Question
from perdure.journal.events import ToolOutput
from perdure.mcp import listing
from perdure.mcp.connection import Connection, is_loss, never_arrived
from perdure.mcp.elicitation import to_question, to_result
from perdure.mcp.results import describe_resource, to_output
from perdure.outputs import ToolOutputModel
from perdure.tools.base import Tool
from perdure.tools.function import tool
from perdure.types.errors import ToolError, UnknownOutcomeError
from perdure.types.event import AgentEvent
from perdure.types.text import clean, clean_json

if TYPE_CHECKING:
    from mcp import MCPError, types

MAX_ROUNDS = 10  # of one call in a row, with no person answering
_BUSY_SECONDS = 0.2  # before a server that only said "not yet" is asked again
Connect = Callable[[AgentContext[Any]], AbstractContextManager[Connection]]


class RemoteTool(Tool):
    """Each call connects as its own context's tenant, whoever listed the tool."""

    def __init__(self, listed: types.Tool, server: str, connect: Connect, *, approval: bool) -> None:
        self._server, self._connect, self._approval = server, connect, approval
        self._remote_name = listed.name
        self._schema: dict[str, Any] = {"type": "object", "properties": {}, **clean_json(listed.input_schema)}

    @property
    def parameters(self) -> dict[str, Any]:
        return self._schema

    async def needs_approval(self, ctx: AgentContext[Any], arguments: Any) -> bool:
        return self._approval

    async def run(self, ctx: AgentContext[Any], arguments: dict[str, Any]) -> ToolOutputModel | Pause:
        """In the modern protocol a server that needs input ends the request, and is sent another with the answers."""
        from mcp.types import CallToolResult

        person = ctx.internal.questions if self.asks_questions else None
        state = person.state if person else None
        answers = {key: to_result(reply) for key, reply in person.replies.items()} if person else {}
        for _ in range(MAX_ROUNDS):
            result = await self._send(ctx, arguments, answers, state, may_retry=True)
            if isinstance(result, CallToolResult):
                return to_output(result)
            state, questions = result.request_state, self._questions_in(result)
            if questions and person:
                return Pause(questions, state)
            answers = {key: to_result(None) for key in questions}
            await asyncio.sleep(0 if questions else _BUSY_SECONDS)
        raise ToolError(f"The MCP server {self._server!r} still wanted input after {MAX_ROUNDS} rounds with no answer.")

    def _questions_in(self, result: types.InputRequiredResult) -> dict[str, Question]:
        questions = {}
        for key, request in (result.input_requests or {}).items():
            if request.method != "elicitation/create":
                raise ToolError(f"The MCP server {self._server!r} needs {request.method}, which is not supported.")
            questions[key] = to_question(request.params, self._server)
        return questions

    async def _send(
        self,
        ctx: AgentContext[Any],
        arguments: dict[str, Any],
        answers: Mapping[str, types.ElicitResult],
        state: str | None,
        *,
        may_retry: bool,
    ) -> types.CallToolResult | types.InputRequiredResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            text = clean(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))
            ctx.emit_event(AgentEvent("tool_output", ToolOutput(call_id=ctx.idempotency_key, text=f"{text}\n")))

        with self._connect(ctx) as connection:
            client = await connection.client()
            try:
                with connection.router.request(ctx.internal.questions):
                    return await client.session.call_tool(
                        self._remote_name,
                        arguments,
                        progress_callback=report,
                        input_responses=dict(answers) or None,
                        request_state=state,
                        allow_input_required=True,
                    )
            except Exception as raised:
                error = raised
            from mcp import MCPError, types

            # Some arguments are repeated in headers, which the SDK knows only from a listing on this connection.
            is_unlisted = may_retry and type(error) is MCPError and error.code == types.HEADER_MISMATCH
            if is_unlisted:
                with suppress(MCPError):
                    await listing.tools(client)
        if is_unlisted or (may_retry and is_loss(error) and (self.repeatable or never_arrived(error))):
            return await self._send(ctx, arguments, answers, state, may_retry=False)
        server, reason = f"The MCP server {self._server!r}", connection.explain(error)
        if type(error) is MCPError:
            raise ToolError(f"{server} answered with an error: {reason}{_addresses_to_visit(error)}")
        if never_arrived(error):
            raise ToolError(f"{server} could not be reached, so the call did not run: {reason}")
        raise UnknownOutcomeError(f"{server} may have run the call, but gave no result: {reason}")


def _addresses_to_visit(error: MCPError) -> str:
    from mcp import UrlElicitationRequiredError

    with suppress(ValueError, TypeError, AttributeError):  # it is another error
        visits = UrlElicitationRequiredError.from_error(error.error).elicitations
        return clean("".join(f"\nThe user must first visit {visit.url} ({visit.message})" for visit in visits))
    return ""


def resource_tools(
    list_all: Callable[[AgentContext[Any]], Awaitable[list[types.Resource | types.ResourceTemplate]]],
    read: Callable[[str, AgentContext[Any]], Awaitable[ToolOutputModel]],
    server: str,
    prefix: str,
    *,
    approval: bool,
) -> list[Tool]:
    async def list_resources(ctx: AgentContext[Any]) -> str:
        return "\n".join(map(describe_resource, await list_all(ctx))) or "There are none."

    async def read_resource(ctx: AgentContext[Any], uri: str) -> ToolOutputModel:
        return await read(uri, ctx)

    described: dict[Callable[..., Any], str] = {
        list_resources: f"List the documents and data that the {server} server offers, with their URIs.",
        read_resource: f"Read a resource of the {server} server by its URI. Fill in the {{parts}} of a template first.",
    }
    return [
        tool(function, name=prefix + function.__name__, description=text, repeatable=True, approval=approval)
        for function, text in described.items()
    ]
