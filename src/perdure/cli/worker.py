"""`perdure worker`: run sessions for a cluster."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from perdure.cli import streams
from perdure.cli.loading import load_agent, store_url
from perdure.cli.options import Exit
from perdure.types.errors import ConfigError, describe

if TYPE_CHECKING:
    from perdure.cluster import Worker


def _option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help)


def worker(
    agent: Annotated[list[str], _option("MODULE:NAME", "An Agent to run. May be repeated.", "--agent", "-a")],
    temporal: Annotated[str, _option("HOST:PORT", "The Temporal server.", "--temporal")],
    store: Annotated[str | None, _option("URL", "postgresql://HOST/DATABASE. Default: PERDURE_STORE.")] = None,
    deps: Annotated[str | None, _option("MODULE:NAME", "A function of a session's id and metadata.")] = None,
    max_runs: Annotated[int, _option("N", "How many sessions of each agent to work on at once.")] = 100,
    slice_seconds: Annotated[float, _option("SECONDS", "How long a session keeps its place.")] = 60,
    grace: Annotated[float | None, _option("SECONDS", "How long a stop waits for steps. Default: no limit.")] = None,
    namespace: Annotated[str | None, _option("NAME", "Default: TEMPORAL_NAMESPACE, else `default`.")] = None,
    task_queue: Annotated[str | None, _option("NAME", "Default: TEMPORAL_TASK_QUEUE, else `perdure`.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS. The options below, or TEMPORAL_API_KEY, imply it.")] = False,
    tls_ca: Annotated[str | None, _option("FILE", "The roots to trust, in place of the system's.")] = None,
    tls_cert: Annotated[str | None, _option("FILE", "A client certificate.")] = None,
    tls_key: Annotated[str | None, _option("FILE", "The client certificate's key.")] = None,
    tls_server_name: Annotated[str | None, _option("NAME", "The name on the server's certificate.")] = None,
) -> int:
    """Run sessions that Temporal hands out.

    SIGTERM or Ctrl-C lets the steps under way finish and hands their sessions over. A second one cancels them.
    """
    import asyncio
    from dataclasses import replace

    from perdure.cluster import Worker
    from perdure.cluster.settings import settings_of

    given: dict[str, Any] = {"namespace": namespace, "task_queue": task_queue, "tls": tls or None, "tls_ca": tls_ca}
    given |= {"tls_cert": tls_cert, "tls_key": tls_key, "tls_server_name": tls_server_name}
    settings = replace(settings_of(temporal), **{name: value for name, value in given.items() if value is not None})
    agents = [load_agent(spec) for spec in agent]
    running = Worker(
        *agents,
        store=store_url(store),
        temporal=settings,
        deps=_load_deps(deps) if deps else None,
        max_runs=max_runs,
        slice_seconds=slice_seconds,
        grace=grace,
    )
    _show_log()
    names = ", ".join(one.name for one in agents)
    return asyncio.run(_work(running, f"Running {names} for the task queue {settings.task_queue} at {temporal}."))


def _load_deps(spec: str) -> Any:
    import pkgutil

    try:
        return pkgutil.resolve_name(spec)
    except Exception as error:
        raise ConfigError(f"--deps {spec} cannot be loaded: {describe(error)}") from None


def _show_log() -> None:
    import logging

    if not logging.root.handlers:  # else the agent's module has set logging up its own way
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")


async def _work(running: "Worker", greeting: str) -> int:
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
    streams.tell(greeting)
    await asyncio.wait([work])
    if work.cancelled():
        return Exit.INTERRUPTED
    work.result()
    return Exit.FINISHED
