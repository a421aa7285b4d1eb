"""A journal as a front end shows it: the messages, with ids that are the same in every process and at every reading."""

from __future__ import annotations

from collections import Counter
from itertools import zip_longest
from typing import Any, NamedTuple

from msgspec import Struct, field

from perdure.engine.core.log import entries_of
from perdure.journal import entries as e
from perdure.journal.apply import apply
from perdure.journal.codec import to_json
from perdure.journal.report import Report
from perdure.journal.transcript import ANSWER_TOOL, Transcript, parse_arguments
from perdure.ports.store import SessionInfo, Store
from perdure.types.messages import Message, ReasoningPart, ToolCallPart

CONTEXT_KEY = "client-context:"  # starts the key of steering that only the model is to see
STATE_KEY = "client_state"  # the one context value that a client may set
Ask = e.ApprovalRequested | e.WaitStarted


class Call(Struct):
    part: ToolCallPart
    settled: dict[str, Any] | None = None  # its arguments, after hooks and decisions
    is_clients: bool = False
    has_started: bool = False
    approval: e.PendingCall | None = None
    given: e.WaitEnded | None = None  # by the client
    result: e.ToolFinished | None = None

    @property
    def arguments(self) -> Any:
        try:
            return parse_arguments(self.part.arguments) if self.settled is None else self.settled
        except ValueError:
            return self.part.arguments

    @property
    def is_rewritten(self) -> bool:
        """Whether the client must run it with other arguments than the model wrote."""
        return self.is_clients and self.settled != Call(self.part).arguments


class Item(Struct):
    """A user's message, or a reply with its calls and their results."""

    id: str
    ref: e.Ref
    message: Message
    calls: list[Call] = field(default_factory=list)
    is_imported: bool = False  # a client brought it as history
    answer: str | None = None  # the JSON with which its run ended, on the last item of that run
    model_calls: int = 0  # that its run had made by then

    @property
    def is_users(self) -> bool:
        return self.message.role == "user"

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.message.parts if type(part) is ReasoningPart)


class Ended(NamedTuple):
    """A run that is no longer the latest."""

    report: Report
    ending: e.RunEnded
    items: int  # that the thread had by then


