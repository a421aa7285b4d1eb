"""Running an agent or a workflow in one call."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, Generic, TypedDict, Unpack

from msgspec.structs import replace

from perdure.context import AgentContext
from perdure.engine.core.scope import Deps, Output, Runnable
from perdure.engine.sessions import requests
from perdure.hooks import Approver
from perdure.run import Run
from perdure.runtime import Runtime
from perdure.types.conversation import ConversationState
from perdure.types.errors import ConfigError, SessionError
from perdure.types.event import AgentEvent
from perdure.types.messages import Message
from perdure.types.output import AgentOutput
from perdure.types.settings import require_kind


class RunOptions(TypedDict, Generic[Deps], total=False):
    deps: Deps
    approve: Approver | None  # decides on the spot, so that the run need not pause
    context: AgentContext[Deps] | None  # its values, signal, bus and settings become the run's
    history: ConversationState | Sequence[Message] | None  # what a new session starts from
    runtime: Runtime | None  # stores the run
    session: str | None
    metadata: dict[str, Any] | None  # of a new session
    key: str | None  # a run with this key that has finished is not made again


class RunsInOneCall(Runnable[Output, Deps]):
    def run_sync(self, input: object, **options: Unpack[RunOptions[Deps]]) -> AgentOutput[Output]:
        """`run`, for sync code and notebooks."""
        from perdure.engine.background_loop import run_blocking

        return run_blocking(self._output(input, options))

    async def stream(self, input: object, **options: Unpack[RunOptions[Deps]]) -> AsyncGenerator[AgentEvent, None]:
        """`run`, as events. Closing the stream stops the run."""
        async with self._attended(input, options, is_read=True) as run, aclosing(aiter(run)) as events:
            async for event in events:
                yield event

    async def _output(self, input: object, options: RunOptions[Deps]) -> AgentOutput[Output]:
        async with self._attended(input, options, is_read=False) as run:
            return await run.output()

    @asynccontextmanager
    async def _attended(self, input: object, options: RunOptions[Deps], is_read: bool) -> AsyncIterator[Run[Output]]:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"A run takes {', '.join(sorted(RunOptions.__optional_keys__))}, not {unknown.pop()}")
        message = self.internal.prompt(input)
        runtime, session_id, key = options.get("runtime"), options.get("session"), options.get("key")
        if (session_id is not None and runtime is None) or (key is not None and session_id is None):
            raise ConfigError("A key belongs to a session, and a session to a runtime: give runtime= and session=")
        require_kind("runtime", runtime, Runtime)
        require_kind("context", context := options.get("context"), AgentContext)
        if runtime is None:
            runtime = Runtime()
            runtime.internal.services.is_stored = False
        session = await runtime.session(
            self,
            session_id,
            deps=options.get("deps"),
            approve=options.get("approve"),
            history=options.get("history"),
            metadata=options.get("metadata"),
        )
        hosts, owner, caller, run_id = (
            runtime.internal,
            session.internal.owner,
            session.internal.bound,
            requests.run_id_for(key),
        )
        if context is not None:
            if any(one.is_flowing and one.caller.context is not context for one in owner.callers.of_run(run_id)):
                raise SessionError(f"The run {run_id!r} is under way, so it cannot be given another context")
            caller = replace(caller, context=context)
        # With no store nothing else could wake the run, so its timers are waited for here.
        waiter = requests.expect_run(
            owner, run_id, caller, until="parks" if hosts.services.is_stored else "needs_others"
        )
        feed = waiter.feed(owner.live.bus) if is_read else None
        async with requests.attended(owner, waiter):
            is_new = await requests.send(owner, waiter, message, retry=True)
            try:
                yield Run(hosts, owner.id, run_id, caller, (owner, waiter), feed if is_new else None)
            except (ConfigError, SessionError) as error:
                # An earlier run cannot go on. Whoever mends that sends this prompt again, which must not run twice.
                if is_new and error is waiter.error and not owner.services.is_closing and not owner.is_remote:
                    await requests.withdraw(owner, run_id)
                raise
