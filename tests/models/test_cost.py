import pytest

from perdure import Agent, ConfigError, Limits, Runtime
from perdure.models import Fallback, Price, Usage
from perdure.types import pricing
from tests.models.common import SUMS, add, failure_of, sending
from tests.support.strict import Say, error, frame

# Dollars for 40,000 fresh, 60,000 cached and 10,000 written tokens, from the vendors' prices per million.
PRICES = [
    ("chat", "gpt-4o", 0.04 * 2.5 + 0.06 * 1.25 + 0.01 * 10),
    ("responses", "gpt-5", 0.04 * 1.25 + 0.06 * 0.125 + 0.01 * 10),
    ("anthropic", "claude-sonnet-4-5", 0.04 * 3 + 0.06 * 0.3 + 0.01 * 15),
    ("gemini", "models/gemini-2.5-flash", 0.04 * 0.3 + 0.06 * 0.03 + 0.01 * 2.5),
]
LARGE = {"tokens": (100_000, 10_000), "cached": 60_000}


@pytest.mark.parametrize("protocol, name, dollars", PRICES)
async def test_the_cost_of_a_run_and_of_a_session(server, protocol, name, dollars):
    server.otherwise = Say("Done.", **LARGE)
    server.script(Say(calls=SUMS.calls, **LARGE))
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model(protocol, name), tools=[add]))
        assert (await (await session.send("Add.")).output()).cost == pytest.approx(2 * dollars)
        assert (await (await session.send("More.")).output()).cost == pytest.approx(dollars)
        assert await session.cost() == pytest.approx(3 * dollars)


@pytest.mark.parametrize("name, tokens", [("unheard-of", (100, 20)), ("whisper-1", (100, 20)), ("gpt-4o", (0, 0))])
async def test_an_unknown_cost_is_not_zero_and_cannot_be_limited(server, name, tokens):
    server.otherwise = Say("Done.", tokens=tokens)
    assert (await Agent(server.model("chat", name)).run("Hi")).cost is None
    assert "max_cost cannot be kept" in str(await failure_of(server.model("chat", name), limits=Limits(max_cost=1)))


async def test_a_given_price_is_used_stored_and_can_be_limited(server, protocol):
    server.otherwise = Say("Done.", **LARGE)
    model = server.model(protocol, "unheard-of", price=Price(input=2, output=10, cache_read=0.5))
    output = await Agent(model, limits=Limits(max_cost=1)).run("Hi")
    assert output.cost == output.usage[0].cost == pytest.approx(0.04 * 2 + 0.06 * 0.5 + 0.01 * 10)
    assert (await Agent(server.model(protocol, price=Price(input=0, output=0))).run("Hi")).cost == 0


@pytest.mark.parametrize("rate", [-1, None, "2", float("nan"), float("inf")])
def test_a_price_is_a_number_of_dollars(rate):
    with pytest.raises(ConfigError, match=r"Price\.input"):
        Price(input=rate, output=1)


@pytest.mark.parametrize("model", ["bedrock:anthropic.claude-haiku-4-5", "vertex:claude-haiku-4-5@20251001"])
def test_a_model_on_a_cloud_has_its_vendors_window(model):
    assert Fallback(model).context_window == 200_000


async def test_the_cost_limit_stops_the_run(server):
    server.otherwise = Say(calls=SUMS.calls, **LARGE)
    failure = await failure_of(server.model("chat", "gpt-4o"), tools=[add], limits=Limits(max_cost=0.6))
    assert "max_cost" in str(failure)
    assert (len(server.exchanges), failure.output.cost) == (3, pytest.approx(3 * PRICES[0][2]))


async def test_a_fallback_is_priced_as_the_model_that_answered(server):
    server.script(error(503, "Down"), Say("Done.", **LARGE))
    output = await Agent(Fallback(server.model("chat"), server.model("anthropic"))).run("Hi")
    assert output.cost == pytest.approx(PRICES[2][2])


async def test_a_routers_own_figure_is_used(server):
    choice = {"delta": {"content": "Hi"}, "finish_reason": "stop"}
    server.script(sending([frame({"choices": [choice], "usage": {"prompt_tokens": 5, "cost": 0.125}})]))
    assert (await Agent(server.model("chat", "any/thing", preset="openrouter")).run("Hi")).cost == 0.125


def test_the_quick_price_is_the_library_s_for_every_model_in_its_table():
    from genai_prices.data_snapshot import get_snapshot

    names = [f"{provider.id}:{model.id}" for provider in get_snapshot().providers for model in provider.models]
    assert len(names) > 500
    for name in names:
        for counts in [(7, 3, 0, 0), (100_000, 500, 60_000, 9_000), (900_000, 64_000, 1_000, 300_000)]:
            if row := pricing._look_up(name):
                usage = Usage(*counts, model=name)
                assert pricing.cost_of([usage]) == pricing._price_by_library(usage, *row), name
