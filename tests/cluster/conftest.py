from contextlib import AsyncExitStack

import pytest

from perdure import Runtime
from perdure.cluster import Worker
from tests.support.stores import postgres_url  # noqa: F401
from tests.support.temporal import shared_server


class Cluster:
    """Workers and senders in this process. Each has connections of its own, as it would on a machine of its own."""

    def __init__(self, store, stack):
        self.store, self.temporal, self._stack = store, shared_server().address, stack

    async def worker(self, *agents, **settings):
        settings = {"store": self.store, "temporal": self.temporal, "grace": 1} | settings
        return await self._stack.enter_async_context(Worker(*agents, **settings))

    async def sender(self, **settings):
        return await self._stack.enter_async_context(Runtime(self.store, **{"temporal": self.temporal} | settings))

    async def session(self, agent, **options):
        """A session of a new sender, with a worker behind it."""
        await self.worker(agent)
        return await (await self.sender()).session(agent, "s", **options)


@pytest.fixture
async def cluster(postgres_url):  # noqa: F811
    async with AsyncExitStack() as stack:
        yield Cluster(postgres_url, stack)
