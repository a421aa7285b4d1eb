"""Many runs on one model."""

import asyncio
import time

import pytest

from perdure import Agent
from tests.support.strict import Say, error


class RateLimit:
    """A provider that takes so many requests and then none for a while, however slowly they come."""

    def __init__(self, allowed, seconds, says_when=True):
        self.allowed, self.seconds, self.says_when = allowed, seconds, says_when
        self.reopens = self.taken = self.refused = 0

    async def __call__(self, exchange):
        if self.taken == self.allowed:
            self.reopens, self.taken = time.monotonic() + self.seconds, 0
        if (left := self.reopens - time.monotonic()) <= 0:
            self.taken += 1
            return Say("Done.")
        self.refused += 1
        wait = {"Retry-After": f"{left + 0.001:.3f}"}
        return error(429, "Rate limit reached for requests", wait if self.says_when else {})


async def batch(model, size):
    agent = Agent(model)
    outputs = await asyncio.gather(*(agent.run(f"Item {n}") for n in range(size)))
    assert [output.to_text() for output in outputs] == ["Done."] * size


@pytest.mark.timeout(400)
async def test_5000_runs_finish_under_a_rate_limit_with_few_refusals(server):
    server.is_strict = False
    server.otherwise = limit = RateLimit(250, 0.1)
    await batch(server.model("chat", max_concurrency=50), 5000)
    assert 19 <= limit.refused <= 19 * 50  # each time it closes, only those already on their way


async def test_a_batch_finishes_with_no_limit_set_and_no_wait_named(server):
    server.is_strict = False
    server.otherwise = limit = RateLimit(100, 0.2, says_when=False)
    await batch(server.model("chat"), 300)
    assert 0 < limit.refused < 600


async def test_one_429_makes_every_run_wait(server):
    model, arrivals = server.model("chat"), []

    async def note(exchange):
        arrivals.append(time.monotonic())
        return Say("Done.") if exchange.serial else error(429, "Slow down", {"Retry-After": "0.3"})

    server.otherwise = note
    async for event in Agent(model).stream("First"):
        if event.event_type == "model_retry":
            await batch(model, 5)
    assert len(arrivals) == 7 and arrivals[1] - arrivals[0] >= 0.3


async def test_a_provider_that_never_relents_fails_every_run(server):
    server.otherwise = RateLimit(0, 0.01)
    agent = Agent(server.model("chat"))
    failures = await asyncio.gather(*(agent.run("Hi") for _ in range(10)), return_exceptions=True)
    assert all("requests_per_minute" in str(failure) for failure in failures)
    assert len(server.exchanges) == 40


async def test_max_concurrency_holds_across_threads_and_cancellations(server):
    running = most = 0

    async def slow(exchange):
        nonlocal running, most
        running += 1
        most = max(most, running)
        try:
            await asyncio.sleep(0.03)
        finally:
            running -= 1
        return Say("Done.")

    server.otherwise = slow
    model = server.model("chat", max_concurrency=3)
    elsewhere = asyncio.to_thread(asyncio.run, batch(model, 9))
    await asyncio.gather(batch(model, 9), elsewhere)
    assert most == 3

    abandoned = asyncio.create_task(batch(model, 30))
    await asyncio.sleep(0.05)
    abandoned.cancel()
    await asyncio.wait([abandoned])
    await asyncio.wait_for(batch(model, 6), 20)


async def test_requests_per_minute(server):
    began = time.monotonic()
    await batch(server.model("chat", requests_per_minute=1200), 8)
    assert time.monotonic() - began >= 7 * 0.05 - 0.01
