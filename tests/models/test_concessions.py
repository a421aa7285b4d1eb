"""Learning from a refusal what a model takes."""

import base64
import json

import pytest

from perdure import Agent, RunError, Runtime
from perdure.outputs import MediaOutputModel
from tests.models.common import NO_RETRIES, PNG, add, failure_of
from tests.support.strict import Say, error


def refusing(server, rules, steps=()):
    """Refuse a body that holds one of the keys of `rules`. Others get the steps, and then a plain answer."""
    steps = iter(steps)

    async def answer(exchange):
        body = json.dumps(exchange.body)
        complaint = next((complaint for sign, complaint in rules.items() if sign in body), None)
        return error(400, complaint) if complaint else next(steps, Say("Done."))

    server.otherwise = answer


UNSUPPORTED = "Unsupported value: '{}' is not supported with this model."
LISTED = UNSUPPORTED + " Supported values are: 'low', 'medium', and 'high'."
NO_TOOLS = (
    "Function tools with reasoning_effort are not supported for gpt-6-luna in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)
THINKING = [  # and what is sent in the end, after how many refusals
    ("responses", "m", "max", {'"max"': "reasoning.effort: " + LISTED.format("max")}, '"effort": "high"', 1),
    ("responses", "m", "off", {'"none"': LISTED.format("none")}, '"effort": "low"', 1),
    ("chat", "m", "minimal", {'"minimal"': UNSUPPORTED.format("minimal")}, '"reasoning_effort": "low"', 1),
    ("chat", "m", "high", {"effort": "Unrecognized request argument supplied: reasoning_effort"}, None, 1),
    ("chat", "m", "high", {"effort": "`reasoning_effort` must be one of `none` or `default`"}, None, 1),
    ("chat", "m", "low", {"effort": '"llama3" does not support thinking'}, None, 1),
    ("responses", "m", "low", {"summary": "You must be verified to generate reasoning summaries."}, '"low"', 1),
    (
        "responses",
        "m",
        "low",
        {"effort": UNSUPPORTED.format("reasoning.effort").replace("value", "parameter")},
        None,
        1,
    ),
    (
        "anthropic",
        "claude-opus-4-6",
        "xhigh",
        {"xhigh": "This model does not support effort level 'xhigh'. Supported levels: high, low, max, medium."},
        '"effort": "high"',
        1,
    ),
    (
        "anthropic",
        "claude-next",
        "high",
        {'"enabled"': '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".'},
        '"adaptive"',
        1,
    ),
    ("anthropic", "claude-haiku-9", "off", {"disabled": '"thinking.type.disabled" is not supported'}, '"low"', 1),
    ("anthropic", "claude-opus-9", "low", {"adaptive": "adaptive thinking is not supported here"}, "budget", 1),
    ("gemini", "gemini-3-flash", "off", {"MINIMAL": "Thinking level MINIMAL is not supported"}, '"LOW"', 1),
    ("gemini", "gemini-3-pro", "max", {"XHIGH": "Thinking level XHIGH is not supported"}, '"HIGH"', 1),
    ("gemini", "gemma-4", "low", {"thinkingConfig": "Thinking is not enabled for this model"}, None, 2),
]


@pytest.mark.parametrize("protocol, name, level, rules, sent, refusals", THINKING)
async def test_the_nearest_thinking_that_is_taken_is_found_once(server, protocol, name, level, rules, sent, refusals):
    refusing(server, rules)
    agent = Agent(server.model(protocol, name), thinking_level=level, context_config=NO_RETRIES)
    for _ in range(2):
        assert (await agent.run("Hi")).to_text() == "Done."
    assert len(server.exchanges) == refusals + 2
    body = json.dumps(server.last.body)
    assert sent in body if sent else "effort" not in body and "thinking" not in body


@pytest.mark.parametrize(
    "complaint, kept",
    [
        ("Unsupported parameter: 'temperature' is not supported with this model.", "top"),
        ("`temperature` is deprecated for this model.", "top"),
        ("invalid temperature: only 1 is allowed for this model", "top"),
        ("`temperature` and `top_p` cannot both be specified for this model. Please use only one.", "temperature"),
    ],
)
async def test_refused_sampling_is_left_out_with_one_warning(server, protocol, caplog, complaint, kept):
    server.is_strict = False
    server.script(error(400, complaint))
    agent = Agent(server.model(protocol, temperature=0.2, top_p=0.5))
    await agent.run("Hi"), await agent.run("Hi")
    assert [name for name in ("temperature", "top") if f'"{name}' in json.dumps(server.last.body)] == [kept]
    assert len(server.exchanges) == 3 and caplog.text.count("refuses") == 1


@pytest.mark.parametrize(
    "complaint", ["temperature must be at most 2", "The model k2-thinking is not supported", "Unknown field: seed"]
)
async def test_a_mistake_is_reported_and_not_got_round(server, complaint):
    server.script(error(400, complaint))
    assert complaint in str(await failure_of(server.model("chat", "k2-thinking", temperature=7), thinking_level="low"))
    assert len(server.exchanges) == 1


async def test_what_one_agent_is_refused_while_thinking_another_may_still_send(server):
    refusing(
        server,
        {
            '0.2, "stream_options": {"include_usage": true}, "reasoning_effort": "high"': UNSUPPORTED.format(
                "temperature"
            )
        },
    )
    model = server.model("chat", "gpt-5.4", temperature=0.2)
    await Agent(model, thinking_level="high").run("Hi")
    await Agent(model, thinking_level="off").run("Hi")
    assert ["temperature" in exchange.body for exchange in server.exchanges] == [True, False, True]


async def test_the_output_limits_other_name(server):
    refusing(server, {'"max_tokens"': UNSUPPORTED.format("max_tokens") + " Use 'max_completion_tokens' instead."})
    await Agent(server.model("chat", "new", max_output_tokens=9)).run("Hi")
    assert server.last.body["max_completion_tokens"] == 9


async def test_tools_on_chat_completions_for_a_model_that_will_not_reason_with_them(server):
    model = server.model("chat", "gpt-6-luna")
    server.script(error(400, NO_TOOLS))
    await Agent(model, tools=[add]).run("Hi")
    assert server.last.body["reasoning_effort"] == "none"
    server.script(error(400, NO_TOOLS))
    assert "openai:NAME" in str(await failure_of(model, tools=[add], thinking_level="high"))
    server.script(error(400, NO_TOOLS), error(400, "reasoning_effort: " + LISTED.format("none")))
    assert "openai:NAME" in str(await failure_of(server.model("chat", "gpt-6-astra"), tools=[add]))


def picture(name: str) -> MediaOutputModel:
    return MediaOutputModel.from_bytes(PNG + name.encode())


def encoded(name):
    return base64.b64encode(PNG + name.encode()).decode()


def looking_at(*names):
    return Say(calls=[("picture", {"name": name}) for name in names])


def shown(server):
    return [name for name in ("one", "bad", "two", "six") if encoded(name) in json.dumps(server.last.body)]


async def test_only_the_refused_image_is_withheld_also_after_a_restart(server, protocol):
    steps = [looking_at("one"), looking_at("two", "bad"), Say("Seen."), looking_at("six")]
    refusing(server, {encoded("bad"): "Could not process image"}, steps)
    async with Runtime() as runtime:
        await Agent(server.model(protocol), tools=[picture]).run("Look.", runtime=runtime, session="s")
        assert shown(server) == ["one", "two"]
        await Agent(server.model(protocol), tools=[picture]).run("Again.", runtime=runtime, session="s")
    assert shown(server) == ["one", "two", "six"]


@pytest.mark.parametrize("complaint", ["Could not process image", "This image was flagged as content_policy_violation"])
async def test_a_users_refused_image_fails_its_own_run_and_no_later_one(server, complaint):
    refusing(server, {encoded("bad"): complaint}, [looking_at("two")])
    async with Runtime() as runtime:
        session = await runtime.session(Agent(server.model("responses"), tools=[picture]))
        with pytest.raises(RunError, match=complaint):
            await (await session.send(PNG + b"bad")).output()
        assert len(server.exchanges) == 1
        await (await session.send(PNG + b"one")).output()
    assert shown(server) == ["one", "two"]


async def test_a_safety_stop_over_a_tools_image_is_not_got_round(server):
    refusing(server, {encoded("bad"): "image_content_policy_violation"}, [looking_at("bad")])
    assert (await failure_of(server.model("responses"), tools=[picture])).__cause__.kind == "refusal"
    assert len(server.exchanges) == 2


async def test_of_too_many_images_the_old_ones_go(server):
    server.script(looking_at("one"), looking_at("two"), error(400, "At most 1 image(s) may be provided in one prompt."))
    await Agent(server.model("chat"), tools=[picture]).run("Look.")
    assert shown(server) == ["two"]
