"""Recording what a person has found out about a call whose outcome was unknown."""

from typing import Any

from perdure.engine.core.log import entries_of
from perdure.engine.sessions import requests
from perdure.engine.sessions.host import Host
from perdure.engine.sessions.owner import SessionOwner
from perdure.journal import entries as e
from perdure.journal.apply import apply
from perdure.journal.background import session_of
from perdure.journal.transcript import Transcript
from perdure.types.errors import NotFoundError, SessionError
from perdure.types.jsonable import compact_json
from perdure.types.messages import Message


class _Unknowns:
    """A session's calls whose outcome is or was unknown."""

    def __init__(self) -> None:
        self.results: dict[str, tuple[int, e.ToolFinished]] = {}  # each with its number
        self.settled: set[str] = set()
        self.in_background: set[str] = set()
        self.guards: dict[str, set[str]] = {}  # by call, the fingerprints that keep it from being repeated unasked

    async def read(self, owner: SessionOwner) -> "_Unknowns":
        inbox, state = await owner.log.catch_up(), Transcript()
        async for seq, entry in entries_of(owner.log.store, owner.id, 1, owner.log.stored):
            state.unknown = set()  # so that it shows what this entry adds
            apply(state, entry)
            result = entry.result if type(entry) is e.BackgroundFinished else entry
            if type(result) is e.ToolFinished and e.leaves_unknown(result):
                self.results[result.call_id], self.guards[result.call_id] = (seq, result), state.unknown
                self.settled.discard(result.call_id)
                if result is not entry:
                    self.in_background.add(result.call_id)
            self._note(entry)
        for item in inbox.items.values():
            self._note(item)
        return self

    def _note(self, entry: e.Entry | e.InboxItem) -> None:
        if type(entry) is e.OutcomeSettled:
            self.settled.add(entry.call_id)
            if not entry.happened:
                self.guards.pop(entry.call_id, None)

    @property
    def unsettled(self) -> list[str]:
        return [call_id for call_id in self.results if call_id not in self.settled]

    def only_guarding(self, call_id: str) -> set[str]:
        return self.guards[call_id].difference(*(one for other, one in self.guards.items() if other != call_id))


async def settle(host: Host, owner: SessionOwner, call_id: str, happened: bool, result: Any, by: str) -> None:
    unknowns = await _Unknowns().read(owner)
    if call_id not in unknowns.results:
        others = ", ".join(unknowns.unsettled[:10]) or "none"
        raise NotFoundError(f"Session {owner.id!r} has no call {call_id!r} with an unknown outcome. It has: {others}")
    already = SessionError(f"The outcome of {call_id!r} has been settled already")
    if call_id in unknowns.settled:
        raise already
    seq, lost = unknowns.results[call_id]
    in_background = call_id in unknowns.in_background
    child_id = session_of(owner.id, call_id) if in_background else f"{owner.id}/{call_id}"
    if (lost.unknown or in_background) and await host.store.info(child_id):
        child = await host.open(child_id)
        if len(inner := (await _Unknowns().read(child)).unsettled) == 1:  # so the answer can only be about that one
            await settle(host, child, inner[0], happened, result, by)
    # A model may not know that it repeats a call. A workflow is given the result, and so does not.
    is_workflow = owner.log.state.run is not None and owner.log.state.run.is_workflow
    cleared = () if happened and not is_workflow else tuple(sorted(unknowns.only_guarding(call_id)))
    message, now = _message(lost, happened, result), owner.services.clock.now_ms()
    entry = e.OutcomeSettled(call_id, lost.name, seq, happened, message, result, by, cleared, at=now)
    if not await requests.post_for_boundary(owner, e.settlement_key(seq), entry):
        raise already


def _message(lost: e.ToolFinished, happened: bool, result: Any) -> Message:
    which = f"the earlier call {'to' if lost.outcome == 'unknown' else 'within'} {lost.name} whose outcome was unknown"
    found = "" if result is None else f" They recorded: {result if isinstance(result, str) else compact_json(result)}"
    return Message.user(f"A person has checked {which}: it {'took' if happened else 'did not take'} effect.{found}")
