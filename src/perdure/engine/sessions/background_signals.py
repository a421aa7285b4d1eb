"""Signals for workflows in the background.

A signal is sent to the conversation, where its key counts once and it is kept until something waits for it. The holder
of that session's lease moves it: first into the background session's inbox, and then out of its own.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from perdure.engine.core.log import Log
from perdure.journal import entries as e
from perdure.journal.background import session_of, unfinished
from perdure.journal.due import Inbox


def waits_for_signal(waits: Iterable[e.WaitStarted], inbox: Inbox) -> bool:
    return any(wait.kind == "signal" and inbox.signals.get(wait.name) for wait in waits)


async def forward_signals(log: Log, *, may_be_half_done: bool) -> None:
    """Each goes to the wait that is oldest. One that the session's own run waits for is left to that."""
    if not any(log.inbox.signals.values()):
        return
    if may_be_half_done:
        await _finish_moves(log)
    own = {wait.name for wait in log.state.waits.values() if wait.kind == "signal"}
    waits = [
        (call_id, wait)
        for call_id, call in unfinished(log.state, log.inbox).items()
        for wait in call.waits
        if wait.kind == "signal" and wait.name not in own and wait.wait_id not in call.signalled
    ]
    for call_id, wait in sorted(waits, key=lambda one: one[1].at):
        if signals := log.inbox.signals.get(wait.name):
            key, signal = next(iter(signals.items()))
            await log.store.post(session_of(log.session_id, call_id), key, signal)
            _stage_move(log, key, signal, (call_id, wait.wait_id))


async def _finish_moves(log: Log) -> None:
    """An earlier owner may have died between the two writes."""
    for signals in list(log.inbox.signals.values()):
        for key, signal in list(signals.items()):
            for call_id in log.state.background:
                if await log.store.find(session_of(log.session_id, call_id), key):
                    _stage_move(log, key, signal, (call_id, ""))
                    break
            else:  # they are moved in order
                break


def _stage_move(log: Log, key: str, signal: e.Signalled, to: tuple[str, str]) -> None:
    log.take(key, signal)
    log.stage(replace(signal, to=to))


async def take_back_signals(log: Log, call_id: str) -> None:
    """Those that a background call was given and never received are kept for the next wait."""
    for item in (await log.store.tail(session_of(log.session_id, call_id), None)).inbox.values():
        if type(item) is e.Signalled:
            signal = replace(item, key=f"returned:{call_id}:{item.key}")
            await log.post(e.signal_key(signal.key), signal)
