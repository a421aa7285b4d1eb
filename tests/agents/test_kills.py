"""One conversation that uses every feature, whose process is killed after each of its commits in turn."""

from itertools import count

import pytest

from perdure import Agent, Deny, Hooks, RunError, Runtime, handoff, tool
from perdure.stores import open_store
from perdure.testing import ScriptedModel, call
from perdure.toolsets import ToolSearch
from tests.agents.common import offered, stored
from tests.guarantees.peers import Peer, die


def screen(ctx, text):
    return Deny("no") if "SECRET" in text else text.replace("4242", "****")


def desk(ledger):
    def pay() -> str:
        with ledger.open("a") as file:
            file.write("paid\n")
        return "Paid to 4242."

    def reply(request):
        assert not any("SECRET" in one.text or "4242" in one.text for one in request.messages)
        assert "closed" not in offered(request)
        if request.instructions == "Sort.":
            return call("transfer_to_billing")
        if request.messages[-1].text == "Tell me":
            return "It is SECRET."
        return call("pay") if "pay" in offered(request) else call("search_tools", query="pay")

    model, hooks = ScriptedModel(*[reply] * 20), Hooks(on_input=screen, on_output=screen)
    paying = tool(pay, approval=True, ends_run=True, reconcile=lambda: "Paid to 4242." if ledger.exists() else pay())
    tools = [ToolSearch([paying]), tool(lambda: "", name="closed", when=lambda ctx: False)]
    billing = Agent(model, name="billing", tools=tools, hooks=hooks)
    return Agent(model, name="triage", instructions="Sort.", tools=[handoff(billing)], hooks=hooks)


async def converse(url, ledger, commits=None):
    store, written = open_store(url), count(1)
    append = store.append

    async def append_and_die(lease, commit):
        version = await append(lease, commit)
        return die() if next(written) == commits else version

    store.append = append_and_die
    async with Runtime(store) as runtime:
        session = await runtime.session(desk(ledger), "s", approve=lambda call: True)
        with pytest.raises(RunError, match="denied the input"):
            await session.run("SECRET", key="1")
        assert (await session.run("Pay 4242", key="2")).value == "Paid to ****."
        with pytest.raises(RunError, match="denied the answer"):
            await session.run("Tell me", key="3")
        return [one.target for one in await stored(session, "handed_off") if one.call_id]


async def test_a_kill_after_any_commit_changes_nothing(tmp_path):
    for commits in count(1):
        url, ledger = f"sqlite:///{tmp_path}/{commits}.db", tmp_path / f"{commits}.ledger"
        peer = Peer(converse, url, ledger, commits)
        try:
            await peer.next()
            break
        except EOFError:
            await peer.killed()
        finally:
            peer.close()
        assert await converse(url, ledger) == ["billing"]
        assert ledger.read_text() == "paid\n"
    assert commits > 15
