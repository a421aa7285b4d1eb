import pytest

from perdure.stores import open_store
from tests.support.stores import any_store_url, sqlite_url, store_url

__all__ = ["any_store_url", "sqlite_url", "store_url"]


@pytest.fixture
async def store(store_url):
    opened = open_store(store_url)
    yield opened
    await opened.close()
