import asyncio
import sys

import pytest

from perdure import Agent, ContextConfig, Message, ModelError, RunError
from perdure.models import ModelRequest
from tests.support.strict import Say

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(64))
PDF = b"%PDF-1.7\n" + bytes(range(64))
WAV = b"RIFF\x24\0\0\0WAVEfmt " + bytes(range(64))
ANSWER = "sum 4 \u2028é✓ 🎉 done"
SUMS = Say(calls=[("add", {"a": 0, "b": 1}), ("add", {"a": 1, "b": 2})])
NO_RETRIES = ContextConfig(max_retries=0)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def calls_run(output):
    return sorted((use.input["a"], use.input["b"]) for use in output.tools_used if use.success)


async def reply_of(model, request=None):
    *_, reply = [event async for event in model.stream(request or ModelRequest([Message.user("Hi")]))]
    return reply


async def error_of(model, request=None):
    with pytest.raises(ModelError) as caught:
        await reply_of(model, request)
    return caught.value


async def failure_of(model, prompt="Hi", **settings):
    with pytest.raises(RunError) as caught:
        await Agent(model, **settings).run(prompt)
    return caught.value


async def events_of(agent, prompt="Hi"):
    return [event async for event in agent.stream(prompt)]


def text_shown(events):
    """What a consumer ends up with if it discards an attempt's text when told to."""
    settled = attempt = ""
    for event in events:
        if event.event_type == "text_delta":
            attempt += event.data.text
        elif event.event_type == "model_retry":
            attempt = ""
        elif event.event_type == "model_started":
            settled, attempt = settled + attempt, ""
    return settled + attempt


def sending(writes, **how):
    """A step that sends these bytes, or those that a function makes from the exchange."""

    async def step(exchange):
        return await exchange.send(writes(exchange) if callable(writes) else writes, **how)

    return step


async def python(*arguments, cwd=None):
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, cwd=cwd, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )
    printed, complaints = await process.communicate()
    # Dev mode also reports any step that is slow, as some are on a busy machine.
    assert not [line for line in complaints.decode().splitlines() if not line.startswith("Executing <")]
    assert process.returncode == 0
    return printed.decode()
