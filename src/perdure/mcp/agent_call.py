"""One call of an MCP client, as a run of the agent. This module imports the SDK, so it is itself imported late."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from perdure.engine.sessions import requests
from perdure.events import ModelStarted, SubagentEvent, ToolStarted
from perdure.journal.background import unfinished
from perdure.journal.entries import PendingCall, Wait, WaitStarted
from perdure.mcp.forms import answer_from, form_for
from perdure.outputs import ErrorOutputModel
from perdure.run import Run
from perdure.session import Session
from perdure.types.errors import AgentError, SessionError
from perdure.types.jsonable import compact_json
from perdure.types.output import AgentOutput, RunError
from perdure.types.terminal import printable
from perdure.workspace.preview import preview_of

_BY = "MCP client"
_YES_OR_NO: dict[str, Any] = {"type": "object", "properties": {}}
_NOBODY_TO_ASK = "It needs a person's approval, and this MCP client has no way to ask for one."

Result = types.CallToolResult | types.InputRequiredResult


def failure(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)


class AgentCall:
    def __init__(self, request: ServerRequestContext[Any], session: Session[Any, Any], key: str) -> None:
        self._client = request.session
        self._request = request
        self._session = session
        self._key = self._run_id = key
        self._steps = count(1)
        self._unanswered = ""  # why a run was stopped, if for want of an answer
        self._settled: set[str] = set()  # questions that may be listed for a moment longer

    async def run(self, task: str, answers: Mapping[str, object]) -> Result:
        """The answer, or the questions that come first. A client that cancels or goes away stops the run."""
        try:
            return await self._work(task, dict(answers))
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(AgentError):
                await requests.stop(self._session.internal.owner, self._run_id)  # by id: another call's may be running
            raise

    async def _work(self, task: str, answers: dict[str, object]) -> Result:
        session = self._session
        while True:
            if questions := await self._settle_pending(answers) | await self._settle_questions(answers):
                return types.InputRequiredResult(input_requests=questions, request_state=self._key)
            self._run_id = self._key
            # The paused run may be an earlier call's, and the task would wait behind it for ever.
            run = await (session.resume() if session.status == "paused" else session.send(task, key=self._key))
            self._run_id = run.id
            output = await self._follow(run)
            if output is not None and run.id == self._key and output.status != "paused":
                result = failure(self._unanswered) if self._unanswered and output.status == "interrupted" else None
                return (result or _result(output)).model_copy(update={"meta": {"perdure/session": session.id}})

    async def _follow(self, run: Run[Any]) -> AgentOutput[Any] | None:
        """None if there is a question, which need not pause the run."""
        try:
            async for event in run:
                if isinstance(event.data, WaitStarted) and self._open_questions():
                    return None
                while isinstance(event.data, SubagentEvent):
                    event = event.data.event
                if isinstance(event.data, ModelStarted | ToolStarted):
                    doing = f"Calling {event.data.name}" if isinstance(event.data, ToolStarted) else "Thinking"
                    await self._client.report_progress(next(self._steps), message=doing)
            return await run.output()
        except RunError as error:
            return error.output

    async def _settle_pending(self, answers: dict[str, object]) -> types.InputRequests:
        """Decide what can be decided now. Newer clients are sent the rest as questions, and call again with answers."""
        questions: types.InputRequests = {}
        for call in self._session.pending:
            answer = answers.get(call.id) or await self._elicit(await self._question(call), _YES_OR_NO)
            if isinstance(answer, types.ElicitRequest):
                questions[call.id] = answer
                continue
            with suppress(SessionError):  # someone else has decided meanwhile, and that stands
                if isinstance(answer, types.ElicitResult) and answer.action == "accept":
                    await self._session.approve(call.id, by=_BY)
                else:
                    await self._session.deny(call.id, "" if answer else _NOBODY_TO_ASK, by=_BY)
        return questions

    def _open_questions(self) -> list[Wait]:
        return [wait for wait in self._session.waits if wait.kind == "question" and wait.id not in self._settled]

    async def _settle_questions(self, answers: dict[str, object]) -> types.InputRequests:
        questions: types.InputRequests = {}
        while wait := next((wait for wait in self._open_questions() if wait.id not in questions), None):
            form = form_for(wait.schema or {})
            answer = answers.pop(wait.id, None) or await self._elicit(printable(wait.name), form)
            if isinstance(answer, types.ElicitRequest):
                questions[wait.id] = answer
            else:
                self._settled.add(wait.id)
                await self._answer(wait, answer)
        return questions

    async def _answer(self, wait: Wait, answer: object) -> None:
        """A question that gets no answer, and does not take None for one, ends its run or its background call."""
        form = answer if isinstance(answer, types.ElicitResult) and answer.action == "accept" else None
        try:
            value = answer_from(form.content or {}, wait.schema or {}) if form else None
            await self._session.answer(wait.id, value, by=_BY)
        except SessionError:  # someone else has answered meanwhile, or it has timed out
            return
        except ValueError as error:
            if task_id := self._background_call_of(wait):
                await self._session.cancel(task_id)
                return
            why = str(error) if form else "The user declined." if answer else "This MCP client has no way to ask."
            self._unanswered = f"The run was stopped, since it needs an answer to: {wait.name}\n{why}"
            self._settled |= {one.id for one in self._session.waits}
            await self._session.interrupt()

    def _background_call_of(self, wait: Wait) -> str | None:
        log = self._session.internal.owner.log
        calls = unfinished(log.state, log.latest_inbox).items()
        return next((id for id, call in calls if any(one.wait_id == wait.id for one in call.waits)), None)

    async def _elicit(self, message: str, form: dict[str, Any]) -> types.ElicitResult | types.ElicitRequest | None:
        """The user's reply, or else the request that a newer client is to be sent. None if it cannot ask."""
        if not self._can_ask():
            return None
        if self._request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=form))
        with suppress(MCPError, ValueError):
            return await self._client.elicit_form(message, form, self._request.request_id)
        return None

    def _can_ask(self) -> bool:
        offer = (self._client.client_capabilities or types.ClientCapabilities()).elicitation
        return offer is not None and (offer.form is not None or offer.url is None)  # one that names no mode has forms

    async def _question(self, call: PendingCall) -> str:
        agent = self._session.agent
        preview = await preview_of(agent.tools if agent and agent.name == call.agent else (), call.name, call.arguments)
        shown = [] if preview is None else [preview.handle_console()]
        if preview is None or isinstance(preview, ErrorOutputModel):  # an error does not say what would be run
            shown.append(compact_json(call.arguments))
        warning = "This call has started before, and may have taken effect." if call.is_repeat else ""
        lines = [f"Allow {call.agent} to call {call.name}?", call.reason, warning, *shown]
        return printable("\n\n".join(filter(None, lines)))


def _result(output: AgentOutput[Any]) -> types.CallToolResult:
    if output.status == "interrupted":
        return failure(f"The run was interrupted. {output.to_text()}".strip())
    if output.status == "waiting":
        return failure(
            "The run is waiting for a timer or a signal, so it has no answer yet. Do not send the task again."
        )
    if output.is_error():
        return failure(output.content.value)
    result = types.CallToolResult(content=[types.TextContent(text=output.to_text())])
    if isinstance(value := output.content.as_json(), dict):
        result.structured_content = value
    return result
