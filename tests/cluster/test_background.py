"""A background call under Temporal."""

from perdure import Flow, background, tool, workflow
from tests.background.shop import agent_with, settled, until


async def test_it_is_decided_signalled_and_heard_of_through_workers(cluster):
    @tool(approval=True)
    def refund(cents: int) -> str:
        return f"Refunded {cents}."

    @workflow
    async def claim(flow: Flow) -> str:
        await flow.sleep(0.1)
        return await flow.call(refund, await flow.receive("paid", int))

    session = await cluster.session(agent_with(background(claim)))
    assert "Started" in (await session.run("claim")).value
    await session.signal("paid", 7)
    (pending,) = await until(session, lambda: session.pending)
    assert (await session.run("Hi")).value == "Hello."
    await session.approve(pending.id)
    assert await settled(session) == [("ok", "Refunded 7.")]
