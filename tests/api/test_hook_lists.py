import pytest

from perdure import Agent, Allow, Ask, ConfigError, Deny, Hooks, Rewrite, ToolCall, tool
from perdure.testing import ScriptedModel, call


@tool(approval=True)
def pay(cents: int, note: str = "none") -> str:
    return f"paid {cents}"


def paying(*verdicts, seen=None):
    def hook(verdict):
        return Hooks(before_tool=lambda ctx, call: (seen is None or seen.append(call.arguments), verdict)[1])

    return Agent(ScriptedModel(call("pay", cents=900), "done"), tools=[pay], hooks=[hook(one) for one in verdicts])


async def test_each_hook_sees_what_the_one_before_has_changed():
    def adding(word):
        return Hooks(
            before_model=lambda ctx, request: request.replace(instructions=request.instructions + word),
            after_tool=lambda ctx, call, output: output.handle_console() + word,
        )

    model = ScriptedModel(call("pay", cents=1), "done")
    agent = Agent(model, tools=[pay], hooks=[adding(" a"), Hooks(), adding(" b")])
    output = await agent.replace(name="copy").run("go", approve=lambda call: True)
    assert model.requests[0].instructions == " a b"
    assert output.tools_used[0].output == "paid 1 a b"


async def test_a_rewrite_is_validated_for_the_next_hook_and_outlasts_its_verdict():
    seen = []
    output = await paying(Rewrite({"cents": "5"}), Allow(), seen=seen).run("go")
    assert seen[1] == {"cents": 5, "note": "none"}
    assert output.tools_used[0].output == "paid 5"


@pytest.mark.parametrize("verdicts", [(Allow(), Ask("why")), (Ask("why"), Allow())])
async def test_asking_outweighs_allowing(runtime, verdicts):
    session = await runtime.session(paying(Rewrite({"cents": 5}), *verdicts))
    await session.run("go")
    assert [(one.reason, one.arguments["cents"]) for one in session.pending] == [("why", 5)]


async def test_a_denial_stands_and_ends_the_list():
    seen = []
    agent = paying(Allow(), Deny("no"), Allow(), seen=seen)
    assert "denied: no" in (await agent.run("go")).tools_used[0].error
    assert len(seen) == 2
    assert await agent.hooks.before_tool(None, ToolCall("", "pay", {})) == Deny("no")


async def test_after_a_decision_every_hook_sees_the_arguments_that_will_run():
    seen = []
    agent = paying(Rewrite({"cents": 5}), None, seen=seen)
    await agent.run("go", approve=lambda call: Rewrite({"cents": 77}))
    assert [one["cents"] for one in seen] == [900, 5, 77, 77]


async def test_the_first_summary_is_used(runtime):
    hooks = [Hooks(compact=lambda ctx, messages, text=text: text) for text in (None, "first", "second")]
    session = await runtime.session(Agent(ScriptedModel(*["word " * 50] * 4), hooks=hooks))
    for _ in range(4):
        await session.run("go")
    await session.compact()
    assert session.conversation.messages[0].text.endswith("first")


@pytest.mark.parametrize("hooks", [print, [print], "audit"])
def test_what_is_not_hooks_is_refused(hooks):
    with pytest.raises(ConfigError, match="hooks takes Hooks"):
        Agent(ScriptedModel(), hooks=hooks)
