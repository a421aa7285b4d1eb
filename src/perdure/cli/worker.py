"""`perdure worker`: take the work that is due, from the store alone or through Temporal."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from perdure.cli import streams
from perdure.cli.loading import load_all, load_deps, load_runnable, store_url
from perdure.cli.options import Budgets, Deps, Exit, Schedules, StoreUrl
from perdure.types.errors import ConfigError

if TYPE_CHECKING:
    from perdure import Runtime
    from perdure.cluster import Temporal
    from perdure.scheduling.worker import Worker

_NO_LIMIT = 365 * 86_400.0  # seconds


def _option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help)


def worker(
    agent: Annotated[
        list[str] | None, _option("MODULE:NAME", "An agent or workflow. May be repeated.", "--agent", "-a")
    ] = None,
    schedule: Schedules = None,
    store: StoreUrl = None,
    deps: Deps = None,
    budget: Budgets = None,
    max_runs: Annotated[int, _option("N", "Sessions to work on at once; under Temporal, of each agent.")] = 100,
    share_by: Annotated[str | None, _option("KEY", "Share the places between this metadata key's values.")] = None,
    slice_seconds: Annotated[float, _option("SECONDS", "How long a session keeps its place.")] = 60,
    grace: Annotated[float | None, _option("SECONDS", "How long a stop waits for steps. Default: no limit.")] = None,
    temporal: Annotated[str | None, _option("HOST:PORT", "Take the work through Temporal.", "--temporal")] = None,
    namespace: Annotated[str | None, _option("NAME", "Default: TEMPORAL_NAMESPACE, else `default`.")] = None,
    task_queue: Annotated[str | None, _option("NAME", "Default: TEMPORAL_TASK_QUEUE, else `perdure`.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS. The options below, or TEMPORAL_API_KEY, imply it.")] = False,
    tls_ca: Annotated[str | None, _option("FILE", "The roots to trust, in place of the system's.")] = None,
    tls_cert: Annotated[str | None, _option("FILE", "A client certificate.")] = None,
    tls_key: Annotated[str | None, _option("FILE", "The client certificate's key.")] = None,
    tls_server_name: Annotated[str | None, _option("NAME", "The name on the server's certificate.")] = None,
) -> int:
    """Run what is due: queued prompts, timers, signals, decisions, schedules, and the runs of dead processes.

    SIGTERM or Ctrl-C lets the steps under way finish and hands their sessions over. A second one cancels them.
    """
    import asyncio

    from perdure import Budget, Runtime, Schedule

    if not (agent or schedule):
        raise ConfigError("A worker needs something to run. Give --agent MODULE:NAME, or --schedule MODULE:NAME.")
    given: dict[str, Any] = {"namespace": namespace, "task_queue": task_queue, "tls": tls or None, "tls_ca": tls_ca}
    given |= {"tls_cert": tls_cert, "tls_key": tls_key, "tls_server_name": tls_server_name}
    cluster = _cluster(temporal, {name: value for name, value in given.items() if value is not None})
    agents, schedules = [load_runnable(spec) for spec in agent or ()], load_all(Schedule, schedule)
    runtime = Runtime(
        store_url(store),
        temporal=cluster,
        deps=load_deps(deps),
        budgets=load_all(Budget, budget),
        grace=_NO_LIMIT if grace is None else grace,
    )
    running = runtime.worker(
        *agents, schedules=schedules, max_runs=max_runs, share_by=share_by, slice_seconds=slice_seconds
    )
    _show_log()
    names = ", ".join(dict.fromkeys(one.name for one in (*agents, *(one.agent for one in schedules))))
    where = f" for the task queue {cluster.task_queue} at {temporal}" if cluster else ""
    kept = [f"Keeping the schedule {one.name}: {one.internal.timing}." for one in schedules]
    return asyncio.run(_work_then_close(runtime, running, [f"Running {names}{where}.", *kept]))


def _cluster(address: str | None, given: dict[str, Any]) -> "Temporal | None":
    from dataclasses import replace

    if address is None:
        if given:
            raise ConfigError(f"--{next(iter(given)).replace('_', '-')} is about Temporal, so give --temporal with it")
        return None
    from perdure.cluster.settings import settings_of

    return replace(settings_of(address), **given)


def _show_log() -> None:
    import logging

    if not logging.root.handlers:  # else the agent's module has set logging up its own way
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")


async def _work_then_close(runtime: "Runtime", running: "Worker", greeting: list[str]) -> int:
    async with runtime:
        return await _work(running, greeting)


async def _work(running: "Worker", greeting: list[str]) -> int:
    import asyncio
    import signal

    await running.connect()
    loop, work, is_stopping = asyncio.get_running_loop(), asyncio.create_task(running.run()), False

    def stop() -> None:
        nonlocal is_stopping
        if is_stopping:
            work.cancel()
        else:
            streams.tell("Stopping once the steps under way have finished. Signal again to cancel them.")
            running.stop()
        is_stopping = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
    for line in greeting:
        streams.tell(line)
    await asyncio.wait([work])
    if work.cancelled():
        return Exit.INTERRUPTED
    work.result()
    return Exit.FINISHED
