"""Where the cluster is."""

from __future__ import annotations

import os
import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from perdure.ports.store import Store
from perdure.stores.postgres.store import PostgresStore
from perdure.types.errors import AgentError, ConfigError
from perdure.types.settings import require_number
from perdure.types.text import require_name

_VARIABLES = {
    "namespace": "TEMPORAL_NAMESPACE",
    "task_queue": "TEMPORAL_TASK_QUEUE",
    "tls_ca": "TEMPORAL_TLS_SERVER_CA_CERT_PATH",
    "tls_cert": "TEMPORAL_TLS_CLIENT_CERT_PATH",
    "tls_key": "TEMPORAL_TLS_CLIENT_KEY_PATH",
    "tls_server_name": "TEMPORAL_TLS_SERVER_NAME",
    "api_key": "TEMPORAL_API_KEY",
}


class ClusterError(AgentError):
    """Temporal cannot be used, or no worker has the agent. What was sent is stored all the same."""


@dataclass(frozen=True)
class Temporal:
    """A Temporal server. Workers and senders must agree on the namespace and the task queue.

    Args:
        address: `HOST:PORT`.
        tls: Use TLS with the system's roots. Any other `tls_` setting, or an API key, turns it on too.
        tls_ca: A PEM file with the roots to trust in their place.
        tls_cert: A PEM file with a client certificate, whose key is in `tls_key`.
        tls_server_name: The name on the server's certificate, if it is not the host.
        patience: Seconds that a sender waits for a first worker with its agent.
    """

    address: str
    _: KW_ONLY
    namespace: str = "default"
    task_queue: str = "perdure"
    tls: bool = False
    tls_ca: str | os.PathLike[str] | None = None
    tls_cert: str | os.PathLike[str] | None = None
    tls_key: str | os.PathLike[str] | None = None
    tls_server_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    patience: float = 15

    def __post_init__(self) -> None:
        if not (isinstance(self.address, str) and re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", self.address)):
            raise ConfigError("Temporal's address is HOST:PORT, such as localhost:7233, with no scheme")
        require_name(self.namespace, "A namespace")
        require_name(self.task_queue, "A task queue")
        require_number("patience", self.patience)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ConfigError("A client certificate needs both tls_cert and tls_key")


def settings_of(given: str | Temporal) -> Temporal:
    """A bare address takes its other settings from the environment."""
    if isinstance(given, Temporal):
        return given
    found: dict[str, Any] = {name: value for name, key in _VARIABLES.items() if (value := os.environ.get(key))}
    return Temporal(given, tls=os.environ.get("TEMPORAL_TLS", "").lower() in ("1", "true"), **found)


def shared(store: Store) -> PostgresStore:
    if not isinstance(store, PostgresStore):
        raise ConfigError(
            "A cluster needs a store that every machine can reach: give postgresql://HOST/DATABASE, "
            "since SQLite and memory belong to one machine"
        )
    return store
