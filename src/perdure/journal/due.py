"""The one definition of due: whose turn it is in a session, and from when."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TypeGuard

from msgspec import Struct

from perdure.journal import entries as e
from perdure.journal.transcript import Transcript


class Due(Struct, frozen=True):
    """The run that a session will work on next, and the agent or workflow that it needs."""

    at_ms: int | None  # None while only a person or a signal can make it go on
    program: str
    run_id: str

    def has_come(self, now: int) -> bool:
        return self.at_ms is not None and self.at_ms <= now


class Inbox:
    """A session's waiting items by key, oldest first. Signals may wait in thousands, so they are kept apart."""

    def __init__(self, items: Mapping[str, e.InboxItem] | None = None) -> None:
        self.items: dict[str, e.InboxItem] = {}
        self.signals: dict[str, dict[str, e.Signalled]] = {}  # by name
        for key, item in (items or {}).items():
            if type(item) is e.Signalled:
                self.signals.setdefault(item.name, {})[key] = item
            else:
                self.items[key] = item

    def remove(self, key: str, item: e.InboxItem) -> None:
        del (self.signals[item.name] if type(item) is e.Signalled else self.items)[key]
        if type(item) is e.Signalled and not self.signals[item.name]:
            del self.signals[item.name]

    def interrupt_of(self, run_id: str) -> e.Interrupt | None:
        for item in self.items.values():
            if type(item) is e.Interrupt and item.run_id == run_id:
                return item
        return None

    def next_prompt(self) -> e.RunStarted | None:
        """Prompts are served in order. One with a start time joins the queue at that time.

        The outcome of a background call comes last, since the run of any prompt takes it in.
        """
        prompts = [item for item in self.items.values() if type(item) is e.RunStarted]
        if len(prompts) == len(self.items) == 1:
            return prompts[0]
        first = next((prompt for prompt in prompts if prompt.not_before is None), None)
        if first is None and (outcome := next(filter(_starts_run, self.items.values()), None)):
            prompts.append(first := outcome.prompt)
        candidates = [prompt for prompt in prompts if prompt is first or prompt.not_before is not None]
        return min(candidates, key=lambda one: one.at if one.not_before is None else one.not_before, default=None)


def _starts_run(item: e.InboxItem) -> TypeGuard[e.BackgroundFinished]:
    return type(item) is e.BackgroundFinished and item.wakes


def due_of(item: e.InboxItem) -> Due | None:
    """What an item asks for in a session that has no active run."""
    if _starts_run(item):
        item = item.prompt
    if type(item) is e.RunStarted:
        return Due(item.at if item.not_before is None else item.not_before, item.agent, item.run_id)
    return Due(item.at, item.agent, item.run_id) if type(item) is e.RunResumed and item.agent else None


def may_wake(item: e.InboxItem) -> bool:
    """Whether an item may let a parked run go on. A store, which has no transcript, then has the session looked at."""
    return type(item) in (e.ApprovalDecided, e.WaitEnded, e.Signalled, e.Interrupt)


def next_due(state: Transcript, inbox: Inbox, now: int) -> Due | None:
    """A running session stays due, so recovery is no special case: it is a session that is due and has no owner."""
    run = state.run
    if run is not None and (run.status == "running" or (run.has_news and run.is_parked)):
        return Due(min(run.due_since, now), run.agent, run.id)
    if run is not None and run.is_parked:
        arrivals = [min(item.at, now) for item in _arrivals(state, inbox, run.id)]
        return Due(min((*arrivals, *state.deadlines), default=None), run.agent, run.id)
    if run is not None and run.can_retry:
        for item in inbox.items.values():
            if type(item) is e.RunResumed and item.run_id == run.id:
                return Due(min(item.at, now), run.agent, run.id)
    if not inbox.items or (prompt := inbox.next_prompt()) is None:
        return None
    return Due(min(prompt.at, now) if prompt.not_before is None else prompt.not_before, prompt.agent, prompt.run_id)


def _arrivals(state: Transcript, inbox: Inbox, run_id: str) -> Iterator[e.InboxItem]:
    """The items that a parked run is waiting for."""
    for item in inbox.items.values():
        if item.run_id == run_id if type(item) is e.Interrupt else may_wake(item):
            yield item
    for wait in state.waits.values():
        if wait.kind == "signal" and (signals := inbox.signals.get(wait.name)):
            yield next(iter(signals.values()))


def wait_endings(
    state: Transcript, inbox: Inbox, now: int, is_outermost: bool
) -> list[tuple[str, e.InboxItem | None, e.WaitEnded]]:
    """The waits that are over, in the order in which that happened, each with the inbox item that ends it, if any.

    The order does not depend on when anyone looks: a signal that came in time beats a deadline that has since passed.
    Only the outermost session ends a wait. A nested one is told through its inbox.
    """
    found: list[tuple[str, e.InboxItem | None, e.WaitEnded]] = [
        (key, item, item) for key, item in inbox.items.items() if type(item) is e.WaitEnded
    ]
    if not is_outermost:
        return found
    untaken: dict[str, Iterator[tuple[str, e.Signalled]]] = {}
    for wait in state.waits.values():
        if wait.kind == "signal" and wait.name in inbox.signals:
            signals = untaken.get(wait.name) or iter(inbox.signals[wait.name].items())
            if first := next(signals, None):
                key, signal = first
                is_in_time = wait.deadline is None or signal.at <= wait.deadline
                untaken[wait.name] = signals if is_in_time else chain([first], signals)
                if is_in_time:
                    ending = e.WaitEnded(wait.wait_id, "signalled", signal.value, signal.name, at=signal.at)
                    found.append((key, signal, ending))
                    continue
        if wait.kind != "question" and wait.deadline is not None and wait.deadline <= now:
            found.append(("", None, e.WaitEnded(wait.wait_id, "expired", at=wait.deadline)))
    return sorted(found, key=lambda one: one[2].at)
