"""`perdure serve`."""

import os
from typing import Annotated

from typer import Option

from perdure.cli import streams
from perdure.cli.loading import load_all, load_deps, load_runnable, store_url
from perdure.cli.options import Budgets, Deps, Exit, Schedules, StoreUrl

Agents = Annotated[
    list[str] | None, Option("--agent", "-a", metavar="MODULE:NAME", help="An agent or workflow. May be repeated.")
]
Host = Annotated[str, Option("--host", metavar="ADDRESS", help="Where to listen.")]
Port = Annotated[int, Option("--port", "-p", metavar="N", min=0, max=65535, help="0 takes any that is free.")]
Temporal = Annotated[str | None, Option("--temporal", metavar="HOST:PORT", help="Hand the runs to workers.")]


def serve(
    agent: Agents = None,
    store: StoreUrl = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    temporal: Temporal = None,
    deps: Deps = None,
    budget: Budgets = None,
    schedule: Schedules = None,
) -> int:
    """Serve agents and workflows over HTTP, with the inspector.

    With no --agent, the inspector shows the sessions that are in the store. The token is PERDURE_TOKEN, or else a new
    one, which is printed.
    """
    import secrets

    from perdure import Budget, Runtime, Schedule
    from perdure.server import AgentServer
    from perdure.server.process import serve_until_signal

    given = os.environ.pop("PERDURE_TOKEN", "").strip()  # so that no command which an agent runs inherits it
    token = given or secrets.token_urlsafe(24)
    agents = [load_runnable(spec) for spec in agent or ()]
    runtime = Runtime(store_url(store), temporal=temporal, deps=load_deps(deps), budgets=load_all(Budget, budget))
    server = AgentServer(*agents, runtime=runtime, token=token, schedules=load_all(Schedule, schedule))

    def announce(url: str, is_loopback: bool) -> None:
        what = ", ".join(dict.fromkeys(one.name for one in agents)) or "the stored sessions"
        streams.tell(f"Serving {what} at {url}")
        if not given:
            streams.tell(f"Token: {token}")
        if not is_loopback:
            streams.tell("Other machines can reach this address, and the token travels unencrypted: put TLS in front.")

    was_interrupted = serve_until_signal(server, runtime, host, port, announce)
    return Exit.INTERRUPTED if was_interrupted else Exit.FINISHED
