import asyncio

from perdure import Agent, Runtime
from perdure.cluster import Worker
from perdure.server import AgentServer
from tests.server.conftest import TOKEN, Client, refund, running, until
from tests.server.test_openai import HI, TOOLS, answered, complete, sdk
from tests.support.chat_server import call
from tests.support.stores import postgres_url  # noqa: F401
from tests.support.temporal import shared_server


async def test_a_worker_does_the_run_and_any_server_shows_and_decides_it(serve, postgres_url):  # noqa: F811
    agent = Agent(serve(call("refund", order="A1"), "Refunded.", call("locate"), "In Oslo.").model(), tools=[refund])
    front = agent.replace(model=serve().model())  # would fail any run that a server made itself
    temporal = shared_server().address

    def server():
        return running(AgentServer(front, runtime=Runtime(postgres_url, temporal=temporal), token=TOKEN))

    def use():
        with server() as one, server() as two, Client(one) as first, Client(two) as second:
            run = first.say(session := first.create(), "Refund A1")
            with first.follow(session) as events:
                second.ok("POST", f"{session}/calls/{run['pending'][0]['id']}/approve")
                assert [one for one in until(events, "run_ended") if one["seq"]] == second.stored(session)
            assert second.outcome(session, run)["output"] == "Refunded."

            with sdk(first) as asking, sdk(second) as answering:
                messages = answered(HI, complete(asking, True, messages=HI, tools=TOOLS), "Oslo")
                assert complete(answering, True, messages=messages).choices[0].message.content == "In Oslo."

    async with Worker(agent, store=postgres_url, temporal=temporal, grace=1):
        await asyncio.to_thread(use)
