"""Taking back a message and all after it, for an edit or another reply. The journal keeps them, and what tools did."""

from collections.abc import Iterator

from perdure.engine.core.log import entries_of
from perdure.engine.sessions import requests
from perdure.journal import entries as e
from perdure.journal.apply import fold
from perdure.journal.transcript import Transcript
from perdure.server.thread import Item, Thread
from perdure.server.work import AnySession
from perdure.types.errors import SessionError
from perdure.types.messages import Message


async def rewind(session: AnySession, thread: Thread, item: Item) -> None:
    if any(type(queued) is e.RunStarted for queued in thread.queued.values()):
        raise SessionError("This thread cannot go back while a later message is queued. Wait for its reply.")
    await requests.interrupt(await session.internal.here())  # and not the background calls of an idle session
    owner = await session.internal.here()
    await owner.log.catch_up()
    state = owner.log.state
    if state.active_run:
        raise SessionError("This thread's run has not stopped yet. Try again in a moment.")
    head, refs = state.head, [slot.ref for slot in state.window.slots]
    later = [entry async for _, entry in entries_of(owner.log.store, session.id, item.ref[0] + 1, head)]
    holders = None
    if item.ref in refs and head == thread.state.head and thread.last_handoff < item.ref[0]:
        kept: list[Message | e.Ref] = [*refs[: refs.index(item.ref)]]
    else:  # compaction or a guard has taken it out, or a handoff may have followed it
        earlier = [entry async for _, entry in entries_of(owner.log.store, session.id, 1, item.ref[0])]
        then = fold(earlier)
        kept = list(_window_before(item.ref, then, earlier + later, state.unchecked))
        holders = None if then.holders == state.holders else then.holders
    kept += _news_of_earlier_calls(later)
    await requests.edit(owner, e.Edited(tuple(kept), replaces_through=head, rewinds_to=item.ref, holders=holders))


def _news_of_earlier_calls(later: list[e.Entry]) -> Iterator[Message]:
    """An outcome or a finding comes only once, and the model still remembers the call."""
    taken_back = {call.id for entry in later if type(entry) is e.ModelReplied for call in entry.message.tool_calls}
    for entry in later:
        if isinstance(entry, e.BackgroundFinished | e.OutcomeSettled) and entry.call_id not in taken_back:
            yield entry.message


def _window_before(
    ref: e.Ref, then: Transcript, entries: list[e.Entry], unchecked: list[e.Ref]
) -> Iterator[Message | e.Ref]:
    """As it was then, but with what the guards have since made of its inputs."""
    verdicts = {entry.input: entry for entry in entries if isinstance(entry, e.InputChecked | e.InputDenied)}
    for slot in then.window.slots:
        if slot.ref >= ref or isinstance(verdict := verdicts.get(slot.ref), e.InputDenied):
            continue
        yield slot.ref if slot.ref in unchecked else (verdict and verdict.message) or slot.message
