import asyncio
import json
import shlex

from perdure import Runtime, tool
from perdure.testing import call
from tests.operations.conftest import leave_unknown, says, scripted


async def fill(url):
    await leave_unknown(url, "lost", {"tenant": "a"})
    async with Runtime(url) as runtime:
        agent = scripted(says(cost=None), ValueError("no \x1b[2J luck"))
        for session in ("unpriced", "failed"):
            running = agent.run("Go", runtime=runtime, session=session, metadata={"tenant": "b"})
            await asyncio.gather(running, return_exceptions=True)
        await runtime.start(agent, "Go", session="queued")


def test_an_operator_s_day(perdure, tmp_path):
    asyncio.run(fill(url := f"sqlite:///{tmp_path}/store.db"))
    perdure.environment["PERDURE_STORE"] = url
    (_, failed) = perdure("runs", "--status", "failed", "--since", "1d", "--metadata", "tenant=b").stdout.splitlines()
    assert failed.startswith("failed") and "luck" in failed and "\x1b" not in failed

    listed = perdure("runs", "--unknown")
    assert "outcome unknown: pay" in listed.stdout
    assert "No worker has 'clerk', which holds up 1 session." in listed.stderr
    perdure(*shlex.split(listed.stderr.partition("perdure ")[2].partition(" (or")[0]), "--result", "7", "--by", "ann")
    assert perdure("runs", "--unknown", "--json").stdout == ""
    assert "ann found that pay took effect" in perdure("show", "lost").stdout

    rows = [line.split() for line in perdure("usage", "--group-by", "tenant").stdout.splitlines()]
    assert [(row[0], row[-1]) for row in rows] == [("TENANT", "COST"), ("a", "$0.25"), ("b", "unknown")]
    assert perdure("purge", "--older-than", "0s", "--metadata", "tenant=a", "--dry-run").stdout == "lost\n"
    assert "Deleted 3 sessions" in perdure("purge", "--older-than", "0s").stderr
    assert json.loads(perdure("usage", "--since", "2020-01-31", "--json").stdout)["input_tokens"] == 20
    assert "Such as 90m" in perdure("purge", "--older-than", "90", status=2).stderr


async def test_a_decision_is_left_to_the_worker_that_has_the_agent(perdure, tmp_path):
    perdure.environment["PERDURE_STORE"] = url = f"sqlite:///{tmp_path}/store.db"
    refund = tool(lambda: "", name="refund", approval=True)
    agent = scripted(call("refund"), says(), tools=[refund])
    async with Runtime(url) as runtime, runtime.worker(agent):
        assert (await (run := await runtime.start(agent, "Go", session="s")).output()).status == "paused"
        told = perdure("approve", "s").stderr  # which holds the worker up, so that the run is still unfinished
        assert "A worker carries the run on" in told and "perdure resume" not in told
        assert await run.result(timeout=20) == "Done"


def test_a_store_that_the_environment_names_is_not_created_by_looking(perdure):
    perdure.environment["PERDURE_STORE"] = "shop.db"
    assert "no store at shop.db. Check PERDURE_STORE" in perdure("runs").stderr
    perdure("resume", "s", status=1)
    assert not list(perdure.folder.iterdir())


def test_runs_says_that_its_agent_is_a_name(perdure):
    assert "not MODULE:NAME" in perdure("runs", "--agent", "shop:support").stderr
