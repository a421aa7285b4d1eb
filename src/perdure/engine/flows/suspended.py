"""Keeping a long workflow's function for a while after its run has parked.

Without this, a loop of waits would be replayed from its start at each one. It is only a cache: the run is as parked as
any other, and whichever process takes it up may replay it.
"""

import asyncio
import contextvars

from perdure.engine.core.log import Log
from perdure.engine.core.scope import RunScope
from perdure.engine.flows.replay import Replay

_LEAST_STEPS = 20  # below which a replay costs less than the wake-up around it
_MOST_KEPT = 100  # for each workflow
_SECONDS = 30


class Suspended:
    def __init__(self) -> None:
        self._kept: dict[Log, tuple[Replay, int, asyncio.Task[None]]] = {}  # each with the journal's length then

    def keep(self, replay: Replay) -> bool:
        scope, services = replay.scope, replay.scope.services
        if replay.count < _LEAST_STEPS or replay.has_computed or services.replays_every_step:
            return False
        if len(self._kept) >= _MOST_KEPT:
            return False

        def drop(_: object) -> None:
            services.on_close.discard(cancel)
            if (kept := self._kept.get(scope.log)) and kept[2] is timer:
                self._kept.pop(scope.log)[0].close()

        def cancel() -> None:
            timer.cancel()

        # A task and not a timer, since one is cancelled when its event loop ends.
        timer = asyncio.create_task(asyncio.sleep(_SECONDS), context=contextvars.Context())
        timer.add_done_callback(drop)
        services.on_close.add(cancel)
        self._kept[scope.log] = replay, scope.state.head, timer
        return True

    def take(self, scope: RunScope) -> Replay | None:
        if (kept := self._kept.pop(scope.log, None)) is None:
            return None
        replay, head, timer = kept
        timer.cancel()
        is_same_journal = replay.scope.state is scope.state  # else it was read again, after a failed write
        if is_same_journal and (since := scope.log.kept(head + 1, scope.log.stored)) and replay.go_on(scope, since):
            return replay
        replay.close()
        return None
