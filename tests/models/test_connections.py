"""Connections are shared, and closed without a word."""

import os

import pytest

from perdure import Agent
from tests.models.common import SUMS, add, python, sending
from tests.support.strict import PROTOCOLS, Say, error

PRELUDE = """
import asyncio, gc, os, sys
from perdure import Agent, Runtime
from perdure.models import OpenAIChat

agent = Agent(OpenAIChat("m", base_url=sys.argv[1], api_key="dummy"))

async def twice(**options):
    for _ in range(2):
        assert (await agent.run("Hi", **options)).to_text() == "Done."

async def in_runtime():
    async with Runtime("sqlite:///agents.db") as runtime:
        await twice(runtime=runtime, session="s")

async def in_a_notebook():
    agent.run_sync("Hi"), agent.run_sync("Hi")
"""
PROGRAMS = {  # and how many connections each needs
    "asyncio.run": ("asyncio.run(twice()); asyncio.run(twice()); gc.collect()", 2),
    "run_sync": ("agent.run_sync('Hi'); agent.run_sync('Hi'); asyncio.run(in_a_notebook())", 1),
    "Runtime": ("asyncio.run(in_runtime())", 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_no_warning_in_dev_mode(server, tmp_path, name):
    program, connections = PROGRAMS[name]
    await python("-X", "dev", "-W", "error", "-c", PRELUDE + program, f"{server.url}/v1", cwd=tmp_path)
    assert len(server.exchanges) >= 2 and len(server.peers) == connections


async def test_no_complaint_from_aiohttp_about_a_loop_that_was_not_shut_down(server):
    program = """
closed, abandoned = asyncio.new_event_loop(), asyncio.new_event_loop()
closed.run_until_complete(twice())
closed.close()
abandoned.run_until_complete(twice())
"""
    await python("-c", PRELUDE + program, f"{server.url}/v1")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
async def test_a_forked_child_has_its_own_connection(server):
    program = """
agent.run_sync("Hi")
if not (child := os.fork()):
    os._exit(agent.run_sync("Hi").to_text() != "Done.")
assert os.waitpid(child, 0)[1] == 0
agent.run_sync("Hi")
"""
    await python("-W", "ignore::DeprecationWarning", "-c", PRELUDE + program, f"{server.url}/v1")
    assert (len(server.exchanges), len(server.peers)) == (3, 2)


async def test_one_connection_serves_every_run_model_and_error(server):
    for protocol in PROTOCOLS:
        server.script(SUMS, error(503, "Busy"), sending(lambda exchange: exchange.frames(Say("Done."))))
        await Agent(server.model(protocol), tools=[add]).run("Add.")
    assert (len(server.exchanges), len(server.peers)) == (12, 1)


async def test_making_a_model_imports_nothing_heavy():
    program = "import sys, perdure; perdure.Agent('anthropic:m'); print(*sys.modules)"
    loaded = set((await python("-c", program)).split())
    assert not loaded & {"genai_prices", "pydantic", "perdure.models.chat", "perdure.models.local"}
