"""A call whose tool may put questions to a person. Each is a wait in the journal, as a workflow's question is."""

import asyncio
from collections.abc import Callable

from perdure.context.context import derive
from perdure.context.questions import Pause, Question, Reply
from perdure.engine.calls.admission import Admitted
from perdure.engine.calls.running import RunningCall
from perdure.engine.core.scope import RunScope
from perdure.journal.entries import Continuation, ToolFinished, WaitEnded, WaitStarted
from perdure.types.text import new_id


class AskingCall(RunningCall):
    """It is the tool's `Questions`. The tool's task only notes what it wants, and the executor's stages that."""

    def __init__(self, scope: RunScope, admitted: Admitted, ended: Callable[[RunningCall], None]) -> None:
        super().__init__(scope, admitted, ended)
        self.audience: object = scope.root
        self.state: str | None = None
        self.replies: dict[str, Reply] = {}
        for wait, ending in self.call.paused_for.values():
            assert wait.continuation is not None and ending is not None
            self.state, self.replies[wait.continuation.key] = wait.continuation.state, _reply(wait, ending)
        self._unstaged: list[WaitStarted] = []
        self._held: dict[str, tuple[WaitStarted, asyncio.Future[Reply]]] = {}
        # Nobody could answer in a run that is thrown away, or in the unseen session of a `session.call`.
        if scope.services.is_stored and scope.root.program.kind != "call":
            self._ctx = derive(self._ctx, questions=self)

    async def ask(self, question: Question) -> Reply:
        """The call's timeout is the question's too, and starts afresh once no question is open."""
        if self.task.done() or self._is_cancelled:
            return Reply(question)
        timeout, now = self.admitted.tool.timeout, self._scope.services.clock.now_ms()
        wait = self._wait_for(question, deadline=None if timeout is None else now + round(timeout * 1000))
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._held[wait.wait_id] = wait, reply
        self._stop_timer()
        reply.add_done_callback(self._question_has_ended)
        self._scope.wake()
        return await reply

    def _question_has_ended(self, _: object) -> None:
        self._scope.wake()
        if not self.task.done() and all(reply.done() for _, reply in self._held.values()):
            self._stop_timer()
            self._start_timer()

    def _result_of(self, value: object) -> ToolFinished | None:
        if not isinstance(value, Pause):
            return super()._result_of(value)
        for key, question in value.questions.items():
            self._wait_for(question, continuation=Continuation(key, value.state))
        return None

    def _wait_for(
        self, question: Question, deadline: int | None = None, continuation: Continuation | None = None
    ) -> WaitStarted:
        wait = WaitStarted(
            new_id("wait"),
            "question",
            question.text,
            question.asker,
            deadline,
            question.schema,
            via=self.call.part.id,
            continuation=continuation,
            is_held_open=continuation is None,
        )
        self._unstaged.append(wait)
        return wait

    def stage_waits(self, *, has_ended: bool = False) -> None:
        """Stage the questions that it has asked, and the end of those that it no longer waits for."""
        log = self._scope.log
        for wait in [wait for wait in self._unstaged if wait.continuation is None or has_ended]:
            self._unstaged.remove(wait)
            log.stage(wait)
        for wait_id, (wait, reply) in list(self._held.items()):
            if has_ended or reply.cancelled():
                del self._held[wait_id]
                if wait_id in log.state.waits:
                    log.stage(WaitEnded(wait_id, "cancelled"))
                if not reply.done():
                    reply.set_result(_reply(wait, WaitEnded(wait_id, "cancelled")))

    def give_replies(self) -> None:
        """Call it when all is stored."""
        for ending in self.call.ended_waits:
            if (held := self._held.pop(ending.wait_id, None)) and not held[1].done():
                held[1].set_result(_reply(held[0], ending))


def _reply(wait: WaitStarted, ending: WaitEnded) -> Reply:
    return Reply(Question(wait.name, wait.schema or {}, wait.workflow), ending.outcome == "answered", ending.value)
