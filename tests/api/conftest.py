import pytest

from perdure import Runtime


@pytest.fixture(params=["memory", "sqlite"])
async def runtime(request, tmp_path):
    async with Runtime(f"sqlite:///{tmp_path}/a.db" if request.param == "sqlite" else None, grace=0.1) as runtime:
        yield runtime


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/a.db"
