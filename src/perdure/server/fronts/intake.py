"""Comparing a request with its thread's journal, and storing whatever is new in it. So a repeat changes nothing."""

from itertools import takewhile
from typing import Any, cast

from perdure.engine.core.budgets import BUDGET
from perdure.engine.core.scope import Runnable
from perdure.engine.sessions import decisions, requests
from perdure.journal import entries as e
from perdure.journal.transcript import from_client
from perdure.server.access import Access
from perdure.server.body import require_few_values
from perdure.server.callers import has_right
from perdure.server.fronts.following import Follower
from perdure.server.fronts.request import FrontRequest, UserMessage
from perdure.server.fronts.rewind import rewind
from perdure.server.thread import CONTEXT_KEY, STATE_KEY, Item, Thread
from perdure.server.work import AnySession
from perdure.tools.stored import to_stored
from perdure.types.errors import ConfigError, SessionError
from perdure.types.input import AgentInput
from perdure.types.messages import MediaPart, Message
from perdure.types.text import clean, new_id, require_name

_CONTEXT = "The application that I am using says this, as of now:\n\n"
_LONGEST_ID = 240  # which leaves a key room for a count


async def follower_of(access: Access, session_id: str) -> Follower:
    info = await access.info(session_id)
    service = access.service
    return Follower(service, await service.work.open(info), await service.threads.for_request(info))


async def take(access: Access, agent: Runnable[Any, Any], session_id: str, request: FrontRequest) -> Follower:
    """The follower's thread is as it was before the request, less any turns that the request has taken back."""
    async with access.service.work.lock(f"thread:{session_id}"):
        if await access.service.store.info(session_id) is None:
            await _create(access, agent, session_id, request)
        return await _Intake(access, await follower_of(access, session_id), request).run()


async def _create(access: Access, agent: Runnable[Any, Any], session_id: str, request: FrontRequest) -> None:
    if not (new := _unanswered(request)):
        raise ConfigError("A new thread's last message must be the user's")
    _check(access, agent, new)  # now, before there is a session
    history = [(sent.id, one) for sent in request.messages[: -len(new)] for one in sent.to_messages()]
    require_few_values((call.arguments for _, one in history for call in one.tool_calls), access.service.limits)
    new_ids = {message.id for message in new}
    ids = tuple("" if id in new_ids else clean(id) for id, _ in history)
    opening = e.Edited(tuple(from_client(one) for _, one in history), message_ids=ids)
    with access.service.work.admitting(session_id):
        await access.create(agent, session_id, history=cast(Any, opening) if history else None)


def _unanswered(request: FrontRequest) -> list[UserMessage]:
    last = takewhile(lambda message: isinstance(message, UserMessage), reversed(request.messages))
    return cast(list[UserMessage], list(last))[::-1]


def _check(access: Access, agent: Runnable[Any, Any], new: list[UserMessage]) -> None:
    if len(new) > (most := access.service.limits.max_queued):
        raise ConfigError(f"A request may bring {most} new messages (max_queued), and this has {len(new)}")
    for message in new:
        if require_name(message.id, "A message's id", _LONGEST_ID).startswith(CONTEXT_KEY):
            raise ConfigError(f"A message's id must not start with {CONTEXT_KEY}")
        if not message.content:
            raise ConfigError("A user's message must not be empty")
        access.service.work.check(agent.internal, _prompt(message, agent))


def _prompt(message: UserMessage, agent: Runnable[Any, Any]) -> AgentInput:
    """A workflow reads its arguments from the message's text."""
    is_workflow = agent.internal.kind == "workflow"
    return AgentInput.text(message.to_input().to_text()) if is_workflow else message.to_input()


def _gist(message: Message) -> tuple[str, list[bytes | str]]:
    """What is left of a message after a front end has shown it and sent it back."""
    return "".join(message.text.split()), [part.url or part.data for part in message.parts if type(part) is MediaPart]


