import pytest

from perdure import Runtime
from tests.support.stores import sqlite_url, store_url

__all__ = ["sqlite_url", "store_url"]


@pytest.fixture
async def runtime(sqlite_url):
    async with Runtime(sqlite_url, grace=0.1) as opened:
        yield opened
