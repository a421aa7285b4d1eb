import pytest

from perdure.stores import open_store
from tests.support.stores import any_store_url, postgres_url, sqlite_url, store_url  # noqa: F401


@pytest.fixture
async def opened():
    """Opens stores, and closes them after the test."""
    stores = []

    def open_one(url):
        stores.append(open_store(url))
        return stores[-1]

    yield open_one
    for store in stores:
        await store.close()


@pytest.fixture
def store(any_store_url, opened):  # noqa: F811
    return opened(any_store_url)
