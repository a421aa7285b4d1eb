import pytest

from perdure import Runtime
from tests.support.stores import any_store_url, sqlite_url, store_url

__all__ = ["any_store_url", "sqlite_url", "store_url"]


@pytest.fixture
async def runtime(any_store_url):
    async with Runtime(any_store_url) as opened:
        yield opened


@pytest.fixture
def done():
    """What the tools have done."""
    return []
