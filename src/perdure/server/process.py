"""A server as a process of its own, under uvicorn."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from perdure.runtime import Runtime
from perdure.server.app import AgentServer
from perdure.types.errors import AgentError, ConfigError

_BACKLOG = 4096
_OPEN_FILES = 16_384  # a streaming session takes two, and many systems allow 1,024 unless asked
_FOR_SLOW_READERS = 3  # seconds, after the runtime's own grace


def serve_until_signal(
    server: AgentServer, runtime: Runtime, host: str, port: int, announce: Callable[[str, bool], None]
) -> bool:
    """Returns whether the signal was Ctrl-C. `announce` gets the address, and whether it is on loopback."""
    _allow_more_open_files()
    signals: list[int] = []
    config = uvicorn.Config(
        server,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_graceful_shutdown=int(runtime.internal.grace) + _FOR_SLOW_READERS,
    )
    running = uvicorn.Server(config)

    def note(number: int, _: object) -> None:
        """uvicorn raises a signal again once it has stopped, which by default would end the process as killed."""
        signals.append(number)
        running.should_exit = True

    async def serve(listener: socket.socket) -> None:
        async with runtime:
            await runtime.sessions(limit=1)  # a store that cannot be opened is reported now, not by each request
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, note)
            address, bound, *_ = listener.getsockname()
            shown = f"[{address}]" if ":" in address else address
            announce(f"http://{shown}:{bound}/", ipaddress.ip_address(address).is_loopback)
            await running.serve([listener])

    with _listen(host, port) as listener:
        asyncio.run(serve(listener))
    return signal.SIGINT in signals


def _listen(host: str, port: int) -> socket.socket:
    if not host.strip():  # an unset shell variable must not open every interface
        raise ConfigError("--host is empty. Give an address such as 127.0.0.1, or leave it out.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise AgentError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
    # Connections inherit this. Without it a small event can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_more_open_files() -> None:
    with suppress(ImportError, OSError, ValueError):
        import resource

        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= now < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES) if most > 0 else _OPEN_FILES, most))
