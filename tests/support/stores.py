"""Fixtures that run a test once for each store. Import the ones you use into a test module or a conftest."""

from contextlib import contextmanager

import pytest

from tests.support.postgres import shared_server

LEASE_SECONDS = 2  # how long a killed process keeps its PostgreSQL leases


@contextmanager
def new_store(kind, folder):
    """The URL of an empty store. For a test that needs many, such as a property test; `folder` must be new too."""
    if kind == "postgresql":
        url = shared_server().new_database()
        try:
            yield f"{url}?lease_seconds={LEASE_SECONDS}"
        finally:
            shared_server().drop(url)
    else:
        yield f"sqlite:///{folder}/store.db" if kind == "sqlite" else "memory:"


def _fixture(*kinds):
    def url(request, tmp_path_factory):
        with new_store(request.param, tmp_path_factory.mktemp("store")) as url:
            yield url

    return pytest.fixture(params=kinds)(url)


any_store_url = _fixture("memory", "sqlite", "postgresql")
store_url = _fixture("sqlite", "postgresql")  # those that outlive a process
postgres_url = _fixture("postgresql")
sqlite_url = _fixture("sqlite")
