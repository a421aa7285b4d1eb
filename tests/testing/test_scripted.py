import pytest
from pydantic import BaseModel

from perdure import Agent, ConfigError, Limits, Message, ModelError, ReasoningPart, RunError, StopReason
from perdure.models import ModelReply, Usage
from perdure.testing import ScriptedModel, call


class Total(BaseModel):
    amount: int


def add(a: int, b: int) -> int:
    return a + b


def test_it_drives_real_tools_and_keeps_each_request_as_it_was():
    model = ScriptedModel(["Adding.", call("add", a=1, b=2), call("add", a=3, b=4)], "3 and 7", "unused")
    output = Agent(model, instructions="Add up", tools=[add]).run_sync("Go")
    assert (output.value, [use.output for use in output.tools_used], output.cost) == ("3 and 7", [3, 7], 0)
    assert [len(request.messages) for request in model.requests] == [1, 4]
    assert (model.requests[0].instructions, model.requests[0].tools[0].name, model.remaining) == ("Add up", "add", 1)


async def test_text_and_reasoning_stream_word_by_word():
    agent = Agent(ScriptedModel([ReasoningPart("Hm."), " Two  words\n"]))
    deltas = [(event.event_type, event.data.text) async for event in agent.stream("Go") if "delta" in event.event_type]
    assert deltas == [("reasoning_delta", "Hm."), *[("text_delta", text) for text in (" Two", "  words", "\n")]]


@pytest.mark.parametrize("answer", [Total(amount=3), {"amount": 3}, '{"amount": 3}', call("final_answer", amount=3)])
async def test_a_structured_answer_is_validated_as_a_real_one_is(answer):
    output = await Agent(ScriptedModel({"amount": "many"}, answer), output=Total).run("Go")
    assert output.value == Total(amount=3)


async def test_a_function_sees_the_request():
    async def repeat(request):
        return request.messages[-1].tool_results[0].content

    model = ScriptedModel(lambda request: call("add", a=len(request.messages[0].text), b=1), repeat)
    assert (await Agent(model, tools=[add]).run("four")).value == "5"


async def test_an_error_is_retried_or_fails_the_run_as_its_kind_says():
    model = ScriptedModel(ModelError("Busy", "rate_limit", retry_after=0), "Hello", ModelError("Bad key", "auth"))
    assert (await Agent(model).run("Go")).value == "Hello"
    with pytest.raises(RunError, match="Bad key"):
        await Agent(model).run("Go")


async def test_a_whole_reply_sets_the_usage():
    reply = ModelReply(Message("assistant", (call("add", a=1, b=1),)), StopReason.TOOL_USE, Usage(90, 10))
    with pytest.raises(RunError, match="max_tokens=100"):
        await Agent(ScriptedModel(reply), tools=[add], limits=Limits(max_tokens=100)).run("Go")


async def test_running_out_shows_what_the_model_was_asked():
    with pytest.raises(RunError, match=r"no reply left for request 2, .* tool message .*no tool 'ad'"):
        await Agent(ScriptedModel(call("ad", a=1, b=2)), tools=[add]).run("Go")


@pytest.mark.parametrize("mistake", [lambda: ScriptedModel(3), lambda: ScriptedModel([[]]), lambda: call(add)])
def test_a_wrong_script_is_refused_when_it_is_written(mistake):
    with pytest.raises(ConfigError):
        mistake()