class Thread:
    """Unlike the model's window, it is not shortened by compaction."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.state = Transcript()
        self.items: list[Item] = []
        self.calls: dict[str, Call] = {}
        self.queued: dict[str, e.RunStarted | e.Steered] = {}  # by message id, as at the time of reading
        self.queued_context: Message | None = None
        self.asked: dict[str, Ask] = {}  # every approval and question so far, by its id
        self.settled: dict[str, e.ApprovalDecided | e.WaitEnded] = {}  # by the id of the call or the wait
        self.report = Report()  # of the latest run
        self.ending: e.RunEnded | None = None
        self.last_prompted: Ended | None = None  # once a background call's outcome has woken a run after it
        self.was_cut_off = False  # the latest run's process stopped while it was at work
        self.size = self.last_at = 0  # the bytes of its entries, and the time of the last
        self.last_handoff = 0  # its seq
        self._handed_out: dict[str, Call] = {}  # by the id of the wait for the client
        self.request_ids: set[str] = set()  # of the requests that have started a run
        self._uses: Counter[str] = Counter()  # of each message id
        self._turn = self._replies = 0  # the seq of the user's latest message, and the replies since

    async def catch_up(self, store: Store, info: SessionInfo) -> None:
        async for _, entry in entries_of(store, info.id, self.state.head + 1, info.entries):
            self.add(entry)
        tail = await store.tail(info.id, self.state.head)
        for entry in tail.entries:
            self.add(entry)
        self.queued, self.queued_context = {}, None
        for item in tail.inbox.values():
            if isinstance(item, e.RunStarted | e.Steered) and (key := _key(item)):
                if key.startswith(CONTEXT_KEY):
                    self.queued_context = item.message
                else:
                    self.queued[self._id_of(key)] = item

    @property
    def next_reply_id(self) -> str:
        return f"{self.session_id[:8]}-{self._turn}-{self._replies}"

    @property
    def asks(self) -> list[Ask]:
        """The approvals, questions and client's calls that it is waiting for, in the order of the calls."""
        waits = [wait for wait in self.state.waits.values() if wait.kind in ("question", "tool")]
        asks: list[Ask] = [*(one.request for one in self.state.undecided), *waits] if self.state.active_run else []
        order = {call_id: at for at, call_id in enumerate(self.state.calls)}
        return sorted(asks, key=lambda ask: order.get(call_of(ask) or "", 0))

    @property
    def has_held_question(self) -> bool:
        """To a front end, such a run is as good as parked."""
        return any(wait.is_held_open for wait in self.state.waits.values())

    @property
    def timers_and_signals(self) -> list[dict[str, Any]]:
        waits = [one.wait for one in self.state.waits.values() if one.kind in ("timer", "signal")]
        return [{"kind": one.kind, "name": one.name, "expiresAt": one.expires_at} for one in waits]

    def first_reply_id(self, prompt: Item) -> str:
        return f"{self.session_id[:8]}-{prompt.ref[0]}-0"

    def find(self, message_id: str) -> int | None:
        return next((at for at in reversed(range(len(self.items))) if self.items[at].id == message_id), None)

    def has_had(self, message_id: str) -> bool:
        """Even if it has been taken back."""
        return message_id in self._uses

    def key_for(self, message_id: str) -> str:
        """A key is used once, and a message that is edited or answered anew keeps its id."""
        return f"{message_id}~{uses}" if (uses := self._uses[message_id]) else message_id

    def _id_of(self, key: str) -> str:
        return base if key == self.key_for(base := key.rpartition("~")[0]) else key

    def add(self, entry: e.Entry) -> Item | None:
        """Take in the next entry, and return the item that it makes, if any."""
        if type(entry) is e.RunResumed and self.state.run:
            self.was_cut_off |= self.state.run.status == "running"
            self.ending = None
        apply(self.state, entry)
        self.size, self.last_at = self.size + len(to_json(entry)), entry.at
        if type(entry) is e.RunStarted:
            if not entry.is_woken:
                self.last_prompted = None
            elif self.last_prompted is None and self.ending is not None:
                self.last_prompted = Ended(self.report, self.ending, len(self.items))
            self.report, self.ending, self.was_cut_off = Report(), None, False
            if entry.client and entry.client.request_id:
                self.request_ids.add(entry.client.request_id)
        self.report.add(entry)
        match entry:
            case e.RunStarted(is_woken=True):  # by a background call's outcome, so the last reply goes on
                pass
            case e.RunStarted() | e.Steered() if not _key(entry).startswith(CONTEXT_KEY):
                message_id = self._id_of(_key(entry)) or f"{self.session_id[:8]}-{self.state.head}"
                self._uses[message_id] += 1
                self._turn, self._replies = self.state.head, 0
                return self._append(message_id, entry.message)
            case e.ModelReplied():
                return self._reply(entry.message)
            case e.RunEnded():
                return self._end(entry)
            case e.HandedOff() if entry.call_id:
                self.last_handoff = self.state.head
            case e.Edited(rewinds_to=tuple(first), replaces_through=int(last)):
                self.items = [item for item in self.items if not first <= item.ref < (last + 1, 0)]
            case e.Edited(replaces_through=None):
                self._import(entry)
            case _:
                self._update_call(entry)
        return None

    def _append(self, message_id: str, message: Message, index: int = 0) -> Item:
        calls = [Call(part) for part in message.tool_calls if part.name != ANSWER_TOOL]
        self.calls.update({call.part.id: call for call in calls})
        item = Item(message_id, (self.state.head, index), message, calls, model_calls=len(self.report.usage))
        self.items.append(item)
        return item

    def _reply(self, message: Message) -> Item:
        item = self._append(self.next_reply_id, message)
        self._replies += 1
        return item

    def _end(self, ending: e.RunEnded) -> Item | None:
        """An answer that no model wrote, such as a workflow's result, is given as a reply."""
        self.ending = ending
        text = self.report.output(None).to_text() if ending.answer and self.report.is_workflow else ending.final_text
        item = self._reply(Message.assistant(text)) if text else None
        if ending.answer is not None and self.items:
            self.items[-1].answer = ending.answer
        return item

    def _import(self, entry: e.Edited) -> None:
        for index, (message, given) in enumerate(zip_longest(entry.messages, entry.message_ids)):
            if not isinstance(message, Message):
                continue
            for result in message.tool_results:
                if call := self.calls.get(result.tool_call_id):
                    outcome: e.Outcome = "error" if result.is_error else "ok"
                    call.result = e.ToolFinished(call.part.id, call.part.name, result.content, outcome)
            if message.role != "tool":
                message_id = given or f"{self.session_id[:8]}-{self.state.head}.{index}"
                self._uses[message_id] += 1
                self._append(message_id, message, index).is_imported = True

    def _update_call(self, entry: e.Entry) -> None:
        match entry:
            case e.ApprovalRequested(call=e.PendingCall(id=asked)) | e.WaitStarted(kind="question", wait_id=asked):
                self.asked[asked] = entry
        match entry:
            case e.ApprovalRequested(via=None) if call := self.calls.get(entry.again_for or entry.call.id):
                call.approval, call.settled = entry.call, entry.call.arguments
            case e.ApprovalDecided(call_id=settled) | e.WaitEnded(wait_id=settled):
                self.settled[settled] = entry
                if type(entry) is e.WaitEnded and entry.outcome == "answered" and settled in self._handed_out:
                    self._handed_out.pop(settled).given = entry
            case e.WaitStarted(kind="tool", via=str(via)) if call := self.calls.get(via):
                call.is_clients, call.settled = True, entry.arguments
                self._handed_out[entry.wait_id] = call
            case e.ToolStarted() if call := self.calls.get(entry.call_id):
                call.has_started, call.settled = True, entry.arguments
            case e.ToolFinished() if call := self.calls.get(entry.call_id):
                call.result = entry


def id_of(ask: Ask) -> str:
    return ask.call.id if isinstance(ask, e.ApprovalRequested) else ask.wait_id


def call_of(ask: Ask) -> str | None:
    """The session's own call on whose behalf it is asked."""
    return ask.via or (ask.again_for or ask.call.id if isinstance(ask, e.ApprovalRequested) else None)


def _key(entry: e.RunStarted | e.Steered) -> str:
    return entry.run_id if isinstance(entry, e.RunStarted) else entry.key or ""
