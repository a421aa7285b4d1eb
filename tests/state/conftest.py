import sys

import pytest

from perdure import Runtime


@pytest.fixture
async def runtime(tmp_path):
    async with Runtime(f"sqlite:///{tmp_path}/agents.db", grace=0) as runtime:
        yield runtime


@pytest.fixture
def eager_threads():
    """Threads take turns far more often than usual, so that a race shows."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)
