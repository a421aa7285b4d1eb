"""The journal's pure functions, fed with entries."""

import pytest

from perdure import Message, StopReason, ToolCallPart
from perdure.journal import entries as e
from perdure.journal.actions import CallModel, Compact, Finish, Park, Policy, RunCalls, next_action
from perdure.journal.apply import fold
from perdure.journal.due import Due, Inbox, next_due, wait_endings
from perdure.journal.records import Unclaimed, identity, read_records
from perdure.types.messages import Usage

NOW = 1_000
START = e.RunStarted("r", "desk", Message.user("Go"), at=10)
CALLING = e.ModelReplied(Message("assistant", (ToolCallPart("c", "pay", "{}"),)), StopReason.TOOL_USE, Usage(), at=11)
ASKED = e.ApprovalRequested(e.PendingCall("c", "pay", {}, "desk"), at=12)
PAUSED = [START, CALLING, ASKED, e.RunPaused("r", at=13)]
WAITING = [START, e.WaitStarted("w", "signal", "paid", "desk", 500, at=11), e.RunWaiting("r", at=12)]
ANSWER = e.ModelReplied(Message.assistant("Done"), StopReason.STOP, Usage())


def prompt(run_id, at, not_before=None):
    return e.RunStarted(run_id, "other", Message.user("Next"), not_before=not_before, at=at)


def inbox(*items):
    return Inbox({e.key_of(item) or str(at): item for at, item in enumerate(items)})


@pytest.mark.parametrize(
    ("entries", "policy", "action"),
    [
        ([START], Policy(), CallModel),
        ([START], Policy(compact_at=1), Compact),
        ([START, e.Compacted((), "shorten", 9, 5)], Policy(overhead=9, compact_at=1), CallModel),
        ([START, CALLING], Policy(), RunCalls),
        ([START, CALLING, ASKED], Policy(), Park),
        ([*PAUSED, e.ApprovalDecided("c", False)], Policy(), RunCalls),
        ([START, ANSWER], Policy(), Finish),
        ([START, ANSWER, e.Steered(Message.user("Also"))], Policy(), CallModel),
    ],
)
def test_next_action(entries, policy, action):
    state = fold(entries)
    assert type(next_action(state, state.run, policy, {})) is action


@pytest.mark.parametrize(
    ("entries", "items", "due"),
    [
        ([], [e.Steered(Message.user("More")), e.Signalled("paid", "k")], None),
        ([], [prompt("a", 30), prompt("b", 20)], Due(30, "other", "a")),
        ([], [prompt("a", 20, not_before=5_000), prompt("b", 30)], Due(30, "other", "b")),
        ([], [prompt("a", 20, not_before=5_000)], Due(5_000, "other", "a")),
        ([], [prompt("a", NOW + 5)], Due(NOW, "other", "a")),  # from a machine whose clock is ahead
        ([START], [prompt("a", 5)], Due(10, "desk", "r")),
        (PAUSED, [prompt("a", 20)], Due(None, "desk", "r")),
        (PAUSED, [e.ApprovalDecided("c", True, at=40)], Due(40, "desk", "r")),
        ([*PAUSED, e.ApprovalDecided("c", True, at=50)], [], Due(50, "desk", "r")),
        (PAUSED, [e.Interrupt("r", at=60), e.Interrupt("earlier", at=20)], Due(60, "desk", "r")),
        (WAITING, [e.Signalled("other", "k", at=20)], Due(500, "desk", "r")),
        (WAITING, [e.Signalled("paid", "k", at=20)], Due(20, "desk", "r")),
        ([START, e.RunEnded("r", "failed")], [], None),
        ([START, e.RunEnded("r", "failed")], [prompt("a", 5), e.RunResumed("r", at=70)], Due(70, "desk", "r")),
        ([*PAUSED, e.RunResumed("r", "taker", at=80)], [], Due(80, "taker", "r")),
    ],
)
def test_next_due(entries, items, due):
    assert next_due(fold(entries), inbox(*items), NOW) == due


@pytest.mark.parametrize(("sent_at", "outcome"), [(500, "signalled"), (501, "expired")])
def test_a_signal_beats_a_deadline_that_it_came_before(sent_at, outcome):
    ((_, _, ending),) = wait_endings(fold(WAITING), inbox(e.Signalled("paid", "k", at=sent_at)), NOW, True)
    assert ending.outcome == outcome
    assert wait_endings(fold(WAITING), inbox(), NOW, is_outermost=False) == []


def test_a_step_takes_the_record_with_its_arguments_or_else_the_earliest_of_its_name():
    first, second, other = (e.StepStarted(str(n), "call", "pay", {"n": n}) for n in range(3))
    records = read_records(enumerate([first, second, e.ToolFinished("1", "pay", "")], 1))
    unclaimed = Unclaimed(records)
    assert (unclaimed.exact(identity(second)).seq, unclaimed.exact(identity(other))) == (3, None)
    unclaimed.take(unclaimed.earliest(("call", "pay")), other, is_exact=False)
    assert (unclaimed.exact(identity(first)), unclaimed.lost(identity(first))) == (None, records[0])
