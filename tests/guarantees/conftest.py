from contextlib import ExitStack, closing

import pytest

from perdure.stores import open_store
from tests.guarantees.peers import Peer
from tests.guarantees.shop import Ledger
from tests.guarantees.world import World
from tests.support.stores import any_store_url, sqlite_url, store_url

__all__ = ["any_store_url", "sqlite_url", "store_url"]


@pytest.fixture
async def store(store_url):
    opened = open_store(store_url)
    yield opened
    await opened.close()


@pytest.fixture
def start():
    with ExitStack() as peers:
        yield lambda *arguments: peers.enter_context(closing(Peer(*arguments)))


@pytest.fixture
def world_of(serve, store_url, tmp_path):
    def make(*script):
        server = serve(*script)
        return World(store_url, server.url, Ledger(tmp_path / "ledger")), server

    return make
