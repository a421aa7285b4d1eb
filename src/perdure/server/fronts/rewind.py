"""Taking back a message and all after it, for an edit or another reply. The journal keeps them, and what tools did."""

from perdure.engine.core.log import entries_of
from perdure.engine.sessions import requests
from perdure.journal import entries as e
from perdure.journal.apply import fold
from perdure.server.fronts.thread import Item, Thread
from perdure.server.work import AnySession
from perdure.types.errors import SessionError
from perdure.types.messages import Message


async def rewind(session: AnySession, thread: Thread, item: Item) -> None:
    if any(type(queued) is e.RunStarted for queued in thread.queued.values()):
        raise SessionError("This thread cannot go back while a later message is queued. Wait for its reply.")
    await session.interrupt()
    owner = await session.internal.here()
    await owner.log.catch_up()
    state = owner.log.state
    if state.active_run:
        raise SessionError("This thread's run has not stopped yet. Try again in a moment.")
    head, refs = state.head, [slot.ref for slot in state.window.slots]
    if item.ref in refs:
        kept: list[Message | e.Ref] = [*refs[: refs.index(item.ref)]]
    else:  # it has been compacted away, so the window is put back as it was then
        then = fold([entry async for _, entry in entries_of(owner.log.store, session.id, 1, item.ref[0])])
        kept = [slot.message for slot in then.window.slots if slot.ref < item.ref]
    await requests.edit(owner, e.Edited(tuple(kept), replaces_through=head, rewinds_to=item.ref))
