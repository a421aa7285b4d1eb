"""Real `perdure worker` and `perdure serve` processes, which are stopped and killed."""

import asyncio
import os
import subprocess
import sys

import httpx
import pytest

from perdure import RunError, Runtime
from tests.cluster import shop
from tests.cluster.fleet import Fleet
from tests.stores.helpers import eventually
from tests.support.chat_server import call
from tests.support.needs import ROOT
from tests.support.postgres import Postgres, free_port

PERDURE = [sys.executable, "-m", "perdure"]
JOB = "--agent=tests.cluster.shop:job"


@pytest.fixture
def model_server(serve):
    return serve(lambda _: call("charge", step=0))


@pytest.fixture
def fleet(deployment, model_server, tmp_path):
    with Fleet(deployment.store, deployment.temporal, model_server, tmp_path) as fleet:
        yield fleet


async def test_a_stopped_worker_finishes_its_call_and_a_killed_one_never_repeats_it(deployment, fleet, tmp_path):
    first, web = await fleet.add(), await deployment.runtime()
    run = await web.start(shop.order, {"until": "go"}, session="s")
    await (await web.open("s")).signal("paid", "receipt")
    await eventually(lambda: fleet.effects)
    first.terminate()
    await eventually(lambda: "Stopping" in first.log.read_text())
    assert first.poll() is None
    (tmp_path / "go").touch()
    await eventually(lambda: first.poll() is not None)
    assert (first.returncode, len(fleet.effects)) == (0, 1)

    (tmp_path / "go").unlink()
    second = await fleet.add()
    await eventually(lambda: len(fleet.effects) == 2)
    await deployment.worker(shop.order, deps=lambda *_: asyncio.sleep(0, tmp_path))
    second.kill()
    assert await run.result(60) == ["charged 0", "receipt", "unknown"]
    assert fleet.effects == [("s", 0, first.pid), ("s", 1, second.pid)]


@pytest.mark.timeout(300)
async def test_a_run_that_kills_its_workers_is_given_up_and_those_beside_it_are_not(deployment, fleet, tmp_path):
    web = await deployment.runtime()
    runs = [await web.start(shop.job, {"is_poison": n == 1}) for n in range(4)]

    async def supervise():
        while True:
            worker = await fleet.add(JOB, may_die=True)
            await eventually(lambda worker=worker: worker.poll() is not None, 200)

    async def have_all_ended():
        return all(one.status in ("finished", "failed") for one in await web.sessions())

    supervisor = asyncio.create_task(supervise())
    try:
        await eventually(have_all_ended, 200)
        with pytest.raises(RunError, match="given up, since its process died 5 times"):
            await runs.pop(1).result()
        assert [await run.result() for run in runs] == ["done"] * 3
        assert len(fleet.workers) == 6
        (tmp_path / "mended").touch()
        (failed,) = await web.sessions(status="failed")
        assert await (await (await web.session(shop.job, failed.id, deps=tmp_path)).resume()).result(30) == "done"
    finally:
        supervisor.cancel()


async def test_a_worker_outlasts_an_outage_of_its_store_and_loses_no_timer(tmp_path, caplog):
    with Postgres() as postgres:
        url = postgres.new_database()
        async with (
            Runtime(f"{url}?wait_seconds=0.1", deps=lambda *_: asyncio.sleep(0, tmp_path)) as runtime,
            runtime.worker(shop.order),
            Runtime(url) as web,
        ):
            run = await web.start(shop.order, {"nap": 0.5}, session="s")
            await (await web.open("s")).signal("paid", "receipt")
            await eventually(lambda: web.sessions(status="waiting"))
            postgres.stop()
            await eventually(lambda: "will be tried again" in caplog.text)
            await asyncio.to_thread(postgres.start)
            assert await run.result(60) == ["charged 0", "receipt", "charged 1"]


async def test_a_server_is_a_worker_with_deps_budgets_and_schedules(sqlite_url, model_server, tmp_path):
    options = [f"--{name}=tests.cluster.shop:{name}" for name in ("agent", "deps", "budget")]
    options += ["--schedule=tests.cluster.shop:schedules", f"--port={(port := free_port())}", f"--store={sqlite_url}"]
    variables = os.environ | model_server.environment | {"SHOP_FOLDER": str(tmp_path), "PERDURE_TOKEN": "t"}
    server = subprocess.Popen([*PERDURE, "serve", *options], cwd=ROOT, env=variables)
    try:
        async with Runtime(sqlite_url) as web:
            await eventually(lambda: web.sessions(metadata={"schedule": "often"}, status="finished"))
            run = await web.start(Fleet("", None, model_server, tmp_path).agent, "Go", metadata={"tenant": "a"})
            with pytest.raises(RunError, match="budget"):
                await run.result(30)
        assert (tmp_path / "effects").read_text().startswith(f"{run.session_id} 0 {server.pid}")
        listed = httpx.get(f"http://127.0.0.1:{port}/v1/schedules", headers={"authorization": "Bearer t"}).json()
        assert [one["name"] for one in listed["schedules"]] == ["often"]
    finally:
        server.terminate()
    assert server.wait() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Give --agent"),
        ([JOB, "--namespace=other"], "give --temporal"),
        (["--schedule=tests.cluster.shop:job"], "tests.cluster.shop:job is a Workflow"),
        ([JOB, "--deps=tests.cluster.shop.absent"], "tests.cluster.shop.absent does not exist"),
    ],
)
def test_the_command_refuses_bad_options_in_one_line(options, message, model_server):
    variables = os.environ | model_server.environment
    done = subprocess.run([*PERDURE, "worker", *options], capture_output=True, text=True, cwd=ROOT, env=variables)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr
