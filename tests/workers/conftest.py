from contextlib import AsyncExitStack

import pytest

from perdure import Runtime
from tests.support.stores import any_store_url, new_store, postgres_url, sqlite_url, store_url
from tests.support.temporal import shared_server

__all__ = ["any_store_url", "postgres_url", "sqlite_url", "store_url"]
KINDS = ["sqlite", "postgresql", "temporal"]


class Deployment:
    """Runtimes in this process. Each has connections of its own, as it would in a process of its own."""

    def __init__(self, store, temporal, stack):
        self.store, self.temporal, self._stack = store, temporal, stack

    async def runtime(self, **settings):
        settings = {"temporal": self.temporal, "grace": 1} | settings
        return await self._stack.enter_async_context(Runtime(self.store, **settings))

    async def worker(self, *programs, deps=None, **settings):
        return await self._stack.enter_async_context((await self.runtime(deps=deps)).worker(*programs, **settings))


@pytest.fixture(params=KINDS)
async def deployment(request, tmp_path):
    temporal = shared_server().address if request.param == "temporal" else None
    with new_store("postgresql" if temporal else request.param, tmp_path) as url:
        async with AsyncExitStack() as stack:
            yield Deployment(url, temporal, stack)
