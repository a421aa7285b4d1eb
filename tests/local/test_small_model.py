"""A real model of 135M parameters. It is too small to be right, so these test what holds whatever it says."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import aclosing
from typing import Literal

import pytest
from pydantic import BaseModel

from perdure import Agent
from perdure.models import Local, ModelError, StopReason, ToolSpec
from perdure.models.local import runner, worker
from perdure.workspace import workspace_tools
from tests.local.conftest import SMALL, TOOL_TEMPLATE, ask, question
from tests.support.needs import ROOT

pytestmark = [pytest.mark.timeout(600)]

FIND = "How do I travel? Find it in bus.txt"  # close enough to the examples for so small a model to copy them
WEATHER = ToolSpec(
    "weather",
    "Get the weather.",
    {"type": "object", "properties": {"city": {"enum": ["OSL", "ROM"]}}, "required": ["city"]},
)


def tokens(folder, text):
    from tokenizers import Tokenizer

    return len(Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids)


async def settled():
    """Wait until no request is under way."""
    while any(thread.name == "perdure-local" for thread in threading.enumerate()):
        await asyncio.sleep(0.01)


async def answers(model):
    _, reply = await ask(model, question("What is the capital of France?", max_output_tokens=10))
    assert "Paris" in reply.message.text


def process_of(model):
    return runner.runner_for(model._source)._worker._process


async def test_it_streams_and_counts_real_tokens(small, small_folder):
    deltas, reply = await ask(small, question("What is the capital of France?", instructions="Be brief."))
    assert len(deltas) > 1
    assert "Paris" in reply.message.text == "".join(delta.text for delta in deltas)
    assert reply.stop_reason == StopReason.STOP
    assert reply.usage.input_tokens == tokens(
        small_folder,
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
        "<|im_start|>assistant\n",
    )
    assert reply.usage.output_tokens == tokens(small_folder, f"{reply.message.text}<|im_end|>")


async def test_a_reply_that_is_cut_short_says_so(small):
    _, reply = await ask(small, question("Write a long story.", max_output_tokens=3))
    assert (reply.stop_reason, reply.usage.output_tokens) == (StopReason.LENGTH, 3)


async def test_a_long_prompt_is_read_once(small):
    text = "The fox ran. " * 50
    _, first = await ask(small, question(f"{text}Who ran?", max_output_tokens=1))
    _, second = await ask(small, question(f"{text}Who walked?", max_output_tokens=1))
    assert first.usage.cache_read_tokens < 50 < 200 < second.usage.cache_read_tokens < second.usage.input_tokens


async def test_closing_the_stream_stops_the_reply_and_keeps_the_model(small, monkeypatch):
    monkeypatch.setattr(worker, "_GRACE_SECONDS", 60)  # however busy the machine is
    process = process_of(small)
    endless = {"type": "array", "items": {"const": 1}, "minItems": 10_000}
    async with aclosing(small.stream(question("Count.", output_schema=endless, max_output_tokens=8000))) as stream:
        await anext(stream)
    await answers(small)
    assert process_of(small) is process


async def test_cancelling_stops_the_reading_of_a_long_prompt(small):
    process = process_of(small)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ask(small, question("One more word. " * 1900)), 1.5)
    await settled()
    assert process.returncode == -signal.SIGKILL
    await answers(small)


async def test_a_model_whose_process_dies_says_so_and_comes_back(small):
    asyncio.get_running_loop().call_later(0.5, process_of(small).kill)
    with pytest.raises(ModelError, match="ended with status -9"):
        await ask(small, question("One more word. " * 1900))
    await answers(small)


async def test_memory_held_for_earlier_requests_is_given_back(small, monkeypatch):
    await answers(small)
    process = process_of(small)
    monkeypatch.setattr(runner, "memory_allowance", lambda: 1_000_000)
    await answers(small)
    assert process.poll() is not None


def test_the_model_ends_with_a_program_that_is_killed(small):
    program = (
        "import asyncio, os, sys\nfrom perdure.models import Local\n"
        "from tests.local.test_small_model import process_of\n"
        "asyncio.run((model := Local(sys.argv[1])).load())\nprint(process_of(model).pid, flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    child = int(subprocess.run([sys.executable, "-c", program, SMALL], capture_output=True, cwd=ROOT).stdout)
    for _ in range(100):
        if subprocess.run(["ps", "-o", "stat=", "-p", str(child)], capture_output=True).stdout.strip()[:1] in b"Z":
            return
        time.sleep(0.1)
    pytest.fail("the model's process is still running")


async def test_requests_at_the_same_time_get_their_own_replies(small):
    asked = (ask(small, question(f"What is the capital of {land}?")) for land in ("France", "Italy"))
    (_, france), (_, italy) = await asyncio.gather(*asked)
    assert "Paris" in france.message.text
    assert "Rome" in italy.message.text


@pytest.mark.parametrize(("chosen", "words", "window"), [(None, 9_000, 8192), (None, 10**6, 8192), (200, 150, 200)])
async def test_a_prompt_beyond_the_window_is_an_overflow(small, chosen, words, window):
    with pytest.raises(ModelError) as caught:
        await ask(Local(SMALL, context_window=chosen), question("word " * words))
    assert (caught.value.kind, caught.value.context_window) == ("overflow", window)


async def test_a_call_can_only_fit_its_schema(small):
    schema = {"type": "object", "properties": {"shelf": {"enum": [17, 42]}}, "required": ["shelf"]}
    deltas, reply = await ask(
        small, question(FIND, tools=[ToolSpec("fetch", "Read a file.", schema)], max_output_tokens=60)
    )
    assert (reply.stop_reason, deltas) == (StopReason.TOOL_USE, [])
    for call in reply.message.tool_calls:
        assert call.name == "fetch"
        assert json.loads(call.arguments) in ({"shelf": 17}, {"shelf": 42})


async def test_an_agent_answers_from_a_real_file(small, tmp_path):
    (tmp_path / "bus.txt").write_text("Travel by ferry.")
    read_file, *_ = workspace_tools(tmp_path, read_only=True)
    output = await Agent(Local(SMALL, max_output_tokens=60), tools=[read_file]).run(FIND)
    assert "ferry" in output.to_text()


async def test_an_answer_can_only_fit_its_schema(small):
    class Mood(BaseModel):
        tone: Literal["up", "down"]
        sure: bool

    _, reply = await ask(small, question("I love it!", output_schema=Mood.model_json_schema()))
    Mood.model_validate_json(reply.message.text, strict=True)


async def test_a_folder_with_a_tool_template_calls_in_its_own_way(copy):
    # This model never learnt to call tools, so the template shows it how.
    shown = (
        "<|im_start|>user\nWeather in OSL?<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>{"name": "weather", "arguments": {"city": "OSL"}}</tool_call><|im_end|>\n'
    )
    (copy / "chat_template.jinja").write_text(TOOL_TEMPLATE.replace("{% endif %}", "{% endif %}" + shown * 2))
    deltas, reply = await ask(Local(copy), question("Weather in OSL?", tools=[WEATHER], max_output_tokens=60))
    assert [(call.name, json.loads(call.arguments)) for call in reply.message.tool_calls] == [
        ("weather", {"city": "OSL"})
    ]
    assert deltas == []


async def test_quantised_weights_are_kept_until_the_folder_changes(copy, capfd):
    model = Local(copy, quantisation="Q8_0")
    await model.load()
    assert capfd.readouterr().err.startswith("Quantising")

    runner.runner_for(model._source).close()
    await answers(model)
    assert capfd.readouterr() == ("", "")

    runner.runner_for(model._source).close()
    settings = (copy / "config.json").read_text()
    (copy / "config.json").unlink()
    (copy / "config.json").write_text(settings)
    loading = asyncio.create_task(model.load())
    while "Quantising" not in capfd.readouterr().err:
        assert not loading.done()
        await asyncio.sleep(0.01)
    loading.cancel()
    await settled()


async def test_the_grammar_keeps_to_the_choice_of_tool(small):
    tools = [ToolSpec(name, "", {"type": "object", "properties": {}}) for name in ("ring", "knock")]
    _, reply = await ask(small, question("Say hello.", tools=tools, tool_choice="knock", max_output_tokens=120))
    assert {call.name for call in reply.message.tool_calls} == {"knock"}
    _, reply = await ask(small, question("Call ring.", tools=tools, tool_choice="none", max_output_tokens=20))
    assert reply.message.text and not reply.message.tool_calls
