"""`replay`: the real loop and today's agent, fed with a stored session's prompts, replies and results."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from perdure.agent import Agent
from perdure.context import AgentContext
from perdure.engine.core.log import entries_of
from perdure.engine.core.scope import Deps, Output
from perdure.engine.sessions import requests
from perdure.engine.sessions.transfer import parse_export
from perdure.journal.cuts import head_and_tail
from perdure.ports.store import NewSession
from perdure.run import Run
from perdure.runtime import Runtime
from perdure.session import Session
from perdure.testing.recording import Call, Fact, RecordedRun, ending_of, facts_of, read_runs, unknown_by_call
from perdure.testing.stand_ins import RecordedModel, StandIn, offline, post_inputs, set_values
from perdure.testing.verdicts import Verdicts
from perdure.types.errors import ConfigError
from perdure.types.output import AgentOutput, RunError

Aspect = Literal["instructions", "arguments"]
_LONGEST_ID = 256  # only a sub-agent's can be longer


class ReplayError(AssertionError):
    """The agent no longer does what the recording shows."""


async def replay(
    agent: Agent[Output, Deps],
    recording: Session[Any, Any] | str | bytes | os.PathLike[str],
    *,
    deps: Deps | None = None,
    context: AgentContext[Deps] | None = None,
    ignore: Collection[Aspect] = (),
) -> list[AgentOutput[Output]]:
    """Put the agent through a recorded session, with no model and no tool run, and return each run's output.

    Raises `ReplayError` at the first thing that the agent now does differently.

    Args:
        recording: A session, what its `export()` gave, or the path of a file that holds that.
        ignore: What may differ, because it depends on the clock or on chance.
    """
    ignored: set[str] = {ignore} if isinstance(ignore, str) else set(ignore)
    if not ignored <= set(get_args(Aspect)):
        raise ConfigError(f"ignore takes 'instructions' and 'arguments', not {ignore!r}")
    stored = await _stored(recording)
    if not isinstance(agent, Agent) or any(getattr(entry, "is_workflow", False) for entry in stored.entries):
        raise ConfigError("replay is for the sessions of agents. Test a workflow with SimulatedRuntime.")
    if not (runs := read_runs(stored.entries)):
        raise ConfigError("The recording holds no run, so there is nothing to replay")
    model = RecordedModel(unknown_by_call(stored.entries))
    verdicts, outputs = Verdicts(enumerate(stored.entries, 1)), []
    agents = offline(agent, runs, model)
    unchecked = {
        tool.name for one in agents.values() for tool in one.tools if isinstance(tool, StandIn) and not tool.real
    }
    async with Runtime() as runtime:
        agent = agents[agent.name]
        session = await runtime.session(agent, stored.info.id[:_LONGEST_ID], deps=deps, context=context)
        for number, recorded in enumerate(runs, 1):
            log = session.internal.owner.log
            instructions, head = log.state.instructions, log.stored
            outputs.append(await _play(session, model, recorded))
            played = [one async for one in entries_of(log.store, session.id, head + 1, log.stored)]
            [now] = read_runs([entry for _, entry in played], instructions)
            changed = verdicts.first_difference(played)
            if difference := _described(*changed) if changed else _first_difference(recorded, now, ignored, unchecked):
                raise ReplayError(
                    f"Run {number} ({head_and_tail(recorded.prompt.text, 200)!r}) differs at {difference}"
                )
    return outputs


async def _stored(recording: object) -> NewSession:
    if isinstance(recording, Session):
        recording = await recording.export()
    elif isinstance(recording, os.PathLike) or (isinstance(recording, str) and "{" not in recording[:8]):
        recording = Path(recording).read_bytes()
    if not isinstance(recording, str | bytes):
        raise ConfigError(f"A recording is a session, its export or a path, not a {type(recording).__name__}")
    return parse_export(recording, None)[0]


async def _play(session: Session[Output, Any], model: RecordedModel, recorded: RecordedRun) -> AgentOutput[Output]:
    owner, caller = session.internal.owner, session.internal.bound
    model.play(recorded)
    await post_inputs(owner.log, recorded.inputs)
    waiter = requests.expect_run(owner, requests.run_id_for(None), caller)
    await requests.send(owner, waiter, recorded.prompt)
    try:
        output = await Run[Output](session.internal.hosts, owner.id, waiter.run_id, caller, (owner, waiter)).output()
        while output.status == "paused":
            await _decide(session, model)
            output = await (await session.resume()).output()
    except RunError as error:
        output = error.output
    set_values(session.context, recorded.values)
    return output


async def _decide(session: Session[Any, Any], model: RecordedModel) -> None:
    decisions = {call.id: model.recorded(session.internal.owner.log, call.id).decision for call in session.pending}
    if not any(decisions.values()):
        await session.interrupt()
    for call_id, decision in decisions.items():
        if decision and decision.approved:
            await session.approve(call_id, arguments=decision.arguments, by=decision.by)
        elif decision:
            await session.deny(call_id, decision.reason, by=decision.by)


def _first_difference(recorded: RecordedRun, now: RecordedRun, ignored: set[str], unchecked: set[str]) -> str | None:
    found = {(fact.kind, fact.where): fact for fact in facts_of(now)}
    for expected in _to_repeat(recorded, unchecked):
        actual = found.get((expected.kind, expected.where)) or ending_of(now)
        if expected.what != actual.what and expected.kind not in ignored:
            return _described(expected, actual)
    recorded_error, error = (run.ending and run.ending.error for run in (recorded, now))
    if recorded.was_cut_short and (recorded.turns or recorded_error) and error not in (None, recorded_error):
        return _described(ending_of(recorded), ending_of(now))
    return None


def _to_repeat(run: RecordedRun, unchecked: set[str]) -> Iterator[Fact]:
    """Leaves out calls that the end of the run overtook, and what a tool that is not here has refused or changed."""
    has_finished = run.ending is not None and run.ending.status == "finished"
    last_calls = {call.part.id for call in run.turns[-1].calls} if run.turns and not has_finished else set()
    for fact in facts_of(run):
        if (call := fact.call) and call.start is None and (call.result is None or call.result.outcome == "rejected"):
            was_overtaken = call.part.id in last_calls and not (fact.kind == "approval" and call.held)
            if was_overtaken or call.part.name in unchecked:
                continue
        if fact.kind == "arguments" and call and call.part.name in unchecked and _was_changed(call):
            continue
        if not (fact.kind == "ending" and run.was_cut_short):
            yield fact


def _was_changed(call: Call) -> bool:
    """Perhaps by its tool's validation."""
    return call.start is not None and json.dumps(call.start.arguments) != json.dumps(call.written)


def _described(expected: Fact, actual: Fact) -> str:
    if expected.kind == actual.kind == "instructions":
        lines = difflib.unified_diff(expected.what.split("\n"), actual.what.split("\n"), "recorded", "now", lineterm="")
        return "\n  ".join([f"{expected.where}:", *lines])
    was, now = (head_and_tail(fact.what + (fact.detail and f" ({fact.detail})"), 2_000) for fact in (expected, actual))
    return f"{expected.where}:\n  recorded: {was}\n  now:      {now}"
