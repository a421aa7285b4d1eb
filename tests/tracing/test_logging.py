import logging
import re

import pytest

from perdure import Agent, Hooks, RunError, Runtime, UnknownOutcomeError, tool
from tests.support.chat_server import Failure, Reply, call


def pay(account: str) -> str:
    return f"Paid {account}"


def lost(account: str) -> str:
    raise UnknownOutcomeError(account)


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "perdure")

    def lines():
        records = [record for record in caplog.records if hasattr(record, "perdure_session") or "Attempt" in record.msg]
        return [re.sub(r"call_\w+|\d+ ms", "…", f"{record.levelname} {record.getMessage()}") for record in records]

    return lines


async def test_a_run_is_told_once_by_its_writer_and_without_content(serve, lines, caplog, tmp_path):
    server = serve(
        Failure(429, "SECRET"),
        Reply("SECRET", [call("pay", account="SECRET")], usage=(30, 5)),
        Reply("", [call("lost", account="SECRET")], usage=(40, 5)),
        Failure(400, "SECRET"),
    )
    agent = Agent(server.model("m"), name="desk", instructions="SECRET", tools=[tool(pay, approval=True), lost])
    url = f"sqlite:///{tmp_path}/agents.db"
    async with Runtime(url) as runtime, Runtime(url) as other:
        session = await runtime.session(agent, "s")
        follower = await other.open("s")
        await (await session.send("SECRET", key="r")).output()
        await follower.approve(session.pending[0].id, by="SECRET")
        with pytest.raises(RunError):
            await (await session.resume()).output()
        await follower.refresh()
    assert lines() == [
        "INFO Session s: run r of desk started",
        "WARNING Attempt 1 at openai-chat:m failed (rate_limit, HTTP 429); the next is in 0.0 s",
        "DEBUG Session s: openai-chat:m replied in …, with 30 tokens in and 5 out",
        "INFO Session s: … to 'pay' waits for approval",
        "INFO Session s: run r paused",
        "INFO Session s: … was approved",
        "INFO Session s: run r resumed",
        "DEBUG Session s: … to 'pay' started",
        "DEBUG Session s: … to 'pay' ended in …: ok",
        "DEBUG Session s: openai-chat:m replied in …, with 40 tokens in and 5 out",
        "DEBUG Session s: … to 'lost' started",
        "WARNING Session s: the outcome of … to 'lost' is unknown",
        "WARNING Session s: run r failed (request)",
    ]
    assert "SECRET" not in caplog.text and "dummy-key" not in caplog.text


async def test_a_name_that_the_model_made_up_stays_on_one_short_line(serve, lines):
    await Agent(serve(call("x\nERROR %s" + "y" * 500), "Done").model()).run("Go")
    assert any("'x\\nERROR %s" in line for line in lines())
    assert all("\n" not in line and len(line) < 160 for line in lines())


async def test_a_bug_in_a_hook_is_an_error_with_its_traceback(serve, caplog):
    agent = Agent(serve().model(), hooks=Hooks(before_model=lambda ctx, request: 1 / 0))
    with pytest.raises(RunError):
        await agent.run("Go")
    [record] = caplog.records
    assert (record.name, record.levelname, record.exc_info[0]) == ("perdure", "ERROR", ZeroDivisionError)
