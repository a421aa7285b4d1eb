import pytest

from perdure.engine.agents import retry
from tests.support.strict import PROTOCOLS, StrictServer


@pytest.fixture
async def server():
    async with StrictServer() as server:
        yield server
    assert not server.refusals  # even those that perdure recovered from


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.002)
