"""One stretch of a run: giving its program what it needs, and storing how it came out."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, contextmanager
from inspect import isawaitable
from typing import Any, Literal

from perdure.engine.core import tracing
from perdure.engine.core.abandon import abandon_run
from perdure.engine.core.scope import RunScope, current
from perdure.journal.entries import Ending, RunEnded, RunResumed
from perdure.ports.store import no_such_session
from perdure.types.errors import AgentError, LimitError, SessionError, StoreError, describe, missing_extra
from perdure.types.text import clean

MAX_CRASHES = 5  # of its process in a row, with no progress in between
_MAX_CRASHES_IF_IDLE = 40  # for a run that was only waiting for a model or a child, and so is seldom the cause
_SUSPECT_AFTER = 2


class DepsError(AgentError):
    """A worker's `deps` factory has failed. The run is left as it is, to be tried later."""


class _Resources(AsyncExitStack):
    """A `deps` factory sees what ends a run, but cannot swallow it."""

    async def __aexit__(self, *details: Any) -> Literal[False]:
        await super().__aexit__(*details)
        return False


async def execute(
    scope: RunScope, resumption: RunResumed | None, stage_ending: Callable[[Ending], Awaitable[None]]
) -> BaseException | None:
    """Stage the run's ending, if it has one, and return the cause if that is a failure.

    Raises for what is not the run's own failure, which leaves it for the next owner as a crash does.
    """
    log, ending = scope.log, None
    failure: BaseException | None = None
    with _lending_context(scope):
        with scope.stoppable():
            try:
                ending = await _advance(scope, resumption)
            except asyncio.CancelledError:
                if (stop := scope.stop) is not None and stop.reason == "abort":
                    scope.signal.set_alone()
                    raise
                unasked = AgentError("A hook or callback raised CancelledError, though nothing had stopped")
                failure = unasked if stop is None else stop.error
            except (Exception, SystemExit) as error:
                is_closing = isinstance(error, SessionError) and scope.services.is_closing
                if log.is_broken or is_closing or isinstance(error, StoreError | DepsError):
                    if not log.is_broken:
                        await log.flush()
                    scope.signal.set_alone()
                    raise
                failure = error
            stop = scope.stop
        scope.stage_values()
    if failure is not None:
        tracing.log_failure(log.session_id, scope.run_id, failure)
        limit = failure.limit if isinstance(failure, LimitError) else None
        ending = RunEnded(scope.run_id, "failed", clean(describe(failure)), limit)
    elif ending is None and stop is not None:
        ending = await abandon_run(log, scope.run_id, stop.cause)
    if ending is not None:
        await stage_ending(ending)
    return failure


async def compact_idle(scope: RunScope) -> None:
    """For a session in which nothing is running."""
    with scope.stoppable():
        try:
            async with _Resources() as resources:
                await _prepare(scope, resources)
                await scope.program.compact(scope)
                await scope.commit()
        except asyncio.CancelledError:
            if not scope.is_settling:
                raise
            raise SessionError("The compaction was interrupted") from None


async def _advance(scope: RunScope, resumption: RunResumed | None) -> Ending | None:
    async with _Resources() as resources:
        if (
            scope.parent is None
            and len(scope.run.crashes) + bool(resumption and resumption.after_crash) >= _SUSPECT_AFTER
        ):
            await _run_alone(scope, resources)
        if resumption is not None:
            scope.log.stage(resumption)
        await scope.commit()
        await _give_up_if_crashing(scope)
        await _prepare(scope, resources)
        ending = await scope.program.advance(scope)
        scope.tracer.ends_with(ending)
    return ending


async def _run_alone(scope: RunScope, resources: AsyncExitStack) -> None:
    """Runs that have been through several crashes take turns until they progress, so that only the guilty one fails."""

    def let_go() -> None:
        if scope.after_write is not None:
            scope.after_write = None
            scope.services.suspect_slot.release()

    await scope.services.suspect_slot.acquire()
    scope.after_write = lambda: None if scope.run.crashes else let_go()
    resources.callback(let_go)


async def _give_up_if_crashing(scope: RunScope) -> None:
    if len(crashes := scope.run.crashes) >= MAX_CRASHES:
        await (family := scope.budget.family).load()
        runs = list(family.runs())
        has_own_calls = any(
            call.part.id not in family.children and not call.is_waiting for call in scope.state.calls.values()
        )
        may_be_guilty = has_own_calls or scope.program.has_user_code or scope.services.deps is not None
        is_childs_turn = any(run.status == "running" for run in runs[1:])  # which gives up by itself
        patience = MAX_CRASHES if may_be_guilty and not is_childs_turn else _MAX_CRASHES_IF_IDLE
        if len(crashes) >= patience and all(run.progress_at <= crashes[-patience] for run in runs):
            raise AgentError(
                f"The run was given up, since its process died {patience} times in a row while it made no progress. "
                "Look for a tool, hook or workflow that exits or runs out of memory, mend it, and resume the run."
            )


async def _prepare(scope: RunScope, resources: AsyncExitStack) -> None:
    services, ctx, program = scope.services, scope.ctx, scope.program
    is_outermost = current.get() is None  # one that a tool starts must not wait for its caller's slot
    current.set(scope)
    if ctx.config.enable_tracing or (scope.parent is not None and scope.parent.tracer is not tracing.OFF):
        try:
            from perdure.engine.core.spans import Spans
        except ModuleNotFoundError:
            raise missing_extra("otel", "ContextConfig(enable_tracing=True)") from None
        scope.tracer = resources.enter_context(Spans(scope).of_run())
    if services.slots is not None and is_outermost:
        await resources.enter_async_context(services.slots)
    if scope.run_id:
        scope.timer.set(ctx.config.timeout_ms, program.limits.max_seconds, scope.run.worked_ms)
    if ctx.config.timeout_ms is not None:
        scope.root.timeouts += 1
        resources.callback(lambda: setattr(scope.root, "timeouts", scope.root.timeouts - 1))
    if services.deps is not None and ctx.deps is None and scope.parent is None:
        ctx.deps = await _make_deps(scope, resources)
    if scope.budget.has_own:  # what waiting children have spent counts too
        await scope.budget.family.load()


async def _make_deps(scope: RunScope, resources: AsyncExitStack) -> Any:
    services, session_id = scope.services, scope.conversation_id
    if (info := await services.store.info(session_id)) is None:
        raise no_such_session(session_id)
    assert services.deps is not None
    try:
        deps = services.deps(session_id, info.metadata)
        if isawaitable(deps):
            return await deps
        if isinstance(deps, AbstractAsyncContextManager):
            return await resources.enter_async_context(deps)
        return resources.enter_context(deps) if isinstance(deps, AbstractContextManager) else deps
    except Exception as error:
        if scope.caller.waits_for_deps:
            raise DepsError(f"The deps factory failed: {describe(error)}") from error
        raise


@contextmanager
def _lending_context(scope: RunScope) -> Iterator[None]:
    """A caller's context has the session's values for its run. Its interrupt and its `deps` reach no other."""
    own, given, seen = scope.live.context.internal, scope.caller.context, scope.caller.seen_values
    if given is not None:
        scope.caller.see_values(own.values)
        own.signal.listen(scope.signal.set_alone)
    try:
        yield
    finally:
        own.signal.clear()
        if given is not None:
            own.signal.forget(scope.signal.set_alone)
            now = given.internal.values.copy()
            for kept in () if given.internal.values is own.values else (own.values, seen):
                kept.clear()
                kept.update(copy.deepcopy(scope.state.values) if scope.services.is_stored else now)