class _Intake:
    def __init__(self, access: Access, follower: Follower, request: FrontRequest) -> None:
        self._access, self._work, self._request = access, access.service.work, request
        self._follower = follower
        self._session: AnySession = follower.session
        self._is_workflow = self._session.internal.bound.program.kind == "workflow"

    @property
    def _thread(self) -> Thread:
        return self._follower.thread

    async def run(self) -> Follower:
        new, taken_back = self._new_messages()
        results, has_verdicts = self._awaited_results(), self._has_verdicts()
        if not (new or results) and self._wants_retry():
            return await self._retry()
        if not (new or results or has_verdicts) and (last := self._reply_to_redo()):
            new, taken_back = _unanswered(self._request)[-1:], last
        if new or results or self._declined():
            await self._access.info(self._session.id, "changes")
        if has_verdicts:
            await self._access.info(self._session.id, "approves")
        _check(self._access, self._session.agent, new)

        if taken_back is not None:
            with self._work.admitting(self._session.id):
                await rewind(self._session, self._thread, taken_back)
                self._follower = await follower_of(self._access, self._session.id)
                await self._send(new)
        elif self._thread.has_held_question or (self._thread.state.run and self._thread.state.run.is_parked):
            await self._carry_on(new, results, has_verdicts)
        else:
            await self._answer(results)
            await self._send(new)
        for message in reversed(self._request.messages):
            if type(queued := self._thread.queued.get(message.id)) is e.RunStarted:
                self._follower.run_id = self._follower.run_id or queued.run_id
        return self._follower

    def _new_messages(self) -> tuple[list[UserMessage], Item | None]:
        """The user's messages after the last that the journal has, and the message that they replace, if any."""
        known = {item.id: item for item in self._thread.items}
        unanswered, messages = _unanswered(self._request), self._request.messages
        after = list(
            takewhile(lambda one: one.id not in known and one.id not in self._thread.queued, reversed(messages))
        )
        # An earlier one may never have arrived. It is history if the thread has had it, or has nothing from before it.
        earlier = after[len(unanswered) :] if len(after) < len(messages) else []
        unsent = [one for one in earlier if isinstance(one, UserMessage) and not self._thread.has_had(one.id)]
        latest = [one for one in after[: len(unanswered)] if isinstance(one, UserMessage)]
        new = list({one.id: one for one in reversed(latest + unsent)}.values())
        for at, message in enumerate(unanswered):
            if (item := known.get(message.id)) and item.is_users and self._is_edited(message, item.message):
                return unanswered[at:], item
            if (queued := self._thread.queued.get(message.id)) and self._is_edited(message, queued.message):
                raise SessionError(f"The message {message.id!r} is still queued. Edit it once the agent has read it.")
        return new, None

    def _is_edited(self, message: UserMessage, stored: Message) -> bool:
        return not self._is_workflow and _gist(message.to_input().to_message()) != _gist(stored)

    def _awaited_results(self) -> list[e.WaitEnded]:
        """A result for any call but one that was handed to the client is ignored."""
        given, by = self._request.results, self._access.caller.name
        waits = [ask for ask in self._thread.asks if type(ask) is e.WaitStarted and ask.kind == "tool"]
        return [
            e.WaitEnded(wait.wait_id, "answered", to_stored(result.value, "A tool's result"), by, result.is_error)
            for wait in waits
            if (result := given.get(wait.via or ""))
        ]

    def _has_verdicts(self) -> bool:
        return bool(self._request.decisions or self._request.answers or self._request.declined)

    def _declined(self) -> bool:
        return any(wait.id in self._request.declined for wait in self._session.waits if wait.kind == "question")

    def _reply_to_redo(self) -> Item | None:
        """The user's message to which the client wants another reply. It first gets one that it may have missed."""
        wish, thread = self._request.wants_new_reply, self._thread
        unanswered = _unanswered(self._request)
        if wish == "no" or not unanswered or (at := thread.find(unanswered[-1].id)) is None:
            return None
        item = thread.items[at]
        is_missed = self._is_latest(item) and self._follower.may_have_missed_the_end
        if wish == "yes":
            has_acted = any(call.has_started for later in thread.items[at:] for call in later.calls)
            return None if is_missed and has_acted else item
        return None if thread.state.active_run or self._is_repeat() or is_missed else item

    def _is_repeat(self) -> bool:
        return self._request.client.request_id in self._thread.request_ids

    def _is_latest(self, item: Item) -> bool:
        return item is next((one for one in reversed(self._thread.items) if one.is_users), None)

    def _wants_retry(self) -> bool:
        """A failed run goes on from its last good entry, so that its tools do not run again."""
        ending, run = self._thread.ending, self._thread.state.run
        has_failed = ending is not None and ending.status == "failed" and ending.limit in (None, BUDGET)
        if not (has_failed and run and run.can_retry) or self._request.wants_new_reply == "no" or self._is_repeat():
            return False
        last = next((one.id for one in reversed(self._request.messages) if isinstance(one, UserMessage)), "")
        return (at := self._thread.find(last)) is not None and self._is_latest(self._thread.items[at])

    async def _retry(self) -> Follower:
        await self._access.info(self._session.id, "changes")
        with self._work.admitting(self._session.id):
            self._follower.retried = await self._work.resume(self._session, retry=True)
        return self._follower

    async def _carry_on(self, new: list[UserMessage], results: list[e.WaitEnded], has_verdicts: bool) -> None:
        """For a run that is parked. A message beside an answer is read right after it."""
        asks = self._thread.asks
        needs_only_client = bool(asks) and all(type(ask) is e.WaitStarted and ask.kind == "tool" for ask in asks)
        if self._declined() or (new and needs_only_client and len(results) < len(asks)):  # the user has moved on
            await self._answer(results, carries_on=False)
            await self._session.interrupt()
            self._follower.has_changed = True
            await self._send(new)
        elif not (results or has_verdicts) and new and (asks or self._thread.state.status != "running"):
            why = "approval or an answer. Give that first" if asks else "a signal or a timer. Try again later"
            raise SessionError(f"This thread is waiting for {why}, or interrupt session {self._session.id}.")
        elif (results or has_verdicts) and not self._is_workflow:
            may_change = has_right(self._access.caller, "changes", self._session.metadata)
            if new or results or (may_change and self._settles_something()):
                await self._steer(new)
            await self._answer(results)
        else:
            await self._answer(results)
            await self._send(new)

    def _settles_something(self) -> bool:
        given = {*self._request.answers, *(decision.call_id for decision in self._request.decisions)}
        return not given.isdisjoint(
            [call.id for call in self._session.pending] + [wait.id for wait in self._session.waits]
        )

    async def _answer(self, results: list[e.WaitEnded], *, carries_on: bool = True) -> None:
        """What was decided elsewhere in the meantime stands, and the stream shows it."""
        session, by, request = self._session, self._access.caller.name, self._request
        self._follower.has_changed |= bool(results) or self._settles_something()
        try:
            for decision in request.decisions:
                if any(call.id == decision.call_id for call in session.pending):
                    if decision.approved:
                        await self._work.approve(session, decision.call_id, decision.arguments, by)
                    else:
                        await session.deny(decision.call_id, decision.reason, by=by)
            for wait in session.waits:
                if wait.kind == "question" and wait.id in request.answers:
                    await session.answer(wait.id, request.answers[wait.id], by=by)
            for result in results:
                await decisions.answer(await session.internal.here(), result)
        finally:
            if carries_on and self._follower.has_changed:
                await self._work.carry_on(session)

    async def _send(self, new: list[UserMessage]) -> None:
        """The last is the prompt, and the model reads the others just before it."""
        if not new:
            return
        with self._work.admitting(self._session.id):
            if not self._is_workflow:
                await self._steer(new[:-1])
            for message in new if self._is_workflow else new[-1:]:
                prompt, key = _prompt(message, self._session.agent), self._thread.key_for(message.id)
                run = await self._work.send(self._session, prompt, key, self._request.client)
                self._follower.run_id, self._follower.has_changed = run.id, True

    async def _steer(self, messages: list[UserMessage]) -> None:
        await self._share_context()
        for message in messages:
            await self._work.steer(self._session, message.to_input(), self._thread.key_for(message.id))
            self._follower.has_changed = True

    async def _share_context(self) -> None:
        """The model is told only of a change, so that its requests do not fill up with copies."""
        state, context = self._request.state, clean(self._request.context)
        if state is not None and (stored := to_stored(state, "state")) != self._thread.state.values.get(STATE_KEY):
            change = e.ValuesChanged({STATE_KEY: stored}, from_client=True)
            await requests.post(await self._session.internal.here(), f"values:{new_id()}", change)
        messages = [*self._thread.state.window.messages, *filter(None, [self._thread.queued_context])]
        told = next(
            (one.text for one in reversed(messages) if one.role == "user" and one.text.startswith(_CONTEXT)), ""
        )
        if (context or told) and (note := _CONTEXT + (context or "Nothing.")) != told:
            await self._work.steer(self._session, AgentInput.text(note), CONTEXT_KEY + new_id())
